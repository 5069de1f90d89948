"""The changes that the platform makes to every SGLang, by the module that it changes."""

import contextlib
import sys
from types import ModuleType
from typing import Any

import torch

from sgl_disagg_cpu import older_releases
from sgl_disagg_cpu.after_import import Patch, patch_after_import
from sgl_disagg_cpu.kernels import mamba2
from sgl_disagg_cpu.kernels.convolution import convolve_prompts, convolve_step
from sgl_disagg_cpu.kernels.delta_rule import DeltaRuleKernel, KdaKernel, gates
from sgl_disagg_cpu.kernels.draft_chain import (
    build_chain,
    chain_from_mask,
    commit_all_states,
    commit_state,
    slots_of_chain,
    verify_chain,
)
from sgl_disagg_cpu.kernels.elementwise import (
    add_gated,
    copy_rows,
    sigmoid_mul,
    split_grouped_projection,
    track_states,
)
from sgl_disagg_cpu.pretending import Pretending, unpinned

_PATCHES: dict[str, Patch] = {}


def install_patches() -> None:
    # Pinning needs a CUDA driver, and SGLang does not always ask the platform first.
    _replace(torch.Tensor, pin_memory=lambda tensor: tensor.clone())
    # This module cannot be imported without sgl_kernel.
    ngram: Any = ModuleType("sglang.kernels.ops.speculative.reconstruct_tree")
    ngram.reconstruct_indices_from_tree_mask_func = chain_from_mask
    sys.modules[ngram.__name__] = ngram
    patch_after_import(_PATCHES | older_releases.patches())


def _patches(*modules: str) -> Any:
    return lambda patch: _PATCHES.update({f"sglang.{module}": patch for module in modules})


def _replace(owner: Any, **replacements: Any) -> None:
    """Fails on a name that SGLang no longer has, where plain assignment would do nothing."""
    for name, replacement in replacements.items():
        getattr(owner, name)
        setattr(owner, name, replacement)


@_patches("srt.model_executor.model_runner")
def _replicate_kv_heads(module: Any) -> None:
    # On CPU, SGLang pads the head counts until TP divides them. A GPU replicates KV heads.
    _replace(module, adjust_config_with_unaligned_cpu_tp=lambda config, *_: config)


@_patches("srt.distributed.bootstrap")
def _share_cores(module: Any) -> None:
    from sgl_disagg_cpu.scheduling import share_cores

    _replace(module, _bind_threads_if_cpu=share_cores, _init_cpu_threads_env=lambda **_: None)


@_patches("srt.managers.scheduler")
def _pause_while_waiting(module: Any) -> None:
    from sgl_disagg_cpu.scheduling import pause_while_waiting

    _replace(module.Scheduler, on_idle=pause_while_waiting(module.Scheduler.on_idle))


@_patches("srt.layers.attention.attention_registry")
def _attention(module: Any) -> None:
    def create(runner: Any) -> Any:
        from sglang.srt.runtime_context import get_parallel

        from sgl_disagg_cpu.attention import CpuAttentionBackend

        if get_parallel().attn_cp_size == get_parallel().attn_dcp_size == 1:
            return CpuAttentionBackend(runner)
        from sgl_disagg_cpu.context_parallel import DecodeCpBackend, PrefillCpBackend

        return (PrefillCpBackend if get_parallel().attn_cp_size > 1 else DecodeCpBackend)(runner)

    # SGLang picks the second on x86, and falls back to the first unless it has Intel's kernels.
    for name in ("torch_native", "intel_amx"):
        module.register_attention_backend(name)(create)


@_patches("kernels.ops.attention.fla.utils")
def _no_device_to_select(module: Any) -> None:
    _replace(module, custom_device_ctx=lambda index: contextlib.nullcontext())


@_patches("kernels.ops.mamba.causal_conv1d_triton")
def _convolution(module: Any) -> None:
    _replace(module, causal_conv1d_fn=convolve_prompts, causal_conv1d_update=convolve_step)


@_patches("srt.layers.attention.mamba.mamba")
def _mamba2(module: Any) -> None:
    _replace(
        module, mamba_chunk_scan_combined=mamba2.scan_prompts, selective_state_update=mamba2.step
    )
    # SGLang binds these four only on the devices that it knows.
    module.causal_conv1d_fn = module.causal_conv1d_fn_triton = convolve_prompts
    module.causal_conv1d_update = module.causal_conv1d_update_triton = convolve_step


@_patches("srt.layers.attention.linear.kernels.gdn_triton")
def _delta_rule(module: Any) -> None:
    _replace(
        module.TritonGDNKernel,
        supports_packed_decode=False,
        decode=DeltaRuleKernel.decode,
        extend=DeltaRuleKernel.extend,
        target_verify=DeltaRuleKernel.target_verify,
    )
    # Only SGLang 1.0 has this.
    module.TritonGDNKernel.supports_track_state_snapshot = False


