# The alert rules know the targets by these two job names.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: servers
spec:
  # Every pod, since each node reports only its own ranks.
  selector:
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      relabelings:
        - {targetLabel: job, replacement: sgl-disagg}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: bootstrap
spec:
  selector:
    matchLabels: {app.kubernetes.io/component: bootstrap}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: sgl-disagg, key: token}
      relabelings:
        - {targetLabel: job, replacement: sgl-disagg-bootstrap}
