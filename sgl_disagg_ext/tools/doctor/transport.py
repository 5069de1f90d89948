"""Checks of the transport that a server really gets here, and of its way to GPU memory."""

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import MAPPED, MAPPED_HOST, NIXL
from sgl_disagg_ext.tools.doctor.check import Check, passed, refused, skipped
from sgl_disagg_ext.tools.doctor.host import Host
from sgl_disagg_ext.tools.doctor.probe import probe_protocol
from sgl_disagg_ext.wire.mapped.obstacles import export_obstacle
from sgl_disagg_ext.wire.mooncake.causes import CUDA_IPC, MNNVL, gpu_obstacle

TRANSPORT = "Transport"

_TITLES = {CUDA_IPC: "NVLink within this host, by CUDA IPC", MNNVL: "NVLink between hosts (MNNVL)"}
_MAPPED_MEMORY = {MAPPED: "GPU memory", MAPPED_HOST: "shared memory"}


def check_transport(host: Host) -> tuple[Check, str | None]:
    """Also gives the wire's name for the transport, if it starts."""
    try:
        protocol = probe_protocol(host.environ, host.gpus > 0)
    except ConfigError as error:
        return refused(TRANSPORT, error, "Check the adapters and the wire's variables."), None
    if protocol in _MAPPED_MEMORY:
        detail = f"the mapped wire wrote into another process's {_MAPPED_MEMORY[protocol]}"
        return passed(TRANSPORT, detail), protocol
    if protocol == NIXL:
        return passed(TRANSPORT, "NIXL starts on UCX, which chooses a way for each peer"), protocol
    return passed(TRANSPORT, f"Mooncake uses {_TITLES.get(protocol, protocol.upper())}"), protocol


def check_gpu_memory(host: Host, protocol: str | None) -> Check:
    name = "GPU memory"
    if not host.gpus:
        return passed(name, "there is no GPU")
    if protocol is None:
        return skipped(name, "needs a transport")
    if protocol == NIXL:
        return passed(name, "each link is refused if UCX falls back to TCP unasked")
    if protocol == MAPPED:
        obstacle = export_obstacle(host.environ)
    else:
        obstacle = gpu_obstacle(protocol, host.environ, str(host.root))
    if obstacle is not None:
        return refused(name, obstacle, "")
    return passed(name, "no known obstacle keeps the transport from it")
