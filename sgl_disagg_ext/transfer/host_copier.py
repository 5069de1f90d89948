"""Pack kernels for host memory. One call moves a whole chunk, without the GIL."""

import contextlib
import mmap
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from sgl_disagg_ext.layout.plan import Indices
from sgl_disagg_ext.layout.regions import Pieces, Region
from sgl_disagg_ext.transfer.copier import KEY_SHIFT, KEY_STEP, Finished

_GATHER, _SCATTER, _READ = range(3)
_NO_DIGESTS = np.empty(0, dtype=np.uint64)


@intrinsic
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), emit


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], ir.Constant(args[2].type, 1))

    return types.void(types.int64, types.int64, types.int64), emit


@njit(inline="always")
def _weighted_sum(words: Any, first_index: int) -> Any:
    total = np.uint64(0)
    spread = np.uint32(first_index * KEY_STEP)
    for i in range(len(words)):
        key = np.uint32((spread ^ np.uint32(spread >> np.uint32(KEY_SHIFT))) | np.uint32(1))
        total += np.uint64(words[i]) * np.uint64(key)
        spread = np.uint32(spread + np.uint32(KEY_STEP))
    return total


@njit("void(i8, i8[::1], i8[::1], i8, i8, i8[::1], i8, u8[::1])", nogil=True, cache=True)
def _run(
    mode: int,
    address: Indices,
    stride: Indices,
    length: int,
    alignment: int,
    rows: Indices,
    slot: int,
    digests: Any,
) -> None:
    words = length // 4
    for piece in range(len(address)):
        total = np.uint64(0)
        for i in range(len(rows)):
            pool = address[piece] + rows[i] * stride[piece]
            if mode == _GATHER:
                _memcpy(slot, pool, length)
            elif mode == _SCATTER:
                _memcpy(pool, slot, length)
            slot += length
            if len(digests) and alignment >= 4:
                total += _weighted_sum(carray(_pointer(pool), words, np.uint32), i * words)
            elif len(digests):
                total += _weighted_sum(carray(_pointer(pool), length, np.uint8), i * length)
        if len(digests):
            digests[piece] = total


class HostCopier:
    def __init__(self) -> None:
        self._memory: list[mmap.mmap] = []

    def allocate(self, size: int) -> Region:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory.append(memory)
        return Region(np.frombuffer(memory, dtype=np.uint8).ctypes.data, size)

    allocate_host = allocate

    def bind_thread(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Finished:
        return _finish(_GATHER, pieces, rows, slot, digest)

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Finished:
        return _finish(_SCATTER, pieces, rows, slot, digest)

    def digest(self, pieces: Pieces, rows: Indices) -> Finished:
        return _finish(_READ, pieces, rows, 0, True)


def _finish(mode: int, pieces: Pieces, rows: Indices, slot: int, digest: bool) -> Finished:
    digests = np.empty(len(pieces.address), dtype=np.uint64) if digest else _NO_DIGESTS
    _run(mode, *pieces, rows, slot, digests)
    return Finished(digests.tobytes())
