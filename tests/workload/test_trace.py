import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.trace import read_trace, scaled_length, trace_tokens
from sgl_disagg_ext.tools.workload.trace_rows import TraceEntry
from tests.workload.commands import public_data

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
DATE = "2024-05-10 00:00:00"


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
        '{"timestamp": 502, "input_length": "4", "output_length": 1.0, "user": "a"}\n'
        '{"timestamp": 2, "input_length": 5, "output_length": 0, "hash_ids": [3]}\n'
    )
    path.write_text(good)
    assert read_trace(path).entries == [TraceEntry(0, 5, 0, [3]), TraceEntry(0.5, 4, 1)]
    assert read_trace(path, requests=1).entries == [TraceEntry(0, 5, 0, [3])]
    path.write_text(good + '{"timestamp": 3, "output_length": 1}')
    with pytest.raises(DisaggError, match=r"t\.jsonl:3: .*input_length"):
        read_trace(path)


@pytest.mark.parametrize(
    "times",
    [
        ("2023-11-16 23:59:58.7500000", "2023-11-17 00:00:01.0000000"),
        ("2024-05-10 00:00:00.750000+00:00", "2024-05-10 00:00:03+00:00"),
        ("2024-10-15T12:00:00.750Z", "2024-10-15T14:00:03+02:00"),
        ("2024/05/10 00:00:00.75", "2024/05/10 00:00:03"),
        ("1700000000.75", "1700000003"),
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        HEADER + "{0},900,30\r\n{1},40,0",
        HEADER + "{1},40,0\n{0},900,30\n",
        HEADER + "{0},900,30\n" + HEADER + '"{1}", 40 ,0.0,\n,,\n',
        "sep=;\nMonday\n\nGenerated tokens;timestamp;ContextTokens\n30;{0};900\n0;{1};40\n",
        "TIMESTAMP\tNumImages\tContextTokens\tGeneratedTokens\n{0}\t0\t900\t30\n{1}\t0\t40\t0",
    ],
)
def test_reads_azures_tables_however_they_were_saved(tmp_path, form, times):
    (tmp_path / "t.csv").write_text(form.format(*times))
    expected = [TraceEntry(0, 900, 30), TraceEntry(2.25, 40, 0)]
    assert read_trace(tmp_path / "t.csv").entries == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEADER + "15:46.7,900,30", ":2: .*'15:46.7'.*spreadsheet"),
        (HEADER + "05/10/2024 18:15,900,30", ":2: .*'05/10/2024 18:15'"),
        (HEADER + f"{DATE},1.000,30", ":2: .*'1.000'; write a whole number"),
        (HEADER + f"{DATE},1,000,30", ":2: has more cells"),
        (HEADER + f"\n{DATE},900", ":3: .*output_length"),
        (HEADER + f'"{DATE},900,30', ":2: not valid CSV"),
        (HEADER + f"{DATE},900,30\n5,900,30", ":3: .*some are numbers"),
        (HEADER + "0,900,30\n60,900,30", ": is a table with plain numbers.*--time-unit"),
        (HEADER + "45236.76,900,30\n45236.77,900,30", ": may hold a spreadsheet's dates"),
        (f"NumImages,{HEADER}2,{DATE},900,30", ":2: .*numimages cannot be replayed"),
        (HEADER, ": holds no requests"),
        ("Why?\nHow?", ": not a trace"),
    ],
)
def test_a_bad_table_is_refused_with_its_cause(tmp_path, text, message):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(DisaggError, match=r"t\.csv" + message):
        read_trace(tmp_path / "t.csv")


def test_the_start_of_a_trace_past_the_limits_is_replayed(tmp_path):
    path = tmp_path / "week.csv"
    with path.open("wb") as file:
        file.write(f"{HEADER}{DATE},1,2\n2024-05-10 00:00:04,3,4\n{DATE},5,6\n".encode())
        file.write(b"2024-05-09 00:00:00,1,1\n" * 1_100_000)
        file.truncate(2**30)

    assert read_trace(path, 2).entries == [TraceEntry(0, 1, 2), TraceEntry(4, 3, 4)]
    with pytest.raises(DisaggError, match=r":5: .*sort it by time"):
        read_trace(path, 4)
    with pytest.raises(DisaggError, match=r"limit of 1,000,000 records\. Pass --requests"):
        read_trace(path)


def test_reads_the_public_trace():
    trace = read_trace(public_data("mooncake-conversation-trace.jsonl")).entries
    assert len(trace) == 12_031
    assert trace[0] == TraceEntry(0, 6758, 500, list(range(14)))
