"""What a prefill rank and a decode rank have in common: memory, an engine and settings."""

import logging
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.geometry import Shard
from sgl_disagg_ext.layout.regions import AddressMap, Regions
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Staging
from sgl_disagg_ext.settings import MIB, Settings
from sgl_disagg_ext.transfer.metrics import Metrics
from sgl_disagg_ext.wire.engine import Engine
from sgl_disagg_ext.wire.transport import path_rule, tuning_for

logger = logging.getLogger(__name__)

_MIN_SLOTS = 8


class AuxRows:
    """The first token's metadata. It travels in a control message, whatever the transport.

    Each buffer is a 2-D array of bytes: a NumPy array, or a torch tensor if it is on a GPU.
    """

    def __init__(self, buffers: Mapping[str, Any]) -> None:
        self._buffers = buffers

    def read(self, index: int) -> dict[str, bytes]:
        rows = {name: buffer[index] for name, buffer in self._buffers.items()}
        return {
            name: (row if isinstance(row, np.ndarray) else row.cpu().numpy()).tobytes()
            for name, row in rows.items()
        }

    def write(self, index: int, rows: Mapping[str, bytes]) -> None:
        for name, data in rows.items():
            buffer, row = self._buffers[name], np.frombuffer(data, dtype=np.uint8)
            buffer[index] = row if isinstance(buffer, np.ndarray) else buffer.new_tensor(row)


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
        engine: Engine,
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
        self.limits = Limits(
            rule=path_rule(engine.transport, settings),
            withhold_limit=settings.withhold_limit,
            **limits,
        )
        self.metrics = Metrics(role, str(self.shard.position))
        self.staging = self._allocate_staging()
        engine.register([*self.addresses.all_regions(), self.staging.region])
        self.metrics.set(slots=self.staging.slots, healthy=1)
        logger.info(
            "mooncake_ext %s %s: transport %s, session %s, staging %d MiB in %d slots",
            *(role, self.shard.position, engine.transport, engine.session),
            *(settings.staging_mb, self.staging.slots),
        )

    def _allocate_staging(self) -> Staging:
        size = self.settings.staging_mb * MIB
        slot_bytes = min(tuning_for(self.engine.transport).slot_bytes, size // _MIN_SLOTS)
        return Staging(self.copier.allocate(size), slot_bytes, (size - SPARE_BYTES) // slot_bytes)
