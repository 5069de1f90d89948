"""Gathers what a rank's transfers touch from its scheduler, and starts its wire."""

import faulthandler
import sys
from collections.abc import Callable
from typing import Any

import torch
from sglang.srt.distributed.device_communicators.mooncake_transfer_engine import (
    get_ib_devices_for_gpu,
)
from sglang.srt.environ import envs
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.runtime_context import get_device, get_disagg, get_exec

from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.groups import with_cp_ranks
from sgl_disagg_ext.plugin.placement import own_position, own_settings
from sgl_disagg_ext.plugin.pools import describe
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.aux_rows import AuxRows, DeviceAuxRows
from sgl_disagg_ext.transfer.node import Memory
from sgl_disagg_ext.wire.base import Wire
from sgl_disagg_ext.wire.mapped import host_memory
from sgl_disagg_ext.wire.mapped.shared_tensors import SharedTensors
from sgl_disagg_ext.wire.registry import Site, start_wire


def share_host_pools(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Host memory cannot be exported once it has been allocated, as a GPU's can."""
    if not _exports_host_memory():
        return original(*args, **kwargs)
    with SharedTensors():
        return original(*args, **kwargs)


def _exports_host_memory() -> bool:
    on_host = not str(get_device().device).startswith("cuda")
    return on_host and get_disagg().disaggregation_mode == "decode" and own_settings().is_mapped


def memory_of(scheduler: Any, kv_args: Any) -> Memory:
    pool = scheduler.token_to_kv_pool_allocator.get_kvcache()
    draft_pool = scheduler.draft_worker and scheduler.draft_worker.primary_draft_kv_pool
    draft_config = None
    if kv_args.num_draft_entries:
        draft_config = scheduler.draft_worker._draft_model_runners()[0].model_config
    aux = aux_buffers(scheduler.disagg_metadata_buffers)
    tp_size, position, groups = with_cp_ranks(own_position(), pool)
    layout, regions = describe(
        kv_args,
        pool,
        draft_pool,
        ModelFacts.of(scheduler.model_config, draft_config),
        tp_size,
        {name: buffer.shape[1] for name, buffer in aux.items()},
        getattr(scheduler.req_to_token_pool, "mamba_pool", None),
        groups,
    )
    copier: Any = copier_for(pool, kv_args.gpu_id)
    on_gpu = all(map(torch.is_tensor, aux.values()))
    rows = DeviceAuxRows(aux, copier) if on_gpu else AuxRows(aux)
    return Memory(Shard(layout, position), regions, rows, copier)


def aux_buffers(metadata: Any) -> dict[str, Any]:
    """The buffers that SGLang would register, by name, less the one for its own checksum."""
    listed = set(metadata.get_buf_infos()[0])
    buffers = {
        name: tensor.view(torch.uint8)
        for name, tensor in vars(metadata).items()
        if torch.is_tensor(tensor) and tensor.data_ptr() in listed and name != "kv_checksum"
    }
    return {name: rows if rows.is_cuda else rows.numpy() for name, rows in buffers.items()}


def is_cuda(pool: Any) -> bool:
    return bool(torch.device(pool.device).type == "cuda")


def can_offload(allocator: Any) -> bool:
    """SGLang always recomputes DeepSeek-V4. ReplaySSM keeps the latest steps outside the state."""
    if isinstance(allocator.get_kvcache(), DeepSeekV4TokenToKVPool):
        return False
    replays = get_exec().mamba.enable_linear_replayssm_spec
    return not replays and release().state_can_be_copied(allocator)


def copier_for(pool: Any, gpu_id: int) -> Copier:
    if is_cuda(pool):
        from sgl_disagg_ext.kernels.cuda_copier import CudaCopier

        return CudaCopier(f"cuda:{gpu_id}", pool.maybe_get_custom_mem_pool())
    from sgl_disagg_ext.kernels.host_copier import HostCopier

    settings = own_settings()
    shares_staging = _exports_host_memory() or (settings.is_mapped and settings.reuse)
    return HostCopier(host_memory.allocate if shares_staging else None)


def wire_for(host: str, kv_args: Any, settings: Settings, copier: Copier, cuda: bool) -> Wire:
    devices = None
    if not settings.is_mapped:
        devices = get_ib_devices_for_gpu(kv_args.ib_device, kv_args.gpu_id)
    site = Site(
        host=host,
        copier=copier,
        settings=settings,
        cuda=cuda,
        gpu=kv_args.gpu_id,
        ib_devices=devices,
    )
    # Mooncake holds the GIL while it starts, so only a watchdog outside Python can end a hang.
    timeout = envs.SGLANG_DISAGGREGATION_ENGINE_INIT_TIMEOUT.get()
    faulthandler.dump_traceback_later(max(timeout, 1), exit=True, file=sys.__stderr__ or 2)
    try:
        return start_wire(site)
    finally:
        faulthandler.cancel_dump_traceback_later()
