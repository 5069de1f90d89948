"""Keeps one prefill rank registered, and tells its server's bootstrap port which rooms it took."""

import logging
import queue
import threading
from collections.abc import Callable
from functools import partial

from sgl_disagg_ext.bootstrap.client import BootstrapClient, BootstrapError, Unavailable
from sgl_disagg_ext.bootstrap.schema import RENEW_SECONDS
from sgl_disagg_ext.protocol.topology import Registration

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1
_MAX_QUEUED_ROOMS = 1 << 16


class Lease:
    """Registers in the background, because a server starts its ranks before its service."""

    def __init__(self, client: BootstrapClient, address: str, registration: Registration) -> None:
        self.registered = threading.Event()
        self._client = client
        self._address = address
        self._registration = registration
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="sgl-disagg-lease", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _keep(self) -> None:
        url, complaint, pause = None, None, 0.0
        while not self._stopped.wait(pause):
            try:
                url = url or self._client.instance_url(self._address)
                self._client.renew(url, self._registration)
            except BootstrapError as error:
                starting = url is None and isinstance(error, Unavailable)
                pause = min(RENEW_SECONDS / 2, pause + _RETRY_SECONDS)
                if str(error) != complaint and not (starting and pause < RENEW_SECONDS / 2):
                    complaint = str(error)
                    logger.warning("Not registered with the bootstrap service yet: %s", error)
            else:
                if complaint or not self.registered.is_set():
                    logger.info("Registered %s", self._registration.rank.name)
                self.registered.set()
                complaint, pause = None, RENEW_SECONDS


class RoomClaims:
    """Reports the rooms that this DP rank took, off the scheduler's thread."""

    def __init__(self, client: BootstrapClient, address: str, dp_rank: int) -> None:
        self._register = partial(client.register_dp_rank, address, dp_rank=dp_rank)
        self._queue: queue.Queue[tuple[int, Callable[[str], None]]] = queue.Queue(_MAX_QUEUED_ROOMS)
        threading.Thread(target=self._report, name="sgl-disagg-rooms", daemon=True).start()

    def claim(self, room: int, on_error: Callable[[str], None]) -> None:
        try:
            self._queue.put_nowait((room, on_error))
        except queue.Full:
            on_error(f"{_MAX_QUEUED_ROOMS} rooms are waiting to be reported")

    def _report(self) -> None:
        while True:
            room, on_error = self._queue.get()
            try:
                self._register(room)
            except BootstrapError as error:
                on_error(str(error))
