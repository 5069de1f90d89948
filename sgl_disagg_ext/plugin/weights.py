"""Hooks that keep a fingerprint of a model's weights, and of each LoRA adapter.

A checkpoint, and an update from disk, from tensors or over the network, all pass through the
model's `load_weights` as whole tensors with the checkpoint's names. So what is seen there depends
neither on the TP size nor on the files.
"""

import functools
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from sglang.srt.runtime_context import get_model

from sgl_disagg_ext.plugin.fingerprint import Fingerprint
from sgl_disagg_ext.protocol.facts import UNCHECKED

logger = logging.getLogger(__name__)

Hook = Callable[..., Any]

# These loaders split or convert each tensor for its rank before the model sees it.
_RANK_DEPENDENT_FORMATS = ("bitsandbytes", "flash_rl")
_LAYER = re.compile(r"model\.layers\.(\d+)\.")
# A draft head cannot change an answer, and the frequencies of RoPE are computed anew.
_NEVER_MATTERS = re.compile(r"(^|\.)mtp[._]|rotary_emb\.")


def watch_loading(original: Hook, model_config: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(model_config, *args, **kwargs)
    if model_config.is_draft_model or not hasattr(model, "load_weights"):
        return model
    model.mooncake_ext_fingerprint = fingerprint = Fingerprint(model_config.dtype)
    load, matters = model.load_weights, _test_of_names(model, model_config)

    def noted(weights: Iterable[Any]) -> Iterator[Any]:
        for entry in weights:
            name, tensor = entry[:2]
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta and matters(name):
                fingerprint.note(name, tensor)
            yield entry

    @functools.wraps(load)
    def load_weights(weights: Iterable[Any], *args: Any, **kwargs: Any) -> Any:
        # A checkpoint is a stream that must not be held in memory. An update is a list.
        is_stream = isinstance(weights, Iterator)
        return load(noted(weights) if is_stream else list(noted(weights)), *args, **kwargs)

    model.load_weights = load_weights
    return model


def watch_tensor_update(
    original: Hook, updater: Any, named_tensors: Any, load_format: str | None = None
) -> Any:
    """Some formats bypass `load_weights` with each rank's own shards, so those are only counted."""
    fingerprint = getattr(updater.get_model(), "mooncake_ext_fingerprint", None)
    if fingerprint is None or load_format in (None, "flattened_bucket"):
        return original(updater, named_tensors, load_format)
    changes = fingerprint.changes
    succeeded, message = original(updater, named_tensors, load_format)
    if succeeded and fingerprint.changes == changes:
        fingerprint.note_bytes("updates that bypassed load_weights", str(fingerprint).encode())
    return succeeded, message


def watch_adapter(original: Hook, adapter: Any, name: str, tensor: Any, *args: Any) -> Any:
    if not hasattr(adapter, "mooncake_ext_fingerprint"):
        adapter.mooncake_ext_fingerprint = Fingerprint()
    adapter.mooncake_ext_fingerprint.note(name, tensor)
    return original(adapter, name, tensor, *args)


def describe_adapter(name: str, adapter: Any) -> str:
    fingerprint = getattr(adapter, "mooncake_ext_fingerprint", "no tensors")
    return f"{name!r} ({fingerprint}, scaled by {adapter.scaling:g})"


def describer(model: Any, model_config: Any) -> Callable[[], str]:
    """Call this once the model has loaded. The result says what its weights are at any time."""
    fingerprint, loader = getattr(model, "mooncake_ext_fingerprint", None), get_model().load_format
    is_seen = fingerprint is not None and (fingerprint or loader == "dummy")
    if not is_seen or loader in _RANK_DEPENDENT_FORMATS:
        logger.warning(
            "--load-format %s shows no whole tensors, so this server's weights are not compared "
            "with its peers'. Give both sides the same --weight-version for the same weights.",
            loader,
        )
        return lambda: UNCHECKED
    is_saved_so = getattr(model_config.hf_config, "quantization_config", None)
    method = None if is_saved_so else model_config.quantization
    suffix = f", quantized as {method}" if method else ""
    return lambda: f"{fingerprint or 'dummy weights'}{suffix}"


def _test_of_names(model: Any, model_config: Any) -> Callable[[str], bool]:
    """A trainer may leave out, or add, tensors that the model does not use."""
    is_unused = getattr(model, "is_unused_checkpoint_weight", lambda name: False)
    is_tied = getattr(model_config.hf_config, "tie_word_embeddings", False)
    has_draft_layers = getattr(model_config.hf_text_config, "num_nextn_predict_layers", 0)

    def matters(name: str) -> bool:
        layer = _LAYER.match(name) if has_draft_layers else None
        return not (
            (layer and int(layer[1]) >= model_config.num_hidden_layers)
            or (is_tied and name.endswith("lm_head.weight"))
            or _NEVER_MATTERS.search(name)
            or is_unused(name)
        )

    return matters
