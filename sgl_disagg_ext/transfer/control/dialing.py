"""Connects to a sender's control port, and exchanges proofs of the token. It all blocks."""

import socket
from typing import TypeVar

from sgl_disagg_ext.errors import LayoutError, ProtocolError
from sgl_disagg_ext.proofs import are_equal, new_nonce, prove
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in, require_our_protocol
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.control.framing import Frames, framed

M = TypeVar("M", bound=m.Message)

TOKENS_DIFFER = "SGL_DISAGG_TOKEN differs between prefill and decode"
# A host's kernel accepts a connection, so a busy rank is no reason to wait longer for one.
_CONNECT_SECONDS = 5.0
_LONGEST_ANSWER_BYTES = 8 << 20


def proofs(token: str | None, rank: RankRecord, challenge: str, nonce: str) -> tuple[str, str]:
    """The caller's proof and the rank's.

    Both name the address that was dialed. A host that passes a real rank's challenge on gets a
    proof for its own address, which that rank refuses.
    """
    subjects = rank.host, str(rank.port), challenge, nonce
    return prove(token, "caller", *subjects), prove(token, "rank", *subjects)


def dial(rank: RankRecord, token: str | None, seconds: float) -> socket.socket:
    """Raises OSError, ProtocolError, or LayoutError if the two do not have the same token."""
    stream = socket.create_connection((rank.host, rank.port), min(seconds, _CONNECT_SECONDS))
    try:
        stream.settimeout(seconds)
        challenge, nonce = _receive(stream, m.Challenge).nonce, new_nonce()
        ours, theirs = proofs(token, rank, challenge, nonce)
        stream.sendall(framed(lone_frame(m.Proof(ours, nonce))))
        if not are_equal(_receive(stream, m.Proof).proof, theirs):
            raise LayoutError(TOKENS_DIFFER)
    except BaseException:
        stream.close()
        raise
    return stream


def ask(
    rank: RankRecord, token: str | None, seconds: float, question: m.Message, kind: type[M]
) -> M:
    """For a message that needs no link."""
    with dial(rank, token, seconds) as stream:
        stream.sendall(framed(lone_frame(question)))
        return _receive(stream, kind)


def _receive(stream: socket.socket, kind: type[M]) -> M:
    """The rank sends nothing more until it has heard from us, so no bytes are left over."""
    frames = Frames(_LONGEST_ANSWER_BYTES)
    ended: list[bytes] = []
    while not ended:
        if not (received := stream.recv(1 << 16)):
            raise ConnectionResetError("the rank closed the connection")
        ended = frames.feed(received)
        require_our_protocol(ended[0] if ended else frames.unended)
    answer = messages_in(ended[0])[0]
    if isinstance(answer, m.Refuse):
        error = LayoutError if answer.failure.cause == "mismatch" else ProtocolError
        raise error(answer.failure.detail)
    if not isinstance(answer, kind):
        raise ProtocolError(f"the rank sent {type(answer).__name__} in place of {kind.__name__}")
    return answer
