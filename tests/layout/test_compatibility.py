"""Every refusal shows prefill's value and decode's."""

import re

import pytest

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.layout.compatibility import DRAFT_AUX, check_sources, shared_aux
from sgl_disagg_ext.layout.geometry import Layout, Part, Position, Section, Shard, Stream

DRAFT = {"draft_layers": (0,), "aux": {"token": 4, DRAFT_AUX: 128}}


def shard(
    *,
    model=None,
    tp=1,
    pp=(0, 1),
    page=1,
    row_tokens=1,
    layers=(0, 1, 2, 3),
    heads=8,
    dtype="bfloat16",
    draft_layers=(),
    state=False,
    aux=None,
    **traits,
):
    parts = [Part("k", layers, dtype, (Section(heads, 256),), **traits)]
    if draft_layers:
        parts.append(Part("draft_k", draft_layers, dtype, (Section(2, 256),), draft=True))
    streams = [Stream("kv", row_tokens, tuple(parts))]
    if state:
        streams.append(Stream("mamba", 0, (Part("conv", (4,), dtype, (Section(8, 6),)),)))
    layout = Layout(model or {"name": "Llama"}, tp, page, tuple(streams), aux or {"token": 4})
    return Shard(layout, Position(pp_rank=pp[0], pp_size=pp[1]))


REFUSALS = {
    "model": ({}, {"model": {"name": "Qwen"}}, "name differs: prefill has Llama, decode has Qwen"),
    "a fact on one side": (
        {},
        {"model": {"name": "Llama", "window": "128"}},
        "window differs: prefill has None, decode has 128",
    ),
    "dtype": ({}, {"dtype": "float8_e4m3fn"}, "prefill has bfloat16, decode has float8_e4m3fn"),
    "NHD against HND": ({}, {"order": "hnd"}, "kv/k differs: prefill has nhd, decode has hnd"),
    "heads": ({}, {"heads": 4}, "prefill has [8 × 256 B], decode has [4 × 256 B]"),
    "repeat": ({"repeat": 3}, {}, "prefill has 3 × [8 × 256 B], decode has [8 × 256 B]"),
    "pages that cannot be split": (
        {"page": 16, "row_tokens": 16},
        {"page": 64, "row_tokens": 64},
        "page size: prefill has 16, decode has 64",
    ),
    "pages that only one side can split": (
        {"page": 16, "row_tokens": 16},
        {"page": 16},
        "prefill has 16, decode has 1",
    ),
    "opaque": ({"opaque": True, "tp": 2}, {"tp": 4}, "prefill has TP 2, decode has TP 4"),
    "pipeline": ({}, {"pp": (0, 2)}, "prefill has PP 1, decode has PP 2"),
    "layer count": (
        {"layers": (0, 1)},
        {},
        "prefill has kv/k in 2 layers (0–1), decode has kv/k in 4 layers (0–3)",
    ),
    "which layers": ({"layers": (0, 1, 3)}, {"layers": (0, 2, 3)}, "first at kv/k of layer 1"),
    "a state": ({}, {"state": True}, "decode has kv/k in 4 layers (0–3), mamba/conv in 1 layers"),
    "draft layers": (
        DRAFT,
        DRAFT | {"draft_layers": (0, 1)},
        "prefill has kv/draft_k in 1 layers (0–0), decode has kv/draft_k in 2 layers (0–1)",
    ),
    "aux": ({}, {"aux": {"token": 8}}, "token differs: prefill has 4, decode has 8"),
}


@pytest.mark.parametrize("case", REFUSALS)
def test_a_mismatch_is_refused_with_both_values(case):
    prefill, decode, values = REFUSALS[case]
    with pytest.raises(LayoutError) as refusal:
        check_sources([shard(**prefill)], shard(**decode))
    assert re.search(rf"{re.escape(values)}(?!\w)", str(refusal.value))


def test_tp_and_page_sizes_may_differ():
    prefill, decode = shard(tp=8, page=4), shard(tp=2, page=16)
    check_sources([prefill], decode)
    assert shared_aux(prefill.layout, decode.layout) == ["token"]


def test_the_drafts_hidden_state_is_copied_only_if_both_sides_have_a_draft():
    plain, drafting = shard(aux={"token": 4, DRAFT_AUX: 32}), shard(**DRAFT)
    for prefill, decode in ((plain, drafting), (drafting, plain), (drafting, drafting)):
        check_sources([prefill], decode)
        assert (DRAFT_AUX in shared_aux(prefill.layout, decode.layout)) == (prefill is decode)


def test_a_pipelines_stages_must_hold_each_layer_once():
    first, second = shard(layers=(0, 1), pp=(0, 2)), shard(layers=(2, 3), pp=(1, 2))
    check_sources([first, second], shard())
    check_sources([first, second], second)
    with pytest.raises(LayoutError, match="prefill has kv/k in 5 layers"):
        check_sources([first, shard(layers=(1, 2, 3), pp=(1, 2))], shard())
    with pytest.raises(LayoutError, match=r"2 layers \(2–3\), decode has kv/k in 1 layers"):
        check_sources([first, second], shard(layers=(3,), pp=(1, 2)))
