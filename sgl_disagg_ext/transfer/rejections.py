"""Tells a prefill's ranks of a request that one side turned down before it had any link."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.messages import Noted, Reject
from sgl_disagg_ext.protocol.states import failure
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.control.dialing import ask
from sgl_disagg_ext.transfer.workers import Workers

logger = logging.getLogger(__name__)

Side = Literal["prefill", "decode"]

_MAX_QUEUED = 4096
_TIMEOUT_SECONDS = 2
_RANKS_AT_ONCE = 16


class Rejections:
    """Best effort: where word does not get through, the other side's timeout ends the request."""

    def __init__(self, side: Side, settings: Settings, key: str = "") -> None:
        """On prefill, `key` is that of its server."""
        self._side = side
        self._token = settings.token
        self._client = BootstrapClient(settings, _TIMEOUT_SECONDS, side == "decode", key)
        self._workers = Workers(
            "sgl-disagg-reject", lambda: None, lambda *_: None, 0, most=4, linger=1
        )
        self._space = threading.Semaphore(_MAX_QUEUED)

    def announce(self, address: str, room: int, reason: object) -> None:
        if self._space.acquire(blocking=False):
            self._workers.run(partial(self._deliver, address, room, reason), lambda _: None)

    def _deliver(self, address: str, room: int, reason: object) -> None:
        why = failure("rejected", f"{self._side} turned the request down: {reason}")
        try:
            topology = self._client.topology(address)
            with ThreadPoolExecutor(_RANKS_AT_ONCE) as pool:
                list(pool.map(partial(self._tell, Reject(room, self._side, why)), topology.ranks))
            if self._side == "prefill" and topology.dp_size > 1:
                # Decode may be waiting to learn the DP rank, and any of them can now tell it.
                self._client.register_dp_rank(address, room, 0)
        except (DisaggError, OverflowError) as error:
            logger.debug("Could not announce the rejection of room %d: %s", room, error)
        finally:
            self._space.release()

    def _tell(self, rejection: Reject, rank: RankRecord) -> None:
        try:
            ask(rank, self._token, GRACE_SECONDS, rejection, Noted)
        except (DisaggError, OSError, UnicodeError) as error:
            logger.debug("Could not tell %s of room %d: %s", rank.name, rejection.room, error)
