"""Every change that the platform makes to SGLang, by the module that it changes."""

import contextlib
from typing import Any

from sgl_disagg_cpu.after_import import Patch, patch_after_import
from sgl_disagg_cpu.kernels import mamba2
from sgl_disagg_cpu.kernels.convolution import convolve_prompts, convolve_step
from sgl_disagg_cpu.kernels.delta_rule import DeltaRuleKernel, gates
from sgl_disagg_cpu.kernels.elementwise import sigmoid_mul, track_states

_PATCHES: dict[str, Patch] = {}


def install_patches() -> None:
    patch_after_import(_PATCHES)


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
        from sgl_disagg_cpu.attention import CpuAttentionBackend

        return CpuAttentionBackend(runner)

    module.register_attention_backend("torch_native")(create)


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
        supports_track_state_snapshot=False,
        decode=DeltaRuleKernel.decode,
        extend=DeltaRuleKernel.extend,
        target_verify=DeltaRuleKernel.target_verify,
    )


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
    _replace(module, fused_sigmoid_mul=sigmoid_mul)


@_patches("srt.models.qwen3_5")
def _unfused_projection_split(module: Any) -> None:
    _replace(module, _GDN_FUSED_QKVZBA_RATIOS=())
