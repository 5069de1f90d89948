import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.trace import TraceEntry, read_trace, scaled_length, trace_tokens
from tests.workload.commands import public_data


def tokens(number, length, blocks, scale):
    entry = TraceEntry(0, length, 1, blocks)
    return trace_tokens(entry, number, scaled_length(length, scale), scale, 2**30, seed=0)


def shared(first, second):
    return sum(a == b for a, b in zip(first, second, strict=False))


@pytest.mark.parametrize(("scale", "expected"), [(1, 1024), (0.125, 128), (0.01, 11), (2, 2048)])
def test_shared_blocks_become_a_shared_prefix_at_any_scale(scale, expected):
    first, second = tokens(0, 1400, [7, 8, 9], scale), tokens(1, 2000, [7, 8, 10, 11], scale)
    assert (len(first), len(second)) == (round(1400 * scale), round(2000 * scale))
    assert first[:expected] == second[:expected]
    assert shared(first, second) == expected


def test_a_partial_block_is_a_prefix_of_the_whole_one():
    assert tokens(0, 600, [1, -2], 1) == tokens(1, 1024, [1, -2], 1)[:600]


def test_requests_without_blocks_share_nothing():
    assert shared(tokens(0, 100, None, 1), tokens(1, 100, [], 1)) == 0


def test_orders_by_time_and_names_a_bad_line(tmp_path):
    path = tmp_path / "t.jsonl"
    good = (
        '{"timestamp": 9.5, "input_length": "4", "output_length": 1.0, "user": "a"}\n'
        '{"timestamp": 2, "input_length": 5, "output_length": 0, "hash_ids": [3]}\n'
    )
    path.write_text(good)
    assert read_trace(path) == [TraceEntry(2, 5, 0, [3]), TraceEntry(9.5, 4, 1)]
    path.write_text(good + '{"timestamp": 3, "output_length": 1}')
    with pytest.raises(DisaggError, match=r"t\.jsonl:3: .*input_length"):
        read_trace(path)


def test_reads_the_public_trace():
    trace = read_trace(public_data("mooncake-conversation-trace.jsonl"))
    assert len(trace) == 12_031
    assert trace[0] == TraceEntry(0, 6758, 500, list(range(14)))
