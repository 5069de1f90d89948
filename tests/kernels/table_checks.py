"""Checks of the tables that `CudaCopier` keeps for its jobs, on a GPU or under the interpreter."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from sgl_disagg_ext.layout.pieces import Pieces
from tests.kernels.oracle import Scene, Shape, digests, finish

# About half a second on any GPU.
DELAY_CYCLES = 1_000_000_000


def tables_of(copier):
    """How many it has, and the bytes in the largest."""
    return len(copier._tables), max(len(table.host) for table in copier._tables)


def delay_stream(copier):
    """On a GPU, what the copier is given next has to wait. The interpreter runs it at once."""
    import torch

    if copier._device.type == "cuda":
        with copier._stream.current():
            torch.cuda._sleep(DELAY_CYCLES)


class Pack:
    """A gather that differs from those of other numbers, and what it must leave behind."""

    def __init__(self, memory_type, number):
        self._shape = Shape(16, 32, 1 + number // 30, 1 + number % 30)
        self.scene = Scene(memory_type, self._shape)

    def launch(self, copier):
        self.job = copier.gather(self.scene.pieces, self.scene.rows, self.scene.slot, True)

    def verify(self):
        scene, expected = self.scene, self.scene.before.copy()
        expected[scene.in_slot] = packed = scene.before[scene.in_pools]
        assert finish(self.job) == digests(packed, 16, self._shape.length), self._shape
        assert (scene.after() == expected).all(), self._shape


def check_read_and_write(copier, memory_type):
    rng, (_, table_bytes) = np.random.default_rng(0), tables_of(copier)
    expected = rng.integers(0, 256, 4 * table_bytes, dtype=np.uint8)
    memory = memory_type(len(expected))
    memory.put(0, expected)
    # The second list has a write that covers an earlier one, and the third outgrows a table.
    for places in [(3, 1)], [(900, 64), (17, 301), (910, 8)], [(5, table_bytes + 1), (1, 2)]:
        held = b"".join(expected[at : at + size].tobytes() for at, size in places)
        delay_stream(copier)
        assert copier.read([(memory.address + at, size) for at, size in places]) == held, places

        contents = [(at, rng.bytes(size)) for at, size in places]
        for at, data in contents:
            expected[at : at + len(data)] = list(data)
        delay_stream(copier)
        copier.write([(memory.address + at, data) for at, data in contents])
        assert (memory.get(0, len(expected)) == expected).all(), places


def check_more_jobs_than_tables(copier, memory_type):
    tables, _ = tables_of(copier)
    packs = [Pack(memory_type, number) for number in range(3 * tables + 1)]
    delay_stream(copier)
    for pack in packs:
        pack.launch(copier)
    for pack in packs:
        pack.verify()


def check_a_table_grows(copier, memory_type):
    tables, table_bytes = tables_of(copier)
    rng, count = np.random.default_rng(1), table_bytes // 8 + 5
    pool, rows = rng.integers(0, 256, (count, 4), dtype=np.uint8), rng.permutation(count)
    memory = memory_type(2 * pool.size)
    memory.put(0, pool.ravel())
    pieces = Pieces(np.array([memory.address]), np.array([4]), 4, 4)
    # Small jobs use the table before it grows, and after.
    packs = [Pack(memory_type, number) for number in range(2 * tables)]
    delay_stream(copier)
    for pack in packs[:tables]:
        pack.launch(copier)
    large = copier.gather(pieces, rows, memory.address + pool.size, True)
    for pack in packs[tables:]:
        pack.launch(copier)

    assert tables_of(copier)[1] > table_bytes
    assert finish(large) == digests([pool[rows].ravel()], 4, 4)
    assert (memory.get(pool.size, pool.size) == pool[rows].ravel()).all()
    for pack in packs:
        pack.verify()


def check_threads_launch_at_once(copier, memory_type):
    threads, (tables, _) = 4, tables_of(copier)
    packs = [Pack(memory_type, number) for number in range(threads * (tables + 1))]
    together = threading.Barrier(threads, timeout=60)

    def launch(own):
        copier.bind_thread()
        for pack in own:
            together.wait()
            pack.launch(copier)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(launch, [packs[first::threads] for first in range(threads)]))
    for pack in packs:
        pack.verify()


TABLE_CHECKS = [
    check_more_jobs_than_tables,
    check_a_table_grows,
    check_read_and_write,
    check_threads_launch_at_once,
]
