"""Reads from SGLang the facts that `protocol/facts.py` compares."""

import json
from array import array
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from sglang.srt.environ import envs
from sglang.srt.runtime_context import get_parallel, get_serving

from sgl_disagg_ext.plugin import caches, health, weights
from sgl_disagg_ext.plugin.fingerprint import bytes_of
from sgl_disagg_ext.plugin.placement import own_http_address
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.facts import UNCHECKED, About
from sgl_disagg_ext.protocol.failures import MAX_DETAIL

# The layout's dtype says all that there is to say of these.
_PLAIN_RECIPES = (None, "auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_LONGEST_VALUE = MAX_DETAIL // 4


class Identity:
    """`unchecked` are the facts that the operator has asked not to compare."""

    def __init__(self, scheduler: Any, kv_args: Any, unchecked: frozenset[str]) -> None:
        self._runner = scheduler.tp_worker.model_runner
        self._unchecked, self._vocabulary = unchecked, scheduler.model_config.vocab_size
        self._describe_weights = weights.describer(self._runner.model, scheduler.model_config)
        recipe = kv_args.kv_cache_dtype_str
        model = {
            "rope": rope_of(scheduler.model_config.hf_text_config),
            "kv_recipe": "none beyond the dtype" if recipe in _PLAIN_RECIPES else recipe,
            "kv_scales": "by layer",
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
        version = str(get_serving().weight_version)
        return self._stated({"weight_version": version, "weights": self._describe_weights()})

    def request(self, req: Any) -> dict[str, str]:
        """When decode has a request recomputed, the prompt includes all its output but the last."""
        items = req.multimodal_inputs.mm_items if req.multimodal_inputs else ()
        facts = {
            "length": str(prompt_length(req)),
            "tokens": _prompt_digest(req, self._vocabulary if items else None),
            "adapter": self._adapter(req.lora_id),
            "media": _media_digest(items),
        }
        return self._stated(facts)

    def adapter_name(self, lora_id: str | None) -> str | None:
        """Each server gives an adapter an id of its own, so the other side cannot use that."""
        manager = self._runner.lora_manager if lora_id else None
        known = manager.lora_refs.get(lora_id) if manager else None
        return known and str(known.lora_name)

    def _adapter(self, lora_id: str | None) -> str:
        if (name := self.adapter_name(lora_id)) is None:
            return "none"
        return weights.describe_adapter(name, self._runner.lora_manager.loras[lora_id])

    def _stated(self, facts: dict[str, str]) -> dict[str, str]:
        return {
            name: UNCHECKED if name in self._unchecked else _shortened(value)
            for name, value in facts.items()
        }


def name_next_request(original: Callable[..., Any], queue: Any, req: Any, *a: Any, **k: Any) -> Any:
    """SGLang gives a sender or a receiver only the room, so it finds its request on the manager."""
    queue.kv_manager.next_request, req.mooncake_ext_handle = req, None
    caches.tag(req)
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


def _shortened(value: str) -> str:
    return value if len(value) <= _LONGEST_VALUE else f"{value[:400]}… {_digest(value)}"


def _media_digest(items: Any) -> str:
    if not items:
        return "none"
    if envs.SGLANG_MM_SKIP_COMPUTE_HASH.get():
        return f"{len(items)} without hashes (SGLANG_MM_SKIP_COMPUTE_HASH)"
    return _digest(repr([item.hash for item in items]))


def _prompt_digest(req: Any, vocabulary: int | None) -> str:
    """An image's tokens are its hash, above the `vocabulary`. Only their places count here."""
    digest = xxhash.xxh3_128(seed=max(0, getattr(req, "bidir_prefix_len", -1) + 1))
    for ids in (req.origin_input_ids, release().computed_output(req)):
        words = ids if getattr(ids, "typecode", None) == "q" else array("q", ids)
        digest.update(words if vocabulary is None else np.minimum(words, vocabulary).tobytes())
    if req.input_embeds is not None:
        digest.update(msgspec.msgpack.encode(req.input_embeds, enc_hook=lambda rows: rows.tolist()))
    if (overrides := req.positional_embed_overrides) is not None:
        digest.update(array("q", overrides.positions))
        if isinstance(overrides.embeds, torch.Tensor):
            digest.update(bytes_of(overrides.embeds))
    return digest.hexdigest()


def _digest(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="replace"))
