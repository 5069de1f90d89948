"""Known ways in which a launch that looks right fails or wastes memory."""

from collections.abc import Iterator

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.launching import gpus_per_node, host_variable, nodes_of
from sgl_disagg_ext.tools.planning.model import Compressed, Heads, Latent, Model
from sgl_disagg_ext.tools.planning.pools import Pools
from sgl_disagg_ext.tools.planning.quantization import Quantization
from sgl_disagg_ext.tools.planning.storage import Storage
from sgl_disagg_ext.tools.planning.wishes import Wishes

# kNumMaxTopK of DeepEP's low-latency kernel, before and after it was raised.
_DEEPEP_OLD_TOP_K, _DEEPEP_TOP_K = 9, 11
_DEEPEP_TOKENS_PER_RANK = 128
_NEMOTRON_DEFAULT_GROUPS = 8


def find_traps(
    model: Model,
    config: Config,
    storage: Storage,
    wishes: Wishes,
    decode: Pools,
    quantization: Quantization | None = None,
) -> list[str]:
    return [
        *_expert_traps(model, config, wishes, decode),
        *_cache_traps(model, storage, wishes),
        *_request_traps(wishes, decode),
        *_quantization_traps(quantization or Quantization(), wishes),
        *_config_traps(model, config, wishes),
        *_placement_traps(wishes),
    ]


