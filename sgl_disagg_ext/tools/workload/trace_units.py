"""Works out a trace's block size and unit of time, which the file itself does not state."""

from pathlib import Path
from typing import Literal

from sgl_disagg_ext.tools.workload.textfile import InputError
from sgl_disagg_ext.tools.workload.trace_rows import Rows, TraceEntry

TimeUnit = Literal["s", "ms", "us", "ns"]

BLOCK_TOKENS = 512

_SMALLER_BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
# From 2001 to 2049, in seconds since 1970.
_EARLIEST, _LATEST = 1e9, 2.5e9
# The same years as a spreadsheet counts them, in days since 1900.
_FIRST_DAY, _LAST_DAY = 37_000, 55_000
# The mean time between two requests that is believable without a word from the user.
_SHORTEST_GAP_MS, _LONGEST_GAP_MS = 5, 60_000


def ticks_per_second(path: Path, rows: Rows, block_tokens: int, unit: TimeUnit | None) -> int:
    if rows.has_dates:
        return 1
    if unit:
        return _TICKS_PER_SECOND[unit]
    times = [entry.timestamp for entry in rows.entries]
    first, last = min(times), max(times)
    if first == last:
        return 1
    for ticks in _TICKS_PER_SECOND.values():
        if _EARLIEST <= first / ticks <= last / ticks <= _LATEST:
            return ticks
    if rows.is_table and _FIRST_DAY <= first <= last <= _LAST_DAY:
        doubt = "may hold a spreadsheet's dates, in days (if it does, use the original file)"
    elif rows.is_table:
        doubt = "is a table with plain numbers as its times"
    elif block_tokens != BLOCK_TOKENS:
        doubt = f"has {block_tokens}-token blocks, unlike Mooncake's traces"
    elif any(time % 1 for time in times):
        doubt = "has fractional timestamps, unlike Mooncake's traces"
    elif not _SHORTEST_GAP_MS <= (last - first) / (len(times) - 1) <= _LONGEST_GAP_MS:
        doubt = f"would send {len(times):,} requests in {(last - first) / 1000:g} s if read as ms"
    else:
        return _TICKS_PER_SECOND["ms"]
    raise InputError(
        path, f"{doubt}, so its unit of time is not clear. Pass --time-unit s, ms, us or ns"
    )


def find_block_tokens(path: Path, trace: list[TraceEntry]) -> int:
    counts = {(entry.input_length, len(entry.hash_ids)) for entry in trace if entry.hash_ids}
    # Too few ids prove nothing: a trace may name only the blocks that are shared.
    if all((ids - 1) * BLOCK_TOKENS < length for length, ids in counts):
        return BLOCK_TOKENS
    # A last, partial block may or may not have an id.
    fitting = [
        size
        for size in _SMALLER_BLOCKS
        if all(abs(ids * size - length) < size for length, ids in counts)
    ]
    if len(fitting) > 1:
        sizes = " or ".join(map(str, fitting))
        raise InputError(path, f"its blocks may hold {sizes} tokens. Pass --block-tokens")
    if not fitting:
        raise InputError(
            path,
            f"has more hash_ids than its prompts have blocks of {BLOCK_TOKENS} tokens, and no "
            "smaller size fits them all. Pass --block-tokens",
        )
    return fitting[0]
