"""Why Mooncake chose TCP, or cannot register or reach memory. Mooncake gives only a number."""

from collections.abc import Mapping
from pathlib import Path
from types import ModuleType

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.wire.mooncake.library import PORT_RANGE

# Mooncake's names for NVLink within a host, through CUDA IPC, and for NVLink between hosts.
CUDA_IPC, MNNVL = "nvlink_intra", "nvlink"
NVLINK = (CUDA_IPC, MNNVL)

# A variable that asks for NVLink, the flag of a build that has that kind, and where to get one.
_NVLINK_REQUESTS = {
    "MC_INTRANODE_NVLINK": ("SUPPORT_INTRA_NVLINK", "x86"),
    "MC_FORCE_MNNVL": ("SUPPORT_MNNVL", "arm64"),
}
_PEER_MEMORY_MODULES = ("nvidia_peermem", "nv_peer_mem")
_REGISTRATION = {
    CUDA_IPC: "CUDA IPC can only share plain GPU allocations. It cannot share host memory, "
    "expandable segments, or the pool of SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK.",
    MNNVL: "MNNVL needs the nvidia-imex service, and a channel of /dev/nvidia-caps-imex-channels "
    "that this process can open.",
}
_PINNING = "RDMA pins what it registers, so lift the limit: ulimit -l unlimited."
_REACHING = {
    CUDA_IPC: "CUDA IPC needs both servers on one host, in one IPC namespace, with each other's "
    "GPUs visible; choose GPUs with --base-gpu-id, not with CUDA_VISIBLE_DEVICES",
    MNNVL: "MNNVL needs both servers in one NVLink domain, with the nvidia-imex service and "
    "SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK",
    "rdma": "RDMA needs a route between the two adapters; see --disaggregation-ib-device and, "
    "on RoCE, MC_GID_INDEX",
}


def asks_for_nvlink(environ: Mapping[str, str]) -> bool:
    return any(variable in environ for variable in _NVLINK_REQUESTS)


def asked_protocol(protocol: str, environ: Mapping[str, str]) -> str:
    """A variable that asks for NVLink takes the place of RDMA, whatever its value."""
    if protocol == "rdma" and asks_for_nvlink(environ):
        return CUDA_IPC if "MC_INTRANODE_NVLINK" in environ else MNNVL
    return protocol


def moves_virtual_memory(environ: Mapping[str, str]) -> bool:
    """EFA and CUDA IPC cannot, and SGLang makes such pools when it sizes them after capture."""
    efa = environ.get("MOONCAKE_PROTOCOL", "").lower() == "efa"
    return not efa and "MC_INTRANODE_NVLINK" not in environ


def unmet_request(mooncake: ModuleType, protocol: str, environ: Mapping[str, str]) -> str | None:
    """What the operator asked for and this build of Mooncake ignores, if anything."""
    for variable, (flag, processor) in _NVLINK_REQUESTS.items():
        if variable in environ and not getattr(mooncake, flag, False):
            return (
                f"{variable} is set, but this build of Mooncake lacks that transport, "
                f"which its CUDA wheels have on {processor} only."
            )
    if protocol == "efa" and not getattr(mooncake, "SUPPORT_EFA", False):
        return "MOONCAKE_PROTOCOL is efa, which needs the wheel mooncake-transfer-engine-efa."
    return None


def why_tcp(mooncake: ModuleType, protocol: str, environ: Mapping[str, str]) -> str:
    if unmet := unmet_request(mooncake, protocol, environ):
        return unmet
    efa = " On EFA, set MOONCAKE_PROTOCOL=efa." if getattr(mooncake, "SUPPORT_EFA", False) else ""
    return (
        "It found no RDMA device: check `ibv_devices`, and that /dev/infiniband is visible here."
        f"{efa} For NVLink within one host, set SGL_DISAGG_TRANSPORT=mapped."
    )


def needs_custom_pool() -> ConfigError:
    fix = (
        "Set SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK on both servers. On hosts without MNNVL, "
        "unset MC_FORCE_MNNVL."
    )
    return ConfigError("MNNVL can only write to memory from SGLang's custom pool", fix=fix)


def shifts_writes() -> ConfigError:
    return ConfigError(
        "Mooncake would misplace KV: with MC_USE_NVLINK_IPC it takes a pool to start where its "
        "allocation does, and these pools do not",
        fix="Unset MC_USE_NVLINK_IPC. Within one host, use SGL_DISAGG_TRANSPORT=mapped.",
    )


def gpu_obstacle(protocol: str, environ: Mapping[str, str], root: str = "/") -> ConfigError | None:
    """What keeps the transport from a GPU's memory, as far as the host's set-up shows it."""
    if protocol == "rdma":
        dma_buf = environ.get("WITH_NVIDIA_PEERMEM", "1").lower() in ("0", "false", "off", "no")
        if not (dma_buf or any(Path(root, "sys/module", m).exists() for m in _PEER_MEMORY_MODULES)):
            return ConfigError(
                "GPUDirect RDMA needs the kernel module nvidia-peermem, which is not loaded",
                fix="Run `modprobe nvidia-peermem`, or set WITH_NVIDIA_PEERMEM=0 to use DMA-BUF.",
            )
    return allocator_obstacle(protocol, environ)


def allocator_obstacle(protocol: str, environ: Mapping[str, str]) -> ConfigError | None:
    """What keeps the transport from a GPU's memory on any host."""
    if protocol in (CUDA_IPC, "efa"):
        for variable in ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"):
            if "expandable_segments:true" in environ.get(variable, "").replace(" ", "").lower():
                name = "CUDA IPC" if protocol == CUDA_IPC else "EFA"
                fix = f"Take them out of {variable}."
                return ConfigError(f"{name} cannot share expandable segments", fix=fix)
    if protocol not in (MNNVL, "efa"):
        return None
    pool = environ.get("SGLANG_MOONCAKE_CUSTOM_MEM_POOL", "").lower()
    if protocol == "efa" and pool in ("nvlink", "true", "barex"):
        fix = "Unset SGLANG_MOONCAKE_CUSTOM_MEM_POOL."
        return ConfigError("EFA cannot move memory from SGLang's custom pool", fix=fix)
    if protocol == MNNVL and pool not in ("nvlink", "true") and "MC_USE_NVLINK_IPC" not in environ:
        return needs_custom_pool()
    return None


def why_unregistered(protocol: str, cuda: bool, environ: Mapping[str, str]) -> str:
    obstacle = gpu_obstacle(protocol, environ) if cuda and protocol != MNNVL else None
    return str(obstacle or _REGISTRATION.get(protocol, _PINNING))


def why_unreachable(protocol: str) -> str:
    ports = f"check SGLANG_HOST_IP on decode, and that {PORT_RANGE} are open"
    return f"{_REACHING[protocol]}. Also {ports}" if protocol in _REACHING else ports
