"""Carries to decode what prefill computes for the client, beyond SGLang's own first-token row.

Decode says which parts its request wants, and prefill sends those that its own request has alike.
Prefill then leaves them out of its own reply, so that a router that joins the two has them once.
"""

import io
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np
import torch
import xxhash
from sglang.srt.disaggregation.utils import DisaggregationMode

from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.messages import MAX_REPLY_BYTES

Original = Callable[..., Any]

_LOGPROB_FIELDS = (
    *("input_token_logprobs_val", "input_token_logprobs_idx"),
    *("input_top_logprobs_val", "input_top_logprobs_idx", "input_top_logprobs_weights"),
    *("input_top_logprobs_val_flat", "input_top_logprobs_idx_flat"),
    "input_top_logprobs_flat_null_prefix",
    *("input_token_ids_logprobs_val", "input_token_ids_logprobs_idx"),
    *("output_token_ids_logprobs_val", "output_token_ids_logprobs_idx"),
)
# The most that one log-probability and its token take, and one routed expert.
_LOGPROB_BYTES, _EXPERT_BYTES = 16, 2


def refuse_if_too_large(request: Any, tokens: int, model: Any) -> None:
    """`request` is the tokenizer's. SGLang answers a ValueError with status 400."""
    size, start = 0, request.logprob_start_len
    if request.return_logprob and start is not None and start >= 0:
        row = 1 + (request.top_logprobs_num or 0) + len(request.token_ids_logprob or ())
        size += max(0, tokens - start) * row * _LOGPROB_BYTES
    if request.return_hidden_states is True:
        size += tokens * model.hidden_size * 4
    if request.return_routed_experts:
        row = model.num_hidden_layers * getattr(model.hf_text_config, "num_experts_per_tok", 0)
        size += max(0, tokens - request.routed_experts_start_len) * row * _EXPERT_BYTES
    if size > MAX_REPLY_BYTES:
        raise ValueError(
            f"The prompt's log-probabilities, hidden states and routed experts could take {size} "
            f"bytes, and mooncake_ext carries {MAX_REPLY_BYTES}. Ask for less of them."
        )


def wants_of(req: Any, is_recomputed: bool = False) -> dict[str, str]:
    """A recomputed request has all its parts but the routed experts, which go with its pages."""
    wants = {}
    if req.return_routed_experts:
        start = vars(req).setdefault("mooncake_ext_experts_start", req.routed_experts_start_len)
        wants["experts"] = str(start)
    if req.return_hidden_states and not is_recomputed:
        wants["hidden"] = str(req.return_hidden_states)
    if req.return_logprob and not is_recomputed:
        # SGLang has two ways to say that no token of the prompt is scored.
        start = req.logprob_start_len if req.logprob_start_len < len(req.origin_input_ids) else -1
        asked = start, req.logprob.top_logprobs_num, req.logprob.token_ids_logprob
        wants["logprobs"] = xxhash.xxh3_64_hexdigest(repr(asked).encode())
    return wants


def take(req: Any, wants: Facts, results: Any) -> bytes:
    """On prefill. `results` is the scheduler's `batch_result_processor`."""
    agreed = {name for name, asked in wants_of(req).items() if wants.get(name) == asked}
    parts: dict[str, Any] = {}
    if "logprobs" in agreed:
        parts["logprobs"] = {name: getattr(req.logprob, name, None) for name in _LOGPROB_FIELDS}
        req.input_logprob_sent = True
    if "hidden" in agreed:
        parts["hidden"] = [np.asarray(each, np.float32) for each in req.hidden_states]
        req.hidden_states = []
    if "experts" in agreed:
        results._maybe_collect_routed_experts(req)
        if req.routed_experts is not None:
            parts["experts"] = req.routed_experts.numpy().astype(np.int16)
        req.routed_experts, req.return_routed_experts = None, False
    return msgspec.msgpack.encode(parts, enc_hook=_encode_array) if parts else b""


def keep_hidden_states(original: Original, scheduler: Any, batch: Any, result: Any) -> Any:
    """SGLang's prefill computes them, but only a plain server stores them on the request."""
    output, results, offset = result.logits_output, scheduler.batch_result_processor, 0
    if batch.return_hidden_states and output is not None and output.hidden_states is not None:
        if result.copy_done is not None:
            result.copy_done.synchronize()
        mode = results._get_prefill_hidden_capture_mode(batch)
        for req, length in zip(batch.reqs, result.extend_input_len_per_req, strict=True):
            req.hidden_states = []
            offset = results._append_prefill_hidden_states(
                req=req,
                logits_output=output,
                hidden_state_offset=offset,
                capture_hidden_mode=mode,
                extend_input_len=length,
                store=release().is_last_chunk(batch, req),
            )
    return original(scheduler, batch, result)


def adopt(original: Original, queue: Any, decode_req: Any) -> Any:
    """On decode, as the first token joins the request."""
    req, route = decode_req.req, getattr(decode_req.kv_receiver, "route", None)
    result = original(queue, decode_req)
    if route is None or not route.incoming.reply or req.finished():
        return result
    parts = msgspec.msgpack.decode(route.incoming.reply, ext_hook=_decode_array)
    route.incoming.reply = bytearray()
    for name in _LOGPROB_FIELDS if "logprobs" in parts else ():
        if (value := parts["logprobs"][name]) is not None and hasattr(req.logprob, name):
            setattr(req.logprob, name, value)
    if req.return_logprob and req.is_prefill_only:
        # Prefill has sampled a token that this request did not ask for.
        req.logprob.output_token_logprobs_val, req.logprob.output_token_logprobs_idx = [], []
    if "hidden" in parts:
        req.hidden_states = [each.tolist() for each in parts["hidden"]]
    if "experts" in parts:
        req.mooncake_ext_experts = [torch.from_numpy(parts["experts"]).int()]
        _count_experts_from_here(req)
    return result


def save_experts(req: Any, results: Any) -> None:
    """SGLang keeps a token's experts by its KV slot, which a retracted request gives up."""
    if hasattr(req, "mooncake_ext_experts"):
        results._maybe_collect_routed_experts(req)
        if req.routed_experts is not None:
            req.mooncake_ext_experts.append(req.routed_experts)
        _count_experts_from_here(req)


def join_experts(original: Original, streamer: Any, reqs: Any, *args: Any, **kwargs: Any) -> Any:
    for req in reqs:
        if req.return_routed_experts and req.finished() and hasattr(req, "mooncake_ext_experts"):
            own = [] if req.routed_experts is None else [req.routed_experts]
            rows = torch.cat([*vars(req).pop("mooncake_ext_experts"), *own])
            stop = len(req.origin_input_ids) + len(req.output_ids_through_stop) - 1
            req.routed_experts = rows[: max(0, stop - req.mooncake_ext_experts_start)]
    return original(streamer, reqs, *args, **kwargs)


def stream_prompt_logprobs(original: Original, accumulator: Any) -> None:
    """SGLang reads this mode only to leave them out on decode."""
    original(accumulator)
    accumulator.disaggregation_mode = DisaggregationMode.NULL


def _count_experts_from_here(req: Any) -> None:
    have = len(req.origin_input_ids) + len(req.output_ids) - 1
    req.routed_experts_start_len = max(req.mooncake_ext_experts_start, have)


def _encode_array(array: Any) -> msgspec.msgpack.Ext:
    np.save(file := io.BytesIO(), array, allow_pickle=False)
    return msgspec.msgpack.Ext(0, file.getvalue())


def _decode_array(_: int, data: memoryview) -> Any:
    return np.load(io.BytesIO(data), allow_pickle=False)
