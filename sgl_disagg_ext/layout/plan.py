"""The pieces of each row that one prefill rank sends to one decode rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.layout.geometry import Part, Shard, Stream
from sgl_disagg_ext.layout.pieces import Indices

# Longer pieces are cut, so that any piece fits the smallest staging slot.
MAX_PIECE_BYTES = 1 << 20


class Side(NamedTuple):
    """For each piece: which of the stream's buffers, where in a row, and the row's bytes."""

    buffer: Indices
    offset: Indices
    stride: Indices


@dataclass(frozen=True, eq=False)
class Band:
    """Pieces of one stream that are alike, so that one kernel launch can move them."""

    stream: str
    length: int
    # Each piece is an entire row on both sides, so neighbouring rows are one run of bytes.
    whole: bool
    # The largest of 16, 4 and 1 that divides every length, offset and stride.
    alignment: int
    source: Side
    target: Side

    def __len__(self) -> int:
        return len(self.source.buffer)


Plan = tuple[Band, ...]


class Overlap(NamedTuple):
    """Units of one section of one layer that go from the source rank to the target rank."""

    units: range
    source_offset: int
    target_offset: int
    length: int


def make_plan(source: Shard, target: Shard) -> Plan:
    """Both ranks compute this alone and get the same bands. The layouts must be compatible."""
    if target.position.pp_size > 1 and source.position.pp_rank != target.position.pp_rank:
        return ()
    bands: list[Band] = []
    for wanted in target.layout.streams:
        offered = source.layout.stream(wanted.name)
        if offered is None:
            continue
        alike: dict[tuple[int, bool], list[tuple[int, ...]]] = {}
        for length, *places in _pieces(offered, wanted, source, target):
            whole = length == places[2] == places[5]
            alike.setdefault((length, whole), []).append(tuple(places))
        for (length, whole), rows in sorted(alike.items(), reverse=True):
            table = np.array(rows, dtype=np.int64).T.copy()
            common = int(np.gcd.reduce(table[[1, 2, 4, 5]], axis=None, initial=length))
            alignment = next(size for size in (16, 4, 1) if common % size == 0)
            sides = Side(*table[:3]), Side(*table[3:])
            bands.append(Band(wanted.name, length, whole, alignment, *sides))
    return tuple(bands)


def overlaps(part: Part, ordinal: int, source: Shard, target: Shard) -> Iterator[Overlap]:
    """What the source owes the target of the `ordinal`-th layer of its `part`."""
    source_tp, target_tp = source.layout.tp_size, target.layout.tp_size
    source_rank, target_rank = source.position.tp_rank, target.position.tp_rank
    source_base = target_base = 0
    for section in part.sections * part.repeat:
        held = section.owned(source_rank, source_tp)
        wanted = section.owned(target_rank, target_tp)
        units = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
        if units:
            # The (receiving replica, layer) pairs are dealt out evenly, in order, to the holders.
            holders = section.holders(units.start, source_tp)
            takers = section.holders(units.start, target_tp)
            turn = takers.index(target_rank) * len(part.layers) + ordinal
            if holders[turn * len(holders) // (len(takers) * len(part.layers))] == source_rank:
                yield Overlap(
                    units,
                    source_base + (units.start - held.start) * section.unit_bytes,
                    target_base + (units.start - wanted.start) * section.unit_bytes,
                    len(units) * section.unit_bytes,
                )
        source_base += section.local_bytes(source_tp)
        target_base += section.local_bytes(target_tp)


def _pieces(
    offered: Stream, wanted: Stream, source: Shard, target: Shard
) -> Iterator[tuple[int, ...]]:
    """Yields a length, then buffer, offset and stride on the source, then on the target."""
    target_buffers = {(part.name, layer): i for i, (part, layer) in enumerate(wanted.buffers())}
    for source_buffer, (part, layer) in enumerate(offered.buffers()):
        target_buffer = target_buffers.get((part.name, layer))
        if target_buffer is None:
            continue
        source_stride = part.row_bytes(source.layout.tp_size)
        target_stride = part.row_bytes(target.layout.tp_size)
        owed = overlaps(part, part.layers.index(layer), source, target)
        for source_offset, target_offset, length in _joined(owed):
            for cut in range(0, length, MAX_PIECE_BYTES):
                yield (
                    min(MAX_PIECE_BYTES, length - cut),
                    *(source_buffer, source_offset + cut, source_stride),
                    *(target_buffer, target_offset + cut, target_stride),
                )


def _joined(owed: Iterator[Overlap]) -> list[list[int]]:
    runs: list[list[int]] = []
    for _, source_offset, target_offset, length in owed:
        if runs and [source_offset, target_offset] == [at + runs[-1][2] for at in runs[-1][:2]]:
            runs[-1][2] += length
        else:
            runs.append([source_offset, target_offset, length])
    return runs


def bytes_per_row(plan: Plan, stream: str) -> int:
    return sum(band.length * len(band) for band in plan if band.stream == stream)
