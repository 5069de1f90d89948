"""DeepSeek-V4's layout. Every rank holds all of it, and its pages cannot be split by token."""

from collections.abc import Iterator

from sgl_disagg_ext.layout.geometry import KV, Part, Ring, Section, Stream
from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.tools.planning.model import Compressed, Layers, Model

# The states of the compressors of ratio 128, and of ratio 4.
REQUEST_STATE, RING_STATE = "c128_state", "c4_state"
RATIO = 128

_WINDOW = "swa"
_BLOCK_TOKENS, _LIVE_BLOCKS = 4, 2
_ROW_SCALE_BYTES = 8
_PAGE_ALIGNMENT = 576
_STATE_DTYPE, _STATE_BYTES = "float32", 4


def ring_turns(speculates: bool) -> int:
    """Speculation doubles each compressor's ring, so that it can take rejected tokens back."""
    return 2 if speculates else 1


def compressed_streams(
    model: Model, attention: Compressed, page_size: int, speculates: bool
) -> Iterator[Stream]:
    def page(tokens_in_row: int) -> int:
        # A row is FP8, but for its rotary part, which is bfloat16.
        row = attention.head_dim + attention.rope_dim + _ROW_SCALE_BYTES
        return ceil_div(page_size // tokens_in_row * row, _PAGE_ALIGNMENT) * _PAGE_ALIGNMENT

    index_row = attention.index_dim + attention.index_dim // 128 * _STATE_BYTES
    kv = (
        *_part("c4", attention.by_4, "uint8", page(4)),
        *_part("c4_index", attention.by_4, "uint8", page_size // 4 * index_row),
        *_part("c128", attention.by_128, "uint8", page(RATIO)),
    )
    yield Stream(KV, page_size, kv)
    draft_layers = model.draft.layers if model.draft else ()
    windows = (
        *_part("window", model.window_layers, "uint8", page(1)),
        *_part("draft_window", draft_layers, "uint8", page(1)),
    )
    yield Stream(_WINDOW, page_size, windows)
    # A compressor keeps a value and a score for each channel. At ratio 4 it keeps two of each.
    pending = RATIO * 2 * attention.head_dim * _STATE_BYTES
    if states := _part("c128_compressor", attention.by_128, _STATE_DTYPE, pending):
        yield Stream(REQUEST_STATE, 0, states)
    block = _BLOCK_TOKENS * 4 * _STATE_BYTES
    if rings := (
        *_part("c4_compressor", attention.by_4, _STATE_DTYPE, block * attention.head_dim),
        *_part("c4_index_compressor", attention.by_4, _STATE_DTYPE, block * attention.index_dim),
    ):
        ring = Ring(_WINDOW, _LIVE_BLOCKS * ring_turns(speculates), _LIVE_BLOCKS)
        yield Stream(RING_STATE, _BLOCK_TOKENS, rings, ring)


def _part(name: str, layers: Layers, dtype: str, size: int) -> tuple[Part, ...]:
    """Nothing if no layer has it."""
    part = Part(name, layers, dtype, (Section(1, size),), draft=name.startswith("draft_"))
    return (part,) if layers else ()
