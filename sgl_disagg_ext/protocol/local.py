"""What a sender or a receiver knows of its own rank.

A rank that has both gives each its own staging. With a shared one, two ranks could fill theirs with
grants to each other, and have no slot left in which to gather.
"""

from dataclasses import dataclass
from typing import TypeVar

from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Staging
from sgl_disagg_ext.protocol.observer import Observer
from sgl_disagg_ext.protocol.slots import Slots

T = TypeVar("T")


@dataclass(eq=False)
class Local:
    shard: Shard
    pools: AddressMap
    staging: Staging
    limits: Limits
    observer: Observer
    epoch: str
    # What errors call the two ends.
    sender: str = "prefill"
    receiver: str = "decode"
    # The caller sets the time before it feeds in an event.
    now: float = 0.0

    def __post_init__(self) -> None:
        self.slots = Slots(self.staging.slots, self.staging.slot_bytes)

    def prefill_first(self, of_sender: T, of_receiver: T) -> tuple[T, T]:
        return (of_sender, of_receiver) if self.sender == "prefill" else (of_receiver, of_sender)
