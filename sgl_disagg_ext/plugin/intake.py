"""Hooks that report a rejected request to the other server, and that fail health checks."""

from collections.abc import Callable
from functools import cache
from typing import Any

from fastapi import HTTPException
from sglang.srt.disaggregation.utils import FAKE_BOOTSTRAP_HOST
from sglang.srt.runtime_context import get_disagg, get_parallel

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.plugin import health
from sgl_disagg_ext.plugin.placement import own_bootstrap_address
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.rejections import Rejections


@cache
def rejections() -> Rejections:
    return Rejections(get_disagg().disaggregation_mode, Settings.from_env())


def _announce(request: Any, reason: object) -> None:
    host, room = getattr(request, "bootstrap_host", None), getattr(request, "bootstrap_room", None)
    if not isinstance(host, str) or host == FAKE_BOOTSTRAP_HOST or not isinstance(room, int):
        return
    config = get_disagg()
    if config.disaggregation_mode == "prefill":
        address = own_bootstrap_address()
    else:
        address = join_address(host, request.bootstrap_port or config.disaggregation_bootstrap_port)
    rejections().announce(address, room, reason)


def announce_scheduler_rejection(original: Callable[..., None], retirer: Any, req: Any) -> None:
    parallel = get_parallel()
    # A request that has output was retracted, so prefill no longer waits for it.
    if parallel.attn_tp_rank == 0 and parallel.pp_rank == 0 and not req.output_ids:
        _announce(req, (req.finished_reason or req.to_finish).message)
    original(retirer, req)


def announce_tokenizer_rejection(
    original: Callable[..., Any], tokenizer: Any, obj: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(tokenizer, obj, *args, **kwargs)
    except ValueError as error:
        _announce(obj, error)
        raise


def fail_health_check(original: Callable[..., str], tokenizer: Any) -> str:
    if (reason := health.complaint()) is not None:
        raise HTTPException(503, reason)
    return original(tokenizer)
