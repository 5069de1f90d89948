"""Checks of the machine's settings, RDMA devices, ports and limits."""

from itertools import islice

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import MIB, NIXL, Settings
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, refused, skipped, warned
from sgl_disagg_ext.tools.doctor.host import Host
from sgl_disagg_ext.tools.launch.ports import is_free
from sgl_disagg_ext.wire.mooncake.causes import CUDA_IPC, MNNVL, asks_for_nvlink
from sgl_disagg_ext.wire.mooncake.library import (
    PORT_BOUNDS,
    PORT_RANGE,
    accepts_port_bound,
    check_environment,
)
from sgl_disagg_ext.wire.mooncake.transport import TCP, TransportRequest
from sgl_disagg_ext.wire.nixl.options import Options

NOT_FOR_MAPPED = "not needed, as the mapped wire is chosen"

_ACCEPT_TCP = "or set SGL_DISAGG_TRANSPORT=tcp on both servers to accept TCP"
_LARGE_GPU_BYTES = 1 << 40
_MIN_EPHEMERAL_PORTS = 10000
# SGLang asks for the first. It runs up to 4,096 requests, each with a socket, and queues more.
_WANTED_FILES, _AMPLE_FILES, _MIN_FILES = 65535, 16384, 4096


def read_settings(host: Host) -> Settings:
    return Settings.from_env(host.environ)


def uses_mapped_wire(host: Host) -> bool:
    """Invalid settings have a check of their own."""
    try:
        return read_settings(host).is_mapped
    except ConfigError:
        return False


def uses_nixl(host: Host) -> bool:
    try:
        return read_settings(host).transport == NIXL
    except ConfigError:
        return False


