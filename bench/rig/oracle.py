"""What every word of a request should be, on any rank. It uses nothing of the backend's.

A word is the sum of two random numbers: one for its buffer and position, one for its column in
the unsharded model. So a word in the wrong place is wrong 65,535 times in 65,536.
"""

import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from bench.rig.pools import Pools
from bench.rig.shapes import Request, Shape

# A block fits a CPU's cache. On a GPU each one costs a wait, so they are large.
_BLOCK_WORDS = {"cpu": 1 << 18, "cuda": 1 << 26}


class Placement(NamedTuple):
    """Where a request lives on one rank. Token `i` is in `slots[i]` and `window_slots[i]`."""

    slots: Any
    window_slots: Any
    state_slot: int


class Buffer(NamedTuple):
    name: str
    # 16-bit words, a row for each token, page or state slot.
    words: Any
    columns: Any
    unit: str
    windowed: bool = False


class Oracle:
    def __init__(self, shape: Shape, pools: Pools, tp_rank: int, tp_size: int) -> None:
        self._shape, self._pools, self._rank, self._tp = shape, pools, tp_rank, tp_size
        self._last_tokens = 0
        self._noise = _noise().to(pools.device)
        self._buffers = [
            buffer._replace(columns=self._noise[buffer.columns]) for buffer in self._list_buffers()
        ]

    def fill(self, request: Request, at: Placement) -> None:
        for buffer, rows, expected in self._blocks(request, at, 0, whole=True):
            _wide(buffer.words).index_copy_(0, rows, _wide(expected))

    def wrong_buffers(self, request: Request, at: Placement) -> list[str]:
        return sorted(
            {
                buffer.name
                for buffer, rows, expected in self._blocks(request, at, request.prefix, False)
                if not torch.equal(_wide(buffer.words).index_select(0, rows), _wide(expected))
            }
        )

    def buffers_with_strays(self, request: Request, at: Placement) -> list[str]:
        """Those that are not zero outside the rows that the request's transfer may write."""
        strays = []
        for buffer in self._buffers:
            outside = torch.ones(len(buffer.words), dtype=torch.bool, device=self._pools.device)
            outside[self._rows(buffer, request, at, request.prefix, whole=True)[1]] = False
            if buffer.words[outside].any():
                strays.append(buffer.name)
        return strays

    def bytes_needed(self, request: Request, at: Placement) -> int:
        return sum(
            2 * buffer.words.shape[1] * len(self._rows(buffer, request, at, request.prefix)[1])
            for buffer in self._buffers
        )

    def clear(self, request: Request) -> None:
        """Its rows and the last request's. A request of n pages lies within the first n + 1."""
        page_size = self._pools.page_size
        pages = -(-max(request.tokens, self._last_tokens) // page_size) + 1
        self._last_tokens = request.tokens
        for buffer in self._buffers:
            buffer.words[: {"token": pages * page_size, "page": pages}.get(buffer.unit)].zero_()

    def _rows(
        self, buffer: Buffer, request: Request, at: Placement, first: int, whole: bool = False
    ) -> tuple[int, Any]:
        """The first position and the rows. Unless `whole`, a window's older tokens are left out."""
        if buffer.unit == "state":
            return 0, torch.tensor([at.state_slot], device=self._pools.device)
        slots = at.window_slots if buffer.windowed else at.slots
        if buffer.windowed and not whole:
            first = max(first, request.tokens - self._shape.config["sliding_window"] + 1)
        step = self._pools.page_size if buffer.unit == "page" else 1
        return first // step, slots[first // step * step : request.tokens : step] // step

    def _blocks(
        self, request: Request, at: Placement, first: int, whole: bool
    ) -> Iterator[tuple[Buffer, Any, Any]]:
        for buffer in self._buffers:
            start, rows = self._rows(buffer, request, at, first, whole)
            start += zlib.crc32(f"{request.seed}/{buffer.name}".encode()) % (1 << 20)
            by_row = self._noise[start : start + len(rows), None]
            block = max(1, _BLOCK_WORDS[self._pools.device] // len(buffer.columns))
            for i in range(0, len(rows), block):
                yield buffer, rows[i : i + block], by_row[i : i + block] + buffer.columns

    def _list_buffers(self) -> Iterator[Buffer]:
        shape, pools = self._shape, self._pools
        heads = shape.config["num_key_value_heads"]
        yield from self._attention("kv", getattr(pools.kv, "full_kv_pool", pools.kv), heads)
        if window := getattr(pools.kv, "swa_kv_pool", None):
            heads = shape.config.get("swa_num_key_value_heads", heads)
            for buffer in self._attention("window", window, heads):
                yield buffer._replace(windowed=True)
        if shape.draft_config:
            yield from self._attention(
                "draft", pools.draft, shape.draft_config["num_key_value_heads"]
            )
        if pools.state is not None:
            cache = pools.state.mamba_cache
            for layer, (conv, state) in enumerate(zip(cache.conv[0], cache.temporal, strict=True)):
                yield Buffer(f"conv {layer}", _words(conv), self._conv_columns(conv), "state")
                columns = self._head_columns(self._tp, _words(state).shape[1])
                yield Buffer(f"state {layer}", _words(state), columns, "state")

    def _attention(self, name: str, pool: Any, heads: int) -> Iterator[Buffer]:
        kinds = {"kv_buffer": 1, "index_k_with_scale_buffer": 1}
        if not hasattr(pool, "kv_lora_rank"):
            kinds = dict.fromkeys(
                ["k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"], heads
            )
        for kind, total_heads in kinds.items():
            for layer, tensor in enumerate(getattr(pool, kind, None) or ()):
                words = _words(tensor)
                unit = "token" if len(words) >= self._pools.size else "page"
                columns = self._head_columns(total_heads, words.shape[1])
                yield Buffer(f"{name} {kind} {layer}", words, columns, unit)

    def _head_columns(self, heads: int, words: int) -> Any:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        share = self._rank if heads >= self._tp else self._rank // (self._tp // heads)
        return torch.arange(share * words, (share + 1) * words)

    def _conv_columns(self, conv: Any) -> Any:
        channels, base = [], 0
        for size, groups in self._shape.convolution:
            block = torch.arange(base, base + size)
            channels.append(block if groups == 1 else block.chunk(self._tp)[self._rank])
            base += size
        held, taps = torch.cat(channels), min(conv.shape[1:])
        columns = held[:, None] * taps + torch.arange(taps)
        return (columns if conv.shape[1] == len(held) else columns.T).flatten()


def _noise() -> Any:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(1 << 15), 1 << 15, (1 << 22,), dtype=torch.int16, generator=generator)


def _words(tensor: Any) -> Any:
    return tensor.view(len(tensor), -1).view(torch.int16)


def _wide(words: Any) -> Any:
    """Indexing is several times faster on wide elements."""
    return words.view(torch.int64) if words.shape[1] % 4 == 0 else words
