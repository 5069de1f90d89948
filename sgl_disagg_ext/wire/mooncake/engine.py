"""Mooncake's transfer engine, used only through calls that say when a descriptor has ended."""

import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from itertools import product
from typing import Any

from sgl_disagg_ext.addresses import is_ipv6, join_address
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels import cuda_driver
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.costs import costs_of
from sgl_disagg_ext.wire.descriptors import Descriptors
from sgl_disagg_ext.wire.mooncake import causes
from sgl_disagg_ext.wire.mooncake.batches import Batches
from sgl_disagg_ext.wire.mooncake.library import load_mooncake, prepare_environment, tcp_lanes
from sgl_disagg_ext.wire.mooncake.native import register_for_local_use
from sgl_disagg_ext.wire.mooncake.ports import Ports
from sgl_disagg_ext.wire.mooncake.segment import Segment, ask_segment, break_queue_pairs
from sgl_disagg_ext.wire.mooncake.sessions import Sessions
from sgl_disagg_ext.wire.mooncake.transport import TCP, TransportRequest

logger = logging.getLogger(__name__)

_DONE, _FAILED = 1, -1
_OVERLAP = -7
# No process can have registered this address.
_NOWHERE = 8
_START_ATTEMPTS = 4


class PendingWrite:
    """Descriptors with a handle each. Every look at one gives up the GIL, so keep them few."""

    def __init__(self, engine: Any, handles: list[int], failed: bool) -> None:
        self._engine = engine
        self._handles = deque(handles)
        self.failed = failed

    def query(self) -> bool:
        """True once Mooncake has finished with every descriptor, for better or worse."""
        while self._handles:
            status = self._engine.transfer_check_status(self._handles[0])
            if status not in (_DONE, _FAILED):
                return False
            # Mooncake has freed the handle; another look at it would crash.
            self._handles.popleft()
            self.failed |= status == _FAILED
        return True


