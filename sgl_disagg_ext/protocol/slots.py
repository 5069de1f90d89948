"""Equal staging slots, shared fairly among peers. Equal sizes cannot fragment or wedge."""

from sgl_disagg_ext.layout.chunks import CHUNKS_IN_FLIGHT


class SlotPool:
    def __init__(self, count: int) -> None:
        self.count = count
        # Last in, first out: the slot that was just used is still in the cache.
        self._free = list(reversed(range(count)))
        self._taken: set[int] = set()

    @property
    def in_use(self) -> int:
        return len(self._taken)

    @property
    def free(self) -> int:
        return len(self._free)

    def share(self, peers: int) -> int:
        """Chunks that each of `peers` may have in flight. One share is kept for a newcomer."""
        return max(1, min(CHUNKS_IN_FLIGHT, self.count // (peers + 1)))

    def take(self) -> int:
        slot = self._free.pop()
        self._taken.add(slot)
        return slot

    def give_back(self, slot: int) -> None:
        self._taken.remove(slot)
        self._free.append(slot)
