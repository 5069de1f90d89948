import pytest

from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.protocol.topology import RankRecord, Serving, Topology
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.examination import examine_servers
from sgl_disagg_ext.tools.doctor.ranks import check_control_ports
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port
from sgl_disagg_ext.tools.workload.target import make_target
from tests.doctor.mock_pair import layout, mock_pair


def examine(pair, seconds=30, token=None, api_key=None, decode_url=None):
    """The checks, by the first word of their names."""
    target = make_target(None, [pair.prefill.url], [decode_url or pair.decode.url], api_key)
    checks = examine_servers(target, Settings(token=token), seconds, lambda step: None)
    return {check.name.split()[0]: check for check in checks}


def assert_only_fault(checks, name, words, status="failed"):
    faults = {name: c.status for name, c in checks.items() if c.status in ("failed", "warning")}
    assert faults == {name: status}
    assert checks[name].fix
    assert words in f"{checks[name].detail} {checks[name].fix}"


def test_a_healthy_pair_gets_one_request_in_one_room():
    with mock_pair() as pair:
        pair.decode.info |= {"tp_size": 1, "page_size": 1}
        checks = examine(pair)

    assert list(checks) == ["Prefill", "Topology", "Ranks", "Decode", "Compatibility", "Request"]
    assert {check.status for check in checks.values()} == {"ok"}
    assert len(pair.prefill.bodies) == 1
    assert pair.prefill.bodies == pair.decode.bodies


@pytest.mark.parametrize(
    ("shape", "decode_flags", "name", "words"),
    [
        ({}, {"disaggregation_mode": "prefill"}, "Decode", "--disaggregation-mode decode"),
        ({}, {"disaggregation_transfer_backend": "nixl"}, "Decode", "backend is nixl"),
        ({}, {"tp_size": "two"}, "Decode", "not SGLang's"),
        ({}, {"kv_cache_dtype": "fp8_e4m3"}, "Compatibility", "bfloat16, decode has fp8_e4m3"),
        ({}, {"pp_size": 2}, "Compatibility", "--pp-size"),
        ({"row_tokens": 16}, {"page_size": 64}, "Compatibility", "one --page-size"),
        ({"opaque": True}, {"attn_dp_size": 2}, "Compatibility", "at equal TP"),
    ],
)
def test_servers_that_cannot_pair_get_no_request(shape, decode_flags, name, words):
    with mock_pair(**shape) as pair:
        pair.prefill.info["kv_cache_dtype"] = pair.decode.info["kv_cache_dtype"] = "bf16"
        pair.decode.info |= decode_flags
        checks = examine(pair)

    assert_only_fault(checks, name, words)
    assert checks["Request"].status == "skipped"
    assert pair.decode.bodies == []


def test_a_difference_that_may_be_harmless_is_left_to_the_request():
    with mock_pair() as pair:
        pair.decode.info |= {"dtype": "bfloat16", "model_path": "/copy"}
        checks = examine(pair)

    assert_only_fault(checks, "Compatibility", "prefill has auto, decode has bfloat16", "warning")
    assert checks["Request"].status == "ok"


@pytest.mark.parametrize(("ranks", "words"), [([0], "TP1 is missing"), ([], "finish starting")])
def test_missing_ranks(ranks, words):
    with mock_pair(ranks) as pair:
        assert_only_fault(examine(pair), "Topology", words)


def test_a_missing_dp_rank_is_named_although_its_sibling_serves():
    with mock_pair(dp_size=2) as pair:
        checks = examine(pair)

    assert_only_fault(checks, "Topology", "missing or stale in DP1")
    assert checks["Request"].status == "ok"


def test_a_closed_control_port():
    with mock_pair() as pair:
        pair.listeners[1].close()
        checks = examine(pair)

    assert_only_fault(checks, "Ranks", "prefill TP1 at 127.0.0.1")
    assert "TP0" not in checks["Ranks"].detail


def test_loopback_ranks_of_a_remote_server_are_not_dialled():
    ranks = tuple(RankRecord(Position(tp_rank=rank), "a", LOOPBACK, free_port()) for rank in (0, 1))

    found = check_control_ports(Topology("one", Serving(), (layout(),), ranks), "prefill-0", 8998)

    assert found.status == "warning"
    assert "SGLANG_HOST_IP" in found.fix


def test_the_token_and_the_api_key():
    with mock_pair(token="token") as pair:
        pair.decode.api_key = "key"
        assert_only_fault(examine(pair, api_key="key"), "Topology", "Set SGL_DISAGG_TOKEN here")
        assert_only_fault(examine(pair, token="token"), "Decode", "--api-key")


def test_a_server_that_is_down():
    with mock_pair() as pair:
        checks = examine(pair, decode_url=f"{LOOPBACK}:{free_port()}")

    assert_only_fault(checks, "Decode", "cannot connect")


def test_a_request_that_fails_under_http_200():
    with mock_pair() as pair:
        pair.decode.fault = lambda number: "abort"
        assert_only_fault(examine(pair), "Request", "decode: aborted: transfer failed")


def test_a_request_that_hangs_names_the_side():
    with mock_pair() as pair:
        pair.prefill.fault = lambda number: "hang"
        assert_only_fault(examine(pair, seconds=1), "Request", "stuck at prefill")
