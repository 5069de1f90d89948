import contextlib
import re
import signal
import socket
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.results import read_run
from sgl_disagg_ext.tools.workload import probe
from tests.workload.commands import PROGRAM, REPOSITORY, run, run_json
from tests.workload.mock_sglang import MockServer

SMALL = ("--input-len", 8, "--output-len", 3, "--warmup", 0)
SCENARIOS = sorted((REPOSITORY / "bench/scenarios").glob("*.toml"))


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def pair(**prefill_settings):
    with (
        MockServer("prefill", **prefill_settings) as prefill,
        MockServer("decode", peer=prefill) as decode,
    ):
        yield prefill, decode, ("--prefill", prefill.url, "--decode", decode.url)


def counts(result):
    return {name: count for name, count in result["counts"].items() if count}


def test_a_pair_gets_the_same_body_with_a_fresh_room():
    with pair() as (prefill, decode, target):
        prefill.api_key = decode.api_key = "sesame"
        with pytest.raises(DisaggError, match="--api-key"):
            run("loadtest", *target)
        flags = ("--requests", 10, "--api-key", "sesame", "--output", "run.jsonl")
        result = run_json("loadtest", *target, *SMALL, *flags)
    rooms = {body["bootstrap_room"]: body for body in prefill.bodies}
    assert rooms == {body["bootstrap_room"]: body for body in decode.bodies}
    assert len(rooms) == 10 and all(0 < room < 2**63 for room in rooms)
    assert {(b["bootstrap_host"], b["bootstrap_port"]) for b in decode.bodies} == {
        ("127.0.0.1", 8765)
    }
    assert (result["steps"][0]["input_tokens"], result["steps"][0]["output_tokens"]) == (80, 30)
    with open("run.jsonl") as results:
        assert "sesame" not in results.read()


@pytest.mark.parametrize(
    ("metrics", "name"),
    [("ours", "sgl_disagg_transfer_seconds"), ("sglang", "sglang:kv_transfer_latency_ms")],
)
def test_the_transfer_counts_one_side_and_no_warm_up(metrics, name):
    with pair() as (prefill, decode, target):
        prefill.metrics = decode.metrics = metrics
        step = run_json("loadtest", *target, *SMALL, "--requests", 5, "--warmup", 2)["steps"][0]
    transfer = step["transfer"]
    assert (transfer["metric"], transfer["bytes"]) == (name, 10 * 2**20)
    assert transfer["mean_ms"] == pytest.approx(2)
    assert transfer["share_of_ttft"] == pytest.approx(2 / step["ttft_ms"]["mean"])


def test_behind_a_router_the_sides_are_only_watched():
    with pair() as (prefill, decode, sides), MockServer() as router:
        prefill.metrics = decode.metrics = None
        result = run("loadtest", router.url, *sides, *SMALL, "--requests", 3)
    assert (len(router.bodies), prefill.bodies, decode.bodies) == (3, [], [])
    assert "not reported" in result.stdout


def test_every_kind_of_failure_is_counted_with_its_cause():
    faults = ["http_error", "stream_error", "abort", "end_early", "reset", "garbage"]
    with MockServer(fault=dict(enumerate(faults)).get) as server:
        result = run_json("loadtest", server.url, *SMALL, "--requests", 9, exit_code=1)
    assert counts(result) == {"planned": 9, "done": 3, "failed": 6}
    causes = " | ".join(result["steps"][0]["causes"])
    for cause in (
        "HTTP 503: overloaded",
        "server error: prompt too long",
        "aborted: transfer failed",
        "ended before the request finished",
        "connection lost",
        "not an SGLang reply",
    ):
        assert cause in causes


def test_a_request_that_hangs_times_out():
    with MockServer(fault=lambda number: "hang") as server:
        flags = ("--requests", 2, "--request-timeout", 0.1)
        result = run_json("loadtest", server.url, *SMALL, *flags, exit_code=1)
    assert counts(result) == {"planned": 2, "timed_out": 2}
    assert result["steps"][0]["causes"] == {"no first token in 0.1 s": 2}


