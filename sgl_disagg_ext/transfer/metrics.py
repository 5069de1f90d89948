"""Prometheus metrics. They reach SGLang's /metrics through its multiprocess directory."""

import logging
from functools import partial
from typing import Any, get_args

from sgl_disagg_ext.protocol.failures import Cause, Failure
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.timeline import path_name
from sgl_disagg_ext.transfer.peer_metrics import PeerMetrics

logger = logging.getLogger(__name__)

STAGES = {"prefill": ("gather", "wire"), "decode": ("scatter",)}
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)

COUNTERS = {
    "bytes": ("KV and state bytes moved.", ("path",)),
    "chunks": ("Chunks moved.", ("path",)),
    "stage_seconds": ("Time that chunks spent in a stage.", ("stage",)),
    "retries": ("Chunks sent again.", ("cause",)),
    "failures": ("Requests whose transfer failed.", ("cause",)),
    "retractions": ("Retracted requests, by what became of their state.", ("outcome",)),
    "prompt_tokens": ("Prompts' tokens, by where prefill got their KV from.", ("source",)),
    "pulls": ("Requests of which decode held more than prefill, by the result.", ("outcome",)),
}
GAUGES = {
    "rooms": "Requests in the backend.",
    "peers": "Connected ranks of the other side.",
    "slots": "Staging slots.",
    "slots_in_use": "Staging slots that are taken, withheld ones included.",
    "slots_withheld": "Staging slots that a late write may still reach.",
    "tokens_withheld": "KV tokens whose pages a late write may still reach.",
    "mapped_bytes": "Bytes of decode's memory that the mapped wire keeps mapped.",
    "healthy": "0 while the rank cannot serve.",
    "retraction_store_bytes": "Bytes in the retraction store.",
    "retraction_store_capacity_bytes": "The retraction store's budget.",
    "pull_peers": "Ranks of the other side that are connected for pulls.",
    "pull_slots_in_use": "Staging slots that pulls have taken, withheld ones included.",
    "pull_tokens_held": "Tokens that pulls keep locked in decode's cache, or fill on prefill.",
}
# These are exported as zeros from the start, so that rates and alerts see the first event.
_KNOWN_LABELS = {
    "bytes": ("packed", "direct"),
    "chunks": ("packed", "direct"),
    "retries": ("write_failed", "checksum"),
    "failures": get_args(Cause),
    "retractions": ("offloaded", "recomputed", "refused"),
    "prompt_tokens": ("computed", "cached", "pulled"),
    "pulls": ("pulled", "not_faster", "no_room", "no_link", "failed"),
}


class Metrics(Observer):
    def __init__(self, role: str, rank: str, transport: str) -> None:
        # Importing this fixes its storage mode, so it must wait until SGLang has chosen one.
        import prometheus_client as prometheus

        self.registry = prometheus.CollectorRegistry()

        def metric(kind: Any, name: str, text: str, *labels: str, **options: Any) -> Any:
            names = ("role", "rank", *labels)
            family = kind(f"sgl_disagg_{name}", text, names, registry=self.registry, **options)
            return family if labels else family.labels(role, rank)

        known = _KNOWN_LABELS | {"stage_seconds": STAGES[role]}
        self._counters: dict[tuple[str, str], Any] = {}
        for name, (text, labels) in COUNTERS.items():
            family = metric(prometheus.Counter, name, text, *labels)
            self._counters |= {(name, v): family.labels(role, rank, v) for v in known[name]}
        self._gauges = {
            name: metric(prometheus.Gauge, name, text, multiprocess_mode="livesum")
            for name, text in GAUGES.items()
        }
        text = "Always 1. Its label names the rank's transport."
        family = metric(
            prometheus.Gauge, "transport", text, "transport", multiprocess_mode="livesum"
        )
        family.labels(role, rank, transport).set(1)
        text = "From a request's first chunk to its last byte in place."
        self._seconds = metric(prometheus.Histogram, "transfer_seconds", text, buckets=_SECONDS)
        text = "Bytes of the requests that sgl_disagg_transfer_seconds has timed."
        self._timed_bytes = metric(prometheus.Counter, "transfer_bytes", text)
        text = "Bytes handed to the wire before their forward pass had ended."
        self.early_bytes = metric(prometheus.Counter, "early_bytes", text)
        text = "Requests whose early bytes had to be sent again, because their pages had changed."
        self._withdrawals = metric(prometheus.Counter, "early_withdrawals", text)
        text = "From a pull's request to its last byte in place, if it succeeded."
        self.pull_seconds = metric(prometheus.Histogram, "pull_seconds", text, buckets=_SECONDS)
        self.pull_bytes = metric(prometheus.Counter, "pull_bytes", "Bytes that pulls have moved.")
        self.peers = PeerMetrics(role, rank, partial(metric, prometheus.Counter))

    def count(self, name: str, label: str, amount: float = 1) -> None:
        self._counters[name, label].inc(amount)

    def set(self, **values: float) -> None:
        for name, value in values.items():
            self._gauges[name].set(value)

    def moved(self, direct: bool, size: int) -> None:
        path = path_name(direct)
        self.count("bytes", path, size)
        self.count("chunks", path)

    def withdrew(self) -> None:
        self._withdrawals.inc()

    def retried(self, why: Failure) -> None:
        logger.warning("Asking %s for a chunk again: %s", why.peer, why.detail)
        self.count("retries", why.cause)

    def ended(self, room: Room) -> None:
        if room.failure is not None:
            self.count("failures", room.failure.cause)
        elif room.seconds is not None:
            self._seconds.observe(room.seconds)
            self._timed_bytes.inc(room.bytes)
