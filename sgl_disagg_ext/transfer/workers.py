"""Threads for work that blocks: kernels, events and the wire.

They are daemons, unlike those of `ThreadPoolExecutor`, so a write that never ends cannot keep the
process alive. A few are kept for good, because NVLink makes a stream for each new thread.
"""

import queue
import threading
import time
from collections.abc import Callable
from typing import Any

_LINGER_SECONDS = 30
_JOIN_SECONDS = 1

Task = tuple[Callable[[], Any], Callable[[Any], None]]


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
    ) -> None:
        self._name, self._prepare, self._report, self._most = name, prepare, report, most
        self._tasks: queue.SimpleQueue[Task | None] = queue.SimpleQueue()
        self._threads: set[threading.Thread] = set()
        self._unfinished = 0
        self._lock = threading.Lock()
        for _ in range(kept):
            self._add_thread(linger=None)

    def run(self, work: Callable[[], Any], then: Callable[[Any], None]) -> None:
        """`then` gets what `work` returns, or the exception that it raises."""
        with self._lock:
            if len(self._threads) <= min(self._unfinished, self._most - 1):
                self._add_thread(_LINGER_SECONDS)
            self._unfinished += 1
        self._tasks.put((work, then))

    def close(self) -> None:
        """A thread that is inside Mooncake when Python exits aborts the process, so wait a bit."""
        threads, deadline = list(self._threads), time.monotonic() + _JOIN_SECONDS
        for _ in threads:
            self._tasks.put(None)
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _add_thread(self, linger: float | None) -> None:
        thread = threading.Thread(target=self._serve, args=(linger,), name=self._name, daemon=True)
        thread.start()
        self._threads.add(thread)

    def _serve(self, linger: float | None) -> None:
        prepared = False
        while (task := self._next_task(linger)) is not None:
            work, then = task
            try:
                if not prepared:
                    self._prepare()
                    prepared = True
                result = work()
            except Exception as error:
                result = error
            with self._lock:
                self._unfinished -= 1
            self._report(then, result)
            # An idle thread must not keep the last request's memory alive.
            del task, work, then, result

    def _next_task(self, linger: float | None) -> Task | None:
        while True:
            try:
                return self._tasks.get(timeout=linger)
            except queue.Empty:
                with self._lock:
                    if self._unfinished < len(self._threads):
                        self._threads.remove(threading.current_thread())
                        return None
