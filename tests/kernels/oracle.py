"""Checks any copier against NumPy. `Memory(size)` is a byte array on the copier's device."""

from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.layout.pieces import Copy, Pieces, Selection

POOL_ROWS = 40


class Shape(NamedTuple):
    alignment: int
    length: int
    pieces: int
    rows: int
    # Moves the pools and the slot off a 16-byte boundary.
    skew: int = 0


SHAPES = [
    Shape(16, 16, 1, 1),
    Shape(16, 256, 5, 7),
    Shape(16, 1152, 2, 33),
    # A push has fewer programs than this has blocks, and a piece has several.
    Shape(16, 2048, 13, 33),
    Shape(16, 64, 3, 5, skew=4),
    Shape(4, 4, 3, 9),
    Shape(4, 36, 4, 40),
    Shape(4, 4096, 2, 1),
    Shape(4, 4100, 1, 3, skew=8),
    Shape(1, 1, 2, 5),
    Shape(1, 6, 3, 11),
    Shape(1, 1025, 2, 3, skew=1),
]


class Scene:
    """Pools and a slot, with gaps around them, in one array of random bytes."""

    def __init__(self, memory_type, shape, seed=0):
        self.rng = rng = np.random.default_rng((*shape, seed))
        step, length = shape.alignment, shape.length
        strides = length + step * rng.integers(0, 4, shape.pieces)
        starts = 64 + shape.skew + np.arange(shape.pieces) * POOL_ROWS * (length + 4 * step)
        slot = (starts[-1] + POOL_ROWS * (length + 4 * step) + 79) // 16 * 16 + shape.skew
        self.rows = rng.permutation(POOL_ROWS)[: shape.rows]
        # Where each packed byte lies in the pools: by piece, then row, then byte.
        first_bytes = starts[:, None] + strides[:, None] * self.rows
        self.in_pools = (first_bytes[:, :, None] + np.arange(length)).reshape(shape.pieces, -1)
        self.in_slot = slot + np.arange(self.in_pools.size).reshape(self.in_pools.shape)
        self.before = rng.integers(0, 256, slot + self.in_pools.size + 64, dtype=np.uint8)
        self.memory = memory_type(len(self.before))
        self.memory.put(0, self.before)
        self.pieces = Pieces(self.memory.address + starts, strides, length, step)
        self.slot = int(self.memory.address + slot)

    def after(self):
        return self.memory.get(0, len(self.before))


def digests(pieces_bytes, alignment, row_bytes):
    """The wire format's checksum, in Python's own integers."""

    def key(index):
        spread = index * 0x9E3779B1 % 2**32
        return spread ^ spread >> 15 | 1

    sums = []
    for piece in pieces_bytes:
        rows = piece.reshape(-1, row_bytes).view("<u4" if alignment >= 4 else "u1").tolist()
        blocks = [row[at : at + 256] for row in rows for at in range(0, len(row), 256)]
        total = sum(
            word * key(place) * key(number)
            for number, block in enumerate(blocks)
            for place, word in enumerate(block)
        )
        sums.append((total % 2**64).to_bytes(8, "little"))
    return b"".join(sums)


def finish(job):
    while not job.query():
        pass
    return job.digests()


def check_gather(copier, memory_type):
    for shape in SHAPES:
        scene = Scene(memory_type, shape)
        expected = scene.before.copy()
        expected[scene.in_slot] = scene.before[scene.in_pools]
        assert finish(copier.gather(scene.pieces, scene.rows, scene.slot)) == b""
        assert (scene.after() == expected).all(), shape


def check_scatter(copier, memory_type):
    for shape in SHAPES:
        scene = Scene(memory_type, shape)
        expected = scene.before.copy()
        expected[scene.in_pools] = scene.before[scene.in_slot]
        assert finish(copier.scatter(scene.pieces, scene.rows, scene.slot)) == b""
        assert (scene.after() == expected).all(), shape


def check_push(copier, memory_type):
    """One launch has copies of every shape, whose two sides differ in rows and strides."""
    pairs = [(Scene(memory_type, shape), Scene(memory_type, shape, seed=1)) for shape in SHAPES]
    copies = [Copy(*(Selection(side.pieces, side.rows) for side in pair)) for pair in pairs]
    assert finish(copier.push(copies)) == b""
    for source, target in pairs:
        expected = target.before.copy()
        expected[target.in_pools] = source.before[source.in_pools]
        assert (target.after() == expected).all(), source.pieces
        assert (source.after() == source.before).all(), source.pieces


def check_digests(copier, memory_type):
    for shape in (each for each in SHAPES if each.pieces < 10):
        scene = Scene(memory_type, shape)
        place = scene.pieces, scene.rows
        of_pools = digests(scene.before[scene.in_pools], shape.alignment, shape.length)
        assert finish(copier.digest(*place)) == of_pools, shape
        assert (scene.after() == scene.before).all(), shape
        of_slot = digests(scene.before[scene.in_slot], shape.alignment, shape.length)
        assert finish(copier.scatter(*place, scene.slot, True)) == of_slot, shape
        assert finish(copier.gather(*place, scene.slot, True)) == of_slot, shape


def check_digests_see_any_changed_byte(copier, memory_type):
    for shape in (Shape(4, 8, 2, 2), Shape(1, 3, 2, 2)):
        scene = Scene(memory_type, shape)
        original = np.frombuffer(finish(copier.digest(scene.pieces, scene.rows)), np.uint64)
        for (piece, _), at in np.ndenumerate(scene.in_pools):
            scene.memory.put(at, scene.before[at : at + 1] ^ np.uint8(1 << scene.rng.integers(8)))
            changed = np.frombuffer(finish(copier.digest(scene.pieces, scene.rows)), np.uint64)
            assert np.flatnonzero(changed != original).tolist() == [piece]
            scene.memory.put(at, scene.before[at : at + 1])
        swapped = finish(copier.digest(scene.pieces, scene.rows[::-1].copy()))
        assert (np.frombuffer(swapped, np.uint64) != original).all()


def check_rows_past_2_and_4_gib(copier, memory_type):
    stride, length = 4096, 256
    rows = np.array([(1 << 32) // stride + 3, 1, (1 << 31) // stride + 2])
    slot = (1 << 32) + 8 * stride
    memory = memory_type(slot + stride)
    for alignment in (16, 4, 1):
        rng = np.random.default_rng(alignment)
        held, arriving = rng.integers(0, 256, (2, len(rows), length), dtype=np.uint8)
        pieces = Pieces(np.array([memory.address]), np.array([stride]), length, alignment)
        for row, data in zip(rows, held, strict=True):
            memory.put(row * stride, data)
        summed = finish(copier.gather(pieces, rows, memory.address + slot, True))
        assert (memory.get(slot, held.size) == held.ravel()).all()
        assert summed == digests([held.ravel()], alignment, held.shape[-1])
        memory.put(slot, arriving.ravel())
        finish(copier.scatter(pieces, rows, memory.address + slot))
        assert (np.array([memory.get(row * stride, length) for row in rows]) == arriving).all()
        # Each row moves to the other half of the next one's place.
        beside = pieces._replace(address=pieces.address + length)
        finish(copier.push([Copy(Selection(pieces, rows), Selection(beside, np.roll(rows, 1)))]))
        pushed = [memory.get(row * stride + length, length) for row in np.roll(rows, 1)]
        assert (np.array(pushed) == arriving).all()


CHECKS = [
    check_gather,
    check_scatter,
    check_push,
    check_digests,
    check_digests_see_any_changed_byte,
    check_rows_past_2_and_4_gib,
]
