"""Which Mooncake transport the user asked for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import Settings

TCP = "tcp"


@dataclass(frozen=True, kw_only=True)
class TransportRequest:
    protocol: str
    ib_devices: str = ""
    # Why falling back to TCP would be a mistake, if it would.
    needs_fabric: str | None = None
    # Whether the pools are on a GPU.
    cuda: bool = False

    @classmethod
    def resolve(
        cls,
        settings: Settings,
        ib_devices: str | None,
        cuda: bool,
        environ: Mapping[str, str] = os.environ,
    ) -> "TransportRequest":
        protocol = environ.get("MOONCAKE_PROTOCOL", "rdma").lower()
        forced = environ.get("MC_FORCE_TCP")
        if forced not in (None, "1"):
            raise ConfigError(
                f"MC_FORCE_TCP={forced!r} forces TCP, as any value does",
                fix="Unset it, or set it to 1.",
            )
        if settings.transport == "rdma" and (forced or protocol == TCP):
            raise ConfigError(
                "SGL_DISAGG_TRANSPORT=rdma contradicts MC_FORCE_TCP or MOONCAKE_PROTOCOL=tcp."
            )
        if settings.transport == TCP or forced or protocol == TCP:
            return cls(protocol=TCP, cuda=cuda)
        reasons = {
            f"--disaggregation-ib-device names {ib_devices}": ib_devices,
            "the KV cache is on a GPU": cuda,
            "SGL_DISAGG_TRANSPORT is rdma": settings.transport == "rdma",
        }
        reason = next((text for text, applies in reasons.items() if applies), None)
        return cls(protocol=protocol, ib_devices=ib_devices or "", needs_fabric=reason, cuda=cuda)
