"""Pack kernels for host memory. One call moves a whole chunk, without the GIL."""

import contextlib
import mmap
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from sgl_disagg_ext.kernels.copier import KEY_BLOCK, KEY_SHIFT, KEY_STEP, Finished, digest_key
from sgl_disagg_ext.layout.plan import Indices
from sgl_disagg_ext.layout.regions import Pieces, Region

_GATHER, _SCATTER, _READ = range(3)
_NO_DIGESTS = np.empty(0, dtype=np.uint64)
_WORD_KEYS = np.array([digest_key(index) for index in range(KEY_BLOCK)], dtype=np.uint32)
_PREFETCH_BYTES = 2048
_LINE_BYTES = 64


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


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        word = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, word, word, word])
        prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        read, keep, data = word(0), word(3), word(1)
        builder.call(prefetch, [builder.inttoptr(args[0], cgutils.voidptr_t), read, keep, data])

    return types.void(types.int64), emit


@njit(inline="always")
def _key(index: Any) -> Any:
    spread = np.uint32(index * KEY_STEP)
    return np.uint32(spread ^ np.uint32(spread >> np.uint32(KEY_SHIFT)) | np.uint32(1))


@njit(inline="always")
def _row_digest(words: Any, keys: Any, row: int) -> Any:
    blocks = (len(words) + KEY_BLOCK - 1) // KEY_BLOCK
    total = np.uint64(0)
    for block in range(blocks):
        part, inner = words[block * KEY_BLOCK : (block + 1) * KEY_BLOCK], np.uint64(0)
        for i in range(len(part)):
            inner += np.uint64(part[i]) * np.uint64(keys[i])
        total += inner * np.uint64(_key(row * blocks + block))
    return total


@njit("void(i8, i8[::1], i8[::1], i8, i8, i8[::1], i8, u8[::1], u4[::1])", nogil=True, cache=True)
def _run(
    mode: int,
    address: Indices,
    stride: Indices,
    length: int,
    alignment: int,
    rows: Indices,
    slot: int,
    digests: Any,
    keys: Any,
) -> None:
    # Scattered rows defeat the processor's own prefetcher, so ask for each some rows early.
    next_piece, next_row = divmod(1 + _PREFETCH_BYTES // length, max(1, len(rows)))
    for piece in range(len(address)):
        total = np.uint64(0)
        for i in range(len(rows)):
            if next_piece < len(address):
                coming = address[next_piece] + rows[next_row] * stride[next_piece]
                for line in range(0, min(length, _PREFETCH_BYTES), _LINE_BYTES):
                    _prefetch(coming + line)
                next_row += 1
                if next_row == len(rows):
                    next_piece, next_row = next_piece + 1, 0
            pool = address[piece] + rows[i] * stride[piece]
            if mode == _GATHER:
                _memcpy(slot, pool, length)
            elif mode == _SCATTER:
                _memcpy(pool, slot, length)
            slot += length
            if len(digests) and alignment >= 4:
                total += _row_digest(carray(_pointer(pool), length // 4, np.uint32), keys, i)
            elif len(digests):
                total += _row_digest(carray(_pointer(pool), length, np.uint8), keys, i)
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

    def follow_default_stream(self) -> Finished:
        return Finished()


def _finish(mode: int, pieces: Pieces, rows: Indices, slot: int, digest: bool) -> Finished:
    digests = np.empty(len(pieces.address), dtype=np.uint64) if digest else _NO_DIGESTS
    _run(mode, *pieces, rows, slot, digests, _WORD_KEYS)
    return Finished(digests.tobytes())
