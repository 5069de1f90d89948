"""The further changes that SGLang 0.5 needs, which asks an outside platform less than 1.0 does."""

from contextlib import nullcontext
from functools import wraps
from importlib import metadata
from typing import Any
from unittest import mock

import torch

from sgl_disagg_cpu.after_import import Patch
from sgl_disagg_cpu.pretending import Pretending, unpinned


def _sglangs_own_pools(module: Any) -> None:
    # An outside platform would have to bring its pools, and could not have a sliding window.
    module.current_platform = Pretending(module.current_platform, is_out_of_tree=lambda: False)


def _no_nccl(module: Any) -> None:
    module.PyNcclCommunicator = lambda **_: None


def _no_cuda_by_default(module: Any) -> None:
    module.torch = Pretending(torch, cuda=torch.cpu, empty=unpinned(torch.empty))
    for_device = torch.get_device_module
    vars(torch)["get_device_module"] = lambda device="cpu": for_device(device)


def _no_gpu_for_the_gated_norm(module: Any) -> None:
    module._get_sm_count = lambda device: 1
    module.device_context = nullcontext


def _allow_the_extra_buffer(module: Any) -> None:
    validate = module.validate_mamba_extra_buffer

    @wraps(validate)
    def as_on_a_gpu(*args: Any, **kwargs: Any) -> None:
        gpu = Pretending(module.get_platform(), is_cuda=True)
        with mock.patch.object(module, "get_platform", lambda: gpu):
            validate(*args, **kwargs)

    module.validate_mamba_extra_buffer = as_on_a_gpu


def patches() -> dict[str, Patch]:
    if not metadata.version("sglang").startswith("0."):
        return {}
    return {
        "sglang.srt.mem_cache.kv_cache_configurator": _sglangs_own_pools,
        "sglang.srt.mem_cache.memory_pool": _sglangs_own_pools,
        "sglang.srt.distributed.device_communicators.pynccl": _no_nccl,
        "sglang.kernels.ops.attention.fla.layernorm_gated": _no_gpu_for_the_gated_norm,
        "sglang.srt.disaggregation.prefill": _no_cuda_by_default,
        "sglang.srt.arg_groups.mamba_hook": _allow_the_extra_buffer,
    }
