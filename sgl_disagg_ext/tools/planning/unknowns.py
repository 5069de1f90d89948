"""The figures that a plan cannot know from a config and flags, each in a sentence."""

from collections.abc import Iterator

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.sides import Side
from sgl_disagg_ext.tools.planning.tensors import vision_tensors


def find_unknowns(whole: Config, prefill: Side, decode: Side) -> list[str]:
    """`whole` is all of config.json."""
    found = [*_of_weights(whole, decode), *_of_caches(prefill), *_of_caches(decode)]
    if uncounted := decode.wishes.uncounted:
        found.append(f"The memory that these take or save is not counted: {', '.join(uncounted)}.")
    return list(dict.fromkeys(found))


def _of_weights(whole: Config, side: Side) -> Iterator[str]:
    has_unknown_format = any(rule.format.weight_bytes is None for rule in side.quantization.rules)
    if has_unknown_format and side.weights.draft_parts:
        yield "The checkpoint's format is new to plan, so its MTP layer counts a byte a weight."
    if side.weights.source != "config.json":
        return
    stated = side.quantization.stated_in
    if stated and stated.has("quant_algo") and not side.quantization.lists_modules:
        yield (
            "The checkpoint does not list the modules that it leaves unquantized, so its weights "
            "may be larger. Give --weights, or the checkpoint's folder or name."
        )
    has_unread_tower = whole.has("vision_config") and not any(vision_tensors(whole))
    if has_unread_tower or whole.has("audio_config"):
        yield "The weights of its audio or vision encoder are not counted."
    if side.model.convolutions:
        yield "Inkling's weights are counted as those of a plain model. Give --weights."


def _of_caches(side: Side) -> Iterator[str]:
    model, server, storage = side.model, side.server, side.storage
    if model.index_layers and not side.wishes.kv_cache_dtype:
        yield (
            "SGLang stores a DSA model's KV in FP8 on Blackwell, and in bfloat16 on older GPUs. "
            f"This plan pins --kv-cache-dtype {storage.kv_flag}."
        )
    if storage.kv_scale_block:
        yield (
            f"With {storage.kv_flag} KV, some GPUs and attention backends also keep one layer "
            "unpacked, or a second copy of the scales. Neither is counted."
        )
    if side.costs.running_request > side.costs.mamba_slot:
        yield (
            "Speculation's scratch is counted as a recurrent state for each draft token. On some "
            "GPUs, SGLang's kernels need less."
        )
    if server.moe_a2a_backend:
        yield (
            f"The buffers of --moe-a2a-backend {server.moe_a2a_backend} are not counted. They must "
            "fit in what --mem-fraction-static leaves."
        )
