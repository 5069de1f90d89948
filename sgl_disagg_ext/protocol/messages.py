"""Every control message. docs/protocol.md shows their order."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.chunks import MAX_GRANT_ROWS, Chunk
from sgl_disagg_ext.layout.geometry import MAX_RANKS, Name, Shard
from sgl_disagg_ext.layout.plan import MAX_PIECE_BYTES
from sgl_disagg_ext.layout.regions import Region, Regions
from sgl_disagg_ext.protocol.failures import MAX_DETAIL, Failure
from sgl_disagg_ext.protocol.topology import RankRecord

MAX_TOKENS = 1 << 25
MAX_RECOMPUTE_BYTES = 24 << 20
# What prefill has for the client. An offer brings its beginning, and the rest is fetched in parts.
MAX_REPLY_BYTES, OFFERED_REPLY_BYTES, FETCHED_REPLY_BYTES = 256 << 20, 16 << 10, 1 << 20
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
    """A sender's first words on a connection."""

    nonce: Name


class Proof(Message, frozen=True):
    """Of the token. The caller sends one first, with a nonce that the rank's own must cover."""

    proof: Name
    nonce: Name = ""


class Hello(Message, frozen=True, kw_only=True):
    """Asks the peer to send KV on this link. `target` is the epoch of the process that is meant."""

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
    # The number of the cell into which the sender is to write its epoch, as a test.
    probe: Count
    # Names its server, whose ranks get one share of the sender's slots between them.
    server: Name
    # Where that server takes requests.
    address: Name
    # Facts of the model.
    facts: Facts
    # From a decode that lends its cache: the ranks that serve a request together with this one.
    lenders: Annotated[tuple[RankRecord, ...], Meta(max_length=MAX_RANKS)] = ()

    def __post_init__(self) -> None:
        for lender in self.lenders:
            Shard(self.shard.layout, lender.position)


class Approach(Message, frozen=True):
    """The sender's wire says what the receiver's must know to let it in, such as its address."""

    note: Opaque


class Admitted(Message, frozen=True):
    pass


class Welcome(Message, frozen=True):
    """The sender has made its test write. The link opens once the receiver has found it."""

    slot_bytes: Annotated[int, Meta(ge=MAX_PIECE_BYTES, le=1 << 30)]
    checksum: bool
    packed_bytes: Count
    # During a forward pass, fewer final bytes of a chunk than this wait for more layers.
    least_step_bytes: Count
    # The first note of its wire.
    note: Opaque


class Refuse(Message, frozen=True):
    """Ends a link. With `replaced`, another process has the address of the one that was meant."""

    failure: Failure
    replaced: bool = False


class Open(Message, frozen=True):
    """Rooms recur, so from here on a request is named by a generation that its receiver chose."""

    generation: Count
    room: int


class Request(Message, frozen=True):
    """The receiver has pages for the tokens from `prefix` to `tokens`. `facts` name the prompt."""

    generation: Count
    prefix: Tokens
    tokens: Tokens
    facts: Facts = {}
    # The parts of the client's reply that it wants. Only the two schedulers read these.
    wants: Facts = {}
    # How many of the prompt's first tokens the sender can pull from it.
    lends: Tokens = 0


class Recompute(Message, frozen=True):
    """Asks prefill's server to run a request that no router has sent to it."""

    generation: Count
    # A `Job` of `plugin/recompute_jobs.py`.
    body: Annotated[bytes, Meta(max_length=MAX_RECOMPUTE_BYTES)]
    # Of SGLang's `--api-key`.
    proof: Name


class Matched(Message, frozen=True):
    """A pipeline stage has the request and has heard from all its partners."""

    generation: Count


class Go(Message, frozen=True):
    """Every pipeline stage has matched."""

    generation: Count


