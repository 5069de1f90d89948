"""Works out a trace's block size and unit of time, which the file itself does not state."""

import logging
from pathlib import Path

from sgl_disagg_ext.tools.workload.textfile import InputError
from sgl_disagg_ext.tools.workload.trace import BLOCK_TOKENS, TraceEntry

logger = logging.getLogger(__name__)

_SMALLER_BLOCKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_TICKS_PER_SECOND = {"ms": 1000, "s": 1}


def trace_units(
    path: Path, trace: list[TraceEntry], block_tokens: int | None, time_unit: str | None
) -> tuple[int, int]:
    """The tokens in a block, and the timestamp's ticks in a second. What the user gave wins."""
    block_tokens = block_tokens or _block_tokens(path, trace)
    if time_unit is None and trace[0].timestamp != trace[-1].timestamp:
        if block_tokens != BLOCK_TOKENS:
            raise InputError(
                path,
                f"has {block_tokens}-token blocks, unlike Mooncake's traces, so its timestamps "
                "may be seconds or milliseconds. Pass --time-unit s or --time-unit ms",
            )
        if any(entry.timestamp % 1 for entry in trace):
            logger.warning(
                "%s has fractional timestamps, which are read as milliseconds. "
                "If they are seconds, pass --time-unit s.",
                path,
            )
    return block_tokens, _TICKS_PER_SECOND[time_unit or "ms"]


def _block_tokens(path: Path, trace: list[TraceEntry]) -> int:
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
        logger.warning(
            "%s has more hash_ids than its prompts have blocks of %d tokens. "
            "If its blocks are smaller, pass --block-tokens.",
            path,
            BLOCK_TOKENS,
        )
    return fitting[0] if fitting else BLOCK_TOKENS
