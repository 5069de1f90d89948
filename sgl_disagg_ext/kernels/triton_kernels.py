# mypy: ignore-errors
"""The kernels for CUDA memory. One launch covers every layer of any number of copies.

A table is int64. A selection in it is each piece's address, then each piece's stride, then the
rows. Addresses are 64-bit; a position within one piece of one copy fits 32 bits. No integer is
specialized, so the variants compiled at start-up serve every shape.
"""

import triton
import triton.language as tl

from sgl_disagg_ext.kernels import copier

_KEY_STEP = tl.constexpr(copier.KEY_STEP)
_KEY_SHIFT = tl.constexpr(copier.KEY_SHIFT)
_KEY_BLOCK = tl.constexpr(copier.KEY_BLOCK)

# The table of a launch of `copy_kernel` begins with these words for each copy: its pieces, its
# rows, their length, its unit, and where in the table its source and its target are.
HEADER_WORDS = tl.constexpr(6)


@triton.jit
def _key(index):
    spread = (index.to(tl.int64) * _KEY_STEP) & 0xFFFFFFFF
    return (spread ^ (spread >> _KEY_SHIFT)) | 1


@triton.jit
def _addresses(selection, pieces, piece, row, column, inside, UNIT: tl.constexpr):
    row = tl.load(selection + 2 * pieces + row, mask=inside, other=0)
    first = tl.load(selection + piece) + row * tl.load(selection + pieces + piece)
    return first + column.to(tl.int64) * UNIT


@triton.jit
def _copy(source, target, pieces, rows, length, UNIT: tl.constexpr, BLOCK: tl.constexpr):
    """The programs take turns at blocks of `BLOCK` units, each of `UNIT` bytes."""
    units_per_row = length // UNIT
    units = rows * units_per_row
    blocks = tl.cdiv(units, BLOCK)
    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint32
    lanes = tl.arange(0, (UNIT + 3) // 4)[None, :]
    block = tl.program_id(0)
    while block < pieces * blocks:
        piece = block // blocks
        unit = block % blocks * BLOCK + tl.arange(0, BLOCK)
        row, column, inside = unit // units_per_row, unit % units_per_row, unit < units
        start = _addresses(source, pieces, piece, row, column, inside, UNIT)
        to = _addresses(target, pieces, piece, row, column, inside, UNIT)
        # The hints let 16-byte units move as one vector each.
        start = tl.multiple_of(start.to(tl.pointer_type(word)), UNIT)[:, None] + lanes
        to = tl.multiple_of(to.to(tl.pointer_type(word)), UNIT)[:, None] + lanes
        tl.store(to, tl.load(start, mask=inside[:, None]), mask=inside[:, None])
        block += tl.num_programs(0)


@triton.jit(do_not_specialize=["copies"])
def copy_kernel(table, copies: tl.int32, BLOCK: tl.constexpr):
    """Any number of programs will do, so the caller chooses how much of the GPU it takes."""
    index = 0
    while index < copies:
        header = table + index * HEADER_WORDS
        pieces = tl.load(header).to(tl.int32)
        rows = tl.load(header + 1).to(tl.int32)
        length = tl.load(header + 2).to(tl.int32)
        unit = tl.load(header + 3)
        source, target = table + tl.load(header + 4), table + tl.load(header + 5)
        if unit == 16:
            _copy(source, target, pieces, rows, length, 16, BLOCK)
        elif unit == 4:
            _copy(source, target, pieces, rows, length, 4, BLOCK)
        else:
            _copy(source, target, pieces, rows, length, 1, BLOCK)
        index += 1


@triton.jit(do_not_specialize=["first_word", "pieces", "units", "units_per_row"])
def digest_kernel(
    table,
    first_word: tl.int32,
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
    row, column = unit // units_per_row, unit % units_per_row
    pool = _addresses(table + first_word, pieces, tl.program_id(1), row, column, inside, UNIT)
    word: tl.constexpr = tl.uint8 if UNIT == 1 else tl.uint32
    words = tl.load(pool.to(tl.pointer_type(word)), mask=inside, other=0)
    block = row.to(tl.int64) * tl.cdiv(units_per_row, _KEY_BLOCK) + column // _KEY_BLOCK
    key = _key(column % _KEY_BLOCK) * _key(block)
    tl.atomic_add(digests + tl.program_id(1), tl.sum(words.to(tl.int64) * key))
