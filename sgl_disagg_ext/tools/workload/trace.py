"""A trace to replay: arrival times, lengths, and optionally one id for each prompt block."""

import math
from pathlib import Path
from typing import NamedTuple

import msgspec

from sgl_disagg_ext.tools.workload.synthetic import random_tokens
from sgl_disagg_ext.tools.workload.trace_rows import TraceEntry, read_rows
from sgl_disagg_ext.tools.workload.trace_units import (
    BLOCK_TOKENS,
    TimeUnit,
    find_block_tokens,
    ticks_per_second,
)


class Trace(NamedTuple):
    entries: list[TraceEntry]
    """In order of arrival. Each timestamp is in seconds after the first."""
    block_tokens: int


def read_trace(
    path: Path,
    requests: int | None = None,
    time_unit: TimeUnit | None = None,
    block_tokens: int | None = None,
) -> Trace:
    """The first `requests` of the trace, or all. A unit that the user gave wins."""
    rows = read_rows(path, requests)
    block_tokens = block_tokens or find_block_tokens(path, rows.entries)
    ticks = ticks_per_second(path, rows, block_tokens, time_unit)
    arrived = sorted(rows.entries, key=lambda entry: entry.timestamp)[:requests]
    entries = [
        msgspec.structs.replace(entry, timestamp=(entry.timestamp - arrived[0].timestamp) / ticks)
        for entry in arrived
    ]
    return Trace(entries, block_tokens)


def scaled_length(length: int, scale: float) -> int:
    return max(1, round(length * scale))


def trace_tokens(
    entry: TraceEntry,
    number: int,
    length: int,
    scale: float,
    vocab_size: int,
    seed: int,
    block_tokens: int = BLOCK_TOKENS,
) -> list[int]:
    """A prompt of `length` tokens. Entries that share leading blocks share leading tokens.

    Blocks shrink with the prompt, so the shared fraction survives scaling. Tokens past the
    last block belong to this entry (`number`) alone.
    """
    tokens: list[int] = []
    for position, block in enumerate(entry.hash_ids or (), 1):
        end = min(length, math.ceil(position * block_tokens * scale))
        if end > len(tokens):
            tokens += random_tokens(end - len(tokens), vocab_size, seed, 0, block % 2**64)
    return tokens + random_tokens(length - len(tokens), vocab_size, seed, 1, number)
