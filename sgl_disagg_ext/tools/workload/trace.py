"""Traces in Mooncake's format: arrival times, lengths, and one id for each prompt block."""

import math
from pathlib import Path
from typing import Annotated

import msgspec

from sgl_disagg_ext.tools.workload.synthetic import MAX_LENGTH, random_tokens
from sgl_disagg_ext.tools.workload.textfile import InputError, json_records, read_text

BLOCK_TOKENS = 512


class TraceEntry(msgspec.Struct, frozen=True):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e15)]
    """Milliseconds, unless the user names another unit."""
    input_length: Annotated[int, msgspec.Meta(ge=1, le=MAX_LENGTH)]
    output_length: Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]
    hash_ids: list[int] | None = None


def read_trace(path: Path) -> list[TraceEntry]:
    """The trace's requests in order of arrival."""
    entries = []
    for line, record in json_records(path, read_text(path)):
        try:
            entries.append(msgspec.convert(record, TraceEntry, strict=False))
        except msgspec.ValidationError as error:
            raise InputError(path, f"not a trace record: {error}", line) from None
    if not entries:
        raise InputError(path, "holds no requests")
    return sorted(entries, key=lambda entry: entry.timestamp)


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
