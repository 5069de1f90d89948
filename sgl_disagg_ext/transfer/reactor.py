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
from collections.abc import Callable, Sequence
from typing import Any

from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.protocol.links import Links
from sgl_disagg_ext.transfer.control.connection import Connections
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.workers import Workers

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
_SWITCH_SECONDS = 0.0005
# The GPU works through its events and our kernels in order, so a few waiting threads are enough.
_WAITERS, _WATCHERS = 4, 16
# Calls through this keep the GIL. Each release could cost a wait for a busy scheduler.
_LIBC = ctypes.PyDLL(None)

# It is told why a rank has become unhealthy, or None when the rank has recovered.
OnHealth = Callable[[str | None], object]


class Reactor(ABC):
    def __init__(self, node: Node, on_health: OnHealth | None) -> None:
        name, bind_thread = f"sgl-disagg-{node.role}", node.copier.bind_thread
        self.node, self._on_health = node, on_health
        self.links = Links(node.limits.peer_timeout)
        # A chunk needs the GIL several times, and waits this long for a busy scheduler each time.
        sys.setswitchinterval(min(sys.getswitchinterval(), _SWITCH_SECONDS))
        self.now = time.monotonic()
        self.connections = Connections(node.limits.peer_timeout)
        self._commands: deque[tuple[Callable[..., None], tuple[Any, ...]]] = deque()
        self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.connections.watch(self._bell, self._silence_bell)
        self._asleep = False
        self._stopping = False
        self._unhealthy: str | None = None
        self._bind_thread = bind_thread
        self.waiters = Workers(f"{name}-waiter", bind_thread, self.post, _WAITERS, _WAITERS)
        # These wait for whole forward passes, so they must not keep `waiters` from the kernels.
        self._watchers = Workers(f"{name}-watcher", bind_thread, self.post, 0, _WATCHERS)
        self._helpers = Workers(f"{name}-helper", lambda: None, self.post, kept=0, linger=1)
        self._thread = threading.Thread(target=self._run, name=name, daemon=True)

    def post(self, action: Callable[..., None], *args: Any) -> None:
        """Run `action` on the reactor's thread. Other threads reach the state machine only so."""
        self._commands.append((action, args))
        if self._asleep:
            self._asleep = False
            _LIBC.eventfd_write(self._bell, ctypes.c_uint64(1))

    def post_quietly(self, action: Callable[..., None], *args: Any) -> None:
        """As `post`, but the action waits until something else wakes the thread."""
        self._commands.append((action, args))

    def after(self, events: Sequence[Pollable], then: Callable[[Exception | None], None]) -> None:
        """Posts `then` once the events have fired, with the error if waiting for one raised."""

        def wait() -> None:
            for event in events:
                block_until(event)

        if all(event.query() for event in events):
            self.post(then, None)
        else:
            self._watchers.run(wait, then)

    @property
    def is_running(self) -> bool:
        return self._thread.is_alive()

    def close(self) -> None:
        if self._thread.is_alive():
            self.post(setattr, self, "_stopping", True)
            self._thread.join()
        self.waiters.close()
        self._watchers.close()
        self._helpers.close()

    def in_background(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """Run a look-up on a thread of its own; `then` gets its result or its exception."""
        self._helpers.run(work, then)

    @abstractmethod
    def _advance(self) -> None:
        """Start the work that the last events have made possible."""

    @abstractmethod
    def _tick(self, once_a_second: bool) -> None: ...

    def _report_health(self, reason: str | None) -> None:
        earlier, self._unhealthy = self._unhealthy, reason
        self.node.metrics.set(healthy=not reason)
        if bool(earlier) != bool(reason):
            logger.warning(reason or "This rank is healthy again.")
            if self._on_health is not None:
                self._on_health(reason)

    def _run(self) -> None:
        _guarded(self._bind_thread)
        next_tick = next_second = 0.0
        ends = [end for end in (self.node.forward, self.node.backward) if end is not None]
        while not self._stopping:
            self._asleep = True
            patience = 0.0 if self._commands else max(0.0, next_tick - time.monotonic())
            ready = self.connections.poller.poll(patience)
            self._asleep = False
            self.now = time.monotonic()
            for end in ends:
                end.local.now = self.now
            # The scheduler posts an abort before it frees a request's pages. Commands run in
            # order, so the request has failed before a worker can report what it read from them.
            self._run_commands()
            for descriptor, _ in ready:
                if handler := self.connections.handlers.get(descriptor):
                    _guarded(handler)
            # The handlers above may have posted commands, which need not wait for the next poll.
            self._run_commands()
            if self.now >= next_tick:
                next_tick, is_new_second = self.now + TICK_SECONDS, self.now >= next_second
                next_second = self.now + 1 if is_new_second else next_second
                _guarded(self.connections.end_silent)
                _guarded(self._tick, is_new_second)
            _guarded(self._advance)
            _guarded(self.links.send_unsent)
            _guarded(self.node.reports.publish)
        self.connections.close()

    def _silence_bell(self) -> None:
        _LIBC.eventfd_read(self._bell, ctypes.byref(ctypes.c_uint64()))

    def _run_commands(self) -> None:
        for _ in range(len(self._commands)):
            action, args = self._commands.popleft()
            _guarded(action, *args)


def _guarded(action: Callable[..., Any], *args: Any) -> None:
    try:
        action(*args)
    except Exception:
        logger.exception("Unexpected error in the transfer thread, which carries on")
