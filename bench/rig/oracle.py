"""What every word of a request should be, on any rank. It uses nothing of the backend's.

A word is the sum of two random numbers: one for its buffer and position, one for its column in
the unsharded model. So a word in the wrong place is wrong 65,535 times in 65,536.
"""

import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sglang.srt.runtime_context import get_parallel

from bench.rig.pools import Pools
from bench.rig.shapes import Request, Shape

# A block fits a CPU's cache. On a GPU each one costs a wait, so they are large.
_BLOCK_WORDS = {"cpu": 1 << 18, "cuda": 1 << 26}
# DeepSeek-V4's strongest compression makes one row of this many tokens.
_BLOCK_TOKENS = 128


class Placement(NamedTuple):
    """Where a request lives on one rank. Token `i` is in `slots[i]` and `window_slots[i]`."""

    slots: Any
    window_slots: Any
    state_slot: int
    request_row: int


class Buffer(NamedTuple):
    name: str
    # 16-bit words, a row for each token, page or state slot.
    words: Any
    columns: Any
    unit: str
    windowed: bool = False
    # SGLang's pool, if that says which row of a ring a token has.
    ring: Any = None
    # For a buffer that has only some of a request's slots: which those are, and their rows.
    localize: Callable[[Any], tuple[Any, Any]] | None = None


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
            outside[self._held(buffer, request, at, request.prefix, whole=True)[1]] = False
            if buffer.words[outside].any():
                strays.append(buffer.name)
        return strays

    def bytes_needed(self, request: Request, at: Placement) -> int:
        return sum(
            2 * buffer.words.shape[1] * len(self._held(buffer, request, at, request.prefix)[1])
            for buffer in self._buffers
        )

    def clear(self, request: Request) -> None:
        """Its rows and the last request's. A request of n pages lies within the first n + 1."""
        page_size, wide = self._pools.page_size, self._pools.allocator_page
        pages = (-(-max(request.tokens, self._last_tokens) // wide) + 1) * self._pools.dcp_size
        self._last_tokens = request.tokens
        for buffer in self._buffers:
            buffer.words[: {"token": pages * page_size, "page": pages}.get(buffer.unit)].zero_()

    def _held(
        self, buffer: Buffer, request: Request, at: Placement, first: int, whole: bool = False
    ) -> tuple[Any, Any]:
        """The positions that this rank holds, and their rows."""
        start, rows = self._rows(buffer, request, at, first, whole)
        positions = start + torch.arange(len(rows), device=self._pools.device)
        if buffer.localize is None:
            return positions, rows
        step = self._pools.page_size if buffer.unit == "page" else 1
        own, slots = buffer.localize(rows * step)
        return positions[own], slots[own] // step

    def _rows(
        self, buffer: Buffer, request: Request, at: Placement, first: int, whole: bool = False
    ) -> tuple[int, Any]:
        """The first position and the rows. Unless `whole`, a window's older tokens are left out."""
        if buffer.unit == "pending":
            # Each request has a ring of blocks, and the one that is not full yet is needed.
            blocks = len(buffer.words) // self._pools.requests.req_to_token.shape[0]
            block = at.request_row * blocks + request.tokens // _BLOCK_TOKENS % blocks
            rows = torch.tensor([block], device=self._pools.device)
            return 0, rows if request.tokens % _BLOCK_TOKENS else rows[:0]
        if buffer.unit == "ring":
            # The compressor needs the last whole block of 4 tokens, and those after it.
            start = max(0, -(-request.tokens // 4) - 2)
            slots = at.window_slots[4 * start : request.tokens : 4]
            return start, buffer.ring.translate_from_swa_loc_to_state_loc(slots) // 4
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
            positions, rows = self._held(buffer, request, at, first, whole)
            start = zlib.crc32(f"{request.seed}/{buffer.name}".encode()) % (1 << 20)
            by_row = self._noise[start + positions, None]
            block = max(1, _BLOCK_WORDS[self._pools.device] // len(buffer.columns))
            for i in range(0, len(rows), block):
                yield buffer, rows[i : i + block], by_row[i : i + block] + buffer.columns

    def _list_buffers(self) -> Iterator[Buffer]:
        shape, pools = self._shape, self._pools
        heads = shape.config["num_key_value_heads"]
        if "compress_ratios" in shape.config:
            yield from self._compressed("kv", pools.kv)
            yield from self._compressed("draft", pools.draft) if shape.draft_config else ()
            return
        inner = getattr(pools.kv, "full_kv_pool", None) or getattr(pools.kv, "main_pool", pools.kv)
        yield from self._attention("kv", inner, heads)
        if index := getattr(pools.kv, "index_k_pool", None):
            yield from self._attention("index", index, 1)
        if window := getattr(pools.kv, "swa_kv_pool", None):
            heads = shape.config.get("swa_num_key_value_heads", heads)
            for buffer in self._attention("window", window, heads):
                yield buffer._replace(windowed=True)
        if shape.draft_config:
            yield from self._attention(
                "draft", pools.draft, shape.draft_config["num_key_value_heads"]
            )
        if shape.config.get("use_sconv"):
            yield from self._short_convolutions(pools.state.mamba_cache.conv)
        elif pools.state is not None:
            cache = pools.state.mamba_cache
            for layer, (conv, state) in enumerate(zip(cache.conv[0], cache.temporal, strict=True)):
                yield Buffer(f"conv {layer}", _words(conv), self._conv_columns(conv), "state")
                columns = self._head_columns(self._tp, _words(state).shape[1])
                yield Buffer(f"state {layer}", _words(state), columns, "state")

    def _attention(self, name: str, pool: Any, heads: int) -> Iterator[Buffer]:
        kinds = {"kv_buffer": 1, "kv_scale_buffer": 1, "index_k_with_scale_buffer": 1}
        if not hasattr(pool, "kv_lora_rank"):
            kinds = dict.fromkeys(
                ["k_buffer", "v_buffer", "k_scale_buffer", "v_scale_buffer"], heads
            )
        parallel, dcp_size = get_parallel(), 1 if name == "draft" else self._pools.dcp_size
        among = parallel.attn_tp_rank // dcp_size, parallel.attn_tp_size // dcp_size
        for kind, total_heads in kinds.items():
            for layer, tensor in enumerate(getattr(pool, kind, None) or ()):
                # Under the layer split, another rank's layer has no rows.
                if not len(tensor):
                    continue
                words = _words(tensor)
                unit = "token" if len(words) >= self._pools.size else "page"
                if unit == "page":
                    # Under DCP, a draft's page is several of the pages that its kernel reads.
                    words = words.view(len(words) * pool.page_size // self._pools.page_size, -1)
                columns = self._head_columns(total_heads, words.shape[1], among)
                localize = _localizer(pool, dcp_size if unit == "token" else 1)
                yield Buffer(f"{name} {kind} {layer}", words, columns, unit, localize=localize)

    def _compressed(self, name: str, pool: Any) -> Iterator[Buffer]:
        """DeepSeek-V4's buffers, which every rank holds whole."""
        paged = {"window": pool.swa_kv_pool.kv_buffer}
        paged |= {f"ratio {ratio}": each.kv_buffer for ratio, each in pool.kv_pools.items()}
        paged |= {
            f"index {r}": each.index_k_with_scale_buffer for r, each in pool.index_pools.items()
        }
        for kind, tensors in paged.items():
            for i, tensor in enumerate(tensors):
                yield _whole(f"{name} {kind} {i}", tensor, "page")._replace(
                    windowed=kind == "window"
                )
        states = filter(None, pool.compress_state_pools + pool.indexer_compress_state_pools)
        for i, state in enumerate(states):
            # SGLang leaves these as the allocator gave them.
            rows = state.kv_score_buffer.kv_score.zero_()
            if state.ratio == 4:
                blocks = rows.view(len(rows) // 4, -1)
                yield _whole(f"{name} state {i}", blocks, "ring")._replace(ring=state)
            else:
                rows = rows[: pool.num_req_slots * state.ring_size]
                yield _whole(
                    f"{name} state {i}", rows.view(len(rows) // _BLOCK_TOKENS, -1), "pending"
                )

    def _short_convolutions(self, convolutions: list[Any]) -> Iterator[Buffer]:
        """Inkling's: taps of K and V of both kinds of layer, and of two hidden states."""
        config = self._shape.config
        full, window = config["num_key_value_heads"], config["swa_num_key_value_heads"]
        hidden = self._tp if self._shape.flags.get("enable_scattered_sconv") else 1
        for i, heads in enumerate([full, full, window, window, hidden, hidden]):
            for layer, conv in enumerate(convolutions[i]):
                _, taps, held = conv.shape
                columns = torch.arange(taps)[:, None] + taps * self._head_columns(heads, held)
                yield Buffer(f"conv {i} {layer}", _words(conv), columns.flatten(), "state")

    def _head_columns(self, heads: int, words: int, among: tuple[int, int] | None = None) -> Any:
        """With fewer heads than ranks, neighbouring ranks hold the same one."""
        rank, ranks = among or (self._rank, self._tp)
        share = rank if heads >= ranks else rank // (ranks // heads)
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


def _localizer(pool: Any, dcp_size: int) -> Callable[[Any], tuple[Any, Any]] | None:
    """Asks SGLang's own code where a slot lives."""
    if placement := getattr(pool, "placement", None):
        return lambda slots: (
            placement.local_mask(slots, pool.shard_rank),
            placement.local_index(slots),
        )
    if dcp_size == 1:
        return None
    from sglang.srt.layers.dcp.layout import localize_dcp_indices

    def by_token(slots: Any) -> tuple[Any, Any]:
        rows = localize_dcp_indices(slots, dcp_size, get_parallel().attn_dcp_rank)
        return rows >= 0, rows

    return by_token


def _whole(name: str, tensor: Any, unit: str) -> Buffer:
    words = _words(tensor)
    return Buffer(name, words, torch.arange(words.shape[1]), unit)


def _noise() -> Any:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-(1 << 15), 1 << 15, (1 << 22,), dtype=torch.int16, generator=generator)


def _words(tensor: Any) -> Any:
    return tensor.view(len(tensor), -1).view(torch.int16)


def _wide(words: Any) -> Any:
    """Indexing is several times faster on wide elements."""
    return words.view(torch.int64) if words.shape[1] % 4 == 0 else words
