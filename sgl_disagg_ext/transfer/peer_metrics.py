"""The metrics that name a peer server, with a bounded number of names."""

from collections.abc import Callable
from typing import Any

MAX_PEERS = 128
# A request may name any address as its prefill, so those that never answered get few of the names.
MAX_STRANGERS = 16
OTHER, UNKNOWN = "other", "unknown"
OUTCOMES = ("ok", "slow", "failed", "cancelled")
_LONGEST_LABEL = 128


class PeerMetrics:
    """`counter(name, text, *labels)` makes a family whose first labels are the role and rank."""

    def __init__(self, role: str, rank: str, counter: Callable[..., Any]) -> None:
        self._own = role, rank
        text = "Ended transfers, by peer server and outcome."
        self._transfers = counter("peer_transfers", text, "peer", "outcome")
        text = "Time that those requests spent in the transfer itself."
        self._sums = {"seconds": counter("peer_transfer_seconds", text, "peer")}
        if role == "prefill":
            self._sums["bytes"] = counter("peer_bytes", "Bytes written to a peer server.", "peer")
            text = "Time during which a link to a peer server had a write under way."
            self._sums["busy"] = counter("peer_busy_seconds", text, "peer")
        self._series: dict[str, dict[str, Any]] = {}
        self._strangers: set[str] = set()
        self._add(OTHER)

    def carried(self, peer: str, size: int, seconds: float) -> None:
        series = self._series[self._label(peer, met=True)]
        series["bytes"].inc(size)
        series["busy"].inc(seconds)

    def ended(self, peer: str, met: bool, outcome: str, seconds: float) -> str:
        """Returns the label under which the request was counted."""
        label = self._label(peer or UNKNOWN, met)
        self._series[label][outcome].inc()
        self._series[label]["seconds"].inc(seconds)
        return label

    def _label(self, peer: str, met: bool) -> str:
        label = peer.encode(errors="replace")[:_LONGEST_LABEL].decode(errors="ignore")
        if label not in self._series:
            if len(self._series) > MAX_PEERS or (not met and len(self._strangers) >= MAX_STRANGERS):
                return OTHER
            self._add(label)
            self._strangers.add(label)
        if met:
            self._strangers.discard(label)
        return label

    def _add(self, label: str) -> None:
        """All of a peer's series begin together, so that a rate sees its first failure."""
        own = *self._own, label
        counts = {outcome: self._transfers.labels(*own, outcome) for outcome in OUTCOMES}
        self._series[label] = counts | {name: x.labels(*own) for name, x in self._sums.items()}