@_patches("srt.layers.attention.linear.gdn_backend")
def _delta_rule_gates(module: Any) -> None:
    _replace(module, fused_gdn_gating=gates)


@_patches("srt.layers.attention.hybrid_linear_attn_backend")
def _state_snapshots(module: Any) -> None:
    _replace(module, track_mamba_states_if_needed=track_states)
    # With no pools to copy in one launch, SGLang copies layer by layer.
    _replace(module.MambaAttnBackendBase, _track_pools=lambda backend: None)


@_patches("kernels.ops.elementwise.elementwise")
def _output_gate(module: Any) -> None:
    _replace(module, fused_sigmoid_mul=sigmoid_mul, fused_gate_sigmoid_mul_add=add_gated)


@_patches("srt.models.qwen3_5")
def _unfused_projection_split(module: Any) -> None:
    _replace(module, _GDN_FUSED_QKVZBA_RATIOS=())


@_patches("srt.speculative.draft_utils")
def _draft_attention(module: Any) -> None:
    create = module.DraftBackendFactory._create_backend

    def create_with_ours(
        factory: Any, name: str, table: dict[str, Any], error: str, stamps_children: bool = False
    ) -> Any:
        from sgl_disagg_cpu.speculative import draft_backends

        table = table | draft_backends(factory, for_steps=stamps_children)
        return create(factory, name, table, error, stamps_children)

    _replace(module.DraftBackendFactory, _create_backend=create_with_ours)


@_patches("kernels.ops.speculative.spec_tree")
def _draft_chain(module: Any) -> None:
    # SGLang 0.5.21 chooses these kernels elsewhere, so it cannot speculate on this platform.
    module.build_tree_kernel_efficient_func = build_chain
    module.verify_tree_greedy_func = verify_chain


@_patches("srt.speculative.ngram_worker")
def _ngram_slots(module: Any) -> None:
    _replace(module, assign_extend_cache_locs_func=slots_of_chain)


@_patches("srt.model_executor.runner.eager_runner")
def _no_stream_for_prefill_cp(module: Any) -> None:
    module.torch = Pretending(torch, cuda=Pretending(torch.cuda, current_stream=lambda: None))


@_patches("srt.lora.layers", "srt.lora.backend.torch_backend")
def _unpinned_lora_tables(module: Any) -> None:
    module.torch = Pretending(torch, tensor=unpinned(torch.tensor), zeros=unpinned(torch.zeros))


@_patches("srt.mem_cache.pool_host.common")
def _unpinned_host_cache(module: Any) -> None:
    _replace(module, _cuda_host_register=lambda *_: None)


@_patches("srt.mem_cache.pool_host.mha")
def _host_cache_copies(module: Any) -> None:
    # SGLang binds this only on the devices that it knows.
    module.transfer_kv_direct = copy_rows


@_patches("srt.layers.attention.linear.kernels.kda_triton")
def _kda(module: Any) -> None:
    _replace(
        module.TritonKDAKernel,
        supports_packed_decode=False,
        decode=KdaKernel.decode,
        extend=KdaKernel.extend,
    )


@_patches("srt.layers.rotary_embedding.factory")
def _any_rotary_embedding(module: Any) -> None:
    # The CPU variant knows only DeepSeek's YaRN. Its last argument is the device.
    _replace(module, get_rope_cpu=lambda *arguments: module.get_rope(*arguments[:-1]))


@_patches("srt.models.deepseek_common.attention_backend_handler")
def _latent_attention_from_the_pool(module: Any) -> None:
    # The other methods pass attention keys and values that are not the pool's.
    module.AttentionBackendRegistry.register(
        "torch_native", lambda attention, batch: module.AttnForwardMethod.MLA
    )


@_patches("srt.models.qwen3_next")
def _grouped_projection_split(module: Any) -> None:
    _replace(module, fused_qkvzba_split_reshape_cat=split_grouped_projection)


@_patches("kernels.ops.mamba.mamba_state_scatter_triton")
def _accepted_states(module: Any) -> None:
    _replace(module, scatter_mamba_states_after_mtp_verify=commit_all_states)
    module.fused_conv_window_scatter_with_mask = commit_state


@_patches("srt.distributed.parallel_state")
def _direct_collectives(module: Any) -> None:
    # The public methods go through custom operators that are not registered for CPU tensors.
    group = module.GroupCoordinator
    _replace(
        group,
        all_gather_into_tensor=group._all_gather_into_tensor,
        all_to_all_single=group._all_to_all_single,
        reduce_scatter_tensor=group._reduce_scatter_tensor,
    )
    # The module asks this only to refuse DCP on the devices that it does not know.
    _replace(module, is_cuda=lambda: True)
