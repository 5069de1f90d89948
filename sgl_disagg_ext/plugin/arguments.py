"""Checks a launch while SGLang resolves its flags, long before any weights are loaded."""

import json
import logging
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import caches, health, loopback, server_key, unsupported
from sgl_disagg_ext.plugin.launch_rules import launch_rules
from sgl_disagg_ext.plugin.release import TESTED_SGLANG, release, sglang_version
from sgl_disagg_ext.plugin.reuse import rules as reuse
from sgl_disagg_ext.proofs import new_nonce
from sgl_disagg_ext.settings import (
    NIXL,
    NIXL_EXT,
    Settings,
    replaces,
    stand_in_for,
    transport_setting,
)
from sgl_disagg_ext.wire.mooncake.library import force_tcp, load_mooncake
from sgl_disagg_ext.wire.mooncake.transport import TCP, TransportRequest
from sgl_disagg_ext.wire.nixl.library import load_nixl
from sgl_disagg_ext.wire.nixl.options import Options

logger = logging.getLogger(__name__)

Step = Callable[[Any], None]

# Several of SGLang's steps allow context parallelism only with the backends that they list. So a
# server that has it goes by this name until its flags are resolved.
_LISTED_NAME = "mooncake"


def sglang_is_tested() -> bool:
    return TESTED_SGLANG.contains(sglang_version() or "0", prereleases=True)


def register() -> None:
    try:
        from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

        register_resolution_hook("handle_pd_disaggregation")(_when_chosen)
        register_resolution_hook(release().last_resolution_step)(_when_resolved)
    except Exception as error:
        # SGLang would only log this, and its flags are not parsed yet.
        named = any(word.rpartition("=")[2] in (BACKEND_NAME, NIXL_EXT) for word in sys.argv)
        if named or replaces("mooncake") or replaces(NIXL):
            raise SystemExit(str(_misfit(error))) from None


def _misfit(error: Exception) -> ConfigError:
    return ConfigError(
        f"{BACKEND_NAME} does not fit SGLang {sglang_version()}: {str(error).rstrip('.')}",
        fix=f"Run: pip install 'sglang{TESTED_SGLANG}'",
    )


def _config_if_chosen(server_args: Any) -> Any:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    config = resolving_view(server_args)
    return config if config.disaggregation_transfer_backend == BACKEND_NAME else None


def _when_chosen(server_args: Any, previous: Step) -> None:
    _replace_built_in(server_args)
    config = _config_if_chosen(server_args)
    if config is not None:
        _install_hooks()
        if config.disaggregation_mode != "null":
            _check_launch(server_args, config)
            if unsupported.has_context_parallelism(config):
                _go_by(server_args, _LISTED_NAME)
    previous(server_args)


def _replace_built_in(server_args: Any) -> None:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    config = resolving_view(server_args)
    asked = config.disaggregation_transfer_backend
    if (asked == NIXL_EXT or config.disaggregation_mode != "null") and replaces(asked):
        if asked == "mooncake_tcp":
            force_tcp()
        stand_in_for(asked)
        _go_by(server_args, BACKEND_NAME)


def _goes_by_listed_name(server_args: Any) -> bool:
    """The arguments themselves keep the name that the user gave."""
    from sglang.srt.arg_groups.model_override_base import resolving_view

    config, asked = resolving_view(server_args), server_args.disaggregation_transfer_backend
    if (
        config.disaggregation_transfer_backend != _LISTED_NAME
        or config.disaggregation_mode == "null"
    ):
        return False
    return asked == BACKEND_NAME or replaces(asked)


def _go_by(server_args: Any, name: str) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    declare_resolution(server_args, BACKEND_NAME, disaggregation_transfer_backend=name)


def _install_hooks() -> None:
    try:
        from sgl_disagg_ext.plugin import hooks
    except ImportError as error:
        raise _misfit(error) from error
    hooks.install()
    hooks.verify()
    if not sglang_is_tested():
        logger.warning(
            "%s has not been tested with SGLang %s. All its hooks fit, so it goes on; compare "
            "the answers with `sgl-disagg verify`.",
            *(BACKEND_NAME, sglang_version()),
        )


def _check_launch(server_args: Any, config: Any) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution

    for rule in launch_rules(config, os.environ, load_mooncake, load_nixl):
        rule()
    for name in unsupported.IGNORED_VARIABLES:
        if os.environ.pop(name, None) is not None:
            logger.warning(unsupported.IGNORED_NOTE, name)
    decided: dict[str, Any] = {}
    devices = _usable_ib_devices(transport_setting(), config.disaggregation_ib_device)
    if config.disaggregation_ib_device is not None:
        decided["disaggregation_ib_device"] = devices
    os.environ[health.SERVER_ID] = health.new_server_id()
    server_key.adopt(new_nonce())
    loopback.prepare(config)
    decodes = config.disaggregation_mode == "decode"
    if decodes and config.disaggregation_decode_retraction_backup is None:
        decided["disaggregation_decode_retraction_backup"] = BACKEND_NAME
    if not decodes and config.disable_radix_cache and reuse.is_asked_for(os.environ):
        decided["disable_radix_cache"], os.environ[caches.SHARES_NOTHING] = False, "1"
    if decided:
        declare_resolution(server_args, BACKEND_NAME, **decided)


def _usable_ib_devices(settings: Settings, named: str | None) -> Any:
    """None where the wire needs no adapter."""
    from sglang.srt.arg_groups.validation_hook import validate_ib_devices

    if named is None or settings.is_mapped:
        return None
    if settings.uses_mooncake:
        accept_tcp = "SGL_DISAGG_TRANSPORT=tcp"
        is_unused = TransportRequest.resolve(settings, named, False).protocol == TCP
    else:
        accept_tcp, is_unused = "UCX_TLS=tcp,cuda_copy", Options.read(None).asks_for_tcp
    if is_unused:
        return None
    try:
        return validate_ib_devices(_inlined(named))
    except (OSError, RuntimeError, ValueError) as error:
        raise ConfigError(
            f"--disaggregation-ib-device: {str(error).rstrip('.')}. Fix it, or set "
            f"{accept_tcp} on both servers to accept TCP."
        ) from None


def _inlined(ib_devices: str) -> str:
    """SGLang cannot read a JSON file that was saved with a BOM or as UTF-16."""
    if not ib_devices.strip().endswith(".json"):
        return ib_devices
    by_gpu = json.loads(Path(ib_devices.strip()).read_bytes())
    if not isinstance(by_gpu, dict):
        raise ValueError(f"{ib_devices} does not map GPU numbers to devices")
    return json.dumps(by_gpu)


def _when_resolved(server_args: Any, previous: Step) -> None:
    """Checks again after SGLang's last step, because some models turn features on themselves."""
    previous(server_args)
    if _goes_by_listed_name(server_args):
        _go_by(server_args, BACKEND_NAME)
    config = _config_if_chosen(server_args)
    if config is not None and config.disaggregation_mode != "null":
        from sglang.srt.arg_groups.model_override_base import model_config_of

        unsupported.refuse_unsupported(config)
        reuse.refuse_unfit(config, os.environ)
        for name in unsupported.VARIABLES:
            unsupported.refuse_variable(name, os.environ)
        unsupported.refuse_unsupported_model(model_config_of(server_args).hf_config.to_dict())
