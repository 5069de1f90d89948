"""What a prefill rank and a decode rank have in common: memory, a wire and settings."""

import logging
import os
import secrets
from dataclasses import dataclass, replace
from typing import Any

from sgl_disagg_ext.addresses import is_loopback
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.chunks import SLOT_BYTES
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap, Regions
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Staging
from sgl_disagg_ext.settings import MIB, REPLACED, Settings
from sgl_disagg_ext.transfer.aux_rows import AuxRows
from sgl_disagg_ext.transfer.metrics import Metrics
from sgl_disagg_ext.transfer.reports import Reports
from sgl_disagg_ext.wire.base import Wire

logger = logging.getLogger(__name__)

_MIN_SLOTS = 8
# A wire without staging has only this, for its probes and the link test.
_SPARE_ALONE_BYTES = 2 * MIB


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
        wire: Wire,
        settings: Settings,
        **limits: Any,
    ) -> None:
        self.role = role
        self.host = host
        self.epoch = secrets.token_hex(8)
        self.shard, self.aux, self.copier = memory.shard, memory.aux, memory.copier
        self.addresses = AddressMap(memory.shard.layout, memory.regions)
        self.wire = wire
        self.settings = settings
        defaults = Limits(
            rule=wire.costs.rule(settings.path),
            chunks=wire.costs.chunks,
            withhold_limit=settings.withhold_limit,
            write_timeout=settings.write_timeout,
        )
        self.limits = replace(defaults, **limits)
        self.metrics = Metrics(role, str(self.shard.position), wire.transport)
        self.reports = Reports(role, self.metrics, settings.slow_seconds)
        self.staging = self._allocate_staging()
        self.local = Local(
            self.shard, self.addresses, self.staging, self.limits, self.reports, self.epoch
        )
        # A decode that packs every chunk never has its pools written to.
        packs_all = role == "decode" and settings.path == "packed"
        pools = [] if packs_all else self.addresses.all_regions()
        wire.register([*pools, self.staging.region], writable=role == "decode")
        self.metrics.set(slots=self.staging.slots, healthy=1)
        logger.info(
            "mooncake_ext %s %s: transport %s, session %s, staging %d MiB in %d slots%s",
            *(role, self.shard.position, wire.transport, wire.address),
            *(settings.staging_bytes // MIB, self.staging.slots),
            f", in place of {os.environ[REPLACED]}" if REPLACED in os.environ else "",
        )
        if settings.token is None and not is_loopback(host):
            logger.warning("Without SGL_DISAGG_TOKEN, any server of this backend can be a peer.")

    def _allocate_staging(self) -> Staging:
        if not (size := self.settings.staging_bytes):
            return Staging(self.copier.allocate(_SPARE_ALONE_BYTES), SLOT_BYTES, 0)
        slot_bytes = min(SLOT_BYTES, size // _MIN_SLOTS)
        return Staging(self.copier.allocate(size), slot_bytes, (size - SPARE_BYTES) // slot_bytes)
