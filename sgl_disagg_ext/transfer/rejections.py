"""Tells a prefill's ranks of a request that one side turned down before it had any link."""

import logging
import threading
from functools import partial
from typing import Any, Literal

import zmq

from sgl_disagg_ext.addresses import is_ipv6, join_address
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.channel import lone_frame
from sgl_disagg_ext.protocol.messages import Reject
from sgl_disagg_ext.protocol.states import failure
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.workers import Workers

logger = logging.getLogger(__name__)

Side = Literal["prefill", "decode"]

_MAX_QUEUED = 4096
_TIMEOUT_SECONDS = 2


class Rejections:
    """Best effort: where word does not get through, the other side's timeout ends the request."""

    def __init__(self, side: Side, settings: Settings) -> None:
        self._side = side
        self._token = settings.token or ""
        self._client = BootstrapClient(settings, _TIMEOUT_SECONDS, guarded=side == "decode")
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
            frame = lone_frame(Reject(self._token, room, self._side, why))
            topology = self._client.topology(address)
            context: zmq.Context[Any] = zmq.Context()
            for rank in topology.ranks:
                with context.socket(zmq.DEALER) as dealer:
                    dealer.setsockopt(zmq.LINGER, _TIMEOUT_SECONDS * 1000)
                    dealer.setsockopt(zmq.IPV6, is_ipv6(rank.host))
                    dealer.connect(f"tcp://{join_address(rank.host, rank.port)}")
                    dealer.send(frame, zmq.NOBLOCK)
            context.term()
            if self._side == "prefill" and topology.dp_size > 1:
                # Decode may be waiting to learn the DP rank, and any of them can now tell it.
                self._client.register_dp_rank(address, room, 0)
        except (DisaggError, zmq.ZMQError, OverflowError) as error:
            logger.debug("Could not announce the rejection of room %d: %s", room, error)
        finally:
            self._space.release()
