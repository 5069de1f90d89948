"""Reads from SGLang the facts that `protocol/facts.py` compares."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import xxhash
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_serving

from sgl_disagg_ext.plugin import health
from sgl_disagg_ext.plugin.placement import own_http_address
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.states import MAX_DETAIL

# The layout's dtype says all that there is to say of these.
_PLAIN_RECIPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_LONGEST_VALUE = MAX_DETAIL // 4


class Identity:
    """`unchecked` are the facts that the operator has asked not to compare."""

    def __init__(self, scheduler: Any, kv_args: Any, unchecked: frozenset[str]) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._unchecked = unchecked
        recipe = kv_args.kv_cache_dtype_str
        model = {
            "rope": rope_of(scheduler.model_config.hf_text_config),
            "kv_recipe": "none beyond the dtype" if recipe in _PLAIN_RECIPES else recipe,
            **_kv_scales(self._runner),
        }
        parallel = get_parallel()
        server = parallel.dist_init_addr if parallel.nnodes > 1 else health.server_id()
        self.about = About(
            server=server[-256:],
            address=own_http_address()[-256:],
            model=self._stated(model),
            weights=self.weights,
        )

    def weights(self) -> dict[str, str]:
        return self._stated({"weight_version": str(get_serving().weight_version)})

    def request(self, req: Any) -> dict[str, str]:
        """When decode has a request recomputed, the prompt includes all its output but the last."""
        facts = {"length": str(prompt_length(req)), "adapter": self._adapter(req.lora_id)}
        # With this variable, each server puts random numbers in the place of the images' tokens.
        if req.multimodal_inputs is None or not envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
            items = req.multimodal_inputs.mm_items if req.multimodal_inputs else ()
            facts["media"] = _digest(repr([item.hash for item in items])) if items else "none"
            if not (items and "media" in self._unchecked):
                facts["tokens"] = _prompt_digest(req)
        return self._stated(facts)

    def _adapter(self, lora_id: str | None) -> str:
        """Each server gives an adapter an id of its own, so the name is compared."""
        known = self._runner.lora_manager.lora_refs if lora_id else {}
        return repr(known[lora_id].lora_name) if lora_id in known else "none"

    def _stated(self, facts: dict[str, str]) -> dict[str, str]:
        return {
            name: value if len(value) <= _LONGEST_VALUE else f"{value[:400]}… {_digest(value)}"
            for name, value in facts.items()
            if name.partition(" ")[0] not in self._unchecked
        }


def name_next_request(original: Callable[..., Any], queue: Any, req: Any, *a: Any, **k: Any) -> Any:
    """SGLang gives a sender or a receiver only the room, so it finds its request on the manager."""
    queue.kv_manager.next_request, req.mooncake_ext_opened = req, True
    try:
        return original(queue, req, *a, **k)
    finally:
        queue.kv_manager.next_request = None


def prompt_length(req: Any) -> int:
    return len(req.origin_input_ids) + len(release().computed_output(req))


def rope_of(config: Any) -> str:
    """Every setting that names RoPE, spelled alike for equal models."""
    found = {
        name: value
        for name, value in config.to_dict().items()
        if "rope" in name.split("_") or "rotary" in name
    }
    for nested in ("rope_scaling", "rope_parameters"):
        found |= found.pop(nested, None) or {}
    found["rope_type"] = found.pop("type", None) or found.get("rope_type") or "default"
    # Only this kind of scaling depends on the context length.
    if found["rope_type"] == "dynamic":
        found["max_position_embeddings"] = config.max_position_embeddings
    stated = {name: value for name, value in found.items() if value is not None}
    # This sorts nested settings too, and makes 10000 the same as 10000.0.
    plain = json.loads(json.dumps(stated, default=str, sort_keys=True), parse_int=float)
    return " ".join(f"{name}={value}" for name, value in plain.items())


def _kv_scales(runner: Any) -> dict[str, str]:
    """A quantized cache stores each value divided by its layer's scale."""
    if runner.kv_cache_dtype.itemsize > 1:
        return {}
    layers = (layer for layer in runner.model.modules() if hasattr(layer, "k_scale_float"))
    return {
        f"kv_scales {layer.layer_id}": f"k {_scale(layer.k_scale)}, v {_scale(layer.v_scale)}"
        for layer in layers
    }


def _scale(scale: Any) -> str:
    return f"{1.0 if scale is None else float(scale):.7g}"


def _prompt_digest(req: Any) -> str:
    digest = xxhash.xxh3_128(seed=max(0, getattr(req, "bidir_prefix_len", -1) + 1))
    for ids in (req.origin_input_ids, release().computed_output(req)):
        digest.update(ids if getattr(ids, "typecode", None) == "q" else array("q", ids))
    if req.input_embeds is not None:
        digest.update(msgspec.msgpack.encode(req.input_embeds, enc_hook=lambda rows: rows.tolist()))
    if req.positional_embed_overrides is not None:
        digest.update(array("q", req.positional_embed_overrides.positions))
    return digest.hexdigest()


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))