class Engine:
    """A `session` is the name under which Mooncake writes to a peer."""

    def __init__(self, host: str, request: TransportRequest, nat: Sequence[Network] = ()) -> None:
        # Mooncake reads some of its variables when it is imported.
        prepare_environment(request.protocol == TCP, is_ipv6(host), request.cuda)
        mooncake = load_mooncake()
        self._cuda = request.cuda
        self._loopback = "::1" if is_ipv6(host) else "127.0.0.1"
        unmet = causes.unmet_request(mooncake, request.protocol, os.environ)
        name = f"[{host}]" if is_ipv6(host) else host
        self.ports = Ports(host, nat)
        if not self._start(mooncake, name, request):
            raise ConfigError(
                f"Mooncake could not start on {host} with protocol {request.protocol}",
                fix=unmet or "Its own log lines above give the cause.",
            )
        self.session = join_address(host, self.handshake_port)
        # The wheel and the environment decide the transport, whatever protocol was asked for.
        segment = self._segment()
        self.protocol = segment.protocol
        self.adapters = segment.adapters if self.protocol == "rdma" else ()
        if self.protocol == TCP and request.needs_fabric:
            raise ConfigError(
                f"Mooncake fell back to TCP, but {request.needs_fabric}",
                fix=f"{causes.why_tcp(mooncake, request.protocol, os.environ)} "
                "To accept TCP, set SGL_DISAGG_TRANSPORT=tcp on both servers.",
            )
        if unmet and request.protocol != TCP:
            logger.warning("%s It uses %s instead.", unmet, self.protocol)
        self.costs, self._lanes = costs_of(self.protocol), tcp_lanes()
        self._native = library, pointer = mooncake.__file__ or "", self._engine.get_engine_ptr()
        try:
            self._batches = Batches(library, pointer, self.costs.wait_precision)
            self._sessions = Sessions(library, pointer)
        except AttributeError as error:
            raise ConfigError(
                f"This Mooncake lacks a C++ method that the backend needs ({error})",
                fix="Install a wheel of release 0.3.13 or 0.3.14.",
            ) from None

    def _start(self, mooncake: Any, name: str, request: TransportRequest) -> bool:
        """Mooncake picks a free port and binds it later, so a rank beside us can take it first.

        And a port that a stranger has reached before its gate stands cannot get one.
        """
        for attempts_left in reversed(range(_START_ATTEMPTS)):
            self._engine = mooncake.TransferEngine()
            try:
                if not self._engine.initialize(
                    name, "P2PHANDSHAKE", request.protocol, request.ib_devices
                ):
                    self._guard_ports()
                    return True
            except (OSError, RuntimeError) as error:
                if not attempts_left:
                    raise ConfigError(f"Mooncake could not start on {name}: {error}") from None
        return False

    def _guard_ports(self) -> None:
        self.handshake_port: int = self._engine.get_rpc_port()
        self.ports.guard_handshake(self.handshake_port)
        segment = self._segment()
        self.data_port = segment.tcp_data_port if segment.protocol == TCP else 0
        self.ports.guard_data(self.data_port)

    def register(self, regions: Sequence[Region], writable: bool) -> None:
        """Only RDMA can register memory without offering it to peers. TCP sends from any memory."""
        addresses, sizes = [r.address for r in regions], [r.size for r in regions]
        if self.protocol == TCP and not writable:
            return
        if self.adapters and not writable:
            status = register_for_local_use(*self._native, regions)
        else:
            status = self._engine.batch_register_memory(addresses, sizes)
        if status:
            cause = causes.why_unregistered(self.protocol, self._cuda, os.environ)
            raise ConfigError(
                f"Mooncake could not register {len(regions)} buffers of {sum(sizes)} bytes "
                f"(status {status}): {'two of them overlap.' if status == _OVERLAP else cause}"
            )
        if writable and self.protocol in causes.NVLINK:
            self._check_mappable(regions)

    def _check_mappable(self, regions: Sequence[Region]) -> None:
        """MNNVL accepts any memory, but tells its peers only of what they can map.

        A peer's mapping begins where the allocation does. If Mooncake has published any other
        address for it, every write would be shifted by the difference.
        """
        segment, driver = self._segment(), cuda_driver.Driver()
        for region in regions:
            published = segment.buffer_of(region)
            if published is None:
                raise causes.needs_custom_pool()
            if published.addr != cuda_driver.allocation_of(driver, region.address).start:
                raise causes.shifts_writes()

    def session_for(self, session: str, epoch: str, link: str = "") -> str:
        """On RDMA each link has a name of its own, so that `abandon` can end its writes alone."""
        return self._sessions.name_for(session, f"{epoch} {link}" if self.adapters else epoch)

    def abandon(self, session: str) -> None:
        # Mooncake's retry would fetch the keys of whichever process then has the peer's port.
        self._sessions.forget(session)

    def disconnect(self, peer_adapters: Sequence[str]) -> None:
        """On RDMA, free the connections to a peer. Nothing that it has sent can land after it."""
        for own, peer in product(self.adapters, peer_adapters):
            break_queue_pairs(self._loopback, self.handshake_port, own, peer)

    def deliver(self, session: str, descriptors: Descriptors) -> bool:
        """Returns when every descriptor has ended, and says whether all of them arrived."""
        with self._sessions.submitting(session):
            batch = self._engine.batch_transfer_async_write(session, *descriptors)
        expected_seconds = sum(descriptors.lengths) / self.costs.bytes_per_second
        return bool(batch) and self._batches.wait(batch, len(descriptors.lengths), expected_seconds)

    def write(self, session: str, descriptors: Descriptors) -> PendingWrite:
        """Submit the descriptors one by one, and leave the waiting to the caller."""
        handles: list[int] = []
        for descriptor in zip(*descriptors, strict=True):
            with self._sessions.submitting(session):
                handle = self._engine.transfer_submit_write(session, *descriptor)
            if not handle:
                return PendingWrite(self._engine, handles, failed=True)
            handles.append(handle)
        return PendingWrite(self._engine, handles, failed=False)

    def hang_up(self, session: str, source: int) -> PendingWrite:
        """Mooncake closes a TCP connection only when a write on it fails, so make one fail."""
        return self._write_on_every_lane(session, Descriptors([source], [_NOWHERE], [1]))

    def probe(self, session: str, descriptors: Descriptors, timeout: float) -> PendingWrite:
        """Returns its last try, which may not have ended.

        It knocks first, because a first write to a dead peer would hold an engine-wide lock.
        """
        deadline = time.monotonic() + timeout
        if self._engine.send_probe(session):
            return PendingWrite(self._engine, [], failed=True)
        # Each pooled connection to an earlier process at the same port fails once.
        while True:
            pending = self._write_on_every_lane(session, descriptors)
            while not pending.query() and time.monotonic() < deadline:
                time.sleep(0.001)
            if not pending.failed or time.monotonic() >= deadline:
                return pending
            time.sleep(0.1)

    def close(self) -> None:
        self._batches.close()

    def _write_on_every_lane(self, session: str, descriptors: Descriptors) -> PendingWrite:
        return self.write(session, Descriptors(*(column * self._lanes for column in descriptors)))

    def _segment(self) -> Segment:
        return ask_segment(self._loopback, self.handshake_port)
