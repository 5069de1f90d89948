import random

import numpy as np
import pytest

from sgl_disagg_ext.decode.store import RetractionStore
from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.layout.regions import AddressMap, Region
from sgl_disagg_ext.layout.rows import RowMap

ROWS = 64
WIDTHS = (32, 6)


def store_over(pools, capacity):
    parts = tuple(Part(f"p{w}", (0,), "uint8", (Section(1, w),)) for w in WIDTHS)
    layout = Layout({}, 1, 1, (Stream(KV, 1, parts),))
    regions = {KV: [Region(pool.ctypes.data, pool.nbytes) for pool in pools]}
    return RetractionStore(
        Shard(layout, Position()), AddressMap(layout, regions), HostCopier(), capacity
    )


def at(rows):
    return {KV: RowMap(0, np.array(rows, dtype=np.int64))}


def test_backups_come_back_exactly_in_any_order_and_keep_to_the_budget():
    draw, noise = random.Random(0), np.random.default_rng(0)
    pools = [np.zeros((ROWS, width), np.uint8) for width in WIDTHS]
    store, saved, refused = store_over(pools, 3000), [], 0

    for _ in range(500):
        for pool in pools:
            pool[:] = noise.integers(0, 256, pool.shape)
        if saved and draw.random() < 0.45:
            backup, contents = saved.pop(draw.randrange(len(saved)))
            rows = draw.sample(range(ROWS), len(contents[0]))
            store.restore(backup, at(rows))
            assert all((pool[rows] == was).all() for pool, was in zip(pools, contents, strict=True))
            continue
        rows = draw.sample(range(ROWS), draw.randint(1, 30))
        if backup := store.save(at(rows)):
            saved.append((backup, [pool[rows] for pool in pools]))
        refused += backup is None
        assert store.used <= 3000

    assert refused
    for backup, _ in saved:
        store.discard(backup)
    assert store.used == 0


@pytest.mark.parametrize("rank", range(3))
def test_a_dcp_rank_keeps_only_its_own_tokens_and_is_charged_like_the_others(rank):
    pool = np.random.default_rng(0).integers(1, 256, (ROWS, 32), np.uint8)
    part = Part("latent", (0,), "uint8", (Section(1, 32),), group=3, stripe_rows=1)
    layout = Layout({}, 3, 3, (Stream(KV, 1, (part,)),))
    addresses = AddressMap(layout, {KV: [Region(pool.ctypes.data, pool.nbytes)]})
    store = RetractionStore(Shard(layout, Position(tp_rank=rank)), addresses, HostCopier(), 112)
    held = 3 if rank == 0 else 2
    was = pool[[50, 2, 7][:held]]

    backup = store.save(at([150, 151, 152, 6, 7, 8, 21]))
    pool[:] = 0
    store.restore(backup, at([3, 4, 5, 180, 181, 182, 0]))

    assert backup.size == 112
    assert (pool[[1, 60, 0][:held]] == was).all()
    assert np.count_nonzero(pool) == was.size


def test_another_length_than_was_saved_is_an_error_and_loses_nothing():
    pools = [np.ones((ROWS, width), np.uint8) for width in WIDTHS]
    store = store_over(pools, 1000)
    backup = store.save(at([1, 2]))

    with pytest.raises(LayoutError, match="were saved"):
        store.restore(backup, at([1, 2, 3]))

    assert store.used == backup.size
