"""What the protocol tells metrics and logs."""

from sgl_disagg_ext.protocol.failures import Failure
from sgl_disagg_ext.protocol.states import Room


class Observer:
    def moved(self, direct: bool, size: int) -> None:
        """A chunk of `size` bytes has been written, or has landed."""

    def carried(self, peer: str, size: int, seconds: float) -> None:
        """A link to the server `peer` has been busy for `seconds`, and has written `size` bytes."""

    def worked(self, stage: str, seconds: float) -> None:
        """A chunk has spent that long in a kernel or on the wire. Any thread may call this."""

    def withdrew(self) -> None:
        """What was offered ahead of a forward pass's end has to be sent again."""

    def retried(self, why: Failure) -> None:
        """A chunk is being sent again."""

    def ended(self, room: Room) -> None:
        """A request has succeeded or failed."""
