import pytest

from sgl_disagg_ext.layout.compatibility import check_sources
from sgl_disagg_ext.layout.geometry import Layout, Position, Section, Shard
from sgl_disagg_ext.layout.plan import bytes_per_row, make_plan
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.layout.survey import Buffer, Survey


def buffer(part, layer, heads=4, tp=1):
    region = Region((1 + layer) << 20 | ord(part) << 12, 4096)
    return Buffer(part, layer, "bfloat16", region, heads * 64 // tp, (Section(heads, 64),))


def surveyed(buffers, tp=1):
    survey = Survey(tp)
    survey.add("kv", 1, buffers)
    return survey


def test_addresses_follow_the_buffers_whatever_order_they_came_in():
    buffers = [buffer(part, layer, heads=2 + layer % 2 * 2) for layer in range(4) for part in "kv"]
    survey = surveyed(buffers)
    (stream,) = survey.streams
    found = {
        (part.name, layer, part.row_bytes(1), region)
        for (part, layer), region in zip(stream.buffers(), survey.regions["kv"], strict=True)
    }
    assert found == {(b.part, b.layer, b.row_bytes, b.region) for b in buffers}
    assert len(stream.parts) == 4 and not survey.opaque


@pytest.mark.parametrize(
    "sections",
    [None, (Section(4, 32),), (Section(3, 64),)],
    ids=["unknown", "wrong size", "do not fit the TP size"],
)
def test_sections_that_do_not_add_up_are_not_trusted(sections):
    survey = surveyed([buffer("k", 0, tp=2)._replace(sections=sections)], tp=2)
    (part,) = survey.streams[0].parts
    assert part.opaque and part.row_bytes(2) == 128
    assert survey.opaque == ["kv/k"]


def test_layers_of_two_widths_pair_up_across_a_pipeline():
    def shard(layers, **position):
        survey = surveyed(buffer("k", layer, heads=8 if layer % 3 == 2 else 4) for layer in layers)
        return Shard(Layout({}, 1, 1, tuple(survey.streams)), Position(**position))

    decode = shard(range(6))
    stages = [shard(range(2), pp_size=2), shard(range(2, 6), pp_rank=1, pp_size=2)]
    check_sources(stages, decode)
    sent = [bytes_per_row(make_plan(stage, decode), "kv") for stage in stages]
    assert sent == [(4 + 4) * 64, (8 + 4 + 4 + 8) * 64]
