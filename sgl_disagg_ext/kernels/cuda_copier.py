"""Runs the Triton kernels on a stream of their own, so that they never hold up the model.

A launch allocates nothing, and gives up the GIL once, inside Triton.
"""

import contextlib
import ctypes
import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sgl_disagg_ext.kernels._cuda_stream import CudaStream, InterpreterStream
from sgl_disagg_ext.kernels.triton_kernels import copy_kernel, digest_kernel
from sgl_disagg_ext.layout.pieces import Indices, Pieces

if TYPE_CHECKING:
    from sgl_disagg_ext.layout.regions import Region

BLOCK = 1024
UNITS = (16, 4, 1)

# Each job on the stream needs one table. A table grows if a job needs more bytes.
_TABLES = 8
_TABLE_BYTES = 512 << 10
_WORD = 8


class DeviceJob:
    """`digests` is the host memory to which the job's result is copied, if it has one."""

    def __init__(self, event: Any, digests: Any) -> None:
        self.query, self.synchronize = event.query, event.synchronize
        self._digests = digests

    def digests(self) -> bytes:
        return b"" if self._digests is None else bytes(self._digests)

    def detach(self) -> None:
        """Wait for the job and keep its result, so that its event and memory can serve another."""
        self.synchronize()
        self._digests = self.digests()
        self.query, self.synchronize = lambda: True, lambda: None


class _Table:
    """What one job needs: pinned memory, its twin on the device, room for sums, and an event."""

    def __init__(self, size: int, device: Any, event: Any) -> None:
        words = -(-size // _WORD)
        self._pinned = torch.empty(words, dtype=torch.int64, pin_memory=device.type == "cuda")
        self.address = self._pinned.data_ptr()
        self.host = memoryview((ctypes.c_char * size).from_address(self.address)).cast("B")
        self.on_device = torch.empty(words, dtype=torch.int64, device=device)
        self.sums = torch.empty(words // 2, dtype=torch.int64, device=device)
        self.event = event
        self.job: DeviceJob | None = None

    def fill(self, parts: Sequence[Any]) -> None:
        """NumPy would give up the GIL for this copy; a memoryview does not."""
        at = 0
        for part in (memoryview(part).cast("B") for part in parts):
            self.host[at : at + len(part)] = part
            at += len(part)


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
        self._module.set_device(self._device)
        self._stream: Any = CudaStream(self._device) if self._pinned else InterpreterStream()
        self._launching = threading.Lock()
        self._tables = deque(
            _Table(_TABLE_BYTES, self._device, self._stream.new_event()) for _ in range(_TABLES)
        )
        self._compile()

    def allocate(self, size: int) -> "Region":
        custom = self._memory_pool is not None
        with torch.cuda.use_mem_pool(self._memory_pool) if custom else contextlib.nullcontext():
            return self._keep(torch.empty(size, dtype=torch.uint8, device=self._device))

    def allocate_host(self, size: int) -> "Region":
        return self._keep(torch.empty(size, dtype=torch.uint8, pin_memory=self._pinned))

    def bind_thread(self) -> None:
        self._module.set_device(self._device)
        self._stream.bind_thread()

    def synchronize(self) -> None:
        self._module.synchronize(self._device)

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        return self._launch(pieces, rows, slot, gather=True, digest=digest)

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        return self._launch(pieces, rows, slot, gather=False, digest=digest)

    def digest(self, pieces: Pieces, rows: Indices) -> DeviceJob:
        return self._launch(pieces, rows, None, gather=False, digest=True)

    def follow_default_stream(self) -> DeviceJob:
        with self._job(0, 0) as (_, job):
            self._stream.follow_default_stream()
        return job

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """The bytes at each (address, size) of the device, joined. Blocks."""
        total, at = sum(size for _, size in ranges), 0
        with self._job(total, total) as (table, job):
            for address, size in ranges:
                self._stream.download(table.address + at, address, size)
                at += size
        job.synchronize()
        return job.digests()

    def write(self, contents: Sequence[tuple[int, bytes]]) -> None:
        """Put each (address, bytes) on the device, in this order. Blocks."""
        at = 0
        with self._job(sum(len(data) for _, data in contents), 0) as (table, job):
            table.fill([data for _, data in contents])
            for address, data in contents:
                self._stream.upload(address, table.address + at, len(data))
                at += len(data)
        job.synchronize()

    def _launch(
        self, pieces: Pieces, rows: Indices, slot: int | None, gather: bool, digest: bool
    ) -> DeviceJob:
        count, stream = len(pieces.address), self._stream
        size, sums_size = (2 * count + len(rows)) * _WORD, count * _WORD if digest else 0

        def run(kernel: Any, second: Any, unit: int, **constants: bool) -> None:
            per_row = pieces.length // unit
            units = per_row * len(rows)
            launch = kernel[(-(-units // BLOCK), count)]
            launch(
                table.on_device, second, count, units, per_row, UNIT=unit, BLOCK=BLOCK, **constants
            )

        with self._job(size, sums_size) as (table, job), stream.current():
            columns = pieces.address, pieces.stride, rows
            table.fill([np.ascontiguousarray(column, dtype=np.int64) for column in columns])
            stream.upload(table.on_device.data_ptr(), table.address, size)
            if slot is not None:
                common = math.gcd(slot, *pieces.address.tolist())
                unit = next(u for u in UNITS if u <= pieces.alignment and common % u == 0)
                run(copy_kernel, slot, unit, GATHER=gather)
            if digest:
                stream.zero(table.sums.data_ptr(), sums_size)
                run(digest_kernel, table.sums, min(pieces.alignment, 4))
                stream.download(table.address, table.sums.data_ptr(), sums_size)
        return job

    @contextlib.contextmanager
    def _job(self, size: int, result_size: int) -> Iterator[tuple[_Table, DeviceJob]]:
        """Lends the table that was used longest ago. The job is the work queued in the block."""
        with self._launching:
            self._tables.rotate(-1)
            table = self._tables[-1]
            if table.job is not None:
                table.job.detach()
            if size > len(table.host):
                # On another stream, torch could hand out memory that a kernel there still uses.
                with self._stream.current():
                    table = self._tables[-1] = _Table(2 * size, self._device, table.event)
            table.job = DeviceJob(table.event, table.host[:result_size])
            try:
                yield table, table.job
            finally:
                self._stream.record(table.event)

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
