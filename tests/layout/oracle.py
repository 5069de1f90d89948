"""Gives every byte of a model's row a label, deals the labels out to ranks, and follows plans.

It knows SGLang's sharding from arrays alone, and takes from layout/ only the plan to check.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream
from sgl_disagg_ext.layout.plan import make_plan


class Tensor(NamedTuple):
    """A row is `repeat` times the blocks, each of (heads, bytes a head)."""

    name: str
    blocks: tuple[tuple[int, int], ...]
    repeat: int = 1
    # What the planner is told, if not the blocks as they stand.
    sections: tuple[Section, ...] | None = None

    def labels(self, tp, rank):
        sizes = [heads * size for heads, size in self.blocks]
        whole = np.arange(self.repeat * sum(sizes)).reshape(self.repeat, -1)
        mine = []
        for block, (heads, size) in zip(
            np.split(whole, np.cumsum(sizes)[:-1], axis=1), self.blocks, strict=True
        ):
            by_head = block.reshape(self.repeat, heads, size)
            replicated = np.repeat(by_head, max(1, tp // heads), axis=1)
            mine.append(replicated.reshape(self.repeat, tp, -1)[:, rank])
        return np.concatenate(mine, axis=1).ravel()

    def part(self, layers):
        sections = self.sections or tuple(Section(*block) for block in self.blocks)
        return Part(self.name, tuple(layers), "bfloat16", sections, self.repeat)


class Rank(NamedTuple):
    shard: Shard
    # For each buffer: which tensor and layer it is, and the labels of its row.
    buffers: list


def attention(heads, key_bytes=4, value_bytes=4):
    return [Tensor("k", ((heads, key_bytes),)), Tensor("v", ((heads, value_bytes),))]


def fitting_tp_sizes(*head_counts):
    return [tp for tp in range(1, 17) if all(h % tp == 0 or tp % h == 0 for h in head_counts)]


def server(tensors, layers, tp, pp=1):
    ranks = []
    for pp_rank, own in enumerate(np.array_split(np.arange(layers), pp)):
        own = own.tolist()
        layout = Layout({}, tp, 1, (Stream("kv", 1, tuple(t.part(own) for t in tensors)),))
        for tp_rank in range(tp):
            rows = [(tensor.name, tensor.labels(tp, tp_rank)) for tensor in tensors]
            position = Position(tp_rank=tp_rank, pp_rank=pp_rank, pp_size=pp)
            buffers = [((name, layer), row) for name, row in rows for layer in own]
            ranks.append(Rank(Shard(layout, position), buffers))
    return ranks


def follow_plans(prefill, decode):
    """Checks that each byte decode wants is written once, rightly. Returns who sent how much."""
    sent = Counter()
    for to, target in enumerate(decode):
        writes = [np.zeros(len(row), dtype=int) for _, row in target.buffers]
        for origin, source in enumerate(prefill):
            for band in make_plan(source.shard, target.shard):
                size = band.length
                for piece in np.array([*band.source, *band.target]).T.tolist():
                    theirs, start, their_stride, ours, at, our_stride = piece
                    (offered, held), (wanted, row) = source.buffers[theirs], target.buffers[ours]
                    assert offered == wanted, "a piece goes to another buffer"
                    assert (their_stride, our_stride) == (len(held), len(row))
                    assert 0 <= start <= len(held) - size and 0 <= at <= len(row) - size
                    assert (held[start : start + size] == row[at : at + size]).all(), "wrong bytes"
                    assert band.whole == (size == len(held) == len(row))
                    steps = size, start, at, their_stride, our_stride
                    assert not any(step % band.alignment for step in steps)
                    writes[ours][at : at + size] += 1
                    sent[origin, to] += size
        assert (np.concatenate(writes) == 1).all(), "a byte is written twice, or never"
    return sent
