"""Numbered frames, which make a link deliver each message once and in order, or break."""

from typing import Any

import msgspec

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol.messages import Message, ToDecode, ToDoctor, ToPrefill

PROTOCOL_VERSION = 2
MAX_FRAME_BYTES = 32 << 20

# The version stands outside the encoded body, so that it can be read whatever the body becomes.
_MAGIC = b"SGLX"
_HEADER = _MAGIC + bytes([PROTOCOL_VERSION])
_ENCODER = msgspec.msgpack.Encoder()

FROM_DECODE = msgspec.msgpack.Decoder(tuple[int, list[ToPrefill]])
FROM_PREFILL = msgspec.msgpack.Decoder(tuple[int, list[ToDecode]])
FROM_PREFILL_TO_DOCTOR = msgspec.msgpack.Decoder(tuple[int, list[ToDoctor]])

_UNNUMBERED = -1


def lone_frame(message: Message) -> bytes:
    """For a message that needs no link, or ends one whose numbering may be broken."""
    return _HEADER + _ENCODER.encode((_UNNUMBERED, [message]))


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
        if not frame.startswith(_MAGIC) or len(frame) <= len(_HEADER):
            raise ProtocolError("the peer does not speak the mooncake_ext protocol")
        if not frame.startswith(_HEADER):
            raise ProtocolError(
                f"the peer speaks protocol version {frame[len(_MAGIC)]}, "
                f"and this rank version {PROTOCOL_VERSION}"
            )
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
