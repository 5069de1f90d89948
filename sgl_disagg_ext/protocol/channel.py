"""Numbered frames, which make a link deliver each message once and in order, or break."""

from typing import Any

import msgspec

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol.messages import Message, Proof, ToCaller, ToDecode, ToPrefill

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 32 << 20

# The version stands outside the encoded body, so that it can be read whatever the body becomes.
_MAGIC = b"SGLX"
_HEADER = _MAGIC + bytes([PROTOCOL_VERSION])
_ENCODER = msgspec.msgpack.Encoder()
# Version 1 ran on ZeroMQ, whose greeting begins with this byte.
_ZEROMQ = b"\xff"

FROM_DECODE = msgspec.msgpack.Decoder(tuple[int, list[ToPrefill]])
FROM_PREFILL = msgspec.msgpack.Decoder(tuple[int, list[ToDecode]])
# For a connection that has no link.
FROM_CALLER = msgspec.msgpack.Decoder(tuple[int, list[Proof]])
TO_CALLER = msgspec.msgpack.Decoder(tuple[int, list[ToCaller]])

_UNNUMBERED = -1


def lone_frame(message: Message) -> bytes:
    """For a message that needs no link, or ends one whose numbering may be broken."""
    return _HEADER + _ENCODER.encode((_UNNUMBERED, [message]))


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


class Channel:
    def __init__(self, decoder: "msgspec.msgpack.Decoder[Any]") -> None:
        self._decoder = decoder
        self._outbox: list[bytes] = []
        self._sent = 0
        self._received = 0

    def put(self, message: Message) -> None:
        self._outbox.append(_ENCODER.encode(message))

    def seal(self) -> list[bytes]:
        """Everything put since the last call, in as few frames as their size limit allows."""
        batches: list[list[msgspec.Raw]] = []
        room = 0
        for encoded in self._outbox:
            if len(encoded) > room:
                batches.append([])
                room = MAX_FRAME_BYTES // 2
            batches[-1].append(msgspec.Raw(encoded))
            room -= len(encoded)
        frames = [_HEADER + _ENCODER.encode(frame) for frame in enumerate(batches, self._sent)]
        self._sent += len(frames)
        self._outbox.clear()
        return frames

    def open(self, frame: bytes) -> list[Any]:
        """The frame's messages, or none if it was seen before."""
        require_our_protocol(frame)
        try:
            number, messages = self._decoder.decode(memoryview(frame)[len(_HEADER) :])
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            raise ProtocolError(f"malformed control message: {error}") from None
        if number == _UNNUMBERED:
            return list(messages)
        if number < self._received:
            return []
        if number > self._received:
            raise ProtocolError(f"control frame {self._received} was lost")
        self._received += 1
        return list(messages)
