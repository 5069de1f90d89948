"""What the operator asked of NIXL, read as SGLang's own NIXL backend reads it."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec

from sgl_disagg_ext.errors import ConfigError

logger = logging.getLogger(__name__)

BACKEND = "SGLANG_DISAGGREGATION_NIXL_BACKEND"
PARAMETERS = f"{BACKEND}_PARAMS"
# Without the first, connecting to a silent host stalls the writes to all the others. Without the
# second, the threads that wait for writes spin on UCX's lock.
_UCX_SETTINGS = "TCP_CONN_NB=y,USE_MT_MUTEX=y"
# With these alone, UCX has no way to another process but TCP.
_BESIDE_TCP = {"self", "cuda_copy", "gdr_copy"}


@dataclass(frozen=True)
class Options:
    parameters: Mapping[str, str]
    # Whether UCX_TLS leaves UCX only TCP, which is how an operator accepts it.
    asks_for_tcp: bool

    @classmethod
    def read(
        cls, ib_devices: str | None, environ: Mapping[str, str] = os.environ, is_local: bool = False
    ) -> "Options":
        """A rank that `is_local` has only a loopback address, so UCX gets no other by default."""
        if (backend := environ.get(BACKEND, "UCX")) != "UCX":
            raise ConfigError(
                f"{BACKEND}={backend!r} is not supported: only on UCX is a finished write known "
                "to have landed",
                fix="Unset it. On EFA, use mooncake_ext with Mooncake's transport efa.",
            )
        try:
            parameters = msgspec.json.decode(environ.get(PARAMETERS, "{}"), type=dict[str, str])
        except (msgspec.MsgspecError, UnicodeError) as error:
            raise ConfigError(f"{PARAMETERS} is not a JSON object of strings: {error}") from None
        if parameters.get("ucx_error_handling_mode", "peer") != "peer":
            raise ConfigError(
                f"{PARAMETERS} turns UCX's error handling off, so a dead peer would hang a write",
                fix="Take ucx_error_handling_mode out of it.",
            )
        if ib_devices and environ.get("UCX_NET_DEVICES"):
            logger.warning("UCX_NET_DEVICES overrules --disaggregation-ib-device.")
        elif ib_devices:
            parameters["device_list"] = _device_list(ib_devices, parameters.get("device_list"))
        own = parameters.get("engine_config")
        # UCX's own variables overrule these settings.
        devices = "NET_DEVICES=lo" if is_local and "device_list" not in parameters else None
        parameters["engine_config"] = ",".join(filter(None, (_UCX_SETTINGS, devices, own)))
        return cls(parameters, set(environ.get("UCX_TLS", "").split(",")) - _BESIDE_TCP == {"tcp"})


def _device_list(ib_devices: str, in_parameters: str | None) -> str:
    names = [name.strip() for name in ib_devices.split(",")]
    if not all(names) or ":" in ib_devices:
        raise ConfigError(
            f"--disaggregation-ib-device {ib_devices!r} is not a list like mlx5_0,mlx5_1",
            fix="NIXL uses port 1 of each. Choose other ports with UCX_NET_DEVICES.",
        )
    if in_parameters and [name.strip() for name in in_parameters.split(",")] != names:
        raise ConfigError(
            f"--disaggregation-ib-device and device_list in {PARAMETERS} name different adapters",
            fix="Keep only one of the two.",
        )
    # NIXL splits the list only where a space follows the comma.
    return ", ".join(names)
