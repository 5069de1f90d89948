"""What a prefill rank and a decode rank have in common: memory, an engine and settings."""

import logging
import os
import secrets
from dataclasses import dataclass, replace
from typing import Any

from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.chunks import SLOT_BYTES
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap, Regions
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Staging
from sgl_disagg_ext.settings import MIB, REPLACED, Settings
from sgl_disagg_ext.transfer._reports import Reports
from sgl_disagg_ext.transfer.aux_rows import AuxRows
from sgl_disagg_ext.transfer.metrics import Metrics
from sgl_disagg_ext.wire._costs import costs_of
from sgl_disagg_ext.wire._interface import Wire

logger = logging.getLogger(__name__)

_MIN_SLOTS = 8


@dataclass(frozen=True)
class Memory:
    shard: Shard
    regions: Regions
    aux: AuxRows
    copier: Copier


class Node:
    """Registers all memory when it is built, which is before any peer can know of it."""

    def __init__(
        self,
        role: str,
        host: str,
        memory: Memory,
        engine: Wire,
        settings: Settings,
        **limits: Any,
    ) -> None:
        self.role = role
        self.host = host
        self.epoch = secrets.token_hex(8)
        self.shard, self.aux, self.copier = memory.shard, memory.aux, memory.copier
        self.addresses = AddressMap(memory.shard.layout, memory.regions)
        self.engine = engine
        self.settings = settings
        costs = costs_of(engine.transport)
        defaults = Limits(
            rule=costs.rule(settings.path),
            chunks=costs.chunks,
            early_grants=True,
            withhold_limit=settings.withhold_limit,
            write_timeout=settings.write_timeout,
        )
        about = replace(limits.pop("about", defaults.about), adapters=engine.adapters)
        self.limits = replace(defaults, about=about, **limits)
        self.metrics = Metrics(role, str(self.shard.position))
        self.reports = Reports(role, self.metrics, settings.slow_seconds)
        self.staging = self._allocate_staging()
        regions = [*self.addresses.all_regions(), self.staging.region]
        engine.register(regions, writable=role == "decode")
        self.metrics.set(slots=self.staging.slots, healthy=1)
        logger.info(
            "mooncake_ext %s %s: transport %s, session %s, staging %d MiB in %d slots%s",
            *(role, self.shard.position, engine.protocol, engine.session),
            *(settings.staging_mb, self.staging.slots),
            f", in place of {os.environ[REPLACED]}" if REPLACED in os.environ else "",
        )

    def _allocate_staging(self) -> Staging:
        size = self.settings.staging_mb * MIB
        slot_bytes = min(SLOT_BYTES, size // _MIN_SLOTS)
        return Staging(self.copier.allocate(size), slot_bytes, (size - SPARE_BYTES) // slot_bytes)
