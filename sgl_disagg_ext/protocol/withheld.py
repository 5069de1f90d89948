"""Slots and pages that a write may still reach. Only evidence releases them, never a timer.

Two things must be shown: that the sender will send no more (it says so, or its process is gone),
and then that nothing it sent is still in a socket's buffer, which the caller's fence shows.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.protocol.incoming import Arrival, PrefillLink
from sgl_disagg_ext.protocol.slots import SlotPool


@dataclass(eq=False)
class Hold:
    link: PrefillLink
    arrivals: list[Arrival]
    sender_drained: bool = False


class Withheld:
    def __init__(self, slots: SlotPool, start_fence: Callable[[Hold], None]) -> None:
        self.holds: dict[Hold, None] = {}
        self._slots = slots
        self._start_fence = start_fence
        self._slots_by_epoch: Counter[str] = Counter()

    def add(self, link: PrefillLink, arrivals: list[Arrival]) -> None:
        if arrivals:
            self._keep(Hold(link, arrivals))

    def add_drained(self, link: PrefillLink, arrival: Arrival) -> None:
        hold = Hold(link, [arrival], sender_drained=True)
        self._keep(hold)
        self._start_fence(hold)

    def awaiting_sender(self) -> list[Hold]:
        return [hold for hold in self.holds if not hold.sender_drained]

    def sender_drained(self, epoch: str, link_id: str | None = None) -> None:
        """The process `epoch` has finished with one link or, without `link_id`, has exited."""
        for hold in self.awaiting_sender():
            if hold.link.epoch == epoch and link_id in (None, hold.link.id):
                hold.sender_drained = True
                self._start_fence(hold)

    def release(self, hold: Hold) -> None:
        del self.holds[hold]
        for arrival in hold.arrivals:
            if arrival.slot is None:
                arrival.leg.incoming.writers -= 1
            else:
                self._slots.give_back(arrival.slot, arrival.slots)
                self._slots_by_epoch -= Counter({hold.link.epoch: arrival.slots})

    def starves(self, link: PrefillLink) -> bool:
        """No slot is left for `link`. Past half of them, the rest are kept for other senders."""
        count = self._slots.count
        return self.slots == count or self._slots_by_epoch[link.epoch] > count // 2

    @property
    def slots(self) -> int:
        return self._slots_by_epoch.total()

    @property
    def rows(self) -> int:
        """The KV rows of the requests whose pages are withheld."""
        rooms = {a.leg.incoming for hold in self.holds for a in hold.arrivals if a.slot is None}
        return sum(len(incoming.rows[KV].rows) for incoming in rooms)

    def _keep(self, hold: Hold) -> None:
        self.holds[hold] = None
        slots = sum(arrival.slots for arrival in hold.arrivals if arrival.slot is not None)
        self._slots_by_epoch += Counter({hold.link.epoch: slots})
