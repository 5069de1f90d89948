"""Checks a launch while SGLang resolves its flags, long before any weights are loaded."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import health
from sgl_disagg_ext.plugin._release import TESTED_SGLANG, check_sglang, release, sglang_version
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.wire._library import load_mooncake
from sgl_disagg_ext.wire.transport import TCP, TransportRequest

Step = Callable[[Any], None]


def sglang_is_tested() -> bool:
    return TESTED_SGLANG.contains(sglang_version() or "0", prereleases=True)


def register() -> None:
    if not sglang_is_tested():
        # An untested SGLang may lack our hook points, so only its command line is read.
        if any(word.rpartition("=")[2] == BACKEND_NAME for word in sys.argv):
            try:
                check_sglang(sglang_version())
            except ConfigError as error:
                raise SystemExit(f"{BACKEND_NAME}: {error}") from None
        return
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    register_resolution_hook("handle_pd_disaggregation")(_when_chosen)
    register_resolution_hook(release().last_resolution_step)(_when_resolved)


def _config_if_chosen(server_args: Any) -> Any:
    from sglang.srt.arg_groups.model_override_base import resolving_view

    config = resolving_view(server_args)
    return config if config.disaggregation_transfer_backend == BACKEND_NAME else None


def _when_chosen(server_args: Any, previous: Step) -> None:
    config = _config_if_chosen(server_args)
    if config is not None:
        from sgl_disagg_ext.plugin import hooks

        hooks.install()
        hooks.verify()
        if config.disaggregation_mode != "null":
            _check_launch(server_args, config)
    previous(server_args)


def _check_launch(server_args: Any, config: Any) -> None:
    from sglang.srt.arg_groups.overrides import declare_resolution
    from sglang.srt.arg_groups.validation_hook import validate_ib_devices

    from sgl_disagg_ext.plugin.unsupported import refuse_unsupported

    refuse_unsupported(config)
    request = TransportRequest.resolve(Settings.from_env(), config.disaggregation_ib_device, False)
    load_mooncake()
    os.environ[health.SERVER_ID] = health.new_server_id()
    decided: dict[str, Any] = {}
    if config.disaggregation_ib_device is not None:
        try:
            over_tcp = request.protocol == TCP
            devices = None if over_tcp else validate_ib_devices(_inlined(request.ib_devices))
        except (OSError, RuntimeError, ValueError) as error:
            raise ConfigError(
                f"--disaggregation-ib-device: {str(error).rstrip('.')}. Fix it, or set "
                "SGL_DISAGG_TRANSPORT=tcp on both servers to accept TCP."
            ) from None
        decided["disaggregation_ib_device"] = devices
    if config.disaggregation_mode == "decode":
        strategy = config.mamba_radix_cache_strategy
        if "extra_buffer" in strategy and not config.disaggregation_decode_enable_radix_cache:
            raise ConfigError(
                f"--mamba-radix-cache-strategy {strategy} needs the radix cache, which is off on "
                "decode. Drop the flag, or add --disaggregation-decode-enable-radix-cache."
            )
        if config.disaggregation_decode_retraction_backup is None:
            decided["disaggregation_decode_retraction_backup"] = BACKEND_NAME
    if decided:
        declare_resolution(server_args, BACKEND_NAME, **decided)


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
    config = _config_if_chosen(server_args)
    if config is not None and config.disaggregation_mode != "null":
        from sgl_disagg_ext.plugin.unsupported import refuse_unsupported

        refuse_unsupported(config)