def _expert_traps(model: Model, config: Config, wishes: Wishes, decode: Pools) -> Iterator[str]:
    mlp = model.feed_forward
    if not mlp.experts:
        return
    may_use_deepep = wishes.decode.moe_a2a_backend in (None, "deepep")
    if may_use_deepep and mlp.experts_per_token > _DEEPEP_OLD_TOP_K:
        fix = "Update DeepEP" if mlp.experts_per_token <= _DEEPEP_TOP_K else "Raise its kNumMaxTopK"
        yield (
            f"The model picks {mlp.experts_per_token} experts a token. DeepEP's low-latency kernel "
            f"stops at {_DEEPEP_OLD_TOP_K} in older builds and {_DEEPEP_TOP_K} in newer ones. "
            f"{fix} before using --moe-a2a-backend deepep, or pass --deepep-mode normal."
        )
    speculation = wishes.decode.speculation
    batch = decode.requests // wishes.decode.attention_tp
    batch *= speculation.num_draft_tokens if speculation else 1
    if may_use_deepep and wishes.decode.attn_dp > 1 and batch > _DEEPEP_TOKENS_PER_RANK:
        yield (
            f"Each decode rank has up to {batch:,} tokens a step, and DeepEP's low-latency buffer "
            f"holds {_DEEPEP_TOKENS_PER_RANK}. With DeepEP, lower --max-running-requests or raise "
            "SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK."
        )
    block = max(config.section("quantization_config").items("weight_block_size", int), default=0)
    for server in (wishes.prefill, wishes.decode):
        if block > 0 and (width := mlp.expert_width * server.ep // server.tp) % block:
            yield (
                f"At TP {server.tp}, {server.role} cuts each expert to {width} channels, which "
                f"splits its FP8 blocks of {block}. Add --ep-size to its flags to keep them whole."
            )


def _cache_traps(model: Model, storage: Storage, wishes: Wishes) -> Iterator[str]:
    attention = model.attention
    units = attention.kv_heads if isinstance(attention, Heads) else 1
    if (copies := wishes.decode.attention_tp // wishes.decode.dcp // units) > 1:
        what = {Heads: "KV head", Latent: "MLA latent", Compressed: "page"}[type(attention)]
        yield (
            f"Each {what} is sent to {copies} decode ranks and stored on all of them. "
            f"--decode-attn-dp {copies * wishes.decode.attn_dp} keeps one copy."
        )
    if model.window_layers and model.architecture.startswith("Gemma3"):
        yield (
            "On the fa3 attention backend, Hopper's default, SGLang keeps Gemma 3's window layers "
            "whole. There, plan with --disable-hybrid-swa-memory, or give both servers "
            "--attention-backend triton."
        )
    has_no_backend = wishes.decode.tuning.dsa_backend in (None, "tilelang")
    if model.index_layers and storage.kv_flag == "fp8_e4m3" and has_no_backend:
        yield (
            "These figures are for FlashMLA's FP8 rows. The trtllm DSA backend, Blackwell's "
            "default, stores shorter ones. Give --dsa-prefill-backend and --dsa-decode-backend "
            "after --, and use the same kind on both sides."
        )


def _request_traps(wishes: Wishes, decode: Pools) -> Iterator[str]:
    fitting = decode.requests * wishes.decode.attn_dp
    sized_by_requests = decode.mamba_slots or decode.other_bytes or decode.window_tokens
    is_cut = decode.limited_by != "--max-running-requests"
    if sized_by_requests and wishes.max_running_requests and is_cut:
        yield (
            f"Decode's --max-running-requests is {wishes.max_running_requests:,}, but only "
            f"{fitting:,} typical requests fit. SGLang sets memory aside for each, so lower it."
        )
    drafts = [s.speculation and s.speculation.has_draft for s in (wishes.prefill, wishes.decode)]
    if drafts[1] and not drafts[0]:
        yield (
            "Only decode has a draft. It starts without the prompt's KV, so fewer of its tokens "
            "are accepted. Give prefill the same --speculative flags."
        )


def _quantization_traps(quantization: Quantization, wishes: Wishes) -> Iterator[str]:
    if quantization.overlooked_fp8_kv and not wishes.kv_cache_dtype:
        yield (
            "hf_quant_config.json asks for an FP8 cache, but SGLang reads config.json instead, and "
            "finds none there. Pass --kv-cache-dtype fp8_e4m3 to have one."
        )


def _config_traps(model: Model, config: Config, wishes: Wishes) -> Iterator[str]:
    if config.word("model_type") == "deepseek_ref":
        yield (
            'SGLang 1.0 cannot read a config whose model_type is "deepseek_ref". '
            'Set "model_type": "deepseek_v4" in config.json.'
        )
    context = config.number("max_position_embeddings", "model_max_length", default=0)
    length, given = wishes.input_len + wishes.output_len, wishes.decode.tuning.context_length
    if given and given < length:
        yield (
            f"A typical request has {length:,} tokens, and --context-length is {given:,}. "
            "Give your own lengths with --input-len and --output-len."
        )
    elif not given and 0 < context < length:
        yield (
            f"A typical request has {length:,} tokens, and the config gives the model {context:,} "
            "positions. Unless RoPE scaling extends them, SGLang will refuse such a request."
        )
    if (state := model.recurrent) is None:
        return
    if model.architecture.startswith("NemotronH"):
        built = config.number("mamba_n_groups", default=_NEMOTRON_DEFAULT_GROUPS)
        if built != state.groups:
            yield (
                f"SGLang builds this model's layers with {built} Mamba groups, but its pool with "
                f'{state.groups}. Set "mamba_n_groups": {state.groups} in config.json.'
            )
    if state.kind == "gated DeltaNet" and not config.has("full_attention_interval"):
        yield (
            "SGLang ignores this model's layer_types. "
            f'Set "full_attention_interval": {model.full_layers[0] + 1} in config.json.'
        )


def _placement_traps(wishes: Wishes) -> Iterator[str]:
    if wishes.is_placed:
        return
    servers = wishes.prefill, wishes.decode
    if variables := [name for server in servers if (name := host_variable(server, wishes))]:
        yield (
            f"The two servers take {sum(server.gpus for server in servers)} GPUs, and do not share "
            f"a node of {gpus_per_node(wishes.decode, wishes)} (--gpus-per-node). Name their first "
            f"nodes with --prefill-host and --decode-host, or set {' and '.join(variables)} for "
            "the commands."
        )
    for server in servers:
        if (nodes := nodes_of(server, wishes)) > 1:
            yield (
                f"At {gpus_per_node(server, wishes)} GPUs a node (--gpus-per-node), {server.role} "
                f"has --nnodes {nodes}. Run its command on each, with NODE_RANK set from 0 to "
                f"{nodes - 1}."
            )
