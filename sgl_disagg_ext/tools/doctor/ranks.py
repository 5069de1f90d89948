"""Checks that a prefill server's ranks are all registered, and can be reached from here."""

import socket
from concurrent.futures import ThreadPoolExecutor

from sgl_disagg_ext.addresses import is_loopback, join_address
from sgl_disagg_ext.bootstrap.client import BootstrapClient, BootstrapError, root_cause
from sgl_disagg_ext.protocol.topology import RankRecord, Topology
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, warned

_CONNECT_SECONDS = 3
_CONNECTIONS_AT_ONCE = 64
_RANKS_NAMED = 4

# By the `cause` of a `BootstrapError`.
_FIXES: dict[int | str, str] = {
    401: "Set SGL_DISAGG_TOKEN here to the value that the servers have.",
    404: "Wait for prefill to finish starting. If it has, read its log.",
    409: "Read the logs of the ranks named, and restart the prefill server.",
    "daemon": "Set SGL_DISAGG_BOOTSTRAP_URL here as on the servers.",
    "version": "Install the same sgl-disagg-ext here and on both servers.",
}


def check_topology(
    host: str, port: int, settings: Settings, seconds: float
) -> tuple[Check, Topology | None]:
    address = join_address(host, port)
    name = f"Topology at {address}"
    try:
        topology = BootstrapClient(settings, seconds).topology(address)
    except BootstrapError as error:
        fix = (
            f"Open port {port} to decode's hosts. If it has another address, use --bootstrap-host."
        )
        return failed(name, str(error), _FIXES.get(error.cause, fix)), None
    if absent := set(range(topology.dp_size)) - {rank.position.dp_rank for rank in topology.ranks}:
        listed = ", ".join(f"DP{number}" for number in sorted(absent)[:_RANKS_NAMED])
        return failed(name, f"a rank is missing or stale in {listed}", _FIXES[409]), topology
    sizes = f"DP {topology.dp_size}, PP {len(topology.layouts)}, TP {topology.layouts[0].tp_size}"
    return passed(name, f"whole: {sizes}"), topology


def check_control_ports(topology: Topology, host: str, port: int) -> Check:
    """Decode connects to these. Its own ports are not published, so only a request tries them."""
    name = f"Ranks of {join_address(host, port)}"
    local = [rank for rank in topology.ranks if is_loopback(rank.host)]
    if local and not is_loopback(host):
        return warned(
            name,
            f"{local[0].name} can be reached only from its own host",
            "If decode runs elsewhere, set SGLANG_HOST_IP on prefill to an address it reaches.",
        )
    with ThreadPoolExecutor(_CONNECTIONS_AT_ONCE) as pool:
        faults = list(filter(None, pool.map(_connection_fault, topology.ranks)))
    if not faults:
        return passed(name, f"{len(topology.ranks)} of {len(topology.ranks)} control ports answer")
    more = f"; and {len(faults) - _RANKS_NAMED} more" if len(faults) > _RANKS_NAMED else ""
    return failed(
        name,
        "; ".join(faults[:_RANKS_NAMED]) + more,
        "Set SGL_DISAGG_CONTROL_PORTS on prefill to a range that the firewall opens to decode, and "
        "SGLANG_HOST_IP to an address that decode reaches. Run this check from decode's host.",
    )


def _connection_fault(rank: RankRecord) -> str | None:
    try:
        socket.create_connection((rank.host, rank.port), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        return f"{rank.name}: {root_cause(error)}"
    return None
