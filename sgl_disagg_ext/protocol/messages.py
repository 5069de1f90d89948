"""Every control message. docs/protocol.md shows their order."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.chunks import MAX_GRANT_ROWS, Chunk
from sgl_disagg_ext.layout.geometry import Name, Shard
from sgl_disagg_ext.layout.plan import MAX_PIECE_BYTES
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.protocol.states import MAX_DETAIL, Failure

MAX_TOKENS = 1 << 25
MAX_RECOMPUTE_BYTES = 24 << 20
# The spare end of a staging begins with the cells for probes. The link test uses the rest.
PROBE_BYTES, PROBE_CELLS = 16, 4096
SPARE_BYTES = 2 * PROBE_BYTES * PROBE_CELLS

Count = Annotated[int, Meta(ge=0, lt=1 << 62)]
Tokens = Annotated[int, Meta(ge=0, le=MAX_TOKENS)]
Seconds = Annotated[float, Meta(ge=0, le=1e9)]
Text = Annotated[str, Meta(max_length=MAX_DETAIL)]
Facts = Annotated[dict[Name, Text], Meta(max_length=2048)]
Outcome = Literal["done", "failed", "skipped"]
# Only the two wires read these bytes.
Opaque = Annotated[bytes, Meta(max_length=1 << 20)]


class Message(Struct, tag=True, frozen=True):
    pass


class Staging(Struct, frozen=True):
    """Equal slots from the start of `region`, then spare bytes that no request uses."""

    region: Region
    slot_bytes: Annotated[int, Meta(ge=MAX_PIECE_BYTES, le=1 << 30)]
    slots: Annotated[int, Meta(ge=0, le=1 << 16)]

    def __post_init__(self) -> None:
        if self.slots * self.slot_bytes + SPARE_BYTES > self.region.size:
            raise ValueError("the staging slots do not fit their region")

    def address(self, slot: int) -> int:
        return self.region.address + slot * self.slot_bytes

    @property
    def spare(self) -> int:
        return self.address(self.slots)

    def probe_cell(self, number: int) -> int:
        return self.spare + number % PROBE_CELLS * PROBE_BYTES


class Challenge(Message, frozen=True):
    """A prefill rank's first words on a connection."""

    nonce: Name


class Proof(Message, frozen=True):
    """Of the token. The caller sends one first, with a nonce that the rank's own must cover."""

    proof: Name
    nonce: Name = ""


class Hello(Message, frozen=True, kw_only=True):
    """Opens a link. `target` is the epoch of the process that decode means to reach."""

    link: Name
    target: Name
    epoch: Name
    name: Name
    shard: Shard
    regions: Regions
    staging: Staging
    transport: Name
    # What its wire says that a peer needs in order to write to it.
    wire: Opaque
    # The number of the cell into which prefill is to write its epoch, as a test.
    probe: Count
    # Names its server, whose ranks get one share of prefill's slots between them.
    server: Name
    # Where that server takes requests.
    address: Name
    # Facts of the model.
    facts: Facts


class Approach(Message, frozen=True):
    """Prefill's wire says what decode's must know in order to let it in, such as its address."""

    note: Opaque


class Admitted(Message, frozen=True):
    pass


class Welcome(Message, frozen=True):
    """Prefill has made its test write. The link opens once decode has found it."""

    slot_bytes: Annotated[int, Meta(ge=MAX_PIECE_BYTES, le=1 << 30)]
    checksum: bool
    packed_bytes: Count
    # A request of this many tokens may be offered ahead, which early packed grants would prevent.
    # Unless it is 0, the pieces of the link's plan are in the order of their layers.
    ahead_tokens: Count
    # The first note of its wire.
    note: Opaque


class Refuse(Message, frozen=True):
    """Ends a link. With `replaced`, another process has the address of the one that was meant."""

    failure: Failure
    replaced: bool = False


class Reject(Message, frozen=True):
    """Sent without a link: `side` turned the request down before it had a sender or receiver."""

    room: int
    side: Literal["prefill", "decode"]
    failure: Failure


class Noted(Message, frozen=True):
    """Answers `Reject`."""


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


class Recompute(Message, frozen=True):
    """Asks prefill's server to run a request that no router has sent to it."""

    generation: Count
    # The JSON of SGLang's `/generate`.
    body: Annotated[bytes, Meta(max_length=MAX_RECOMPUTE_BYTES)]
    # Of SGLang's `--api-key`.
    proof: Name


class Matched(Message, frozen=True):
    """A pipeline stage has the request and has heard from all its partners."""

    generation: Count


class Go(Message, frozen=True):
    """Every pipeline stage has matched."""

    generation: Count


class Span(Struct, frozen=True, array_like=True):
    """Positions that may be read."""

    stream: Name
    start: Tokens
    stop: Tokens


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
    """Lets prefill write one chunk, once: into staging from `slot` on, or into the pool at `rows`.

    An `early` one comes before the offer. Prefill keeps it until it has computed those positions.
    It counts the positions of the whole prompt, because only the offer says which are in a stripe.
    """

    write: Count
    generation: Count
    chunk: Chunk
    checksum: bool
    slot: Count | None = None
    # A little-endian 64-bit row for each position.
    rows: Annotated[bytes, Meta(max_length=8 * MAX_GRANT_ROWS)] = b""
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


class WireNote(Message, frozen=True):
    """A question from the fence of decode's wire, or the answer from prefill's wire."""

    body: Opaque


class Measure(Message, frozen=True):
    """From `doctor`, without a link: time the link to the process `epoch`, or else list them."""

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
OfRequest = Open | Request | Recompute | Go | Grant | Done | Fail
ToPrefill = WithoutLink | Admitted | Ping | OfRequest | Flush | WireNote
ToCaller = Challenge | Proof | Noted | Links | Speed | Refuse
OfLink = Approach | Welcome | Refuse | Ping | Flushed | WireNote
ToDecode = OfLink | Matched | Ahead | Ready | Written | Fail
