"""Control messages as bytes. A frame is a header and a list of messages."""

from typing import Annotated

import msgspec

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol.messages import AnyMessage, Message

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 32 << 20

# The version stands outside the encoded body, so that it can be read whatever the body becomes.
_MAGIC = b"SGLX"
_HEADER = _MAGIC + bytes([PROTOCOL_VERSION])
_ENCODER = msgspec.msgpack.Encoder()
_DECODER = msgspec.msgpack.Decoder(Annotated[list[AnyMessage], msgspec.Meta(min_length=1)])
# Version 1 ran on ZeroMQ, whose greeting begins with this byte.
_ZEROMQ = b"\xff"


def lone_frame(message: Message) -> bytes:
    return _HEADER + _ENCODER.encode([message])


def frames_of(messages: list[Message]) -> list[bytes]:
    """As few frames as their size limit allows."""
    frame, half = _HEADER + _ENCODER.encode(messages), len(messages) // 2
    if len(frame) <= MAX_FRAME_BYTES or not half:
        return [frame]
    return frames_of(messages[:half]) + frames_of(messages[half:])


def messages_in(frame: bytes) -> list[AnyMessage]:
    require_our_protocol(frame)
    try:
        return list(_DECODER.decode(memoryview(frame)[len(_HEADER) :]))
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise ProtocolError(f"malformed control message: {error}") from None


def require_our_protocol(frame: bytes | bytearray) -> None:
    """It also judges the first few bytes of a frame, so that nobody waits for the rest."""
    start = bytes(frame[: len(_HEADER)])
    if _HEADER.startswith(start):
        return
    if not start.startswith((_MAGIC, _ZEROMQ)):
        raise ProtocolError("the peer does not speak the mooncake_ext protocol")
    version = start[-1] if start.startswith(_MAGIC) else 1
    raise ProtocolError(
        f"the peer speaks protocol version {version}, and this rank version {PROTOCOL_VERSION}"
    )
