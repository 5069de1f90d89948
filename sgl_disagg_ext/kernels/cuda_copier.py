"""Runs the Triton kernels on a stream of their own, so that they never hold up the model."""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sgl_disagg_ext.kernels.triton_kernels import copy_kernel, digest_kernel
from sgl_disagg_ext.layout.pieces import Indices, Pieces

if TYPE_CHECKING:
    from sgl_disagg_ext.layout.regions import Region

BLOCK = 1024
UNITS = (16, 4, 1)


class DeviceJob:
    def __init__(self, event: Any, digests: Any) -> None:
        self.query = event.query
        self._digests = digests

    def digests(self) -> bytes:
        return b"" if self._digests is None else bytes(self._digests.numpy().tobytes())


class CudaCopier:
    """`device` may be the CPU under Triton's interpreter.

    `memory_pool` is SGLang's custom allocator, from which NVLink needs every buffer to come.
    """

    def __init__(self, device: str, memory_pool: Any = None) -> None:
        self._device = torch.device(device)
        self._module = torch.get_device_module(self._device)
        self._pinned = self._device.type == "cuda"
        self._memory_pool = memory_pool
        self._memory: list[Any] = []
        self.bind_thread()
        self._stream = self._module.Stream()
        self._compile()

    def allocate(self, size: int) -> "Region":
        custom = self._memory_pool is not None
        with torch.cuda.use_mem_pool(self._memory_pool) if custom else contextlib.nullcontext():
            return self._keep(torch.empty(size, dtype=torch.uint8, device=self._device))

    def allocate_host(self, size: int) -> "Region":
        return self._keep(torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned))

    def bind_thread(self) -> None:
        self._module.set_device(self._device)

    def synchronize(self) -> None:
        self._module.synchronize(self._device)

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        return self._launch(pieces, rows, slot, gather=True, digest=digest)

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        return self._launch(pieces, rows, slot, gather=False, digest=digest)

    def digest(self, pieces: Pieces, rows: Indices) -> DeviceJob:
        return self._launch(pieces, rows, None, gather=False, digest=True)

    def _launch(
        self, pieces: Pieces, rows: Indices, slot: int | None, gather: bool, digest: bool
    ) -> DeviceJob:
        count, digests = len(pieces.address), None

        def run(kernel: Any, second: Any, unit: int, **constants: bool) -> None:
            per_row = pieces.length // unit
            units = per_row * len(rows)
            launch = kernel[(-(-units // BLOCK), count)]
            launch(table, second, count, units, per_row, UNIT=unit, BLOCK=BLOCK, **constants)

        with self._module.stream(self._stream):
            table = torch.from_numpy(np.concatenate([pieces.address, pieces.stride, rows]))
            if self._pinned:
                table = table.pin_memory().to(self._device, non_blocking=True)
            if slot is not None:
                common = int(np.gcd.reduce(pieces.address, initial=slot))
                unit = next(u for u in UNITS if u <= pieces.alignment and common % u == 0)
                run(copy_kernel, slot, unit, GATHER=gather)
            if digest:
                sums = torch.zeros(count, dtype=torch.int64, device=self._device)
                run(digest_kernel, sums, min(pieces.alignment, 4))
                digests = torch.empty(count, dtype=torch.int64, pin_memory=self._pinned)
                digests.copy_(sums, non_blocking=True)
            event = self._module.Event()
            event.record(self._stream)
        return DeviceJob(event, digests)

    def _keep(self, tensor: Any) -> "Region":
        # Imported here: the kernels' checks and benchmark run where msgspec is not installed.
        from sgl_disagg_ext.layout.regions import Region

        self._memory.append(tensor)
        return Region(tensor.data_ptr(), tensor.numel())

    def _compile(self) -> None:
        scratch = torch.empty(64, dtype=torch.uint8, device=self._device)
        self.synchronize()
        first_row = np.zeros(1, dtype=np.int64)
        for unit in UNITS:
            pieces = Pieces(first_row + scratch.data_ptr(), first_row + 16, 16, unit)
            self.gather(pieces, first_row, scratch.data_ptr() + 32, digest=True)
            self.scatter(pieces, first_row, scratch.data_ptr() + 32)
        self.synchronize()
