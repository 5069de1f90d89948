"""How fast prefill computes and how fast a link pulls, as measured while they serve."""

from collections import deque
from math import log
from statistics import median

# Each estimate is a median, so that one slow first run or one pause does not decide it.
_ENOUGH, _MOST = 3, 5
_KEPT_PULLS = 32
# A much smaller pull shows mostly the fixed cost, so its time is scaled up by at most this.
_LARGEST_FACTOR = 4
# A link that is too slow gets no pulls, and so no new measurements. Its old ones must expire.
FORGET_SECONDS = 60.0


class ComputeSpeed:
    """A small batch takes as long as a larger one. So the most efficient size of batch shows best
    what one token more or less costs.
    """

    def __init__(self) -> None:
        self._by_size: dict[int, deque[float]] = {}

    def note(self, tokens: int, seconds: float) -> None:
        if tokens > 0:
            alike = self._by_size.setdefault(tokens.bit_length(), deque(maxlen=_MOST))
            alike.append(seconds / tokens)

    def seconds_for(self, tokens: int) -> float:
        """It is infinite until a batch has run. Rare sizes count only while all are rare."""
        sizes = self._by_size.values()
        common = [alike for alike in sizes if len(alike) >= _ENOUGH]
        return tokens * min(map(median, common or sizes), default=float("inf"))


class LinkSpeed:
    """A pull has a fixed cost too, so it is judged by the earlier ones that are nearest in size."""

    def __init__(self) -> None:
        self._pulls: deque[tuple[float, int, float]] = deque(maxlen=_KEPT_PULLS)

    def note(self, tokens: int, seconds: float, now: float) -> None:
        self._pulls.append((now, tokens, seconds))

    def seconds_for(self, tokens: int, now: float) -> float:
        """It is zero until there is enough to go by, so that the link gets its chance."""
        recent = [x[1:] for x in reversed(self._pulls) if x[0] > now - FORGET_SECONDS]
        if len(recent) < _ENOUGH:
            return 0.0
        nearest = sorted(recent, key=lambda pull: abs(round(log(pull[0] / tokens, 2))))[:_MOST]
        return median(seconds * min(tokens / size, _LARGEST_FACTOR) for size, seconds in nearest)
