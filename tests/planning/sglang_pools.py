"""Builds one rank's pools with SGLang's own configurator, and reports what they take and send.

A program, because importing SGLang's CPU platform changes torch for the whole process. It imports
nothing of `plan`. The pools' tensors have shapes but no memory, so they can have their real sizes.
"""

import argparse
import contextlib
import json
import os
import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

# A request's table of slots has a column for each position, so the context is kept short.
CONTEXT_LEN = 16384
# What SGLang works out from the flags before a scheduler starts.
ON_DECODE = {"disable_radix_cache": True}
# What stands in for the functions that ask for a GPU, run a kernel or join a collective.
WITHOUT_A_GPU = {
    "kv_cache_configurator.reject_out_of_tree_path": mock.Mock(),
    "kv_cache_configurator.is_float4_e2m1fn_x2": lambda dtype: dtype == torch.float4_e2m1fn_x2,
    "memory_pool.MHATokenToKVPool._init_kv_copy_and_warmup": mock.Mock(),
    "dsa_cache_layer_split.LayerSplitDSATokenToKVPool._init_layer_broadcast_comm": mock.Mock(),
    "page_interleave_pool.PyNcclCommunicator": mock.Mock(),
    "page_interleave_pool._multicast_gather_supported": lambda **_: False,
}


class Tally(TorchFunctionMode):
    """Adds up the tensors that are allocated, but for tables of indices."""

    bytes = 0

    def __torch_function__(self, function, _, args=(), kwargs=None):
        kwargs = kwargs or {}
        dtype = kwargs.get("dtype")
        is_pool = isinstance(dtype, torch.dtype) and (
            dtype.is_floating_point or dtype == torch.uint8
        )
        if function not in (torch.zeros, torch.empty, torch.full) or not is_pool:
            return function(*args, **kwargs)
        tensor = function(*args, **kwargs | {"device": "meta", "pin_memory": False})
        self.bytes += tensor.nbytes
        return tensor


@contextlib.contextmanager
def published(words):
    from sglang.srt.runtime_context import SpawnRanks, get_context, get_parallel, publish
    from sglang.srt.server_args import ServerArgs

    from bench.rig.spread import groups_for_sharding

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    given, unset = vars(parser.parse_args(words)), vars(parser.parse_args(["--model-path", ""]))
    flags = {name: value for name, value in given.items() if value != unset[name]}
    flags["_swa_full_tokens_ratio_explicitly_set"] = "swa_full_tokens_ratio" in flags
    defaults = {"page_size": 1, "swa_full_tokens_ratio": 0.8, "chunked_prefill_size": 8192}
    defaults |= {"disaggregation_decode_extra_slots": 0, "mamba_full_memory_ratio": 0.9}
    defaults |= ON_DECODE if flags["disaggregation_mode"] == "decode" else {}
    scope = get_context().override_server_args(**defaults | flags, device="cpu")
    publish(installed := scope.install(), role="scheduler", ranks=SpawnRanks(0, None, 0))
    groups = groups_for_sharding()
    for group in groups.values():
        group.cpu_group = group.device = None
    with get_parallel().override(pp_group=None, **groups):
        yield SimpleNamespace(**given | defaults | flags, installed=installed)
    scope.restore()


def configurator(arguments, target=None, pools=None, sizes=None):
    """The target's or, given that, the draft's."""
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import AttentionArch, ModelConfig
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
    from sglang.srt.mem_cache.kv_cache_dtype import configure_kv_cache_dtype
    from sglang.srt.model_executor.model_runner_components import layer_setup
    from sglang.srt.model_executor.model_runner_components import spec_aux_hidden_state as aux
    from sglang.srt.model_loader.weight_utils import get_quant_config
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    is_draft = target is not None
    model = ModelConfig(
        (is_draft and arguments.speculative_draft_model_path) or arguments.model_path,
        trust_remote_code=False,
        context_length=CONTEXT_LEN,
        is_draft_model=is_draft,
        dtype=arguments.dtype,
        disable_hybrid_swa_memory=arguments.disable_hybrid_swa_memory,
    )
    stated = model.quantization and get_quant_config(model, LoadConfig(), {})
    kv_name, kv_dtype = configure_kv_cache_dtype(
        server_args_kv_cache_dtype=arguments.kv_cache_dtype,
        quant_config=stated,
        model_dtype=model.dtype,
        is_draft_worker=is_draft,
        is_dflash=False,
        speculative_draft_attention_backend=None,
    )
    layers = layer_setup.resolve_layer_indices(
        model=None, model_config=model, is_draft_worker=is_draft
    )
    return KVCacheConfigurator(
        device="cpu",
        gpu_id=0,
        attn_dp_size=arguments.attn_dp_size,
        pp_size=1,
        pp_group=None,
        model=torch.nn.Module(),
        model_config=model,
        server_args=arguments.installed,
        kv_cache_dtype=kv_dtype,
        kv_cache_dtype_str=kv_name,
        model_dtype=model.dtype,
        page_size=arguments.page_size,
        sliding_window_size=None if is_draft else window_of(model),
        spec_algorithm=SpeculativeAlgorithm.from_string(arguments.speculative_algorithm),
        is_draft_worker=is_draft,
        post_capture_kv_active=False,
        spec_aux_config=aux.SpecAuxHiddenStateConfig(),
        is_hybrid_swa=model.is_hybrid_swa,
        is_hybrid_swa_compress=model.is_hybrid_swa_compress,
        use_mla_backend=model.attention_arch == AttentionArch.MLA,
        layer_info=layers,
        forward_stream=None,
        req_to_token_pool=pools and pools.req_to_token_pool,
        sampling_params_pool=None,
        token_to_kv_pool_allocator=pools and pools.token_to_kv_pool_allocator,
        memory_pool_config=sizes,
    )


