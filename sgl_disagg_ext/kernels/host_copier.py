"""The kernel for host memory. One call moves a whole copy, without the GIL."""

import contextlib
import ctypes
import mmap
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from sgl_disagg_ext.kernels.copier import KEY_BLOCK, KEY_SHIFT, KEY_STEP, Finished, digest_key
from sgl_disagg_ext.layout.pieces import Copy, Indices, Pieces, Selection
from sgl_disagg_ext.layout.regions import Region

# Each mode but the last can digest the pool's side. A push goes past the processor's caches.
_GATHER, _SCATTER, _READ, _PUSH = range(4)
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


@intrinsic
def _stream_line(_: Any, target: Any, source: Any) -> Any:
    """Stores one aligned cache line without first reading it from memory."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE_BYTES // 8).as_pointer()
        to, start = (builder.inttoptr(address, line) for address in args)
        store = builder.store(builder.load(start, align=1), to, align=_LINE_BYTES)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def _finish_stores(_: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


@njit(inline="always")
def _stream(target: int, source: int, size: int) -> None:
    head = min(size, -target % _LINE_BYTES)
    tail = size - (size - head) % _LINE_BYTES
    if head:
        _memcpy(target, source, head)
    for at in range(head, tail, _LINE_BYTES):
        _stream_line(target + at, source + at)
    if tail < size:
        _memcpy(target + tail, source + tail, size - tail)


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


_INDICES = types.Array(types.int64, 1, "C", readonly=True)
_SIGNATURE = types.void(*[types.int64] * 3, *[_INDICES] * 6, types.uint64[::1], types.uint32[::1])


@njit(_SIGNATURE, nogil=True, cache=True)
def _run(
    mode: int,
    length: int,
    alignment: int,
    address: Indices,
    stride: Indices,
    rows: Indices,
    other_address: Indices,
    other_stride: Indices,
    other_rows: Indices,
    digests: Any,
    keys: Any,
) -> None:
    """The first side is our own pool. The other is staging, or a peer's pool."""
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
            other = other_address[piece] + other_rows[i] * other_stride[piece]
            if mode == _GATHER:
                _memcpy(other, pool, length)
            elif mode == _SCATTER:
                _memcpy(pool, other, length)
            elif mode == _PUSH:
                _stream(other, pool, length)
            if len(digests) and alignment >= 4:
                total += _row_digest(carray(_pointer(pool), length // 4, np.uint32), keys, i)
            elif len(digests):
                total += _row_digest(carray(_pointer(pool), length, np.uint8), keys, i)
        if len(digests):
            digests[piece] = total
    _finish_stores()


class HostCopier:
    """`allocator` gives the memory beside the pools. By default that is private to the process."""

    def __init__(self, allocator: Callable[[int], Region] | None = None) -> None:
        self._allocator = allocator or self.allocate_host
        self._memory: list[mmap.mmap] = []

    def allocate(self, size: int) -> Region:
        return self._allocator(size)

    def allocate_host(self, size: int) -> Region:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with contextlib.suppress(OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        self._memory.append(memory)
        return Region(np.frombuffer(memory, dtype=np.uint8).ctypes.data, size)

    def bind_thread(self) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Finished:
        pool = Selection(pieces, rows)
        return _finish(_GATHER, pool, pool.packed_at(slot), digest)

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Finished:
        pool = Selection(pieces, rows)
        return _finish(_SCATTER, pool, pool.packed_at(slot), digest)

    def digest(self, pieces: Pieces, rows: Indices) -> Finished:
        pool = Selection(pieces, rows)
        return _finish(_READ, pool, pool, True)

    def push(self, copies: Sequence[Copy]) -> Finished:
        for source, target in copies:
            _finish(_PUSH, source, target, False)
        return Finished()

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        return b"".join(ctypes.string_at(address, size) for address, size in ranges)

    def write(self, contents: Sequence[tuple[int, bytes]]) -> None:
        for address, data in contents:
            ctypes.memmove(address, data, len(data))

    def follow_default_stream(self) -> Finished:
        return Finished()


def _finish(mode: int, pool: Selection, other: Selection, digest: bool) -> Finished:
    pieces = pool.pieces
    digests = np.empty(len(pieces.address), dtype=np.uint64) if digest else _NO_DIGESTS
    sides = (column for side in (pool, other) for column in (*side.pieces[:2], side.rows))
    _run(mode, pieces.length, pieces.alignment, *sides, digests, _WORD_KEYS)
    return Finished(digests.tobytes())
