"""The one thread that owns a rank's state machine and control sockets.

The scheduler only appends to a queue and reads a room's status, so it never waits or sees a fault.
"""

import logging
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import zmq

from sgl_disagg_ext.protocol.channel import MAX_FRAME_BYTES

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
PING_SECONDS = 1.0
# Frames read from one socket before the others get a turn.
FRAMES_PER_TURN = 64
_SWITCH_SECONDS = 0.0005
_NAP_SECONDS = 0.0001
_NAP_WHILE_YOUNGER_THAN = 0.002


class Pollable(Protocol):
    def query(self) -> bool: ...


class Watch(NamedTuple):
    pending: Pollable
    then: Callable[[], None]
    on_error: Callable[[Exception], None]
    since: float


def control_socket(
    context: "zmq.Context[Any]", kind: int, peer_timeout: float
) -> "zmq.Socket[bytes]":
    """libzmq's own thread answers the heartbeats, so a rank that hogs the GIL stays alive."""
    socket = context.socket(kind)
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
    def __init__(self, name: str) -> None:
        # A chunk needs the GIL several times, and waits this long for a busy scheduler each time.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self.now = time.monotonic()
        self.context: zmq.Context[Any] = zmq.Context()
        self.context.set(zmq.MAX_SOCKETS, 1 << 15)
        self._commands: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._watches: list[Watch] = []
        self._readers: dict[Any, Callable[[], None]] = {}
        self._poller = zmq.Poller()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._poller.register(self._bell, zmq.POLLIN)
        self._rung = False
        self._stopping = False
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def post(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` on the reactor's thread. The only method that other threads may call."""
        self._commands.append((action, args))
        if not self._rung:
            self._rung = True
            os.eventfd_write(self._bell, 1)

    def close(self) -> None:
        if self._thread.is_alive():
            self.post(setattr, self, "_stopping", True)
            self._thread.join()

    def in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Run blocking `work` on a thread of its own; `then` gets its result or its exception."""

        def run() -> None:
            try:
                result = work()
            except Exception as error:
                result = error
            self.post(then, result)

        threading.Thread(target=run, name=f"{self._thread.name}-helper", daemon=True).start()

    def watch(
        self, pending: Pollable, then: Callable[[], None], on_error: Callable[[Exception], None]
    ) -> None:
        """Call `then` once `pending` has finished, after every command posted before it did."""
        self._watches.append(Watch(pending, then, on_error, self.now))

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
    def _advance(self) -> bool:
        """Start work and send what is unsent. True if there is more to start at once."""

    @abstractmethod
    def _tick(self, ping: bool) -> None: ...

    def _run(self) -> None:
        next_tick = next_ping = 0.0
        more = False
        while not self._stopping:
            readable = self._poller.poll(0 if more else self._patience(next_tick))
            self.now = time.monotonic()
            self._set_time()
            # Finished work is noted first and acted on last. The scheduler posts an abort before
            # it frees pages, so a read that raced with their reuse is never reported as good.
            finished = self._collect_finished()
            self._run_commands(rang=any(source == self._bell for source, _ in readable))
            for watch in finished:
                _guarded(watch.then, on_error=watch.on_error)
            for source, _ in readable:
                if source in self._readers:
                    _guarded(self._readers[source])
            if self.now >= next_tick:
                next_tick, ping = self.now + TICK_SECONDS, self.now >= next_ping
                next_ping = self.now + PING_SECONDS if ping else next_ping
                _guarded(self._tick, ping)
            more = bool(_guarded(self._advance))
        self.context.destroy(linger=0)

    def _patience(self, next_tick: float) -> int:
        """Milliseconds to wait. Nothing signals the end of a copy or write, so they are polled."""
        now = time.monotonic()
        if not self._watches:
            return int(max(0.0, next_tick - now) * 1000) + 1
        age = now - self._watches[-1].since
        if age < _NAP_WHILE_YOUNGER_THAN:
            time.sleep(_NAP_SECONDS)
            return 0
        return min(max(1, int(age * 100)), 20)

    def _collect_finished(self) -> list[Watch]:
        finished: list[Watch] = []
        watches, self._watches = self._watches, []
        for watch in watches:
            try:
                (finished if watch.pending.query() else self._watches).append(watch)
            except Exception as error:
                logger.exception("Could not check on a copy")
                _guarded(watch.on_error, error)
        return finished

    def _run_commands(self, rang: bool) -> None:
        if rang:
            os.eventfd_read(self._bell)
            self._rung = False
        for _ in range(len(self._commands)):
            action, args = self._commands.popleft()
            _guarded(action, *args)


def _guarded(
    action: Callable[..., Any], *args: Any, on_error: Callable[[Exception], None] | None = None
) -> Any:
    try:
        return action(*args)
    except Exception as error:
        logger.exception("Unexpected error in the transfer thread, which carries on")
        return None if on_error is None else _guarded(on_error, error)
