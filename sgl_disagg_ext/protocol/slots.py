"""Shares a rank's staging among its links. Senders and receivers both take their slots here.

A chunk takes a run of neighbouring slots. When no run is long enough the chunk is split, and any
piece fits one slot. So fragmentation can make chunks smaller, but can never stop them.

A server gets a share of the slots, each of its DP ranks a share of that, and each link a share too.
So whichever of them hangs, the others keep their pace.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.rows import ceil_div

_FREE, _TAKEN = b"\0", b"\1"
# With three, one chunk can be gathered and another scattered while a third is on the wire.
_CHUNKS_PER_SERVER = 3


class DpRank(NamedTuple):
    server: str
    number: int = 0
    of: int = 1


@dataclass(eq=False)
class Holder:
    """One link. `siblings` counts the links that each of its requests has to its DP rank."""

    dp_rank: DpRank
    siblings: int
    # It is called when slots may have become free for a holder that was refused.
    wake: Callable[[], None] = lambda: None


@dataclass(eq=False)
class Run:
    holder: Holder
    start: int
    count: int
    # A moving run will soon come back. An early one waits for the model, and a withheld one for
    # evidence.
    kind: str


MOVING, EARLY, WITHHELD = "moving", "early", "withheld"


class Slots:
    def __init__(self, count: int, slot_bytes: int) -> None:
        self.count, self.slot_bytes, self.free = count, slot_bytes, count
        self._states = bytearray(_FREE * count)
        self._by_server: Counter[str] = Counter()
        # By a holder, a DP rank, a server or None for all; and by a kind or None for all.
        self._held: Counter[tuple[object, str | None]] = Counter()
        self._refused: OrderedDict[DpRank, dict[Holder, None]] = OrderedDict()

    @property
    def in_use(self) -> int:
        return self.count - self.free

    @property
    def withheld(self) -> int:
        return self._held[None, WITHHELD]

    def chunk_bytes(self, siblings: int) -> int:
        """What one chunk should take, between this rank and one of `siblings` ranks."""
        slots = self._allowance(1, siblings) // ceil_div(_CHUNKS_PER_SERVER, siblings)
        return max(1, slots) * self.slot_bytes

    def take(self, holder: Holder, size: int) -> Run | None:
        """A run for up to `size` bytes. After None, the holder is woken when it may try again."""
        wanted, left = ceil_div(size, self.slot_bytes), self._left(holder)
        if self._held[holder, MOVING]:
            # Its slots will soon come back, which is better than a sliver of a chunk.
            left = left if left >= wanted else 0
        elif not left and self._must_not_stop(holder.dp_rank):
            left = 1
        if not left or self.starves(holder):
            self._refused.setdefault(holder.dp_rank, {})[holder] = None
            return None
        run = self._take(holder, min(wanted, left), MOVING)
        self._wake_next()
        return run

    def early_bytes(self, holder: Holder) -> int:
        """Early runs get a quarter of all slots, and leave a third of their link's to others."""
        in_all = (self.count + 1) // 4 - self._held[None, EARLY]
        own = self._own_allowance(holder) * 2 // 3 - self._held[holder, None]
        left = 0 if self.starves(holder) else min(in_all, own, self._left(holder))
        return max(0, left) * self.slot_bytes

    def take_early(self, holder: Holder, size: int) -> Run:
        """`size` must be within `early_bytes`."""
        return self._take(holder, ceil_div(size, self.slot_bytes), EARLY)

    def withhold(self, run: Run) -> None:
        self._count(run, -1)
        run.kind = WITHHELD
        self._count(run, 1)
        self._wake(run.holder.dp_rank)

    def give_back(self, run: Run) -> None:
        where = slice(run.start, run.start + run.count)
        if self._states[where] != _TAKEN * run.count:
            raise KeyError(run.start)
        self._states[where] = _FREE * run.count
        self._count(run, -1)
        self._wake_next()
        self._wake(run.holder.dp_rank)

    def wake_all(self) -> None:
        for dp_rank in list(self._refused):
            self._wake(dp_rank)

    def starves(self, holder: Holder) -> bool:
        """A DP rank gets no slots once it has more withheld than there are usable ones."""
        usable = self.count - self.withheld
        return not usable or self._held[holder.dp_rank, WITHHELD] > usable

    def _allowance(self, servers: int, siblings: int) -> int:
        """For one link. One share is kept for a newcomer, and `siblings` get half in all."""
        share = self.count // (servers + 1)
        return max(1, min(CHUNKS_IN_FLIGHT, share), min(share, self.count // (2 * siblings)))

    def _own_allowance(self, holder: Holder) -> int:
        servers = len(self._by_server) + (holder.dp_rank.server not in self._by_server)
        return self._allowance(servers, holder.siblings)

    def _left(self, holder: Holder) -> int:
        """A server may hold half of all slots. It, and each DP rank, leave half of what they hold.

        So however many of them freeze with their share, some slots remain for the next one.
        """
        dp_rank, held = holder.dp_rank, self._by_server[holder.dp_rank.server]
        left = min(self.count // 2 - held, (2 * self.free - held) // 3)
        if dp_rank.of > 1:
            left = (2 * left - self._held[dp_rank, None]) // 3
        return max(0, min(left, self._own_allowance(holder) - self._held[holder, None]))

    def _must_not_stop(self, dp_rank: DpRank) -> bool:
        """One that is over its share still gets one slot at a time, but not the last quarter."""
        kept = self.count // 4 if self._held[dp_rank.server, MOVING] else 0
        return self.free > kept and not self._held[dp_rank, MOVING]

    def _take(self, holder: Holder, wanted: int, kind: str) -> Run:
        """Low slots go first, being likelier to be cached."""
        runs = ((self._states.find(_FREE * count), count) for count in range(wanted, 0, -1))
        start, count = next(run for run in runs if run[0] >= 0)
        self._states[start : start + count] = _TAKEN * count
        self._count(run := Run(holder, start, count, kind), 1)
        return run

    def _count(self, run: Run, sign: int) -> None:
        holder, change = run.holder, sign * run.count
        self.free -= change
        _add(self._by_server, holder.dp_rank.server, change)
        for owner in (holder, holder.dp_rank, holder.dp_rank.server, None):
            _add(self._held, (owner, run.kind), change)
        for owner in (holder, holder.dp_rank):
            _add(self._held, (owner, None), change)

    def _wake_next(self) -> None:
        if self.free and self._refused:
            self._wake(next(iter(self._refused)))

    def _wake(self, dp_rank: DpRank) -> None:
        for holder in self._refused.pop(dp_rank, ()):
            holder.wake()


def _add(counts: Counter[Any], key: object, change: int) -> None:
    if total := counts[key] + change:
        counts[key] = total
    else:
        counts.pop(key)
