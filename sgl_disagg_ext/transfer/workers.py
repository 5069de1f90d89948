"""Threads for work that blocks: kernels, events and the wire.

They are daemons, unlike those of `ThreadPoolExecutor`, so a write that never ends cannot keep the
process alive. A few are kept for good, because NVLink makes a stream for each new thread.
"""

import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

_LINGER_SECONDS = 30
_JOIN_SECONDS = 1

Task = tuple[Callable[[], Any], Callable[[Any], None]]
Inbox = queue.SimpleQueue[Task | None]


class Workers:
    """Work never waits for other work, unless `most` threads are already busy.

    Each thread first calls `prepare`. It hands each result to `report`, with the work's `then`.
    """

    def __init__(
        self,
        name: str,
        prepare: Callable[[], None],
        report: Callable[..., None],
        kept: int,
        most: float = float("inf"),
        linger: float | None = None,
    ) -> None:
        self._name, self._prepare, self._report, self._most = name, prepare, report, most
        self._linger = linger or _LINGER_SECONDS
        self._threads: dict[threading.Thread, Inbox] = {}
        # The thread that worked last is taken first: its caches are warm, and the rest can retire.
        self._idle: list[Inbox] = []
        self._backlog: deque[Task] = deque()
        self._lock = threading.Lock()
        self._idle += [self._add_thread(linger=None) for _ in range(kept)]

    def run(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """`then` gets what `work` returns, or the exception that it raises."""
        with self._lock:
            if self._idle:
                self._idle.pop().put((work, then))
            elif len(self._threads) < self._most:
                self._add_thread(self._linger).put((work, then))
            else:
                self._backlog.append((work, then))

    def close(self) -> None:
        """A thread that is inside Mooncake when Python exits aborts the process, so wait a bit."""
        threads, deadline = dict(self._threads), time.monotonic() + _JOIN_SECONDS
        for inbox in threads.values():
            inbox.put(None)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _add_thread(self, linger: float | None) -> Inbox:
        inbox: Inbox = queue.SimpleQueue()
        thread = threading.Thread(
            target=self._serve, args=(inbox, linger), name=self._name, daemon=True
        )
        thread.start()
        self._threads[thread] = inbox
        return inbox

    def _serve(self, inbox: Inbox, linger: float | None) -> None:
        prepared = False
        while (task := self._next_task(inbox, linger)) is not None:
            work, then = task
            try:
                if not prepared:
                    self._prepare()
                    prepared = True
                result = work()
            except Exception as error:
                result = error
            with self._lock:
                if self._backlog:
                    inbox.put(self._backlog.popleft())
                else:
                    self._idle.append(inbox)
            self._report(then, result)
            # An idle thread must not keep the last request's memory alive.
            del task, work, then, result

    def _next_task(self, inbox: Inbox, linger: float | None) -> Task | None:
        while True:
            try:
                return inbox.get(timeout=linger)
            except queue.Empty:
                with self._lock:
                    if inbox in self._idle:
                        self._idle.remove(inbox)
                        del self._threads[threading.current_thread()]
                        return None