def test_an_error_on_prefill_does_not_wait_for_decode():
    with pair(fault={0: "http_error"}.get) as (_, _, target):
        result = run_json("loadtest", *target, *SMALL, "--requests", 3, exit_code=1)
    assert result["steps"][0]["causes"] == {"prefill: HTTP 503: overloaded": 1}


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        pytest.param("freeze_process", "no_answer", marks=pytest.mark.slow),
        ("freeze_scheduler", "scheduler_stuck"),
    ],
)
def test_a_frozen_prefill_ends_the_run_and_is_named(monkeypatch, fault, state):
    monkeypatch.setattr(probe, "PROBE_SECONDS", 1.0)
    with pair(fault={3: fault}.get) as (_, _, target):
        flags = ("--requests", 10, "--concurrency", "1,2", "--stall-timeout", 1)
        result = run_json("loadtest", *target, *SMALL, *flags, "--output", "r.jsonl", exit_code=1)
    assert counts(result) == {"planned": 20, "done": 3, "timed_out": 1, "unsent": 16}
    assert [step["ending"] for step in result["steps"]] == ["stalled", "skipped"]
    diagnosis = result["steps"][0]["diagnosis"]
    assert diagnosis["requests"] == {"finished": 3, "streaming": 0, "waiting": 1, "unsent": 6}
    prefill, decode = diagnosis["servers"]
    assert (prefill["state"], decode["queues"]["transfer"]) == (state, 1)
    assert "Stuck side: prefill" in run("report", "r.jsonl").stdout


def test_streams_that_stop_are_blamed_on_decode():
    with pair() as (_, decode, target):
        decode.fault = lambda number: "hang_streaming"
        flags = ("--requests", 5, "--concurrency", 2, "--stall-timeout", 1)
        result = run_json("loadtest", *target, *SMALL, *flags, exit_code=1)
    diagnosis = result["steps"][0]["diagnosis"]
    assert (diagnosis["side"], diagnosis["requests"]["streaming"]) == ("decode", 2)


@pytest.mark.slow
def test_a_dead_side_is_named_when_requests_fail_instead_of_stalling(monkeypatch):
    monkeypatch.setattr(probe, "PROBE_SECONDS", 1.0)
    with pair(fault={0: "freeze_process"}.get) as (_, decode, target):
        decode.fault = lambda number: "http_error"
        result = run_json("loadtest", *target, *SMALL, "--requests", 2, exit_code=1)
    step = result["steps"][0]
    assert (step["ending"], step["diagnosis"]["side"]) == ("completed", "prefill")


@pytest.mark.slow
def test_a_gap_between_arrivals_is_not_a_stall(tmp_path):
    record = '{"timestamp": %d, "input_length": 4, "output_length": 2}\n'
    (tmp_path / "t.jsonl").write_text(record % 0 + record % 1400)
    with MockServer() as server:
        result = run_json("loadtest", server.url, "--trace", "t.jsonl", "--stall-timeout", 1)
    assert counts(result) == {"planned": 2, "done": 2}


def test_a_trace_in_azures_csv_is_replayed_at_its_pace(tmp_path):
    (tmp_path / "t.csv").write_bytes(
        b"TIMESTAMP,ContextTokens,GeneratedTokens\r\n"
        b"2023-11-16 23:59:59.9000000,40,2\r\n"
        b"2023-11-17 00:00:00.1500000,7,3\r\n"
    )
    with MockServer() as server:
        run_json("loadtest", server.url, "--trace", "t.csv", "--warmup", 0, "--output", "r.jsonl")
    sent = [(len(b["input_ids"]), b["sampling_params"]["max_new_tokens"]) for b in server.bodies]
    assert sent == [(40, 2), (7, 3)]
    last = max(read_run(tmp_path / "r.jsonl").steps[0].requests, key=lambda request: request.index)
    assert last.due == pytest.approx(0.25, abs=1e-5) and last.sent > 0.24


