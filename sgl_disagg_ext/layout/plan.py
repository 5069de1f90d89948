"""The pieces of each row that one prefill rank sends to one decode rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from sgl_disagg_ext.layout.geometry import Part, Shard, Stream
from sgl_disagg_ext.layout.pieces import ALIGNMENTS, Indices
from sgl_disagg_ext.layout.stripes import EVERY_ROW, Stripe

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
    stripe: Stripe = EVERY_ROW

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
        alike: dict[tuple[int, bool, Stripe], list[tuple[int, ...]]] = {}
        for stripe, length, places in _pieces(offered, wanted, source, target):
            whole = length == places[2] == places[5]
            alike.setdefault((length, whole, stripe), []).append(places)
        for (length, whole, stripe), rows in sorted(alike.items(), reverse=True):
            table = np.array(rows, dtype=np.int64).T.copy()
            common = int(np.gcd.reduce(table[[1, 2, 4, 5]], axis=None, initial=length))
            alignment = next(size for size in ALIGNMENTS if common % size == 0)
            sides = Side(*table[:3]), Side(*table[3:])
            bands.append(Band(wanted.name, length, whole, alignment, *sides, stripe))
    return tuple(bands)


def overlaps(
    part: Part, ordinal: int, source: Shard, target: Shard, target_part: Part | None = None
) -> Iterator[Overlap]:
    """What the source owes the target of the `ordinal`-th layer of its `part`.

    `target_part` is needed if the target groups its ranks differently.
    """
    theirs = target_part or part
    source_groups = part.groups(source.layout.tp_size)
    target_groups = theirs.groups(target.layout.tp_size)
    source_rank, target_rank = source.position.tp_rank, target.position.tp_rank
    # No rank of a striped group has all the rows, so such a group sends as one.
    together = part.group if part.stripe_rows else 1
    source_base = target_base = 0
    for section in part.sections * part.repeat:
        held = section.owned(source_rank // part.group, source_groups)
        wanted = section.owned(target_rank // theirs.group, target_groups)
        units = range(max(held.start, wanted.start), min(held.stop, wanted.stop))
        if units:
            # The (receiving replica, layer) pairs are dealt out evenly, in order, to the holders.
            holders = _ranks_in(section.holders(units.start, source_groups), part.group)
            takers = _ranks_in(section.holders(units.start, target_groups), theirs.group)
            turn = takers.index(target_rank) * len(part.layers) + ordinal
            sender = holders[turn * len(holders) // (len(takers) * len(part.layers))]
            if sender // together == source_rank // together:
                yield Overlap(
                    units,
                    source_base + (units.start - held.start) * section.unit_bytes,
                    target_base + (units.start - wanted.start) * section.unit_bytes,
                    len(units) * section.unit_bytes,
                )
        source_base += section.local_bytes(source_groups)
        target_base += section.local_bytes(target_groups)


def _ranks_in(groups: range, size: int) -> range:
    return range(groups.start * size, groups.stop * size)


def _pieces(
    offered: Stream, wanted: Stream, source: Shard, target: Shard
) -> Iterator[tuple[Stripe, int, tuple[int, ...]]]:
    """Yields a stripe, a length, and buffer, offset and stride on the source and on the target."""
    known = {(part.name, layer): (i, part) for i, (part, layer) in enumerate(wanted.buffers())}
    for source_buffer, (part, layer) in enumerate(offered.buffers()):
        if (part.name, layer) not in known:
            continue
        target_buffer, theirs = known[part.name, layer]
        source_stride = part.row_bytes(source.layout.tp_size)
        target_stride = theirs.row_bytes(target.layout.tp_size)
        stripe = _stripe(part, theirs, source, target)
        owed = overlaps(part, part.layers.index(layer), source, target, theirs)
        for source_offset, target_offset, length in _joined(owed):
            for cut in range(0, length, MAX_PIECE_BYTES):
                on_source = source_buffer, source_offset + cut, source_stride
                on_target = target_buffer, target_offset + cut, target_stride
                yield stripe, min(MAX_PIECE_BYTES, length - cut), on_source + on_target


def _stripe(ours: Part, theirs: Part, source: Shard, target: Shard) -> Stripe:
    """Both sides are striped only where a rank copies to itself."""
    if not (ours.stripe_rows or theirs.stripe_rows):
        return EVERY_ROW
    part, holder = (ours, source) if ours.stripe_rows else (theirs, target)
    sides = bool(ours.stripe_rows), bool(theirs.stripe_rows)
    return Stripe(part.group, holder.position.tp_rank % part.group, part.stripe_rows, *sides)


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
