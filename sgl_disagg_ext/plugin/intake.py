"""Hooks that report what reaches this server's door, and that fail health checks.

A request can be turned down or aborted in three places before it has a sender or a receiver: the
OpenAI routes, the tokenizer and the scheduler. Each reports only what did not pass it.
"""

import contextlib
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

from fastapi import HTTPException
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.plugin import health, server_key
from sgl_disagg_ext.plugin.placement import own_bootstrap_address
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.door import Door, Half

_ABORTED = "it was aborted before it was scheduled"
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


async def announce_undispatched(
    original: Callable[..., Any], tokenizer: Any, obj: Any, *args: Any, **kwargs: Any
) -> AsyncIterator[Any]:
    if (passed_on := _passed_on.get()) is not None:
        passed_on.append(obj)
    reason: object = _ABORTED
    try:
        with door().holding(partial(_halves, obj)) as leave:
            async with contextlib.aclosing(original(tokenizer, obj, *args, **kwargs)) as responses:
                async for response in responses:
                    # A single request that has its first token needs no more reports.
                    if obj.is_single:
                        leave()
                    yield response
    except Exception as error:
        reason = getattr(error, "detail", None) or str(error)
        raise
    finally:
        # SGLang keeps here the single requests that it has made of a batch.
        for request in vars(obj).get("_sub_obj_cache", {0: obj}).values():
            if not hasattr(request, "mooncake_ext_dispatched"):
                _announce(request, reason)


def note_dispatch(original: Callable[..., None], tokenizer: Any, rid: str) -> None:
    if (state := tokenizer.rid_to_state.get(rid)) is not None:
        state.obj.mooncake_ext_dispatched = True
    original(tokenizer, rid)


def announce_scheduler_rejection(
    original: Callable[..., None], retirer: Any, req: Any, **kwargs: Any
) -> None:
    parallel = get_parallel()
    leads = parallel.attn_tp_rank == parallel.attn_cp_rank == parallel.pp_rank == 0
    if leads and not hasattr(req, "mooncake_ext_opened"):
        why = req.finished_reason or req.to_finish or kwargs.get("reason")
        _announce(req, getattr(why, "message", _ABORTED))
    original(retirer, req, **kwargs)


def fail_health_check(original: Callable[..., str], tokenizer: Any) -> str:
    if (reason := health.complaint()) is not None:
        raise HTTPException(503, reason)
    return original(tokenizer)


def guard_health_routes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """SGLang 0.5's health check calls nothing that could fail it, so its routes are wrapped."""

    async def guarded(serve: Callable[..., Any], *exchange: Any) -> None:
        if (reason := health.complaint()) is not None:
            raise HTTPException(503, reason)
        await serve(*exchange)

    # An embedded engine, such as Dynamo's, has no HTTP server of SGLang's.
    server = sys.modules.get("sglang.srt.entrypoints.http_server")
    for route in server.app.routes if server else ():
        if getattr(route, "path", "") in ("/health", "/health_generate"):
            route.app = partial(guarded, route.app)
    return original(*args, **kwargs)
