import json

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.errors import DisaggError
from tests.doctor.mock_pair import mock_pair
from tests.workload.mock_sglang import MockServer


def run(*arguments, **environment):
    return CliRunner().invoke(app, ["doctor", *arguments], env=environment, catch_exceptions=False)


def test_every_pairing_and_the_router_get_a_request():
    with (
        mock_pair() as pair,
        MockServer("decode", peer=pair.prefill) as other,
        MockServer() as router,
    ):
        sides = ["--prefill", pair.prefill.url, "--decode", pair.decode.url, "--decode", other.url]
        result = run(router.url, *sides, "--skip-machine", "--json")

    report = json.loads(result.stdout)
    assert (result.exit_code, report["ok"]) == (0, True)
    assert [len(server.bodies) for server in (pair.prefill, pair.decode, other, router)] == [
        2,
        1,
        1,
        17,
    ]


def test_a_failure_is_printed_with_its_fix_and_a_servers_text_stays_text():
    with mock_pair() as pair:
        pair.decode.info["disaggregation_transfer_backend"] = "[red]\x1b[2J"
        result = run("--prefill", pair.prefill.url, "--decode", pair.decode.url, "--skip-machine")

    assert result.exit_code == 1
    assert r"[red]\x1b[2J" in result.stdout
    assert "Fix: Restart it with --disaggregation-transfer-backend mooncake_ext." in result.stdout
    assert "FAIL: 3 ok, 1 failed, 1 skipped." in result.stdout


def test_the_machine_is_checked_to_the_end_despite_a_bad_setting():
    result = run("--json", SGL_DISAGG_TRANSPORT="udp", SGLANG_PLUGINS="another")

    statuses = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert result.exit_code == 1
    assert statuses["Settings"] == statuses["Plugin and hooks"] == "failed"
    assert statuses["SGLang"] == statuses["Mooncake"] == "ok"
    assert "Open files" in statuses


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--skip-machine"], "give the router's URL"),
        (["--prefill", "127.0.0.1:1"], "both --prefill URL and --decode URL"),
        (["ftp://127.0.0.1"], "is not a URL"),
    ],
)
def test_mistakes_are_named_before_any_check(arguments, message):
    with pytest.raises(DisaggError, match=message):
        run(*arguments)
