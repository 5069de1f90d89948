"""Slots and pages that a write may still reach. Only evidence releases them, never a timer.

Two things must be shown: that the sender will send no more (it says so, or its process is gone),
and then that nothing it sent is still on its way, which the wire's `Fence` decides.
"""

from abc import ABC, abstractmethod
from collections.abc import Set
from dataclasses import dataclass

from sgl_disagg_ext.layout.geometry import KV
from sgl_disagg_ext.protocol.incoming import Downlink, Incoming, IssuedGrant
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.states import GrantState

_NEARLY_ALL = 0.9


@dataclass(eq=False)
class Hold:
    """Grants of one link that are withheld together."""

    link: Downlink
    grants: list[IssuedGrant]
    sender_exited: bool = False

    @property
    def awaits_sender(self) -> bool:
        return self.grants[0].state is GrantState.WITHHELD

    def become(self, state: GrantState) -> None:
        for grant in self.grants:
            grant.become(state)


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
    def hear(self, link: Downlink, note: bytes) -> None:
        """A sender's wire has opened the link with `note`, or has answered a question."""


class Withheld:
    def __init__(self, local: Local, fence: Fence) -> None:
        self.local, self.fence = local, fence
        self.holds: dict[Hold, None] = {}
        # Those whose pages are withheld, and the sum of their rows. SGLang keeps all their memory.
        self.requests: set[Incoming] = set()
        self.rows = 0

    def add(self, link: Downlink, grants: list[IssuedGrant]) -> Hold:
        self.holds[hold := Hold(link, grants)] = None
        hold.become(GrantState.WITHHELD)
        for grant in grants:
            if grant.run is not None:
                self.local.slots.withhold(grant.run)
            elif (incoming := grant.download.incoming) not in self.requests:
                self.requests.add(incoming)
                self.rows += len(incoming.rows[KV].rows)
        return hold

    def start_fence(self, hold: Hold) -> None:
        """The sender will write no more for this hold."""
        hold.become(GrantState.FENCING)
        self.fence.start(hold)

    def sender_drained(self, epoch: str, link_id: str | None = None) -> None:
        """The process `epoch` has finished with one link or, without `link_id`, has exited."""
        for hold in [hold for hold in self.holds if hold.link.epoch == epoch]:
            hold.sender_exited |= link_id is None
            if hold.awaits_sender and link_id in (None, hold.link.id):
                self.start_fence(hold)

    def release(self, hold: Hold) -> None:
        del self.holds[hold]
        hold.become(GrantState.RELEASED)
        for grant in hold.grants:
            incoming = grant.download.incoming
            incoming.writers.discard(grant)
            if grant.run is not None:
                self.local.slots.give_back(grant.run)
            elif incoming in self.requests and not any(map(_is_withheld, incoming.writers)):
                self.requests.remove(incoming)
                self.rows -= len(incoming.rows[KV].rows)

    @property
    def tokens(self) -> int:
        return self.rows * self.local.shard.layout.streams[0].row_tokens

    @property
    def is_over_limit(self) -> bool:
        return self.rows > self.local.limits.withhold_limit * self.local.pools.capacity[KV]

    def leaves_no_room_for(self, incoming: Incoming) -> bool:
        """SGLang keeps a request waiting for memory, and cannot know that this is withheld."""
        rows = (incoming.length or 0) / self.local.shard.layout.streams[0].row_tokens
        is_too_long = self.rows > 0 and rows > self.local.pools.capacity[KV] - self.rows
        return is_too_long or len(self.requests) >= self.local.limits.most_requests

    def unhealthy_reason(self, linked_servers: Set[str] = frozenset()) -> str | None:
        """A rank is healthy while it can serve another sender."""
        slots = self.local.slots
        exhausted = (
            0 < slots.count == slots.withheld
            or len(self.requests) >= self.local.limits.most_requests
            or self.rows > _NEARLY_ALL * self.local.pools.capacity[KV]
        )
        strained = self.is_over_limit or slots.withheld > slots.count // 2
        serves_others = linked_servers - {hold.link.peer.server for hold in self.holds}
        return self.describe() if exhausted or (strained and not serves_others) else None

    def describe(self) -> str:
        senders = ", ".join(sorted({hold.link.name for hold in self.holds}))
        return (
            f"{self.tokens} KV tokens, the request and Mamba slots of {len(self.requests)} "
            f"requests, and {self.local.slots.withheld} staging slots are withheld because "
            f"{senders} may still write to them. Resume or kill it, or restart this server."
        )


def _is_withheld(writer: object) -> bool:
    return getattr(writer, "state", None) in (GrantState.WITHHELD, GrantState.FENCING)
