"""What prefill's and decode's state machines share: memory, a clock, and messages to send."""

from collections.abc import Callable
from typing import Generic, TypeVar

from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.protocol.channel import Channel
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Message, Staging
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.slots import SlotPool
from sgl_disagg_ext.protocol.states import Failure, lost_peer
from sgl_disagg_ext.protocol.transitions import Stateful


class Link(Stateful):
    channel: Channel

    @property
    def is_open(self) -> bool:
        return self.state == "open"

    @property
    def closed(self) -> bool:
        return not self.table[self.state]


L = TypeVar("L", bound=Link)


class Machine(Generic[L]):
    def __init__(
        self, shard: Shard, pools: AddressMap, staging: Staging, limits: Limits, observer: Observer
    ) -> None:
        self.shard, self.pools, self.staging = shard, pools, staging
        self.limits, self.observer = limits, observer
        self.slots = SlotPool(staging.slots)
        # The caller sets the time before it feeds in an event.
        self.now = 0.0
        self.unsent: dict[L, None] = {}

    def send(self, link: L, message: Message) -> None:
        if not link.closed:
            link.channel.put(message)
            self.unsent[link] = None

    def send_unsent(
        self, transmit: Callable[[L, bytes], bool], drop: Callable[[L, Failure], None]
    ) -> None:
        while self.unsent:
            link, _ = self.unsent.popitem()
            if not all(transmit(link, frame) for frame in link.channel.seal()):
                drop(link, lost_peer(self.limits.peer_timeout))