@pytest.mark.parametrize(
    ("how", "status", "rest"),
    [(signal.SIGINT, 130, {"failed": 1, "unsent": 5}), (signal.SIGKILL, -9, {"unrecorded": 6})],
)
def test_stopping_the_program_loses_no_result(tmp_path, how, status, rest):
    with MockServer(fault={4: "hang"}.get) as server:
        flags = ("--requests", 10, "--concurrency", 1, "--output", tmp_path / "r.jsonl")
        command = [*PROGRAM, "loadtest", server.url, *map(str, SMALL + flags)]
        with subprocess.Popen(command, cwd=REPOSITORY, stdout=subprocess.DEVNULL) as process:
            deadline = time.monotonic() + 120
            while len(server.bodies) < 5 and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.02)
            process.send_signal(how)
    assert process.returncode == status
    assert counts(run_json("report", "r.jsonl")["runs"][0]) == {"planned": 10, "done": 4, **rest}


def test_concurrency_is_reached_and_not_exceeded():
    with MockServer() as server:
        server.hold_until_in_flight = 7
        run_json("loadtest", server.url, *SMALL, "--requests", 30, "--concurrency", 7)
    assert server.most_in_flight == 7


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda path: path.stem)
def test_ready_scenarios_run(scenario):
    with MockServer() as server:
        flags = ("--scenario", scenario, "--requests", 1, "--warmup", 0, "--flush-cache")
        quick = ("--think-time", 0, "--output-len", 4) if scenario.stem == "chat" else ()
        result = run_json("loadtest", server.url, *flags, *quick)
    steps, turns = len(result["steps"]), result["scenario"]["turns"]
    assert result["counts"]["done"] == len(server.bodies) == steps * turns
    assert server.flushes == steps


