"""Loads past a limit are refused, and loads at one start, within 2 GB of memory."""

import resource
import subprocess

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.scenario import Scenario, load_scenario
from sgl_disagg_ext.tools.loadtest.steps import plan_steps
from tests.workload.commands import PROGRAM, REPOSITORY
from tests.workload.mock_sglang import MockServer

THIRTY_STEPS = list(range(1, 31))


def run_capped(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 * 10**9, 2 * 10**9))

    command = [*PROGRAM, "loadtest", *map(str, arguments)]
    return subprocess.run(
        command, cwd=REPOSITORY, preexec_fn=cap, capture_output=True, text=True, timeout=120
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"requests": 10**6, "concurrency": THIRTY_STEPS}, "limit of 1,000,000 requests"),
        ({"prompts": "p.txt", "rate": THIRTY_STEPS}, "30 steps of 40,000 requests"),
        ({"input_len": 2**24}, "tokens in flight; lower --concurrency to 8"),
        ({"trace": "t.jsonl", "input_scale": 100}, "100,000,000 tokens.*--max-input-len"),
    ],
)
def test_a_load_past_a_limit_is_refused(tmp_path, monkeypatch, settings, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text("Hello\n" * 40_000)
    (tmp_path / "t.jsonl").write_text('{"timestamp":0,"input_length":1000000,"output_length":1}')
    with pytest.raises(DisaggError, match=message):
        plan_steps(Scenario(**settings))


def test_arrivals_wait_rather_than_pass_the_limit_of_tokens_in_flight():
    (step,) = plan_steps(Scenario(rate=[1000], input_len=2**20))
    assert step.concurrency == 128


@pytest.mark.parametrize("size", [60_000, 200_000])
def test_a_long_toml_key_is_refused(tmp_path, size):
    (tmp_path / "s.toml").write_text("a." * (size // 2) + "a = 1")
    with pytest.raises(DisaggError, match="than the limit") as refusal:
        load_scenario(tmp_path / "s.toml", {})
    assert len(str(refusal.value)) < 300


def test_a_comment_may_be_longer_than_a_setting(tmp_path):
    (tmp_path / "s.toml").write_text("# " + "Why this load. " * 200 + "\nseed = 7")
    assert load_scenario(tmp_path / "s.toml", {}).seed == 7
    (tmp_path / "s.toml").write_text('seed = ["""\n#""", 0x' + "f" * 9000 + "]")
    with pytest.raises(DisaggError, match=r"s\.toml:2: longer than the limit"):
        load_scenario(tmp_path / "s.toml", {})


@pytest.mark.slow
def test_a_run_of_the_most_requests_starts(tmp_path):
    with MockServer(fault=lambda number: "hang") as server:
        load = ("--requests", 10**6, "--warmup", 0, "--stall-timeout", 0.5)
        finished = run_capped(server.url, *load, "--output", tmp_path / "r.jsonl")
    assert finished.returncode == 1 and "999984 unsent" in finished.stdout
