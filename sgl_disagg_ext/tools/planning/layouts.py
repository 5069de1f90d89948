"""The layout that a real server measures on its pools, made from the model's totals alone."""

from collections.abc import Iterator

from msgspec.structs import replace

from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Section, Stream
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.layout.states import blocked_convolution, mamba2_convolution
from sgl_disagg_ext.tools.planning.compressed import RATIO, REQUEST_STATE, compressed_streams
from sgl_disagg_ext.tools.planning.model import (
    Compressed,
    Heads,
    Latent,
    Layers,
    Model,
    Recurrent,
    ShortConvolutions,
)
from sgl_disagg_ext.tools.planning.storage import DTYPE_BYTES, FP4, Storage

WINDOW, INDEX, STATE = "swa", "dsa", "mamba"
SCALES, WINDOW_SCALES = "block_scale", "block_scale_swa"

# DSA's FP8 values come in blocks of this many, each with a float32 scale.
_FP8_BLOCK = 128
# At this page size, MXFP8's scales are interleaved, so only whole pages of them can be moved.
_INTERLEAVED_PAGE_SIZE = 128


def make_layout(model: Model, storage: Storage, tp_size: int, speculates: bool = False) -> Layout:
    if isinstance(model.attention, Compressed):
        streams = compressed_streams(model, model.attention, storage.page_size, speculates)
    else:
        streams = _streams(model, model.attention, storage)
    facts = {"KV quantization": str(storage.kv_flag)} if storage.kv_scale_block else {}
    return Layout(facts, tp_size, storage.page_size, tuple(streams))


def rows_sent(stream: Stream, tokens: int, window: int, page_size: int) -> int:
    """The rows of `stream` that a prompt of `tokens` sends, if decode has none of it cached."""
    if stream.name == REQUEST_STATE:
        # It holds only the tokens after the last compressed row.
        return int(tokens % RATIO > 0)
    if not stream.row_tokens:
        return 1
    if stream.name in (WINDOW, WINDOW_SCALES):
        tokens -= max(0, tokens - window) // page_size * page_size
    rows = ceil_div(tokens, stream.row_tokens)
    return min(rows, stream.ring.live) if stream.ring else rows


def _streams(model: Model, attention: Heads | Latent, storage: Storage) -> Iterator[Stream]:
    kv = _attention(attention, model.full_layers, storage)
    index = _dsa_index(attention, storage)
    if (draft := model.draft) and not isinstance(draft.attention, Compressed):
        kv += _of_draft(_attention(draft.attention, draft.layers, storage))
        index += _of_draft(_dsa_index(draft.attention, storage))
    yield Stream(KV, 1, kv)
    in_window = model.window_attention or attention
    if model.window_layers:
        yield Stream(WINDOW, 1, _attention(in_window, model.window_layers, storage))
    if storage.kv_scale_block and isinstance(attention, Heads):
        yield _scales(SCALES, attention, model.full_layers, storage)
        if model.window_layers and isinstance(in_window, Heads):
            yield _scales(WINDOW_SCALES, in_window, model.window_layers, storage)
    if index:
        yield Stream(INDEX, storage.page_size, index)
    if model.recurrent:
        yield Stream(STATE, 0, _recurrent(model.recurrent, storage))
    if model.convolutions:
        yield Stream(STATE, 0, _convolutions(model.convolutions, model.hidden_size, storage))


def _of_draft(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    return tuple(replace(part, name=f"draft_{part.name}", draft=True) for part in parts)


def _attention(attention: Heads | Latent, layers: Layers, storage: Storage) -> tuple[Part, ...]:
    dtype = storage.kv_dtype

    def row(values: int) -> int:
        return values // 2 if dtype == FP4 else values * DTYPE_BYTES[dtype]

    def whole(name: str, layers: Layers, dtype: str, size: int) -> Part:
        return Part(name, layers, dtype, (Section(1, size),))

    if isinstance(attention, Heads):
        parts = _k_and_v(
            attention, layers, dtype, row(attention.head_dim), row(attention.value_dim)
        )
        if not attention.index_layers:
            return parts
        key = attention.index_dim * DTYPE_BYTES[storage.dtype]
        return *parts, whole("index", attention.index_layers, storage.dtype, key)
    values = attention.rank + attention.rope_dim
    if attention.index_layers and DTYPE_BYTES[dtype] == 1 and storage.dsa_scales:
        # The rotary part stays in bfloat16.
        return (
            whole("latent", layers, dtype, _with_scales(attention.rank) + 2 * attention.rope_dim),
        )
    latent = whole("latent", layers, dtype, row(values))
    if not storage.kv_scale_block:
        return (latent,)
    return latent, whole("scale", layers, dtype, values // storage.kv_scale_block)


def _k_and_v(heads: Heads, layers: Layers, dtype: str, key: int, value: int) -> tuple[Part, ...]:
    sizes = {"k": key, "v": value}
    return tuple(
        Part(name, layers, dtype, (Section(heads.kv_heads, sizes[name]),)) for name in sizes
    )


def _scales(name: str, heads: Heads, layers: Layers, storage: Storage) -> Stream:
    is_interleaved = storage.kv_dtype != FP4 and storage.page_size == _INTERLEAVED_PAGE_SIZE
    tokens = storage.page_size if is_interleaved else 1
    sizes = (
        tokens * width // storage.kv_scale_block for width in (heads.head_dim, heads.value_dim)
    )
    return Stream(name, tokens, _k_and_v(heads, layers, "scale", *sizes))


def _dsa_index(attention: Heads | Latent, storage: Storage) -> tuple[Part, ...]:
    if not (isinstance(attention, Latent) and attention.index_layers):
        return ()
    page = Section(1, storage.page_size * _with_scales(attention.index_dim))
    return (Part("index", attention.index_layers, "uint8", (page,)),)


def _with_scales(values: int) -> int:
    return values + values // _FP8_BLOCK * DTYPE_BYTES["float32"]


def _convolutions(state: ShortConvolutions, hidden_size: int, storage: Storage) -> tuple[Part, ...]:
    dtype = str(storage.convolution_dtype)
    size = DTYPE_BYTES[dtype]
    full, window = (Section(heads.kv_heads, heads.head_dim * size) for heads in state.heads)
    units = hidden_size if storage.scattered_convolutions else 1
    hidden = Section(units, hidden_size // units * size)
    return tuple(
        Part(f"conv{number or ''}", state.layers, dtype, (section,), state.kernel - 1)
        for number, section in enumerate((full, full, window, window, hidden, hidden))
    )


def _recurrent(state: Recurrent, storage: Storage) -> tuple[Part, ...]:
    convolution_dtype, state_dtype = str(storage.convolution_dtype), str(storage.state_dtype)
    size, history = DTYPE_BYTES[convolution_dtype], state.kernel - 1
    keys, values = state.groups * state.state_size, state.heads * state.head_dim
    repeat = 1
    if state.kind == "Mamba2":
        sections = mamba2_convolution(values, state.groups, state.state_size, history * size)
    elif state.kind == "KDA":
        # It is stored time first, so the blocks come once for each step of history.
        sections, repeat = blocked_convolution((values, keys, keys), size), history
    else:
        sections = blocked_convolution((keys, keys, values), history * size)
    heads = Section(state.heads, state.head_dim * state.state_size * DTYPE_BYTES[state_dtype])
    return (
        Part("conv", state.layers, convolution_dtype, sections, repeat),
        Part("temporal", state.layers, state_dtype, (heads,)),
    )
