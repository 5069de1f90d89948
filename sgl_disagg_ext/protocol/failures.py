"""Why a request or a link has ended, in a form that fits a message and one line of a log."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from sgl_disagg_ext.errors import LayoutError

MAX_DETAIL = 2000

Cause = Literal[
    "aborted",
    "rejected",
    "unreachable",
    "peer_lost",
    "mismatch",
    "timeout",
    "duplicate_room",
    "write_failed",
    "checksum",
    "protocol",
    "recompute",
    "no_slots",
    "internal",
]


class Failure(Struct, frozen=True):
    cause: Cause
    detail: Annotated[str, Meta(max_length=MAX_DETAIL)]
    peer: Annotated[str, Meta(max_length=MAX_DETAIL)] = ""
    stage: Annotated[str, Meta(max_length=32)] = ""

    def __str__(self) -> str:
        facts = {"stage": self.stage, "peer": self.peer}
        where = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
        return f"{self.cause} ({where}): {self.detail}" if where else f"{self.cause}: {self.detail}"


def failure(cause: Cause, detail: object, peer: str = "") -> Failure:
    """A failure whose text fits a message and stays on one log line."""
    return Failure(cause, one_line(str(detail)), one_line(peer))


def failure_from(error: Exception, peer: str = "") -> Failure:
    """For what a check of a peer's words has raised."""
    return failure("mismatch" if isinstance(error, LayoutError) else "protocol", error, peer)


def one_line(text: str) -> str:
    text = text[:MAX_DETAIL]
    return text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)


def lost_peer(peer_timeout: float) -> Failure:
    detail = f"the peer exited, or was frozen or cut off for {peer_timeout:g} s"
    return failure("peer_lost", detail)
