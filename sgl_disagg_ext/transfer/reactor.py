"""The one thread that owns a rank's state machine and control sockets.

The scheduler only appends to a queue and reads a room's status, so it never waits or sees a fault.
Whatever can block runs on another thread, which posts its result to the same queue.
"""

import ctypes
import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any

import zmq

from sgl_disagg_ext.protocol.channel import MAX_FRAME_BYTES
from sgl_disagg_ext.transfer.workers import Workers

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
PING_SECONDS = 1.0
# Frames read from one socket before the others get a turn.
FRAMES_PER_TURN = 64
_SWITCH_SECONDS = 0.0005
# ZeroMQ counts its milliseconds in 32 bits.
_LONGEST_TIMEOUT_SECONDS = 2_000_000
# On closing, the last messages get this long to leave.
_LINGER_MILLISECONDS = 200
# The GPU works through its events and our kernels in order, so a few waiting threads are enough.
_WAITERS = 4
# Calls through this keep the GIL. Each release could cost a wait for a busy scheduler.
_LIBC = ctypes.PyDLL(None)
_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)

# It is told why a rank has become unhealthy, or None when the rank has recovered.
OnHealth = Callable[[str | None], object]


def read_frames(socket: "zmq.Socket[bytes]", on_message: Callable[..., None]) -> None:
    """Pass on the frames of each message that is waiting, up to a turn's worth."""
    for _ in range(FRAMES_PER_TURN):
        # Asking first is cheaper than a receive that fails, which also gives up the GIL.
        if socket.closed or not int(socket.get(_EVENTS)) & _READABLE:
            return
        on_message(*socket.recv_multipart(zmq.NOBLOCK))


def send_frames(socket: "zmq.Socket[bytes]", *frames: bytes) -> bool:
    """False if the peer has gone, or has stopped reading."""
    try:
        socket.send_multipart(frames, zmq.NOBLOCK)
    except zmq.ZMQError:
        return False
    return True


def control_socket(
    context: "zmq.Context[Any]", kind: int, peer_timeout: float
) -> "zmq.Socket[bytes]":
    """libzmq's own thread answers the heartbeats, so a rank that hogs the GIL stays alive."""
    socket = context.socket(kind)
    peer_timeout = min(peer_timeout, _LONGEST_TIMEOUT_SECONDS)
    socket.setsockopt(zmq.HEARTBEAT_IVL, max(1, int(peer_timeout * 100)))
    socket.setsockopt(zmq.HEARTBEAT_TIMEOUT, int(peer_timeout * 1000))
    socket.setsockopt(zmq.HANDSHAKE_IVL, int(peer_timeout * 1000))
    socket.setsockopt(zmq.MAXMSGSIZE, MAX_FRAME_BYTES)
    socket.setsockopt(zmq.SNDHWM, 1 << 16)
    socket.setsockopt(zmq.RCVHWM, 1 << 16)
    socket.setsockopt(zmq.RECONNECT_IVL, -1)
    socket.setsockopt(zmq.LINGER, 0)
    return socket


class Reactor(ABC):
    """`bind_thread` prepares each thread that may touch the GPU or the wire."""

    def __init__(self, name: str, bind_thread: Callable[[], None] = lambda: None) -> None:
        # A chunk needs the GIL several times, and waits this long for a busy scheduler each time.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self.now = time.monotonic()
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 1 << 15)
        self._commands: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._readers: dict[Any, Callable[[], None]] = {}
        self._poller = zmq.Poller()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, zmq.POLLIN)
        self._asleep = False
        self._stopping = False
        self._complaint: str | None = None
        self._bind_thread = bind_thread
        self.waiters = Workers(f"{name}-waiter", bind_thread, self.post, _WAITERS, _WAITERS)
        self._helpers = Workers(f"{name}-helper", lambda: None, self.post, kept=0, linger=1)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def post(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` on the reactor's thread. Other threads reach the state machine only so."""
        self._commands.append((action, args))
        if self._asleep:
            self._asleep = False
            _LIBC.eventfd_write(self._bell, ctypes.c_uint64(1))

    def close(self) -> None:
        if self._thread.is_alive():
            self.post(setattr, self, "_stopping", True)
            self._thread.join()
        self.waiters.close()
        self._helpers.close()

    def in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Run a look-up on a thread of its own; `then` gets its result or its exception."""
        self._helpers.run(work, then)

    def listen(self, socket: Any, on_readable: Callable[[], None]) -> None:
        self._readers[socket] = on_readable
        self._poller.register(socket, zmq.POLLIN)

    def discard(self, socket: Any) -> None:
        del self._readers[socket]
        self._poller.unregister(socket)
        socket.close()

    @abstractmethod
    def _set_time(self) -> None: ...

    @abstractmethod
    def _advance(self) -> None:
        """Start work, and send what is unsent."""

    @abstractmethod
    def _tick(self, ping: bool) -> None: ...

    def _report_health(self, complaint: str | None, on_health: OnHealth | None) -> None:
        earlier, self._complaint = self._complaint, complaint
        if bool(earlier) != bool(complaint):
            logger.warning(complaint or "This rank is healthy again.")
            if on_health is not None:
                on_health(complaint)

    def _run(self) -> None:
        _guarded(self._bind_thread)
        next_tick = next_ping = 0.0
        while not self._stopping:
            self._asleep = True
            patience = max(0.0, next_tick - time.monotonic()) * 1000 + 1
            readable = self._poller.poll(0 if self._commands else int(patience))
            self._asleep = False
            self.now = time.monotonic()
            self._set_time()
            # The scheduler posts an abort before it frees a request's pages. Commands run in
            # order, so the request has failed before a worker can report what it read from them.
            self._run_commands()
            for source, _ in readable:
                if source == self._bell:
                    _LIBC.eventfd_read(self._bell, ctypes.byref(ctypes.c_uint64()))
                elif source in self._readers:
                    _guarded(self._readers[source])
            # The handlers above may have posted commands, which need not wait for the next poll.
            self._run_commands()
            if self.now >= next_tick:
                next_tick, ping = self.now + TICK_SECONDS, self.now >= next_ping
                next_ping = self.now + PING_SECONDS if ping else next_ping
                _guarded(self._tick, ping)
            _guarded(self._advance)
        self.context.destroy(linger=_LINGER_MILLISECONDS)

    def _run_commands(self) -> None:
        for _ in range(len(self._commands)):
            action, args = self._commands.popleft()
            _guarded(action, *args)


def _guarded(action: Callable[..., Any], *args: Any) -> None:
    try:
        action(*args)
    except Exception:
        logger.exception("Unexpected error in the transfer thread, which carries on")
