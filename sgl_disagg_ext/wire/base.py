"""All that the backend asks of a wire. `registry.py` lists the wires."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import msgspec

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.incoming import Downlink
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Hello
from sgl_disagg_ext.protocol.withheld import Fence, Hold
from sgl_disagg_ext.wire.costs import Costs

T = TypeVar("T")

# Runs work that blocks. The second argument later gets its result, or its exception.
InBackground = Callable[[Callable[[], Any], Callable[[Any], None]], None]


class Peer(ABC):
    """One link's way to a decode rank. Only `answer` may be called on the transfer thread.

    The other methods block, and need a thread that is bound to the rank's GPU.
    """

    @abstractmethod
    def approach(self) -> bytes:
        """Comes first, and returns the note for decode's `Wire.admit`.

        If a write that was meant for an earlier process could get in with ours, this must wait
        until it has ended, or raise.
        """

    @abstractmethod
    def probe(self, copy: Copy) -> bytes:
        """Make a small test write, and return the first note for decode's fence.

        This comes before any other write. An error says what the operator should check.
        """

    @abstractmethod
    def write(self, copies: Sequence[Copy]) -> bool:
        """Returns when the wire has finished with the copies, and says whether all arrived."""

    @abstractmethod
    def answer(self, question: bytes) -> bytes:
        """Decode's fence has asked this."""

    @abstractmethod
    def close(self) -> None:
        """The link is lost. Give back what the peer holds, as soon as its writes allow."""


class Wire(ABC):
    # Both sides must have the same one.
    transport: str
    costs: Costs
    # Names this rank in logs and errors.
    address: str
    # Whether a write that has ended may still be on its way in CUDA's default stream.
    lands_on_default_stream = False
    # How much of its peers' memory this rank keeps mapped, if the wire knows.
    mapped_bytes = 0

    @abstractmethod
    def register(self, regions: Sequence[Region], writable: bool) -> None:
        """Raises ConfigError if the wire cannot read them or, with `writable`, let peers write."""

    @abstractmethod
    def metadata(self, link: str) -> bytes:
        """What the link's peer needs in order to write to the registered regions."""

    @abstractmethod
    def connect(self, hello: Hello, limits: Limits, origin: str) -> Peer:
        """This does not block. Raises ProtocolError if `hello.wire` is not such metadata.

        `origin` is the address from which the rank's control connection came.
        """

    @abstractmethod
    def admit(self, link: str, note: bytes) -> None:
        """Let in the rank whose `Peer.approach` gave `note`. Nobody else may reach the memory."""

    @abstractmethod
    def dismiss(self, link: str) -> None:
        """The link has ended, whether it was admitted or not."""

    @abstractmethod
    def fence(self, in_background: InBackground) -> Fence:
        """Decode's evidence that a failed or unanswered write can no longer land."""

    @abstractmethod
    def close(self) -> None:
        """Stop the wire's own threads. A write that is still waiting may raise."""


class SendersWord(Fence):
    """The fence of a wire whose writes are copies that the sender's own processors make.

    Such a sender reports a write, even a failed one, only after waiting for that copy. Nothing is
    in a network after that, or after the sender has exited.
    """

    def __init__(self) -> None:
        self._drained: list[Hold] = []

    def start(self, hold: Hold) -> None:
        self._drained.append(hold)

    def passed(self) -> list[Hold]:
        drained, self._drained = self._drained, []
        return drained

    def question(self) -> None:
        return None

    def hear(self, link: Downlink, note: bytes) -> None:
        pass


def read_from_peer(encoded: bytes, kind: type[T]) -> T:
    try:
        return msgspec.msgpack.decode(encoded, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"malformed message from the peer's wire: {error}") from None
