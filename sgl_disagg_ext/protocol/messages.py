"""Every control message. docs/protocol.md shows their order."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.chunks import MAX_DESCRIPTORS, Chunk
from sgl_disagg_ext.layout.geometry import Name, Shard
from sgl_disagg_ext.layout.plan import MAX_PIECE_BYTES
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.protocol.states import MAX_DETAIL, Failure

MAX_TOKENS = 1 << 25
MAX_RUNS = 1 << 16

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Text = Annotated[str, Meta(max_length=MAX_DETAIL)]
Token = Annotated[str, Meta(max_length=512)]
Facts = Annotated[dict[Name, Text], Meta(max_length=2048)]
Outcome = Literal["done", "failed", "skipped"]
# The sender's ends of its TCP data connections to one decode rank, as `host:port`.
Connections = Annotated[tuple[Name, ...], Meta(max_length=1024)]
# On RDMA, Mooncake's names for a rank's adapters.
Adapters = Annotated[tuple[Name, ...], Meta(max_length=64)]


class Message(Struct, tag=True, frozen=True):
    pass


class Staging(Struct, frozen=True):
    """Equal slots from the start of `region`, then a few spare bytes for the greeting write."""

    region: Region
    slot_bytes: Annotated[int, Meta(ge=MAX_PIECE_BYTES, le=1 << 30)]
    slots: Annotated[int, Meta(ge=1, le=1 << 16)]

    def __post_init__(self) -> None:
        if self.slots * self.slot_bytes + SPARE_BYTES > self.region.size:
            raise ValueError("the staging slots do not fit their region")

    def address(self, slot: int) -> int:
        return self.region.address + slot * self.slot_bytes

    @property
    def spare(self) -> int:
        return self.address(self.slots)


SPARE_BYTES = 256


class Hello(Message, frozen=True, kw_only=True):
    """Opens a link. `target` is the epoch of the process that decode means to reach."""

    link: Name
    token: Token
    target: Name
    epoch: Name
    name: Name
    shard: Shard
    regions: Regions
    staging: Staging
    session: Name
    transport: Name
    data_port: Annotated[int, Meta(ge=0, lt=65536)]
    # The transport as Mooncake reports it. Release 0.1.0 has only its guess, `transport`.
    protocol: Name = ""
    # Names its server, whose ranks get one share of prefill's slots between them.
    server: Name = ""
    # Facts of the model. None means that it compares no facts at all.
    facts: Facts | None = None
    adapters: Adapters = ()
    # Where its server takes requests.
    address: Name = ""
    # Whether it understands `Ahead`.
    takes_ahead: bool = False


class Welcome(Message, frozen=True):
    """The defaults of its fields describe release 0.1.0."""

    slot_bytes: Annotated[int, Meta(ge=MAX_PIECE_BYTES, le=1 << 30)]
    checksum: bool
    connections: Connections = ()
    packed_bytes: Count = 0
    descriptors: Annotated[int, Meta(ge=1, le=MAX_RUNS)] = MAX_DESCRIPTORS
    early_grants: bool = False
    compares_facts: bool = False
    adapters: Adapters = ()
    # A request of this many tokens may be offered ahead, which early grants would prevent.
    # Unless it is 0, the pieces of the link's plan are in the order of their layers.
    ahead_tokens: Count = 0


class Refuse(Message, frozen=True):
    """Ends a link. With `replaced`, another process has the address of the one that was meant."""

    failure: Failure
    replaced: bool = False


class Reject(Message, frozen=True):
    """Sent without a link: `side` turned the request down before it had a sender or receiver."""

    token: Token
    room: int
    side: Literal["prefill", "decode"]
    failure: Failure


class Ping(Message, frozen=True):
    pass


class Open(Message, frozen=True):
    """Rooms recur, so from here on a request is named by a generation that decode chose."""

    generation: Count
    room: int


class Request(Message, frozen=True):
    """Decode has pages for the tokens after `prefix`. `facts` say which prompt it means."""

    generation: Count
    prefix: Tokens
    facts: Facts = {}


class Matched(Message, frozen=True):
    """A pipeline stage has the request and has heard from all its partners."""

    generation: Count


class Go(Message, frozen=True):
    """Every pipeline stage has matched."""

    generation: Count


class Span(Struct, frozen=True, array_like=True):
    """Positions that may be read. `breaks`, where prefill's rows jump, is None if of no use."""

    stream: Name
    start: Tokens
    stop: Tokens
    breaks: tuple[Tokens, ...] | None


Spans = Annotated[tuple[Span, ...], Meta(max_length=32)]


class Ahead(Message, frozen=True):
    """During a forward pass: the spans are final in these of prefill's buffers, by stream."""

    generation: Count
    spans: Spans
    buffers: Annotated[dict[Name, tuple[Count, ...]], Meta(max_length=32)]
    # The prompt's length, if this is its last chunk.
    tokens: Tokens | None = None


class Ready(Message, frozen=True):
    """The last one carries the prompt's length and, from one rank, the first token's metadata."""

    generation: Count
    spans: Spans
    tokens: Tokens | None = None
    aux: bytes | None = None
    # Of the weights that computed it.
    facts: Facts = {}
    # If prefill shards its KV: the rank of the group that holds the prompt's first page.
    rotation: Count = 0
    # Withdraws every `Ahead`. These spans of earlier offers have to be sent again.
    redo: Spans | None = None


class Grant(Message, frozen=True):
    """Lets prefill write one chunk, once: from `slot` on, or at `rows`, the first of each run.

    An `early` one comes before the offer. Prefill keeps it until it has computed those positions.
    """

    write: Count
    generation: Count
    chunk: Chunk
    checksum: bool
    slot: Count | None = None
    rows: Annotated[tuple[Count, ...], Meta(max_length=MAX_RUNS)] = ()
    early: bool = False


class Written(Message, frozen=True):
    """Answers every grant. After "failed", bytes may still be on their way."""

    write: Count
    outcome: Outcome
    digests: bytes = b""
    # The time since the first offer. Decode cannot measure it if both come in one frame.
    seconds: Seconds = 0.0
    # How much of that time its writes took.
    write_seconds: Seconds = 0.0


class Done(Message, frozen=True):
    generation: Count


class Fail(Message, frozen=True):
    generation: Count
    failure: Failure


class Flush(Message, frozen=True):
    """Asks to be told when no write that was granted on an earlier link is still running."""

    link: Name


class Flushed(Message, frozen=True):
    link: Name


class ListConnections(Message, frozen=True):
    """Asks a sender for its live data connections. The answer repeats the number `census`."""

    census: Count


class ConnectionList(Message, frozen=True):
    census: Count
    connections: Connections


class Measure(Message, frozen=True):
    """From `doctor`, without a link: time the link to the process `epoch`, or else list them."""

    token: Token
    epoch: Name = ""


class Linked(Struct, frozen=True):
    epoch: Name
    name: Name
    server: Name


class Links(Message, frozen=True):
    links: tuple[Linked, ...]


class Speed(Message, frozen=True):
    """The time of a write of `size` bytes, and that of a tiny one."""

    size: Count
    seconds: Annotated[float, Meta(gt=0, le=1e9)]
    latency: Seconds


WithoutLink = Hello | Reject | Measure
ToPrefill = WithoutLink | Ping | Open | Request | Go | Grant | Done | Fail | Flush | ListConnections
ToDoctor = Links | Speed | Refuse
ToDecode = (
    Welcome | Refuse | Ping | Matched | Ahead | Ready | Written | Fail | Flushed | ConnectionList
)
