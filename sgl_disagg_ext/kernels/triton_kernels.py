# mypy: ignore-errors
"""Pack kernels for CUDA memory. One launch covers every layer of a chunk.

`table` is int64: each piece's address, then each piece's stride, then the rows. Addresses are
64-bit; a position within one piece of one chunk fits 32 bits. No integer is specialized, so the
variants compiled at start-up serve every shape.
"""

import triton
import triton.language as tl

from sgl_disagg_ext.kernels import copier

_KEY_STEP = tl.constexpr(copier.KEY_STEP)
_KEY_SHIFT = tl.constexpr(copier.KEY_SHIFT)
_KEY_BLOCK = tl.constexpr(copier.KEY_BLOCK)


@triton.jit
def _key(index):
    spread = (index.to(tl.int64) * _KEY_STEP) & 0xFFFFFFFF
    return (spread ^ (spread >> _KEY_SHIFT)) | 1


@triton.jit
def _pool_addresses(table, pieces, unit, units_per_row, inside, UNIT: tl.constexpr):
    piece = tl.program_id(1)
    row = tl.load(table + 2 * pieces + unit // units_per_row, mask=inside, other=0)
    within_row = (unit % units_per_row).to(tl.int64) * UNIT
    return tl.load(table + piece) + row * tl.load(table + pieces + piece) + within_row


@triton.jit(do_not_specialize=["slot", "pieces", "units", "units_per_row"])
def copy_kernel(
    table,
    slot: tl.int64,
    pieces: tl.int32,
    units: tl.int32,
    units_per_row: tl.int32,
    GATHER: tl.constexpr,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Moves `units` units of `UNIT` bytes for each piece."""
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = unit < units
    pool = _pool_addresses(table, pieces, unit, units_per_row, inside, UNIT)
    packed = slot + (tl.program_id(1).to(tl.int64) * units + unit) * UNIT
    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint32
    lanes = tl.arange(0, (UNIT + 3) // 4)[None, :]
    # The hints let 16-byte units move as one vector each.
    pool = tl.multiple_of(pool.to(tl.pointer_type(word)), UNIT)[:, None] + lanes
    packed = tl.multiple_of(packed.to(tl.pointer_type(word)), UNIT)[:, None] + lanes
    if GATHER:
        tl.store(packed, tl.load(pool, mask=inside[:, None]), mask=inside[:, None])
    else:
        tl.store(pool, tl.load(packed, mask=inside[:, None]), mask=inside[:, None])


@triton.jit(do_not_specialize=["pieces", "units", "units_per_row"])
def digest_kernel(
    table,
    digests,
    pieces: tl.int32,
    units: tl.int32,
    units_per_row: tl.int32,
    UNIT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Adds each block's share to its piece's digest. A unit is one word, of 4 bytes or of 1."""
    unit = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = unit < units
    pool = _pool_addresses(table, pieces, unit, units_per_row, inside, UNIT)
    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint32
    words = tl.load(pool.to(tl.pointer_type(word)), mask=inside, other=0)
    column = unit % units_per_row
    row = (unit // units_per_row).to(tl.int64)
    block = row * tl.cdiv(units_per_row, _KEY_BLOCK) + column // _KEY_BLOCK
    key = _key(column % _KEY_BLOCK) * _key(block)
    tl.atomic_add(digests + tl.program_id(1), tl.sum(words.to(tl.int64) * key))
