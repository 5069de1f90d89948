"""Equal staging slots, shared fairly among servers and then among their ranks.

A chunk takes a run of neighbouring slots. When no run is long enough the chunk is split, and any
piece fits one slot. So fragmentation can make chunks smaller, but can never stop them.
"""

from collections import Counter

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT
from sgl_disagg_ext.layout.rows import ceil_div

_FREE, _TAKEN = b"\0", b"\1"
# With three, one chunk can be gathered and another scattered while a third is on the wire.
_CHUNKS_PER_SERVER = 3


class SlotPool:
    def __init__(self, count: int) -> None:
        self.count = count
        self._states = bytearray(_FREE * count)
        self._owners = [""] * count
        # By server, withheld slots included.
        self.held: Counter[str] = Counter()

    @property
    def in_use(self) -> int:
        return self._states.count(_TAKEN)

    @property
    def free(self) -> int:
        return self._states.count(_FREE)

    def share(self, peers: int) -> int:
        """Chunks that each of `peers` may have in flight. One share is kept for a newcomer."""
        return max(1, min(CHUNKS_IN_FLIGHT, self.count // (peers + 1)))

    def allowance(self, peers: int, siblings: int) -> int:
        """Slots that each of `peers` may hold. The `siblings` of one server get half in all."""
        return max(self.share(peers), self.count // max(peers + 1, 2 * siblings))

    def left_for(self, server: str) -> int:
        """A server may hold half of the slots, but no more than twice what it leaves free.

        So however many servers freeze with their share, some slots remain for the next one.
        """
        held = self.held[server]
        return max(0, min(self.count // 2 - held, (2 * self.free - held) // 3))

    def chunk_slots(self, siblings: int) -> int:
        """Slots that one chunk should take, between this rank and one of `siblings` ranks."""
        return max(1, self.allowance(1, siblings) // ceil_div(_CHUNKS_PER_SERVER, siblings))

    def take_run(self, wanted: int, server: str = "") -> range:
        """Up to `wanted` neighbouring slots. Low ones go first, being likelier to be cached."""
        for length in range(wanted, 0, -1):
            if (first := self._states.find(_FREE * length)) >= 0:
                self._states[first : first + length] = _TAKEN * length
                self._owners[first : first + length] = [server] * length
                self.held[server] += length
                return range(first, first + length)
        raise IndexError("no slot is free")

    def give_back(self, slot: int, count: int = 1) -> None:
        if self._states[slot : slot + count] != _TAKEN * count:
            raise KeyError(slot)
        self._states[slot : slot + count] = _FREE * count
        self.held -= Counter(self._owners[slot : slot + count])
