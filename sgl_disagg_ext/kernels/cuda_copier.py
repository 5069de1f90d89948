"""Runs the Triton kernels on a stream of their own, so that they never hold up the model.

A launch allocates nothing, and gives up the GIL once, inside Triton.
"""

import contextlib
import ctypes
import math
import threading
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from sgl_disagg_ext.kernels.cuda_stream import CudaStream, InterpreterStream
from sgl_disagg_ext.kernels.triton_kernels import HEADER_WORDS, copy_kernel, digest_kernel
from sgl_disagg_ext.layout.pieces import ALIGNMENTS, Copy, Indices, Pieces, Selection

if TYPE_CHECKING:
    from sgl_disagg_ext.layout.regions import Region

DIGEST_BLOCK = 1024
# A program keeps 64 KiB in flight, so that a few of them hide NVLink's latency.
COPY_BLOCK, COPY_WARPS = 4096, 16
# A push takes this many of the GPU's 132 to 160 SMs. On an H100 they move about 1,000 GB/s,
# a little more than the fastest NVLink carries. With 24, it was about 820 GB/s.
PUSH_PROGRAMS = 32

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


class _Listing:
    """The contents of a launch's table, as `triton_kernels.py` describes them."""

    def __init__(self, copies: Sequence[Copy], digested: Selection | None) -> None:
        headers = array("q")
        self.columns: list[Any] = [headers]
        self._words = len(copies) * HEADER_WORDS.value
        self._first_words: dict[int, int] = {}
        # The most programs that any one of the copies can keep busy.
        self.blocks = 0
        for source, target in copies:
            count, rows, length = len(source.pieces.address), len(source.rows), source.pieces.length
            unit = min(_widest_unit(source.pieces), _widest_unit(target.pieces))
            places = self.first_word(source), self.first_word(target)
            headers.extend((count, rows, length, unit, *places))
            self.blocks = max(self.blocks, count * -(-rows * length // unit // COPY_BLOCK))
        if digested is not None:
            self.first_word(digested)
        self.size = self._words * _WORD

    def first_word(self, selection: Selection) -> int:
        """Adds the selection, unless the table has it already."""
        if id(selection) not in self._first_words:
            self._first_words[id(selection)] = self._words
            for column in (selection.pieces.address, selection.pieces.stride, selection.rows):
                self.columns.append(np.ascontiguousarray(column, dtype=np.int64))
                self._words += len(column)
        return self._first_words[id(selection)]


def _widest_unit(pieces: Pieces) -> int:
    common = math.gcd(pieces.alignment, *pieces.address.tolist())
    return next(unit for unit in ALIGNMENTS if common % unit == 0)


def _launch_digest(table: _Table, first_word: int, digested: Selection) -> None:
    count, unit = len(digested.pieces.address), min(digested.pieces.alignment, 4)
    per_row = digested.pieces.length // unit
    units = per_row * len(digested.rows)
    launch = digest_kernel[(-(-units // DIGEST_BLOCK), count)]
    sizes = count, units, per_row
    launch(table.on_device, first_word, table.sums, *sizes, UNIT=unit, BLOCK=DIGEST_BLOCK)


def _region(address: int, size: int) -> "Region":
    # Imported here: the kernels' checks and benchmark run where msgspec is not installed.
    from sgl_disagg_ext.layout.regions import Region

    return Region(address, size)


class CudaCopier:
    """`device` may be the CPU under Triton's interpreter.

    `memory_pool` is SGLang's custom allocator, from which NVLink needs every buffer to come.
    """

    def __init__(self, device: str, memory_pool: Any = None) -> None:
        self._device = torch.device(device)
        self._module = torch.get_device_module(self._device)
        self._memory_pool = memory_pool
        self._memory: list[Any] = []
        self._module.set_device(self._device)
        on_gpu = self._device.type == "cuda"
        self._stream: Any = CudaStream(self._device) if on_gpu else InterpreterStream()
        self._launching = threading.Lock()
        self._tables = deque(
            _Table(_TABLE_BYTES, self._device, self._stream.new_event()) for _ in range(_TABLES)
        )
        self._compile()

    def allocate(self, size: int) -> "Region":
        custom = self._memory_pool is not None
        with torch.cuda.use_mem_pool(self._memory_pool) if custom else contextlib.nullcontext():
            self._memory.append(torch.empty(size, dtype=torch.uint8, device=self._device))
        return _region(self._memory[-1].data_ptr(), size)

    def allocate_host(self, size: int) -> "Region":
        """Torch would round pinned memory up to a power of two, so this comes from the driver."""
        return _region(self._stream.allocate_pinned(size), size)

    def bind_thread(self) -> None:
        self._module.set_device(self._device)
        self._stream.bind_thread()

    def synchronize(self) -> None:
        self._module.synchronize(self._device)

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        pool = Selection(pieces, rows)
        return self._launch([Copy(pool, pool.packed_at(slot))], pool if digest else None)

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> DeviceJob:
        pool = Selection(pieces, rows)
        return self._launch([Copy(pool.packed_at(slot), pool)], pool if digest else None)

    def digest(self, pieces: Pieces, rows: Indices) -> DeviceJob:
        return self._launch([], Selection(pieces, rows))

    def push(self, copies: Sequence[Copy]) -> DeviceJob:
        return self._launch(copies, None, PUSH_PROGRAMS)

    def follow_default_stream(self) -> DeviceJob:
        with self._job(0, 0) as (_, job):
            self._stream.follow_default_stream()
        return job

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        total, at = sum(size for _, size in ranges), 0
        with self._job(total, total) as (table, job):
            for address, size in ranges:
                self._stream.download(table.address + at, address, size)
                at += size
        job.synchronize()
        return job.digests()

    def write(self, contents: Sequence[tuple[int, bytes]]) -> None:
        at = 0
        with self._job(sum(len(data) for _, data in contents), 0) as (table, job):
            table.fill([data for _, data in contents])
            for address, data in contents:
                self._stream.upload(address, table.address + at, len(data))
                at += len(data)
        job.synchronize()

    def _launch(
        self, copies: Sequence[Copy], digested: Selection | None, most_programs: int = 1 << 30
    ) -> DeviceJob:
        """The digest, if one is asked for, is taken after the copies."""
        listing, stream = _Listing(copies, digested), self._stream
        sums_size = 0 if digested is None else len(digested.pieces.address) * _WORD
        with self._job(listing.size, sums_size) as (table, job), stream.current():
            table.fill(listing.columns)
            stream.upload(table.on_device.data_ptr(), table.address, listing.size)
            if listing.blocks:
                launch = copy_kernel[(min(listing.blocks, most_programs),)]
                launch(table.on_device, len(copies), BLOCK=COPY_BLOCK, num_warps=COPY_WARPS)
            if digested is not None:
                stream.zero(table.sums.data_ptr(), sums_size)
                _launch_digest(table, listing.first_word(digested), digested)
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

    def _compile(self) -> None:
        scratch = torch.empty(64, dtype=torch.uint8, device=self._device)
        self.synchronize()
        first_row = np.zeros(1, dtype=np.int64)
        for unit in ALIGNMENTS:
            pieces = Pieces(first_row + scratch.data_ptr(), first_row + 16, 16, unit)
            self.gather(pieces, first_row, scratch.data_ptr() + 32, digest=True)
        self.synchronize()
