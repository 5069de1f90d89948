"""What start-up asks of a server's flags and variables. `sgl-disagg check` runs the same list."""

from collections.abc import Callable, Mapping
from functools import partial
from types import ModuleType
from typing import Any

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.plugin.reuse import rules as reuse
from sgl_disagg_ext.settings import MAPPED, NIXL, NIXL_NAMES, REPLACED, Settings, transport_setting
from sgl_disagg_ext.wire.mapped.obstacles import export_obstacle
from sgl_disagg_ext.wire.mooncake import causes
from sgl_disagg_ext.wire.mooncake.library import check_environment
from sgl_disagg_ext.wire.mooncake.transport import TransportRequest
from sgl_disagg_ext.wire.nixl.options import Options

Load = Callable[[], ModuleType]


def launch_rules(
    config: Any,
    environ: Mapping[str, str],
    load_mooncake: Load | None = None,
    load_nixl: Load | None = None,
) -> list[Callable[[], object]]:
    """Each rule raises a `ConfigError` if it refuses the server."""
    return [
        partial(unsupported.refuse_unsupported, config),
        *(partial(unsupported.refuse_variable, name, environ) for name in unsupported.VARIABLES),
        partial(unsupported.refuse_idle_extra_buffer, config),
        partial(Settings.from_env, environ),
        partial(reuse.refuse_unfit, config, environ),
        partial(_refuse_unusable_wire, config, environ, load_mooncake, load_nixl),
    ]


def asked_transport(environ: Mapping[str, str]) -> str:
    """The transport that a server gets, if its build of Mooncake and its host have it."""
    settings = transport_setting(environ)
    if not settings.uses_mooncake:
        return settings.transport
    request = TransportRequest.resolve(settings, None, False, environ)
    return causes.asked_protocol(request.protocol, environ)


def _refuse_unusable_wire(
    config: Any, environ: Mapping[str, str], load_mooncake: Load | None, load_nixl: Load | None
) -> None:
    """Without `load_mooncake`, the build is taken to have every transport."""
    transport = asked_transport(environ)
    on_gpu = not str(config.device).startswith("cpu")
    receives = config.disaggregation_mode == "decode" or reuse.is_asked_for(environ)
    if transport == MAPPED:
        obstacle = export_obstacle(environ) if on_gpu and receives else None
    elif transport == NIXL:
        Options.read(None, environ)
        obstacle = None
        if load_nixl is not None:
            load_nixl()
    elif (named := environ.get(REPLACED)) in NIXL_NAMES:
        obstacle = ConfigError(
            f"the backend {named} asks for NIXL, and SGL_DISAGG_TRANSPORT for Mooncake",
            fix="Unset SGL_DISAGG_TRANSPORT. UCX_TLS chooses NIXL's transport.",
        )
    else:
        check_environment(environ)
        is_ignored = load_mooncake and causes.unmet_request(load_mooncake(), transport, environ)
        # MNNVL sends from any memory.
        applies = on_gpu and not is_ignored and (receives or transport != causes.MNNVL)
        obstacle = causes.allocator_obstacle(transport, environ) if applies else None
    if obstacle is not None:
        raise obstacle


def peer_timeout(heartbeat_interval: float, most_failures: int) -> float:
    """The lower bounds are those that SGLang's own backend puts on its heartbeat settings."""
    return max(heartbeat_interval, 2.0) * max(most_failures, 1)
