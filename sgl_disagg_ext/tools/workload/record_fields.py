"""What the fields beside a prompt mean: sent with it, refused, or only describing the record."""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

logger = logging.getLogger(__name__)

CHAT_ONLY = frozenset(
    {
        *("tools", "tool_choice", "parallel_tool_calls", "functions", "function_call"),
        *("reasoning_effort", "chat_template_kwargs", "continue_final_message", "top_logprobs"),
        *("max_completion_tokens", "separate_reasoning", "max_dynamic_patch", "min_dynamic_patch"),
        *("video_config", "use_audio_in_video"),
    }
)
COMPLETION_ONLY = frozenset({"json_schema", "suffix", "echo", "best_of"})
SETTINGS = CHAT_ONLY.union(
    COMPLETION_ONLY,
    ("model", "lora_path", "max_tokens", "min_tokens", "n", "seed", "priority", "logprobs"),
    ("stop", "stop_token_ids", "stop_regex", "no_stop_trim", "ignore_eos", "skip_special_tokens"),
    ("temperature", "top_p", "top_k", "min_p", "logit_bias", "response_format", "regex", "ebnf"),
    ("frequency_penalty", "presence_penalty", "repetition_penalty", "cache_salt", "extra_key"),
    ("custom_logit_processor", "custom_params", "images_config", "mm_processor_kwargs"),
    ("watermark",),
)
MEDIA = frozenset(
    name
    for medium in ("image", "audio", "video")
    for name in (medium, f"{medium}s", f"{medium}_data", f"{medium}_url", f"{medium}_path")
)
# These change a request to /generate, and have no place in an OpenAI request.
_UNSENDABLE = MEDIA.union(
    ("input_embeds", "positional_embed_overrides", "session_params", "lora_id", "lora_name"),
    ("structural_tag", "beam_width", "max_thinking_tokens", "require_reasoning"),
    ("routed_dp_rank", "disagg_prefill_dp_rank", "data_parallel_rank", "bidir_prefix_len"),
    ("return_logprob", "top_logprobs_num", "token_ids_logprob", "return_hidden_states"),
    ("return_routed_experts", "image_max_dynamic_patch", "video_max_dynamic_patch", "kv_hints"),
)
_SYNONYMS = {
    "max_new_tokens": "max_tokens",
    "max_output_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "system_prompt": "system",
    "system_message": "system",
}
_GROUPS = ("sampling_params", "extra_body", "generation_config")
_OF_THE_REQUEST = SETTINGS.union(_UNSENDABLE, _SYNONYMS, _GROUPS, ["system"])
# Nobody expects a record's name or its answer to be sent.
_NEVER_SENT = frozenset(
    {"id", "custom_id", "method", "url", "answer", "answers", "output", "response", "completion"}
)


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else value in (None, [], {})


def take_settings(fields: dict[str, Any]) -> dict[str, Any]:
    """Removes the request's settings and `system`, and gives them OpenAI's names."""
    found = []
    for name in list(fields):
        if name in _GROUPS and isinstance(fields[name], dict):
            found += fields.pop(name).items()
        elif name in _OF_THE_REQUEST:
            found.append((name, fields.pop(name)))
    settings: dict[str, Any] = {}
    for given, value in found:
        name = _SYNONYMS.get(given, given)
        # White space is a value: a newline is the commonest stop.
        if value in (None, "", [], {}) or (name in _UNSENDABLE and value is False):
            continue
        if name in MEDIA:
            raise ValueError(f"{given} cannot be sent; make it a part of a message, or remove it")
        if name not in SETTINGS and name != "system":
            raise ValueError(f"{given[:40]!r} cannot be sent; remove it")
        if settings.setdefault(name, value) != value:
            raise ValueError(f"{name} is given twice, with different values")
    return settings


def warn_of_unsent(path: Path, names: Collection[str]) -> None:
    """A field that we do not know may still matter to its author."""
    if unsent := sorted({*names} - _NEVER_SENT):
        shown = ", ".join(repr(name[:40]) for name in unsent[:20])
        logger.warning("%s: these fields are not sent: %s", path, shown)