def test_mistakes_are_refused_before_any_load(tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a"}\n{"prompt"\n')
    (tmp_path / "good.txt").write_text("a\n")
    with pair() as (prefill, decode, target), socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        for flags, message in [
            ((*target, "--prompts", "bad.jsonl"), r"bad\.jsonl:2"),
            ((*target, "--output", "good.txt"), "exists"),
            ((*target, "--html", "absent/r.html"), "does not exist"),
            ((*target, "--prompts", "good.txt", "--output", "good.txt", "--overwrite"), "twice"),
            (("--prefill", decode.url, "--decode", prefill.url), "is not a prefill server"),
            ((f"127.0.0.1:{not_listening.getsockname()[1]}",), "Connection refused"),
        ]:
            with pytest.raises(DisaggError, match=message):
                run("loadtest", *flags)
    assert prefill.bodies == decode.bodies == []
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.jsonl", "good.txt"]


def test_a_failed_warm_up_stops_the_run():
    with MockServer(fault={0: "abort"}.get) as server, pytest.raises(DisaggError, match="warm-up"):
        run("loadtest", server.url)
    assert len(server.bodies) == 1


def test_a_cache_that_cannot_be_flushed_leaves_the_load_unsent():
    with MockServer(refuses_flush=True) as server:
        result = run_json("loadtest", server.url, *SMALL, "--flush-cache", exit_code=1)
    assert counts(result) == {"planned": 200, "unsent": 200}


@pytest.mark.parametrize(
    ("stages", "named", "flushes"),
    [(2, True, (0, 1, 0)), (2, False, (0, 1, 0)), (1, True, (0, 1, 1)), (1, False, (1, 0, 0))],
)
def test_a_flush_never_reaches_a_built_in_pipelined_decode(stages, named, flushes):
    with pair(pp_size=2) as (prefill, decode, sides), MockServer("router") as router:
        decode.info |= {"pp_size": stages, "disaggregation_decode_enable_radix_cache": True}
        decode.info["disaggregation_transfer_backend"] = "mooncake"
        router.workers = [prefill, decode]
        flags = (*SMALL, "--requests", 1, "--flush-cache")
        result = run("loadtest", router.url, *(sides if named else ()), *flags)
    assert (result.exit_code, router.flushes, prefill.flushes, decode.flushes) == (0, *flushes)
    assert ("It keeps its prefix cache" in result.stderr) == (stages > 1)


def test_a_flush_reaches_a_pipelined_decode_of_ours():
    with pair(pp_size=2) as (prefill, decode, sides), MockServer("router") as router:
        run("loadtest", router.url, *sides, *SMALL, "--requests", 1, "--flush-cache")
    assert (prefill.flushes, decode.flushes) == (1, 1)


@pytest.mark.parametrize(
    ("mode", "workers"),
    [
        ("router", None),
        ("router", []),
        ("router", [SimpleNamespace(url="grpc://127.0.0.1:1", mode="decode")]),
        ("prefill", None),  # It passes one server's description on as its own.
    ],
)
def test_a_gateway_that_hides_its_servers_is_not_flushed(tmp_path, mode, workers):
    with MockServer(mode) as gateway:
        gateway.workers = workers
        with pytest.raises(DisaggError, match=r"cannot tell whether.*--prefill and --decode"):
            run("loadtest", gateway.url, "--flush-cache")
    assert (gateway.flushes, gateway.bodies, list(tmp_path.iterdir())) == (0, [], [])


def test_only_a_run_that_reaches_its_end_replaces_older_results(tmp_path):
    flags = (*SMALL, "--requests", 2, "--output", "r.jsonl", "--overwrite")
    with MockServer() as server:
        run_json("loadtest", server.url, *flags)
        older = {path: path.read_bytes() for path in tmp_path.iterdir()}
        server.fault = lambda number: "hang"
        stalled = run_json("loadtest", server.url, *flags, "--stall-timeout", 0.1, exit_code=1)
        assert {path: path.read_bytes() for path in older} == older
        server.fault = lambda number: None
        run_json("loadtest", server.url, *flags)
    assert all(path.read_bytes() != content for path, content in older.items())
    assert counts(run_json("report", stalled["results"])["runs"][0])["timed_out"] == 2
    assert "stalled" in Path(stalled["html"]).read_text(encoding="utf-8")


def test_a_request_that_a_routers_retry_repeats_is_not_failed_by_its_rid():
    with MockServer("router") as router:
        router.held_rids = lambda rid: len(router.bodies) == 0
        result = run_json("loadtest", router.url, *SMALL, "--requests", 2, "--concurrency", 1)
    retried, other = sorted(result["steps"][0]["slowest"], key=lambda slow: slow["index"])
    assert (retried["rid"], other["rid"]) == ("0" * 32, router.bodies[1]["rid"])
    assert "decode's own" in retried["notes"][1] and "both servers" in other["notes"][1]


def test_a_request_without_a_token_is_the_slowest_and_has_its_ids():
    with pair(fault={1: "hang"}.get) as (prefill, _, target):
        flags = ("--requests", 7, "--concurrency", 1, "--request-timeout", 1, "--output", "r.jsonl")
        slowest = run_json("loadtest", *target, *SMALL, *flags, exit_code=1)["steps"][0]["slowest"]
    hung = prefill.bodies[1]
    assert (len(slowest), slowest[0]["status"], slowest[0]["ttft_ms"]) == (5, "timed_out", None)
    shown = run("report", "r.jsonl").stdout
    assert re.search(rf"1 +– +{hung['rid']} +{hung['bootstrap_room']}", shown)
    assert re.search(r"(?s)Request +1 \(timed out\).*TTFT +> [\d,]+ .*Queue +– ", shown)
    assert "--enable-metrics" in shown


def test_a_plain_server_without_metrics_is_not_taken_for_a_router():
    with MockServer() as server:
        (step,) = run_json("loadtest", server.url, *SMALL, "--requests", 1)["steps"]
    no_metrics, no_room = step["slowest"][0]["notes"]
    assert "--enable-metrics" in no_metrics and "one server did all the work" in no_room


def piece(finish_reason=None, **delta):
    return {"id": "a", "choices": [{"delta": delta, "finish_reason": finish_reason}]}


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ({"error": {"message": "transfer failed"}}, "server error: transfer failed"),
        (piece("abort"), "aborted: no reason given"),
        (piece(content="b"), "the reply ended before the request finished"),
        ("<p>", "not an OpenAI reply"),
        ({"usage": {"completion_tokens": 10**400}}, "not an OpenAI reply"),
    ],
)
def test_a_chat_stream_that_goes_wrong_fails_its_request(tmp_path, last, cause):
    (tmp_path / "chat.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    with MockServer() as server:
        server.chat_events = [piece(role="assistant"), piece(content="a"), last]
        flags = ("--prompts", "chat.jsonl", "--warmup", 0)
        result = run_json("loadtest", server.url, *flags, exit_code=1)
    (found,) = result["steps"][0]["causes"]
    assert found.startswith(cause)
