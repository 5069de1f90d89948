"""`sglang.launch_server`, for float32 models whose ranks all share one GPU.

Python imports this module again in each process that SGLang spawns, so the patches reach them all.
"""

import inspect
import runpy

from sgl_disagg_cpu.after_import import patch_after_import

_REFUSAL_OF_FLOAT32 = "assert q.dtype != torch.float32,"


def replace(owner, name, value):
    assert hasattr(owner, name), f"SGLang's {owner.__name__} no longer has {name}"
    setattr(owner, name, value)


def put_every_rank_on_the_first_gpu(module):
    replace(module, "compute_local_gpu_id", lambda *_, **__: 0)


def communicate_through_gloo(module):
    """NCCL refuses two ranks on one GPU."""
    original = module.GroupCoordinator.__init__

    def without_nccl(self, **options):
        original(self, **options | {"use_pynccl": False})

    replace(module.GroupCoordinator, "__init__", without_nccl)
    replace(module, "get_default_distributed_backend", lambda device: "gloo")


def gather_without_multicast(module):
    replace(module.MultimemAllGatherer, "_create_state", lambda *_, **__: None)


def allow_float32_in_the_delta_rule(module):
    """Only in float32 can a server be held to Transformers' log-probabilities."""
    source = inspect.getsource(module)
    assert _REFUSAL_OF_FLOAT32 in source, f"{module.__name__} has changed"
    allowing = source.replace(_REFUSAL_OF_FLOAT32, "assert True,")
    exec(compile(allowing, module.__file__, "exec"), vars(module))


def keep_float32_in_the_delta_rule(module):
    replace(module, "is_tf32_supported", False)


def keep_float32_in_queries_and_keys(module):
    """Qwen3.5's fused norm rounds them to bfloat16, whatever the model's type."""
    kernel, rounding = module._fused_qk_rmsnorm_rope_gate_kernel, "else tl.bfloat16"
    assert rounding in kernel.src, f"{module.__name__} has changed"
    kernel._unsafe_update_src(kernel.src.replace(rounding, "else tl.float32"))


def decode_over_the_whole_window(module):
    """A model states its window without the current token, but Triton's decode counts that in.

    It would see one token fewer than Transformers does. Prefill masks the extra token by itself.
    """
    original = module.TritonAttnBackend._window_lengths

    def one_longer(self, model_runner):
        return {name: length + 1 for name, length in original(self, model_runner).items()}

    replace(module.TritonAttnBackend, "_window_lengths", one_longer)


patch_after_import(
    {
        "sglang.srt.weight_cache.protocol": put_every_rank_on_the_first_gpu,
        "sglang.srt.distributed.parallel_state": communicate_through_gloo,
        "sglang.srt.distributed.device_communicators.triton_symm_mem_ag": gather_without_multicast,
        "sglang.kernels.ops.attention.fla.chunk": allow_float32_in_the_delta_rule,
        "sglang.kernels.ops.attention.fla.utils": keep_float32_in_the_delta_rule,
        "sglang.kernels.ops.attention.fused_qk_rmsnorm_rope_gate": keep_float32_in_queries_and_keys,
        "sglang.srt.layers.attention.triton_backend": decode_over_the_whole_window,
    }
)

if __name__ == "__main__":
    runpy.run_module("sglang.launch_server", run_name="__main__")
