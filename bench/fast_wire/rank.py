"""A rank of the rig that runs on the model. Its pools have addresses, but are never touched."""

import contextlib
import os
import time
from importlib import import_module
from typing import Any, get_type_hints

import torch
from sglang.srt.disaggregation.base.conn import KVPoll

from bench.fast_wire.clock import Clock
from bench.fast_wire.cuda import Gpu, install_cuda
from bench.fast_wire.profiles import PROFILE_VARIABLE, PROFILES
from bench.fast_wire.wire import ADAPTERS, Adapter, install_wire
from bench.rig.pools import Pools
from bench.rig.rank import Rank
from bench.rig.shapes import Request

_PREFILL_POLL_SECONDS = 0.01

# Once, before the ranks are forked.
import_module("sgl_disagg_ext.kernels.cuda_copier")


class UntouchedPools(Pools):
    allocate = staticmethod(torch.empty)


class ModelRank(Rank):
    pools_class, shared_pools = UntouchedPools, contextlib.nullcontext

    def set_up(self, role: str, tp_rank: int, tp_size: int, **rest: Any) -> None:
        self._clock = Clock()
        self._has_a_core = tp_size < len(os.sched_getaffinity(0))
        number = tp_rank + (role == "decode") * ADAPTERS // 2
        self._adapter = Adapter(number, PROFILES[os.environ[PROFILE_VARIABLE]], self._clock)
        self._model_gpu = Gpu(self._clock, self._adapter)
        install_wire(self._adapter)
        install_cuda(self._model_gpu)
        super().set_up(role=role, tp_rank=tp_rank, tp_size=tp_size, **rest)

    # The driver's arguments are converted by these.
    set_up.__annotations__ = get_type_hints(Rank.set_up)

    def assign(self, request: Request) -> int:
        self._request, self._at = request, self.scheduler.place(request)
        return self.oracle.bytes_needed(request, self._at)

    def clear(self) -> None:
        pass

    def transfer(self, busy: bool = False, at: float = 0.0) -> dict[str, float]:
        self._clock.scheduler_is_busy = busy and self.scheduler.role == "decode"
        try:
            return super().transfer(busy, at)
        finally:
            self._clock.scheduler_is_busy = False

    def counts(self) -> dict[str, int]:
        """Totals since the start."""
        return {
            "bytes": self._adapter.bytes,
            "writes": self._adapter.calls,
            "launches": self._model_gpu.launches,
            "releases": self._clock.releases,
        }

    def _poll_until(self, wanted: int, busy: bool = False) -> float:
        """No time is taken from prefill's success, and its polls would crowd this machine."""
        while wanted == KVPoll.Success and self.scheduler.role == "prefill":
            if not KVPoll.Failed < self._handle.poll() < wanted:
                break
            time.sleep(_PREFILL_POLL_SECONDS)
        return super()._poll_until(wanted, busy)

    def _keep_busy(self) -> None:
        if self._has_a_core:
            super()._keep_busy()
        else:
            self._clock.hold_without_a_core()
