"""Puts what our tools ask of a server on the system port of a Dynamo worker.

Dynamo is loaded before any plugin, so this wraps what is there and imports none of it.
"""

import logging
import sys
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from typing import Any

import msgspec

from sgl_disagg_ext.bootstrap.drain import DRAIN_PATH, DrainOrder
from sgl_disagg_ext.plugin import draining
from sgl_disagg_ext.plugin.release import sglang_version

logger = logging.getLogger(__name__)

Json = dict[str, Any]

# The system port asks for no key, so it shows only the flags that the tools read.
_SHOWN_FLAGS = (
    *("model_path", "served_model_name", "dtype", "kv_cache_dtype", "mamba_ssm_dtype"),
    *("tp_size", "pp_size", "dp_size", "attn_dp_size", "page_size", "skip_tokenizer_init"),
    *("disable_hybrid_swa_memory", "disaggregation_mode", "disaggregation_transfer_backend"),
    "disaggregation_bootstrap_port",
)


def extend_worker() -> None:
    publisher: Any = sys.modules.get("dynamo.sglang.publisher")
    if publisher is None:
        return
    try:
        handler = sys.modules["dynamo.sglang.request_handlers.handler_base"].BaseWorkerHandler
        handler.register_engine_routes = _with_our_routes(handler.register_engine_routes)
        callback = publisher.register_engine_metrics_callback
        publisher.register_engine_metrics_callback = partial(_with_our_metrics, callback)
    except (KeyError, AttributeError) as error:
        logger.warning("sgl-disagg's tools will not work on this release of Dynamo: %r", error)


def _with_our_metrics(register: Callable[..., None], *args: Any, **options: Any) -> None:
    if prefixes := options.get("metric_prefix_filters"):
        options["metric_prefix_filters"] = [*prefixes, "sgl_disagg_"]
    register(*args, **options)


def _with_our_routes(register: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    @wraps(register)
    def register_all(worker: Any, runtime: Any) -> None:
        register(worker, runtime)
        for path, route in _ROUTES.items():
            runtime.register_engine_route(path.lstrip("/"), partial(route, worker))

    return register_all


async def _server_info(worker: Any, _: Json) -> Json:
    """Like SGLang's route, it answers only if every scheduler does."""
    tokenizer = worker.engine.tokenizer_manager
    tokenizer.auto_create_handle_loop()
    flags, *_ranks = await tokenizer.get_internal_state()
    return {name: flags[name] for name in _SHOWN_FLAGS if name in flags} | {
        "version": sglang_version(),
        "is_dynamo_worker": True,
    }


async def _loads(worker: Any, _: Json) -> Json:
    return {"loads": [load.to_dict() for load in await worker.engine.tokenizer_manager.get_loads()]}


async def _drain(worker: Any, body: Json) -> Json:
    """Dynamo finds workers in its registry, and does not send a refused request elsewhere."""
    order, endpoint = msgspec.convert(body, DrainOrder), worker.generate_endpoint
    if order.state == "serving" and draining.state() != "serving":
        await endpoint.register_endpoint_instance()
    elif order.state not in (None, "serving"):
        order = DrainOrder("leaving")
        if draining.state() == "serving":
            await endpoint.unregister_endpoint_instance()
    return msgspec.structs.asdict(draining.obey(worker.engine.tokenizer_manager, order))


_ROUTES: dict[str, Callable[[Any, Json], Awaitable[Json]]] = {
    "/server_info": _server_info,
    "/v1/loads": _loads,
    DRAIN_PATH: _drain,
}
