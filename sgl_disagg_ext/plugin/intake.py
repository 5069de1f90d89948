"""Hooks that report what reaches this server's door, and that turn requests away there.

A request can be turned down or aborted in three places before it has a sender or a receiver: the
OpenAI routes, the tokenizer and the scheduler. Each reports only what did not pass it.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from fastapi import HTTPException
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.plugin import draining, exchange, health, recompute_jobs, reply, server_key
from sgl_disagg_ext.plugin.exchange import Exchange
from sgl_disagg_ext.plugin.placement import own_bootstrap_address
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.door import Door, Half

_ABORTED = "it was aborted before it was scheduled"
# A frozen prefill gets this long to resume or die, before a restart frees what it was granted.
_RESTART_SECONDS = 30.0
# What the OpenAI route that is being served has passed on to the tokenizer.
_passed_on: ContextVar[list[Any] | None] = ContextVar("passed_on", default=None)


@cache
def door() -> Door:
    role = get_disagg().disaggregation_mode
    return Door(role, Settings.from_env(), server_key.read() if role == "prefill" else "")


def note_if_doorless(address: str) -> None:
    """The legacy gRPC server of SGLang 0.5 has a request manager of its own, which has no hook."""
    if getattr(get_serving(), "smg_grpc_mode", False):
        door().cannot_see(address)


def _announce(request: Any, reason: object) -> None:
    for address, room in _halves(request):
        door().reject(address, room, reason)


def _halves(request: Any) -> Iterator[Half]:
    """A batch has a list in each of its fields, or one host and port for all."""
    fields = [getattr(request, f"bootstrap_{name}", None) for name in ("host", "port", "room")]
    config, rooms = get_disagg(), fields[2] if isinstance(fields[2], list) else [fields[2]]
    columns = (field if isinstance(field, list) else [field] * len(rooms) for field in fields)
    for host, port, room in zip(*columns, strict=False):
        if not isinstance(host, str) or host == FAKE_BOOTSTRAP_HOST or not isinstance(room, int):
            continue
        if config.disaggregation_mode == "prefill":
            address = own_bootstrap_address()
        else:
            address = join_address(host, port or config.disaggregation_bootstrap_port)
        if 0 < room < 1 << 63:
            yield address, room


async def announce_route_rejection(
    original: Callable[..., Any], serving: Any, request: Any, *args: Any, **kwargs: Any
) -> Any:
    passed_on: list[Any] = []
    _passed_on.set(passed_on)
    with door().holding(partial(_halves, request)):
        response = await original(serving, request, *args, **kwargs)
    if getattr(response, "status_code", 200) >= 400 and not passed_on:
        _announce(request, bytes(response.body).decode(errors="replace"))
    return response


async def receive(
    original: Callable[..., Any], tokenizer: Any, obj: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    """Every request comes through here, whatever the route or the launcher."""
    if get_disagg().disaggregation_mode == "prefill":
        recompute_jobs.runner_for(tokenizer)
    if (passed_on := _passed_on.get()) is not None:
        passed_on.append(obj)
    reason: object = _ABORTED
    answer = exchange.current()
    try:
        _refuse_if_unfit(obj)
        with door().holding(partial(_halves, obj)) as leave, _watch(answer, tokenizer, obj) as stop:
            async with contextlib.aclosing(original(tokenizer, obj, *args, **kwargs)) as responses:
                async for response in responses:
                    # A single request that has its first token needs no more reports.
                    if obj.is_single:
                        leave()
                    if answer is not None:
                        stop()
                        answer.note_result(*_error_in(response))
                        answer = None
                    yield response
    except Exception as error:
        reason = getattr(error, "detail", None) or str(error)
        if answer is not None:
            answer.note_result(getattr(error, "status_code", 400), str(reason))
        raise
    finally:
        # SGLang keeps here the single requests that it has made of a batch.
        for request in vars(obj).get("_sub_obj_cache", {0: obj}).values():
            if not hasattr(request, "mooncake_ext_dispatched"):
                _announce(request, reason)


def _refuse_if_unfit(request: Any) -> None:
    if getattr(request, "bootstrap_host", None) == FAKE_BOOTSTRAP_HOST:
        # This is Dynamo's health check, whose failure restarts the worker. That frees what decode
        # withholds. But a prefill that cannot write may only have lost its decode.
        is_decode = get_disagg().disaggregation_mode == "decode"
        if is_decode and (reason := health.complaint(_RESTART_SECONDS)) is not None:
            raise HTTPException(503, reason)
    # A recompute belongs to a request that is already being served.
    elif draining.is_closed() and not hasattr(request, "mooncake_ext_output"):
        raise HTTPException(503, f"{BACKEND_NAME}: this server is draining")


def _error_in(response: Any) -> tuple[int, str]:
    ending = response["meta_info"].get("finish_reason") if isinstance(response, dict) else None
    if isinstance(ending, dict) and ending.get("type") == "abort":
        return int(ending.get("status_code") or 200), str(ending.get("message"))
    return 200, ""


@contextlib.contextmanager
def _watch(answer: Exchange | None, tokenizer: Any, request: Any) -> Iterator[Callable[[], object]]:
    """A router hangs up when the other server fails. SGLang would notice only after seconds."""

    async def abort_on_hang_up(answer: Exchange) -> None:
        await answer.hang_up()
        for rid in [request.rid] if request.is_single else request.rid:
            if rid in tokenizer.rid_to_state:
                tokenizer.abort_request(rid)

    if answer is None or getattr(request, "background", False):
        yield lambda: None
        return
    watcher = asyncio.create_task(abort_on_hang_up(answer))
    try:
        yield watcher.cancel
    finally:
        watcher.cancel()


def prepare(
    original: Callable[..., Any],
    tokenizer: Any,
    request: Any,
    text: Any,
    input_ids: Any,
    embeds: Any = None,
    mm_inputs: Any = None,
    *more: Any,
) -> Any:
    """Runs when a request has been tokenized, and is about to go to the scheduler."""
    if hasattr(request, "return_logprob") and any(_halves(request)):
        reply.refuse_if_too_large(request, len(input_ids or embeds or ()), tokenizer.model_config)
    input_ids = recompute_jobs.append_output(request, input_ids, mm_inputs)
    tokenized = original(tokenizer, request, text, input_ids, embeds, mm_inputs, *more)
    if mm_inputs is not None and get_disagg().disaggregation_mode == "decode":
        recompute_jobs.keep_media(request, tokenized.sampling_params)
    return tokenized


def note_dispatch(original: Callable[..., None], tokenizer: Any, rid: str) -> None:
    if (state := tokenizer.rid_to_state.get(rid)) is not None:
        state.obj.mooncake_ext_dispatched = True
    original(tokenizer, rid)


def announce_scheduler_rejection(
    original: Callable[..., None], retirer: Any, req: Any, **kwargs: Any
) -> None:
    parallel = get_parallel()
    leads = parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0
    if leads and not hasattr(req, "mooncake_ext_handle"):
        why = req.finished_reason or req.to_finish or kwargs.get("reason")
        _announce(req, getattr(why, "message", _ABORTED))
    original(retirer, req, **kwargs)
