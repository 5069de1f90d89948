"""Cuts a stream into frames, as SLIP does, with one more special byte: the pulse.

A pulse may stand anywhere, even inside a frame. So a thread can send one without knowing what
another thread has half sent.
"""

from sgl_disagg_ext.errors import ProtocolError

PULSE = b"\xf7"
_END, _ESCAPE = b"\xf5", b"\xf6"
# The escape byte comes first, so that the later replacements are not escaped again.
_ESCAPED = {_ESCAPE: _ESCAPE + b"e", _END: _ESCAPE + b"n", PULSE: _ESCAPE + b"p"}


def framed(frame: bytes) -> bytes:
    for plain, escaped in _ESCAPED.items():
        frame = frame.replace(plain, escaped)
    return frame + _END


class Frames:
    """`limit` is the most bytes that it keeps of a frame that has not ended."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.unended = bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        *ended, rest = received.replace(PULSE, b"").split(_END)
        if ended and self.unended:
            ended[0], self.unended = b"".join((self.unended, ended[0])), bytearray()
        self.unended += rest
        if len(self.unended) > self.limit:
            self.unended = bytearray()
            raise ProtocolError(f"a control frame has more than {self.limit} bytes")
        return list(map(_unescaped, ended))


def _unescaped(frame: bytes) -> bytes:
    for plain, escaped in reversed(_ESCAPED.items()):
        frame = frame.replace(escaped, plain)
    return frame