def model_class(model):
    """SGLang's own class for the architecture, or None."""
    from sglang.srt.models.registry import ModelRegistry

    return ModelRegistry.models.get(model.hf_config.architectures[0])


def window_of(model):
    """The model's class is asked without building its layers."""
    from sglang.srt.model_executor.model_runner_components import load_model_utils

    if not model.is_hybrid_swa:
        return None
    unbuilt = object.__new__(model_class(model))
    vars(unbuilt).update(config=model.hf_config, text_config=model.hf_text_config)
    return load_model_utils.resolve_sliding_window_size(unbuilt, model)


def allocate(builder, sizes):
    return builder._init_pools(
        sizes=builder._derive_pool_sizes(config=sizes),
        req_to_token_pool=builder.req_to_token_pool,
        token_to_kv_pool_allocator=builder.token_to_kv_pool_allocator,
    )


def measure(words, prompt_tokens):
    from sglang.srt.model_executor.pool_configurator import create_memory_pool_configurator

    with published(words) as arguments:
        target = configurator(arguments)
        divider = create_memory_pool_configurator(target)
        sizes = divider.calculate_pool_sizes_from_max_tokens(
            arguments.max_total_tokens, arguments.page_size
        )
        sizes.max_running_requests = target.resolve_max_num_reqs(sizes.max_total_num_tokens)
        sizes = divider.finalize_with_max_running_requests(sizes)
        with Tally() as tally:
            pools = allocate(target, sizes)
        draft = draft_pool = None
        if target.spec_algorithm.is_eagle():
            draft = configurator(arguments, target, pools, sizes)
            with tally:
                draft_pool = allocate(draft, sizes).token_to_kv_pool
        return {
            "allocated": tally.bytes,
            "window_tokens": sizes.swa_max_total_num_tokens or 0,
            "listed": prompt_tokens and listed_bytes(target, pools, draft_pool, prompt_tokens),
        }


def listed_bytes(target, pools, draft_pool, tokens):
    """The bytes that SGLang's decode asks for: each index list, times its buffers' rows."""
    from sglang.srt.disaggregation import decode
    from sglang.srt.mem_cache.static_kv_storage import kv_storage_of

    from bench.rig.shapes import Request
    from bench.rig.stand_in import StandIn

    allocator, requests = pools.token_to_kv_pool_allocator, pools.req_to_token_pool
    if pools.state is not None:
        allocator.state = pools.state
    kv_storage_of(requests, allocator).bind_window_retention(target.sliding_window_size, None)
    rank = SimpleNamespace(
        model=target.model_config,
        kv=pools.token_to_kv_pool,
        draft=draft_pool,
        requests=requests,
        allocator=allocator,
        state=pools.state,
        allocator_page=allocator.page_size,
        shard_size=1,
        device="cpu",
    )
    scheduler = StandIn("decode", rank, 0, target.kv_cache_dtype_str)
    real_class = decode.get_kv_class

    def without_a_manager(backend, kind):
        is_manager = kind is decode.KVClassType.MANAGER
        return (
            (lambda got, *_: SimpleNamespace(kv_args=got))
            if is_manager
            else real_class(backend, kind)
        )

    with mock.patch.object(decode, "get_kv_class", without_a_manager):
        listed = scheduler.build_manager("fake").kv_args
    scheduler.place(request := Request(tokens=tokens))
    (pages, _, states), _ = scheduler.metadata(request)
    in_states = zip(states, listed.state_item_lens, strict=True)
    return len(pages) * sum(listed.kv_item_lens) + sum(len(at) * sum(row) for at, row in in_states)


def stand_in_for_remote_code():
    """These checkpoints bring a config class of their own, which the public data leaves out."""
    from transformers import AutoConfig, PretrainedConfig

    class Block(dict):
        def __getattr__(self, name):
            if name not in self:
                raise AttributeError(name)
            return self[name]

    class KeepsItsFields(PretrainedConfig):
        def __init__(self, **fields):
            super().__init__(**json.loads(json.dumps(fields), object_hook=Block))

    for name in ("mimo", "mimo_v2_flash", "nemotron-nas"):
        body = {"model_type": name, "__init__": KeepsItsFields.__init__}
        AutoConfig.register(name, type(name, (KeepsItsFields,), body), True)


def serves(folder):
    from sglang.srt.models.registry import ModelRegistry

    names = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return names[0] in ModelRegistry.models


def main(cases_file, report_file):
    """Each case has runs of one model: the words of a command, and the tokens of a prompt."""
    import_module("sglang.launch_server")
    stand_in_for_remote_code()
    # SGLang lists this method only where it finds a GPU.
    methods = import_module("sglang.srt.layers.quantization")
    methods.QUANTIZATION_METHODS["mxfp4"] = import_module(f"{methods.__name__}.mxfp4").Mxfp4Config
    os.environ["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    report = {}
    with contextlib.ExitStack() as patches:
        for name, stand_in in WITHOUT_A_GPU.items():
            patches.enter_context(mock.patch(f"sglang.srt.mem_cache.{name}", stand_in))
        for name, runs in json.loads(Path(cases_file).read_text()).items():
            report[name] = [measure(*run) for run in runs] if serves(runs[0][0][1]) else None
    Path(report_file).write_text(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
