"""Tells each prefill's bootstrap service what this server's door has seen.

`protocol/doors.py` says why. A report that is lost does no lasting harm: the next one repeats what
is inside, and a request that was turned down ends later, as one that never came.
"""

import asyncio
import contextlib
import logging
import threading
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.doors import (
    LONGEST_REASON,
    REASONS_AT_ONCE,
    REPORT_SECONDS,
    ROOMS_AT_ONCE,
    DoorReport,
    Rejection,
    Role,
)
from sgl_disagg_ext.protocol.limits import MAX_ROOMS
from sgl_disagg_ext.protocol.routing import MAX_LOOKUPS, MAX_PREFILLS
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.workers import Workers

logger = logging.getLogger(__name__)

# The address of a request's prefill, and its room.
Half = tuple[str, int]
# They are read anew for each report, because a batch gets its rooms only behind the door.
Halves = Callable[[], Iterable[Half]]

# A blocked door says so to the prefills that it has seen in this time.
_REMEMBERED_SECONDS = 600.0


class Door:
    def __init__(self, role: Role, settings: Settings, key: str = "") -> None:
        """On prefill, `key` is that of its server."""
        self._role = role
        self._client = BootstrapClient(settings, REPORT_SECONDS, role == "decode", key)
        self._workers = Workers("sgl-disagg-door", lambda: None, lambda *_: None, 0, MAX_LOOKUPS, 1)
        self._inside: dict[object, tuple[float, Halves]] = {}
        self._rejected: deque[tuple[str, int, str]] = deque(maxlen=MAX_ROOMS)
        self._seen: OrderedDict[str, float] = OrderedDict()
        # The addresses to which a report is on its way.
        self._busy: set[str] = set()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._loop_has_answered, self._is_blind = True, False
        self._wake = threading.Event()
        threading.Thread(target=self._run, name="sgl-disagg-door", daemon=True).start()

    @contextlib.contextmanager
    def holding(self, halves: Halves) -> Iterator[Callable[[], object]]:
        """Call this in the server's event loop. It gives a function that ends the stay early."""
        self._loop, key, now = asyncio.get_running_loop(), object(), time.monotonic()
        self._inside[key] = now, halves
        for address, _ in halves():
            self._remember(address, now)
        leave = partial(self._inside.pop, key, None)
        try:
            yield leave
        finally:
            leave()

    def cannot_see(self, address: str) -> None:
        """This server takes requests where no hook sees them, so it always counts as blocked."""
        self._is_blind = True
        self._remember(address, float("inf"))

    def reject(self, address: str, room: int, reason: object) -> None:
        if 0 < room < 1 << 63:
            self._rejected.append((address, room, str(reason)[:LONGEST_REASON]))
            self._wake.set()

    def _remember(self, address: str, now: float) -> None:
        self._seen[address] = now
        self._seen.move_to_end(address)
        if len(self._seen) > MAX_PREFILLS:
            self._seen.popitem(last=False)

    def _run(self) -> None:
        due = time.monotonic() + REPORT_SECONDS
        # A report to a busy address waits here, until the next one takes its place.
        reports: dict[str, DoorReport] = {}
        while True:
            self._wake.wait(max(0.0, due - time.monotonic()))
            self._wake.clear()
            if (now := time.monotonic()) >= due:
                due, reports = now + REPORT_SECONDS, self._of_those_inside(now)
            busy = set(self._busy)
            for _ in range(len(self._rejected)):
                address, room, reason = rejection = self._rejected.popleft()
                if address in busy:
                    self._rejected.append(rejection)
                else:
                    reports.setdefault(address, DoorReport(self._role)).rejected.append(
                        Rejection(room, reason)
                    )
            for address in reports.keys() - busy:
                self._busy.add(address)
                self._workers.run(
                    partial(self._deliver, address, reports.pop(address)), lambda _: None
                )

    def _of_those_inside(self, now: float) -> dict[str, DoorReport]:
        is_blocked, reports = self._is_blind or self._is_loop_blocked(), {}
        for address, seen in self._seen.copy().items() if is_blocked else ():
            if now < seen + _REMEMBERED_SECONDS:
                reports[address] = DoorReport(self._role, is_blocked=True)
        for since, halves in self._inside.copy().values():
            for address, room in halves() if now >= since + REPORT_SECONDS else ():
                reports.setdefault(address, DoorReport(self._role)).inside.append(room)
        return reports

    def _is_loop_blocked(self) -> bool:
        """A long tokenization blocks it, and the requests behind that one wait in their sockets."""
        is_blocked = not self._loop_has_answered
        if self._loop is not None and self._loop.is_running() and not is_blocked:
            self._loop_has_answered = False
            with contextlib.suppress(RuntimeError):
                self._loop.call_soon_threadsafe(setattr, self, "_loop_has_answered", True)
        return is_blocked and self._loop is not None and self._loop.is_running()

    def _deliver(self, address: str, report: DoorReport) -> None:
        inside, rejected = report.inside, report.rejected
        try:
            while True:
                some = inside[:ROOMS_AT_ONCE], rejected[:REASONS_AT_ONCE]
                self._client.report_door(address, DoorReport(self._role, *some, report.is_blocked))
                del inside[:ROOMS_AT_ONCE], rejected[:REASONS_AT_ONCE]
                if not (inside or rejected):
                    return
        except (DisaggError, UnicodeError) as error:
            logger.debug("Could not report to the prefill at %s: %s", address, error)
        finally:
            self._busy.discard(address)
            self._wake.set()