class Offer(Message, frozen=True):
    """In the layers before `layers`, each stream is final up to its position in `stops`."""

    generation: Count
    # If this is a new number, a forecast was wrong. Everything must then be granted again.
    attempt: Count
    stops: Annotated[dict[Name, Tokens], Meta(max_length=32)]
    layers: Count
    last: bool = False
    # The last one has facts of the weights and, from one rank, the first token's metadata.
    facts: Facts = {}
    aux: bytes | None = None
    # From one rank, it also has the size and the beginning of what the receiver wants of the reply.
    reply_bytes: Annotated[int, Meta(ge=0, le=MAX_REPLY_BYTES)] = 0
    reply: Annotated[bytes, Meta(max_length=OFFERED_REPLY_BYTES)] = b""


class Fetch(Message, frozen=True):
    """Asks for the next part of a reply. A link has one at a time, so its other messages move."""

    generation: Count
    start: Count


class Fetched(Message, frozen=True):
    generation: Count
    part: Annotated[bytes, Meta(min_length=1, max_length=FETCHED_REPLY_BYTES)]


class Grant(Message, frozen=True):
    """Lets the sender write one chunk, once: into staging from `slot` on, or else at `rows`."""

    number: Count
    generation: Count
    attempt: Count
    chunk: Chunk
    checksum: bool
    slot: Count | None = None
    # A little-endian 64-bit row of the pool for each position.
    rows: Annotated[bytes, Meta(max_length=8 * MAX_GRANT_ROWS)] = b""
    # The receiver has nothing more to grant, so it needs no offer but the last.
    last: bool = False
    # Its answer must go at once, because the receiver may be unable to grant more until then.
    is_awaited: bool = True


class Written(Message, frozen=True):
    """Answers every grant. After "failed", bytes may still be on their way."""

    number: Count
    outcome: Outcome
    # The first position that was written. A window can begin later on the sender's smaller pages.
    start: Tokens = 0
    # If the sender's ranks take turns to hold the pages: the rank that holds the first.
    rotation: Count = 0
    digests: bytes = b""
    # The time since the first offer, which the receiver may not have heard.
    seconds: Seconds = 0.0
    # The time since its first write began.
    write_seconds: Seconds = 0.0


class Done(Message, frozen=True):
    """The receiver has ended the request. Without a `failure`, every byte is in place."""

    generation: Count
    failure: Failure | None = None


class Fail(Message, frozen=True):
    """The sender has given the request up."""

    generation: Count
    failure: Failure


class Flush(Message, frozen=True):
    """Asks to be told when no write that was granted on an earlier link is still running."""

    link: Name


class Flushed(Message, frozen=True):
    """Those writes have ended on the sender. Their bytes may still be on their way."""

    link: Name


class WireQuestion(Message, frozen=True):
    """From the fence of the receiver's wire to the sender's wire."""

    body: Opaque


class WireAnswer(Message, frozen=True):
    body: Opaque


class Measure(Message, frozen=True):
    """From `doctor`, without a link: time the link to the process `epoch`, or else list them."""

    epoch: Name = ""


class Linked(Struct, frozen=True):
    epoch: Name
    name: Name
    server: Name
    # With reuse: whether prefill can pull from that server. If it cannot, `obstacle` says why.
    pulls: Literal["off", "opening", "ready", "blocked"] = "off"
    obstacle: Text = ""


class Links(Message, frozen=True):
    links: tuple[Linked, ...]


class Speed(Message, frozen=True):
    """The time of a write of `size` bytes, and that of a tiny one."""

    size: Count
    seconds: Annotated[float, Meta(gt=0, le=1e9)]
    latency: Seconds


ToSender = (
    Hello
    | Admitted
    | Open
    | Request
    | Recompute
    | Go
    | Grant
    | Fetch
    | Done
    | Flush
    | WireQuestion
    | Measure
)
ToReceiver = Approach | Welcome | Matched | Offer | Fetched | Written | Fail | Flushed | WireAnswer
AnyMessage = ToSender | ToReceiver | Refuse | Challenge | Proof | Links | Speed
