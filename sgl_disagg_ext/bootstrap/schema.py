"""The headers of the bootstrap routes, and the bodies that are not part of the topology."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.layout.geometry import Position, Rank
from sgl_disagg_ext.proofs import prove
from sgl_disagg_ext.protocol.topology import Identifier

LEASE_SECONDS = 15.0
RENEW_SECONDS = 3.0
MAX_BODY_BYTES = 1 << 20
# Of all the bodies that are being read at one moment.
MAX_PENDING_BYTES = 64 << 20
MAX_ROOMS_PER_QUERY = 16384

CHALLENGE_HEADER, PROOF_HEADER = "SGL-Disagg-Challenge", "SGL-Disagg-Proof"
# The key that a prefill server gives its own ranks.
KEY_HEADER = "SGL-Disagg-Server-Key"
TOKEN_REFUSAL = "SGL_DISAGG_TOKEN is missing or differs from this service's"


def answer_to(challenge: str, token: str | None) -> str:
    return prove(token, "bootstrap", challenge)


class Problem(Struct):
    detail: str


class Lease(Struct):
    seconds: float


class Renewal(Struct):
    position: Position
    epoch: Identifier


class DpRankClaim(Struct):
    bootstrap_room: Annotated[int, Meta(ge=-(1 << 63), le=(1 << 63) - 1)]
    dp_rank: Rank


class DpRankQuery(Struct):
    bootstrap_rooms: Annotated[list[int], Meta(max_length=MAX_ROOMS_PER_QUERY)]


class RankStatus(Struct):
    position: Position
    state: Literal["live", "stale", "missing"]
    address: str | None = None
    seconds_since_renewal: float | None = None


class InstanceStatus(Struct):
    instance: str
    model: str
    tp_size: int
    whole: bool
    ranks: list[RankStatus]
