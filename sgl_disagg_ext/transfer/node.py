"""What a prefill rank and a decode rank have in common: memory, wires and settings."""

import logging
import os
import secrets
from dataclasses import dataclass, replace
from math import inf
from typing import Any, NamedTuple

from sgl_disagg_ext.addresses import is_loopback
from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.chunks import SLOT_BYTES, PathRule
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap, Regions
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.local import Local
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Staging
from sgl_disagg_ext.protocol.pulls import without_first_token
from sgl_disagg_ext.settings import MIB, REPLACED, Settings
from sgl_disagg_ext.transfer.aux_rows import AuxRows
from sgl_disagg_ext.transfer.metrics import Metrics
from sgl_disagg_ext.transfer.pull_reports import PullReports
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


class End(NamedTuple):
    """A rank's end of the KV that flows one way. A fence on one wire never disturbs the other."""

    local: Local
    wire: Wire


class Node:
    """Registers all memory when it is built, which is before any peer can know of it.

    `wire` carries KV from prefill to decode, and `pull_wire` carries it back.
    """

    def __init__(
        self,
        role: str,
        host: str,
        memory: Memory,
        wire: Wire,
        settings: Settings,
        pull_wire: Wire | None = None,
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
        self.pull_reports = PullReports(self.metrics)
        self.staging = self._allocate_staging(settings.staging_bytes)
        self.local = Local(
            self.shard, self.addresses, self.staging, self.limits, self.reports, self.epoch
        )
        # A decode that packs every chunk never has its pools written to.
        packs_all = role == "decode" and settings.path == "packed"
        pools = [] if packs_all else self.addresses.all_regions()
        wire.register([*pools, self.staging.region], writable=role == "decode")
        self.forward = End(self.local, wire)
        self.backward = None if pull_wire is None else self._end_for_pulls(pull_wire)
        self.metrics.set(slots=self.staging.slots, healthy=1)
        logger.info(
            "mooncake_ext %s %s: transport %s, session %s, staging %d MiB in %d slots%s",
            *(role, self.shard.position, wire.transport, wire.address),
            *(settings.staging_bytes // MIB, self.staging.slots),
            f", in place of {os.environ[REPLACED]}" if REPLACED in os.environ else "",
        )
        if settings.token is None and not is_loopback(host):
            logger.warning("Without SGL_DISAGG_TOKEN, any server of this backend can be a peer.")

    def _end_for_pulls(self, wire: Wire) -> End:
        """Pulls are always packed, so this wire knows of no pool."""
        staging = self._allocate_staging(self.settings.pull_staging_bytes)
        wire.register([staging.region], writable=self.role == "prefill")
        limits = replace(self.limits, rule=PathRule(inf), least_step_bytes=0)
        own = without_first_token(self.shard), self.addresses, staging, limits
        return End(Local(*own, self.pull_reports, self.epoch, "decode", "prefill"), wire)

    def _allocate_staging(self, size: int) -> Staging:
        if not size:
            return Staging(self.copier.allocate(_SPARE_ALONE_BYTES), SLOT_BYTES, 0)
        slot_bytes = min(SLOT_BYTES, size // _MIN_SLOTS)
        return Staging(self.copier.allocate(size), slot_bytes, (size - SPARE_BYTES) // slot_bytes)