def check_settings(host: Host) -> Check:
    try:
        settings = read_settings(host)
        if not settings.is_mapped:
            _transport(host)
        if settings.uses_mooncake:
            check_environment(host.environ)
    except ConfigError as error:
        return refused("Settings", error, "Correct the variable, or unset it.")
    token = "no token" if settings.token is None else "a token"
    largest = Settings.from_env(host.environ, gpu_bytes=_LARGE_GPU_BYTES if host.gpus else 0)
    staging = " to ".join(map(str, sorted({x.staging_bytes // MIB for x in (settings, largest)})))
    detail = f"transport {settings.transport}, {staging} MiB of staging, {token}"
    return passed("Settings", detail)


def check_rdma(host: Host, protocol: str | None = None) -> Check:
    """`protocol` is the transport that Mooncake chose, if it has been asked."""
    name = "RDMA devices"
    if uses_mapped_wire(host):
        return passed(name, NOT_FOR_MAPPED)
    try:
        request = _transport(host)
    except ConfigError:
        return skipped(name, "needs valid settings")
    if request.protocol == TCP:
        return passed(name, "not needed, as TCP is chosen")
    if protocol in (CUDA_IPC, MNNVL) or (protocol is None and asks_for_nvlink(host.environ)):
        return passed(name, "not needed, as NVLink is chosen")
    ports = _rdma_ports(host)
    active = [port for port, state in ports.items() if state == "ACTIVE"]
    down = ", ".join(f"{port} is {state}" for port, state in ports.items() if state != "ACTIVE")
    if not active:
        fix = "Check the cable and the subnet manager" if ports else "Load the adapter's driver"
        if uses_nixl(host):
            detail = f"{down or 'none found'}, so NIXL has only NVLink and TCP"
            return warned(name, detail, f"{fix}, unless NVLink joins all the servers.")
        if request.needs_fabric:
            detail = f"{down or 'none found'}, and {request.needs_fabric}"
            return failed(name, detail, f"{fix}, {_ACCEPT_TCP}.")
        return warned(name, f"{down or 'none found'}, so TCP is used", f"{fix}, {_ACCEPT_TCP}.")
    if not any((host.root / "dev/infiniband").glob("uverbs*")):
        fix = "Start the container with --device /dev/infiniband, or run: modprobe ib_uverbs"
        return failed(name, f"{active[0]} is active, but /dev/infiniband has no device", fix)
    if down:
        fix = "Name the active ones with --disaggregation-ib-device."
        return warned(name, f"{', '.join(active)} active; {down}", fix)
    return passed(name, f"{', '.join(active)} active")


def check_locked_memory(host: Host) -> Check:
    name = "Locked memory"
    if uses_mapped_wire(host):
        return passed(name, NOT_FOR_MAPPED)
    try:
        over_tcp = _transport(host).protocol == TCP
    except ConfigError:
        return skipped(name, "needs valid settings")
    if host.max_locked_bytes is None:
        return passed(name, "unlimited")
    if over_tcp or not _rdma_ports(host):
        return passed(name, "not needed without RDMA")
    # A warning only: CAP_IPC_LOCK lifts the limit, and the servers may have it.
    return warned(
        name,
        f"limited to {host.max_locked_bytes / MIB:g} MiB, and RDMA pins every pool",
        "Lift it: ulimit -l unlimited, Docker's --ulimit memlock=-1, or LimitMEMLOCK=infinity.",
    )


def check_ports(host: Host) -> Check:
    name = "Port ranges"
    try:
        control = read_settings(host).control_port_range()
    except ConfigError:
        return skipped(name, "needs valid settings")
    ranks, needs, data_ports = max(host.gpus, 1), [], "no data ports"
    if uses_nixl(host):
        data_ports = f"data on {host.environ.get('UCX_TCP_PORT_RANGE', 'any port')}"
    elif not uses_mapped_wire(host):
        bounds = [host.environ.get(variable, str(port)) for variable, port in PORT_BOUNDS.items()]
        if not all(map(accepts_port_bound, bounds)) or int(bounds[0]) > int(bounds[1]):
            return failed(
                name,
                f"Mooncake does not accept the port range {bounds[0]!r} to {bounds[1]!r}",
                f"Set {PORT_RANGE} to a range within 1024–32767.",
            )
        data = range(int(bounds[0]), int(bounds[1]) + 1)
        needs, data_ports = [("Mooncake's", data, 2 * ranks, PORT_RANGE)], f"data on {_span(data)}"
    if control is not None:
        needs.append(("control", control, ranks, "SGL_DISAGG_CONTROL_PORTS"))
    for kind, ports, needed, variable in needs:
        if (free := len(list(islice(filter(is_free, ports), needed)))) < needed:
            detail = f"{free} of the {kind} ports {_span(ports)} are free, and {needed} are needed"
            return failed(name, detail, f"Widen {variable}, or stop what holds those ports.")
    ephemeral = [int(port) for port in host.read("proc/sys/net/ipv4/ip_local_port_range").split()]
    if len(ephemeral) == 2 and (count := ephemeral[1] - ephemeral[0] + 1) < _MIN_EPHEMERAL_PORTS:
        fix = "Run: sysctl -w net.ipv4.ip_local_port_range='32768 60999'"
        return warned(name, f"only {count:,} ports are left for outgoing connections", fix)
    where = "any port" if control is None else _span(control)
    return passed(name, f"{data_ports}, control on {where}")


def check_open_files(host: Host) -> Check:
    name, limit = "Open files", host.max_open_files
    if limit is None or limit >= _AMPLE_FILES:
        return passed(name, "unlimited" if limit is None else f"up to {limit:,}")
    fix = (
        f"Raise it to {_WANTED_FILES}: in Docker, --ulimit nofile={_WANTED_FILES}; "
        f"in systemd, LimitNOFILE={_WANTED_FILES}; otherwise in /etc/security/limits.conf."
    )
    detail = f"the hard limit is {limit:,}, and every request in flight takes a socket"
    return (failed if limit < _MIN_FILES else warned)(name, detail, fix)


def _transport(host: Host) -> TransportRequest:
    if uses_nixl(host):
        asks_for_tcp = Options.read(None, host.environ).asks_for_tcp
        return TransportRequest(protocol=TCP if asks_for_tcp else NIXL)
    return TransportRequest.resolve(read_settings(host), None, host.gpus > 0, host.environ)


def _rdma_ports(host: Host) -> dict[str, str]:
    """Each port, as `device:number`, and its state. The kernel writes that as `4: ACTIVE`."""
    ports = sorted((host.root / "sys/class/infiniband").glob("*/ports/*"))
    return {
        f"{port.parents[1].name}:{port.name}": host.read(port / "state").rpartition(" ")[2]
        or "unknown"
        for port in ports
    }


def _span(ports: range) -> str:
    return f"{ports[0]}–{ports[-1]}"
