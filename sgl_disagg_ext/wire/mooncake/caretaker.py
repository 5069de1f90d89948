"""A thread that does, at their time, the chores that Mooncake leaves undone."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator

from sgl_disagg_ext.wire.mooncake.handshakes import Handshakes

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_JOIN_SECONDS = 1.0


class Caretaker:
    def __init__(self, bind_thread: Callable[[], None]) -> None:
        self._bind_thread = bind_thread
        self._handshakes = Handshakes()
        # Each entry is added and removed in one step, so the threads need no lock.
        self._watched: dict[object, tuple[float, str]] = {}
        self._chores: dict[Callable[[], None], float] = {}
        self._busy: list[threading.Thread] = []
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="sgl-disagg-caretaker", daemon=True)
        self._thread.start()

    @contextlib.contextmanager
    def watching(self, session: str, patience: float) -> Iterator[None]:
        """If the block takes longer than `patience`, hung handshakes with the peer are cut."""
        self._watched[token := object()] = time.monotonic() + patience, session
        try:
            yield
        finally:
            del self._watched[token]

    def later(self, seconds: float, chore: Callable[[], None]) -> None:
        """A chore may hang, so it gets a thread of its own."""
        self._chores[chore] = time.monotonic() + seconds

    def close(self) -> None:
        """A thread that is inside Mooncake when Python exits aborts the process, so wait a bit."""
        self._stopping.set()
        deadline = time.monotonic() + _JOIN_SECONDS
        for thread in (self._thread, *self._busy):
            thread.join(max(0.0, deadline - time.monotonic()))

    def _run(self) -> None:
        while not self._stopping.wait(_ROUND_SECONDS):
            now = time.monotonic()
            if slow := [session for due, session in list(self._watched.values()) if due <= now]:
                _logging_errors(self._handshakes.cut_slow, slow)
            self._busy = [thread for thread in self._busy if thread.is_alive()]
            for chore in [chore for chore, due in list(self._chores.items()) if due <= now]:
                del self._chores[chore]
                thread = threading.Thread(target=self._do, args=(chore,), daemon=True)
                thread.start()
                self._busy.append(thread)

    def _do(self, chore: Callable[[], None]) -> None:
        _logging_errors(self._bind_thread)
        _logging_errors(chore)


def _logging_errors(work: Callable[..., None], *arguments: object) -> None:
    try:
        work(*arguments)
    except Exception as error:
        logger.warning("Could not clean up after a peer: %r", error)
