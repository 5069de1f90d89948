"""Slots and pages that a write may still reach. Only evidence releases them, never a timer.

Two things must be shown: that the sender will send no more (it says so, or its process is gone),
and then that nothing it sent is still on its way, which the wire's `Fence` decides.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.protocol.incoming import Arrival, Incoming, PrefillLink
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.transitions import HOLD, Stateful


@dataclass(eq=False)
class Hold(Stateful, table=HOLD):
    link: PrefillLink
    arrivals: list[Arrival]
    sender_exited: bool = False

    def __post_init__(self) -> None:
        self.slots = sum(arrival.slots for arrival in self.arrivals if arrival.slot is not None)


class Fence(ABC):
    """A wire's evidence that nothing from a drained sender can still land. No method may block."""

    @abstractmethod
    def start(self, hold: Hold) -> None:
        """The hold's sender has no write left for it, or has exited."""

    @abstractmethod
    def passed(self) -> list[Hold]:
        """Take the holds that nothing can reach any more."""

    @abstractmethod
    def question(self) -> bytes | None:
        """What to ask the wires of all the linked senders, if anything."""

    @abstractmethod
    def hear(self, link: PrefillLink, note: bytes) -> None:
        """A sender's wire has opened the link with `note`, or has answered a question."""


class Withheld:
    def __init__(self, slots: SlotPool, start_fence: Callable[[Hold], None]) -> None:
        self.holds: dict[Hold, None] = {}
        self._slots = slots
        self._start_fence = start_fence

    def add(self, link: PrefillLink, arrivals: list[Arrival]) -> None:
        if arrivals:
            self._keep(Hold(link, arrivals))

    def add_drained(self, link: PrefillLink, arrival: Arrival) -> None:
        """For a grant that was answered "failed", and so gets no more from its sender."""
        self._fence(self._keep(Hold(link, [arrival])))

    def awaiting_sender(self) -> list[Hold]:
        return [hold for hold in self.holds if hold.state == "awaiting_sender"]

    def sender_drained(self, epoch: str, link_id: str | None = None) -> None:
        """The process `epoch` has finished with one link or, without `link_id`, has exited."""
        for hold in [hold for hold in self.holds if hold.link.epoch == epoch]:
            hold.sender_exited |= link_id is None
            if hold.state == "awaiting_sender" and link_id in (None, hold.link.id):
                self._fence(hold)

    def release(self, hold: Hold) -> None:
        del self.holds[hold]
        for arrival in hold.arrivals:
            arrival.on("release")
            if arrival.slot is None:
                arrival.member.incoming.forget_writers(arrival)
            else:
                self._slots.give_back(arrival.slot, arrival.slots)

    def starves(self, link: PrefillLink) -> bool:
        """`link` gets no slots once its server has more withheld than there are usable ones."""
        own = sum(hold.slots for hold in self.holds if hold.link.server == link.server)
        usable = self._slots.count - self.slots
        return not usable or own > usable

    @property
    def slots(self) -> int:
        return sum(hold.slots for hold in self.holds)

    @property
    def requests(self) -> set[Incoming]:
        """Those whose pages are withheld. SGLang keeps their other memory too."""
        return {a.member.incoming for hold in self.holds for a in hold.arrivals if a.slot is None}

    @property
    def rows(self) -> int:
        return sum(len(incoming.rows[KV].rows) for incoming in self.requests)

    def _keep(self, hold: Hold) -> Hold:
        """The only place where a grant is withheld."""
        self.holds[hold] = None
        for arrival in hold.arrivals:
            arrival.on("withhold")
        return hold

    def _fence(self, hold: Hold) -> None:
        hold.on("sender_drained")
        self._start_fence(hold)
