"""The control connections of one rank. Only its transfer thread uses them, and nothing blocks."""

import ctypes
import errno
import select
import socket
import time
from collections.abc import Callable

from sgl_disagg_ext.addresses import plain_host
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol.frames import MAX_FRAME_BYTES
from sgl_disagg_ext.transfer.control.framing import Frames, framed
from sgl_disagg_ext.transfer.control.pulse import Pulse

# Escaping can double a frame.
LINK_FRAME_BYTES = 2 * MAX_FRAME_BYTES
# A peer that leaves more than this unread has stopped reading.
_MOST_UNSENT_BYTES = 4 * MAX_FRAME_BYTES
# What is read from one connection before the others get a turn.
_BYTES_PER_TURN = 1 << 18
_PULSES_PER_TIMEOUT, _LONGEST_PULSE_SECONDS = 4, 1.0

# Calls through this keep the GIL. Each release could cost a wait for a busy scheduler.
_LIBC = ctypes.PyDLL(None, use_errno=True)
for _call in (_LIBC.send, _LIBC.recv):
    _call.argtypes = ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    _call.restype = ctypes.c_ssize_t
_FLAGS = int(socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)

OnFrame = Callable[[bytes], None]
# It gets the error if the peer broke a limit, and None if it has gone or fallen silent.
OnEnd = Callable[[ProtocolError | None], None]


class Connections:
    """A connection ends once its peer has been silent for `peer_timeout`."""

    def __init__(self, peer_timeout: float) -> None:
        self.peer_timeout = peer_timeout
        self.poller = select.epoll()
        self.handlers: dict[int, Callable[[], None]] = {}
        self.pulse = Pulse(min(peer_timeout / _PULSES_PER_TIMEOUT, _LONGEST_PULSE_SECONDS))
        self.inbox = ctypes.create_string_buffer(_BYTES_PER_TURN)
        self.open: set[Connection] = set()

    def watch(self, descriptor: int, on_ready: Callable[[], None]) -> None:
        self.poller.register(descriptor, select.EPOLLIN)
        self.handlers[descriptor] = on_ready

    def forget(self, descriptor: int) -> None:
        del self.handlers[descriptor]
        self.poller.unregister(descriptor)

    def end_silent(self) -> None:
        now = time.monotonic()
        for connection in [each for each in self.open if each.deadline <= now]:
            # This thread may be the one that was held up, so look once more.
            connection.serve()
            if connection.deadline <= now:
                connection.end()

    def close(self) -> None:
        for connection in list(self.open):
            connection.close()
        self.pulse.stop()
        self.poller.close()


class Connection:
    """Until `trust` is called, it has `seconds` in all, and keeps `limit` bytes of a frame."""

    on_frame: OnFrame
    on_end: OnEnd

    def __init__(
        self, owner: Connections, stream: socket.socket, seconds: float = 0, limit: int = 0
    ) -> None:
        self._owner, self._stream, self._descriptor = owner, stream, stream.fileno()
        self.peer_host = plain_host(stream.getpeername()[0])
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.deadline, self.frames = time.monotonic() + seconds, Frames(limit)
        self._is_trusted = False
        self._unsent = bytearray()
        self.on_progress: Callable[[], None] = lambda: None
        owner.watch(self._descriptor, self.serve)
        owner.open.add(self)

    @property
    def closed(self) -> bool:
        return self not in self._owner.open

    def trust(self) -> None:
        """It now carries a link, and lasts for as long as its peer sends anything."""
        self._is_trusted, self.frames.limit = True, LINK_FRAME_BYTES
        self.deadline = time.monotonic() + self._owner.peer_timeout
        self.on_progress = lambda: None
        self._owner.pulse.add(self._descriptor)

    def send(self, frame: bytes) -> bool:
        """False if the connection has gone, or if the peer has stopped reading."""
        if self.closed or len(self._unsent) > _MOST_UNSENT_BYTES:
            return False
        data = framed(frame)
        if self._unsent:
            self._unsent += data
        elif (sent := self._write(data)) < len(data):
            self._unsent += memoryview(data)[sent:]
            self._owner.poller.modify(self._descriptor, select.EPOLLIN | select.EPOLLOUT)
        return True

    def serve(self) -> None:
        if self._unsent and not self.closed:
            del self._unsent[: self._write(bytes(self._unsent[:_BYTES_PER_TURN]))]
            if not self._unsent:
                self._owner.poller.modify(self._descriptor, select.EPOLLIN)
        if not self.closed:
            self._read()

    def end(self, error: ProtocolError | None = None) -> None:
        """Its owner hears of this first, and may still send a refusal."""
        try:
            if not self.closed:
                self.on_end(error)
        finally:
            self.close()

    def close(self) -> None:
        if not self.closed:
            self._owner.open.remove(self)
            self._owner.pulse.remove(self._descriptor)
            self._owner.forget(self._descriptor)
            self._stream.close()
            self.frames.unended, self._unsent = bytearray(), bytearray()
            self.on_progress()

    def _write(self, data: bytes) -> int:
        """A failure is left for `_read` to find, after the peer's last words."""
        sent: int = _LIBC.send(self._descriptor, data, len(data), _FLAGS)
        return max(sent, 0)

    def _read(self) -> None:
        inbox = self._owner.inbox
        size = _LIBC.recv(self._descriptor, inbox, len(inbox), _FLAGS)
        if size <= 0:
            if size == 0 or ctypes.get_errno() != errno.EAGAIN:
                self.end()
            return
        if self._is_trusted:
            self.deadline = time.monotonic() + self._owner.peer_timeout
        try:
            frames = self.frames.feed(ctypes.string_at(inbox, size))
        except ProtocolError as error:
            self.end(error)
            return
        for frame in frames:
            if not self.closed:
                self.on_frame(frame)
        self.on_progress()
