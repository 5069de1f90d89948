import pytest

from sgl_disagg_ext.tools.workload.diagnosis import Tally, diagnose_stall
from sgl_disagg_ext.tools.workload.probe import ServerReport


def report(role, condition):
    if isinstance(condition, str):
        return ServerReport(role, f"{role}-url", condition)
    return ServerReport(role, f"{role}-url", "answers", queues=condition)


@pytest.mark.parametrize(
    ("prefill", "decode", "side"),
    [
        ("no_answer", {"transfer": 4}, "prefill"),
        ("no_answer", "scheduler_stuck", "prefill"),
        ({"transfer": 4}, "scheduler_stuck", "decode"),
        ("no_answer", "no_answer", "prefill and decode"),
        ({"bootstrap": 4}, {"running": 2, "prealloc": 4}, "decode"),
        ({"transfer": 2, "bootstrap": 4}, {"transfer": 2, "prealloc": 4}, "transfer"),
        ({"waiting": 4}, {"transfer": 4}, "prefill"),
        ({"bootstrap": 4}, {"transfer": 4}, "transfer"),
        ({}, {"transfer": 4}, "prefill"),
        ({"bootstrap": 4}, {"prealloc": 4}, "decode"),
        ({"bootstrap": 4}, {}, "decode"),
        ({}, {"retracted": 4}, "decode"),
        ({}, {}, "router"),
        ("no_report", {"transfer": 4}, "unknown"),
    ],
)
def test_names_the_stuck_side(prefill, decode, side):
    servers = [report("prefill", prefill), report("decode", decode)]
    assert diagnose_stall(Tally(1, 0, 4, 5), servers).side == side


def test_behind_a_router_only_stopped_streams_point_to_a_side():
    router = [report("server", "no_report")]
    assert diagnose_stall(Tally(0, 3, 1, 0), router).side == "decode"
    assert "--prefill" in diagnose_stall(Tally(0, 0, 4, 0), router).reason
