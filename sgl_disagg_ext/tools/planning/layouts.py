"""The layout that a real server measures on its pools, made from the model's totals alone."""

from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Section, Stream
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.layout.states import blocked_convolution, mamba2_convolution
from sgl_disagg_ext.tools.planning.model import Heads, Latent, Layers, Model, Recurrent
from sgl_disagg_ext.tools.planning.storage import DTYPE_BYTES, Storage

WINDOW, INDEX, STATE = "swa", "dsa", "mamba"

# DSA's FP8 values come in blocks of this many, each with a float32 scale.
_FP8_BLOCK = 128


def make_layout(model: Model, storage: Storage, tp_size: int) -> Layout:
    streams = [Stream(KV, 1, _attention(model.attention, model.full_layers, storage))]
    if model.window_layers:
        streams.append(Stream(WINDOW, 1, _attention(model.attention, model.window_layers, storage)))
    if isinstance(model.attention, Latent) and model.index_layers:
        page = Section(1, storage.page_size * _with_scales(model.attention.index_dim))
        index = Part("index", model.index_layers, "uint8", (page,))
        streams.append(Stream(INDEX, storage.page_size, (index,)))
    if model.recurrent:
        streams.append(Stream(STATE, 0, _recurrent(model.recurrent, storage)))
    return Layout({}, tp_size, storage.page_size, tuple(streams))


def rows_sent(stream: Stream, tokens: int, window: int, page_size: int) -> int:
    """The rows of `stream` that a prompt of `tokens` sends, if decode has none of it cached."""
    if not stream.row_tokens:
        return 1
    if stream.name == WINDOW:
        tokens -= max(0, tokens - window) // page_size * page_size
    return ceil_div(tokens, stream.row_tokens)


def _attention(attention: Heads | Latent, layers: Layers, storage: Storage) -> tuple[Part, ...]:
    dtype, size = storage.kv_dtype, DTYPE_BYTES[storage.kv_dtype]
    if isinstance(attention, Heads):
        heads = Section(attention.kv_heads, attention.head_dim * size)
        return Part("k", layers, dtype, (heads,)), Part("v", layers, dtype, (heads,))
    row = (attention.rank + attention.rope_dim) * size
    if attention.index_layers and size == 1:
        # The rotary part stays in bfloat16.
        row = _with_scales(attention.rank) + 2 * attention.rope_dim
    return (Part("latent", layers, dtype, (Section(1, row),)),)


def _with_scales(values: int) -> int:
    return values + values // _FP8_BLOCK * DTYPE_BYTES["float32"]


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
