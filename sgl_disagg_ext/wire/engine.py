"""Mooncake's transfer engine, used only through calls that say when a descriptor has ended."""

import json
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

from sgl_disagg_ext.addresses import is_ipv6, join_address, split_address
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.installation import load_mooncake
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.writes import Descriptors
from sgl_disagg_ext.wire.sockets import listening_ports
from sgl_disagg_ext.wire.transport import TCP, TransportRequest

_TCP_DEFAULTS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    # An overflow wedges a peer for good, and writes from a lost link stay queued.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}
_DONE, _FAILED = 1, -1
# No process can have registered this address.
_NOWHERE = 8
_DEFAULT_LANES = 4


class PendingWrite:
    """Each descriptor has its own handle: a batch reports its first failure while the rest run."""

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
    def __init__(self, host: str, request: TransportRequest) -> None:
        # Mooncake reads some of its variables when it is imported.
        _prepare_environment(host, request)
        mooncake = load_mooncake()
        ports_before = listening_ports()
        self._engine = mooncake.TransferEngine()
        name = f"[{host}]" if is_ipv6(host) else host
        if self._engine.initialize(name, "P2PHANDSHAKE", request.protocol, request.ib_devices):
            raise ConfigError(
                f"Mooncake could not start on {host} with protocol {request.protocol}; "
                "its own log lines above give the cause."
            )
        self.handshake_port: int = self._engine.get_rpc_port()
        self.session = join_address(host, self.handshake_port)
        # Only the TCP transport listens on a second port.
        self.data_port = min(listening_ports() - ports_before - {self.handshake_port}, default=0)
        self.transport = self._installed_transport(request)
        lanes = os.environ.get("MC_TCP_LANES_PER_PEER", "")
        self._lanes = min(int(lanes), 16) if lanes.isdecimal() else _DEFAULT_LANES
        self._epochs: dict[str, tuple[str, int]] = {}

    def register(self, regions: Sequence[Region]) -> None:
        addresses, sizes = [r.address for r in regions], [r.size for r in regions]
        status = self._engine.batch_register_memory(addresses, sizes)
        if status:
            hint = "two of them overlap" if status == -7 else "check `ulimit -l` and GPUDirect"
            raise ConfigError(
                f"Mooncake could not register {len(regions)} buffers of {sum(sizes)} bytes "
                f"(status {status}): {hint}."
            )

    def session_for(self, session: str, epoch: str) -> str:
        """Mooncake never forgets what it learnt of a session, so a restarted peer gets a new name.

        Its port is spelled with one more leading zero.
        """
        known, restarts = self._epochs.get(session, (epoch, 0))
        restarts += known != epoch
        self._epochs[session] = epoch, restarts
        host, port = split_address(session)
        return join_address(host, "0" * restarts + str(port))

    def write(self, session: str, descriptors: Descriptors) -> PendingWrite:
        handles: list[int] = []
        for descriptor in zip(*descriptors, strict=True):
            handle = self._engine.transfer_submit_write(session, *descriptor)
            if not handle:
                return PendingWrite(self._engine, handles, failed=True)
            handles.append(handle)
        return PendingWrite(self._engine, handles, failed=False)

    def hang_up(self, session: str, source: int) -> PendingWrite:
        """Mooncake closes a TCP connection only when a write on it fails, so make one fail."""
        return self._write_on_every_lane(session, Descriptors([source], [_NOWHERE], [1]))

    def greet(self, session: str, descriptors: Descriptors, timeout: float) -> bool:
        """Make first contact. Blocks, so it has a thread of its own.

        Mooncake holds an engine-wide lock during a first write, so the probe goes first.
        """
        deadline = time.monotonic() + timeout
        if self._engine.send_probe(session):
            return False
        # Each pooled connection to an earlier process at the same port fails once.
        while time.monotonic() < deadline:
            pending = self._write_on_every_lane(session, descriptors)
            while not pending.query():
                if time.monotonic() > deadline:
                    return False
                time.sleep(0.001)
            if not pending.failed:
                return True
            time.sleep(0.1)
        return False

    def _write_on_every_lane(self, session: str, descriptors: Descriptors) -> PendingWrite:
        return self.write(session, Descriptors(*(column * self._lanes for column in descriptors)))

    def _installed_transport(self, request: TransportRequest) -> str:
        if request.protocol == TCP:
            return TCP
        if not self.data_port or self._sees_adapters(request):
            over_nvlink = "MC_FORCE_MNNVL" in os.environ or "MC_INTRANODE_NVLINK" in os.environ
            return "nvlink" if over_nvlink else request.protocol
        if request.needs_fabric:
            raise ConfigError(
                f"Mooncake found no RDMA device and fell back to TCP, but {request.needs_fabric}. "
                "Check `ibv_devices` and that /dev/infiniband is visible here, or set "
                "SGL_DISAGG_TRANSPORT=tcp on both servers to accept TCP."
            )
        return TCP

    def _sees_adapters(self, request: TransportRequest) -> bool:
        if not os.path.isdir("/sys/class/infiniband"):
            return False
        adapters = json.loads(self._engine.get_local_topology(request.ib_devices) or "{}")
        return any(any(choices) for choices in adapters.values())


def _prepare_environment(host: str, request: TransportRequest) -> None:
    if os.environ.get("MC_TCP_PROTO") == "1":
        raise ConfigError("MC_TCP_PROTO=1 reports writes before they have landed. Unset it.")
    for name, value in _TCP_DEFAULTS.items():
        os.environ.setdefault(name, value)
    if request.protocol == TCP:
        os.environ["MC_FORCE_TCP"] = "1"
    if is_ipv6(host):
        os.environ["MC_USE_IPV6"] = "1"
