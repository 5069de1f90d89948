groups:
  - name: sgl-disagg
    rules:
      - alert: SglDisaggServerDown
        expr: up{job="sgl-disagg"} == 0
        # A server has no /metrics while it loads its weights.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not serve /metrics. Is it up, with --enable-metrics?"

      - alert: SglDisaggDaemonDown
        expr: up{job="sgl-disagg-bootstrap"} == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} is down or refuses the token."

      - alert: SglDisaggPrefillIncomplete
        expr: sgl_disagg_bootstrap_instances{state="partial"} > 0
        # A server that was stopped on purpose stays listed for 10 minutes.
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A prefill server has missing or stale ranks. Run sgl-disagg status."

      - alert: SglDisaggTransfersFailing
        # Aborted and rejected requests are the client's doing.
        expr: |
          sum by (instance, role) (rate(sgl_disagg_failures_total{cause!~"aborted|rejected"}[5m]))
          / (
            sum by (instance, role) (rate(sgl_disagg_failures_total{cause!~"aborted|rejected"}[5m]))
            + sum by (instance, role) (rate(sgl_disagg_transfer_seconds_count[5m]))
          ) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of the transfers fail on {{ $labels.role }} {{ $labels.instance }}."

      - alert: SglDisaggPeerFailing
        expr: |
          sum by (instance, peer) (rate(sgl_disagg_peer_transfers_total{outcome="failed"}[5m]))
          / sum by (instance, peer) (rate(sgl_disagg_peer_transfers_total{outcome!="cancelled"}[5m]))
          > 0.1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Over 10% of the transfers between {{ $labels.instance }} and {{ $labels.peer }} fail."

      - alert: SglDisaggPeerSlow
        expr: |
          sum by (instance, peer) (rate(sgl_disagg_peer_transfers_total{outcome="slow"}[5m]))
          / sum by (instance, peer) (rate(sgl_disagg_peer_transfers_total{outcome=~"ok|slow"}[5m]))
          > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 10% of the transfers between {{ $labels.instance }} and {{ $labels.peer }} are slow."

      - alert: SglDisaggLinkSlow
        # The speed of a link that is nearly idle says little.
        expr: |
          sum by (instance, rank, peer) (rate(sgl_disagg_peer_bytes_total[5m]))
          / (sum by (instance, rank, peer) (rate(sgl_disagg_peer_busy_seconds_total[5m])) > 0.001)
          < scalar(quantile(
            0.5,
            sum by (instance, rank, peer) (rate(sgl_disagg_peer_bytes_total[5m]))
            / (sum by (instance, rank, peer) (rate(sgl_disagg_peer_busy_seconds_total[5m])) > 0.001)
          )) / 3
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} {{ $labels.rank }} writes to {{ $labels.peer }} at under a third of the usual speed. Run sgl-disagg doctor --links."

      - alert: SglDisaggSidesDiffer
        expr: sum by (instance, role) (increase(sgl_disagg_failures_total{cause="mismatch"}[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot pair with a peer. Its log says what differs."

      - alert: SglDisaggCorruptChunks
        expr: sum by (instance) (increase(sgl_disagg_retries_total{cause="checksum"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "Chunks reach {{ $labels.instance }} damaged. Check its NICs, links and memory."

      - alert: SglDisaggWritesRetried
        expr: sum by (instance) (rate(sgl_disagg_retries_total{cause="write_failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Writes to {{ $labels.instance }} keep failing. Check the network."

      - alert: SglDisaggDecodeUnhealthy
        expr: min by (instance) (sgl_disagg_healthy) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} withholds too much memory, or cannot write to any decode. Its log says which."

      - alert: SglDisaggMemoryWithheld
        expr: max by (instance) (sgl_disagg_tokens_withheld + sgl_disagg_slots_withheld) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} withholds memory for a prefill that is frozen or cut off."

      - alert: SglDisaggStagingFull
        expr: max by (instance, role) (avg_over_time(sgl_disagg_slots_in_use[5m]) / (sgl_disagg_slots > 0)) > 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Transfers wait for staging slots on {{ $labels.role }} {{ $labels.instance }}."

      - alert: SglDisaggRetractionStoreFull
        expr: |
          max by (instance) (
            sgl_disagg_retraction_store_bytes / sgl_disagg_retraction_store_capacity_bytes
          ) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} needs more KV cache or SGL_DISAGG_RETRACTION_STORE_MB."

      - alert: SglDisaggRetractionsRefused
        expr: sum by (instance) (increase(sgl_disagg_retractions_total{outcome="refused"}[5m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops requests that it can neither store nor recompute."
