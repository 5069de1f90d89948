"""`verify` and `loadtest` against real servers, and SGLang's own benchmark against ours."""

import json
import re
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from sgl_disagg_ext.tools.launch.commands import router_flags
from tests.waiting import wait_for
from tests.workload.commands import REPOSITORY, public_data, run, run_json


def sides(pair):
    return ["--prefill", pair.prefill.url, "--decode", pair.decode.url]


USER = {"role": "user", "content": "Hi"}
CHAT = [USER, {"role": "assistant", "content": "Hello"}, {"role": "user", "content": "And you?"}]
ALPACA_TEXT = "Translate this to French.\n\nGood morning"
RECORDS = [
    {"messages": [*CHAT, {"role": "assistant", "content": "This answer is never sent."}]},
    {"url": "/v1/chat/completions", "body": {"model": "m", "messages": [USER], "max_tokens": 3}},
    {"url": "/v1/completions", "body": {"prompt": "Once upon a time", "max_tokens": 5}},
    {"instruction": "Translate this to French.", "input": "Good morning"},
]
OUTPUT_TOKENS = [4, 3, 5, 4]


@pytest.fixture(scope="module")
def served(module_cluster, models, tmp_path_factory):
    """A pair that takes text, its router, and a prompt file with each kind of record."""
    model = models("llama", tokenizer=True)
    pair = module_cluster.pair(model, flags=["--enable-request-time-stats-logging"])
    router = module_cluster.router([pair.prefill], [pair.decode])
    prompts = tmp_path_factory.mktemp("prompts") / "mixed.jsonl"
    prompts.write_text("\n".join(map(json.dumps, RECORDS)))
    targets = {"pair": sides(pair), "router": [router.url]}
    return SimpleNamespace(model=model, pair=pair, targets=targets, prompts=prompts)


@pytest.fixture(scope="module")
def older_router(module_cluster, served):
    launcher = ("-m", "sglang_router.launch_router")
    return module_cluster.router([served.pair.prefill], [served.pair.decode], launcher=launcher)


@pytest.fixture(
    params=[
        "router",
        *(pytest.param(n, marks=pytest.mark.matrix) for n in ("pair", "older_router")),
    ]
)
def any_target(request, served):
    return served.targets.get(request.param) or [request.getfixturevalue(request.param).url]


def logged_request(server, rid):
    """The room, and the milliseconds in the queue, from SGLang's own line about a request."""
    line = rf"rid={rid}, bootstrap_room=(\d+),.* queue_duration=([\d.]+)ms"
    wait_for(lambda: re.search(line, server.log()))
    room, queue = re.search(line, server.log()).groups()
    return room, float(queue)


def logged_by_prefill(pair, rid):
    """Prefill's rid and cached tokens, found as the report says: through decode's line."""
    room, _ = logged_request(pair.decode, rid)
    line = rf"rid=(\w+), bootstrap_room={room}, .*cached_input_len=(\d+),"
    wait_for(lambda: re.search(line, pair.prefill.log()))
    own_rid, cached = re.search(line, pair.prefill.log()).groups()
    return own_rid, int(cached)


def recorded_requests(path):
    return [line for line in map(json.loads, path.read_text().splitlines()) if "rid" in line]


@pytest.mark.parametrize(
    "load",
    [("--requests", 48, "--output-len", 4), pytest.param((), marks=pytest.mark.matrix)],
    ids=["short", "default"],
)
def test_two_runs_in_a_row_get_no_verdict_and_equal_cached_shares(served, tmp_path, load):
    first, second = tmp_path / "first.jsonl", tmp_path / "second.jsonl"
    command = ["loadtest", *served.targets["router"], *load]

    run_json(*command, "--output", first)
    shown = run(*command, "--output", second, "--baseline", first)

    assert shown.exit_code == 0
    for text in (shown.stdout, second.with_suffix(".html").read_text()):
        assert "within the noise" in text
        assert not re.search(r"% (better|worse)", text), shown.stdout
    runs = run_json("report", first, second)["runs"]
    assert [summary["steps"][0]["cached_tokens"] for summary in runs] == [0, 0]


def test_a_sweep_over_a_repeating_prompt_file_stays_cold(served, any_target, tmp_path):
    story = "Once upon a time, in a land that lay far beyond the sea, there was a king. " * 4
    records = [
        {"prompt": f"A. {story}"},
        {"messages": [{"role": "user", "content": f"B. {story}"}]},
        {"url": "/v1/completions", "body": {"prompt": f"C. {story}"}},
    ]
    (tmp_path / "p.jsonl").write_text("\n".join(map(json.dumps, records)))
    load = ["--prompts", tmp_path / "p.jsonl", "--requests", 6, "--output-len", 2]
    load += ["--concurrency", "1,2", "--output", tmp_path / "run.jsonl", "--overwrite"]

    def cached_shares(*flags):
        run_json("loadtest", *any_target, *load, *flags)
        requests = recorded_requests(tmp_path / "run.jsonl")
        return [logged_by_prefill(served.pair, r["rid"])[1] / r["prompt_tokens"] for r in requests]

    warm, cold = cached_shares("--warm-cache"), cached_shares()

    assert len(cold) == 12
    # A chat that gets a mark in place of a salt still shares the opening of its template.
    assert max(cold) < 0.25 and cold.count(0) >= 8
    assert min(warm[3:]) > 0.5


@pytest.mark.parametrize("target", ["pair", "router"])
def test_each_kind_of_record_reaches_the_servers_as_it_was_meant(served, tmp_path, target):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(served.model.path)
    chats = [
        tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        for chat in (CHAT, [USER])
    ]
    lengths = [len(tokenizer.encode(text)) for text in (*chats, "Once upon a time", ALPACA_TEXT)]
    load = ["--prompts", served.prompts, "--output-len", 4, "--output", tmp_path / "run.jsonl"]

    result = run_json("loadtest", *served.targets[target], *load)

    lines = map(json.loads, (tmp_path / "run.jsonl").read_text().splitlines()[1:-1])
    requests = sorted(lines, key=lambda request: request["index"])
    assert [request["prompt_tokens"] for request in requests] == lengths
    assert [request["output_tokens"] for request in requests] == OUTPUT_TOKENS
    endpoints = [request.get("endpoint") for request in requests]
    assert endpoints == [*["/v1/chat/completions"] * 2, "/v1/completions", None]
    assert all(logged_request(served.pair.decode, request["rid"]) for request in requests)
    assert result["steps"][0]["unreported"] == ["retractions", "cached_tokens"]
    slowest = result["steps"][0]["slowest"]
    timed = {slow["index"] for slow in slowest if slow["phases_ms"]["transfer"] is not None}
    assert timed == ({0, 1, 3} if target == "pair" else set())
    assert all(slow["notes"] for slow in slowest if slow["index"] not in timed)


def test_the_slowest_requests_agree_with_both_servers_logs(served, tmp_path):
    load = ["--requests", 12, "--concurrency", 6, "--input-len", 200, "--output-len", 3]
    load += ["--output", tmp_path / "run.jsonl"]

    (step,) = run_json("loadtest", *served.targets["pair"], *load)["steps"]

    assert step["slowest"][0]["ttft_ms"] == step["ttft_ms"]["max"]
    shown = run("report", tmp_path / "run.jsonl").stdout, (tmp_path / "run.html").read_text()
    for slow in step["slowest"]:
        phases = slow["phases_ms"]
        prefill_room, prefill_queue = logged_request(served.pair.prefill, slow["rid"])
        decode_room, decode_queue = logged_request(served.pair.decode, slow["rid"])
        assert slow["room"] == prefill_room == decode_room
        assert phases["queue"] > prefill_queue
        assert phases["decode_queue"] == pytest.approx(decode_queue, abs=0.1)
        parts = [phases[name] for name in ("queue", "prefill", "transfer", "first_step")]
        assert min(parts) > 0 and sum(parts) < slow["ttft_ms"]
        assert all(slow["rid"] in text and slow["room"] in text for text in shown)


def test_the_rid_in_a_report_is_in_both_servers_logs(served, any_target, tmp_path):
    load = ["--requests", 6, "--input-len", 32, "--output-len", 3, "--output", tmp_path / "r.jsonl"]

    (step,) = run_json("loadtest", *any_target, *load)["steps"]

    shown = run("report", tmp_path / "r.jsonl").stdout
    assert len(step["slowest"]) == 5
    for slow in step["slowest"]:
        assert slow["rid"] in shown
        assert logged_by_prefill(served.pair, slow["rid"])[0] == slow["rid"]


def test_behind_a_router_the_report_says_what_it_cannot_split(served, tmp_path):
    load = ["--requests", 2, "--input-len", 32, "--output-len", 3, "--output", tmp_path / "r.jsonl"]

    (step,) = run_json("loadtest", *served.targets["router"], *load)["steps"]

    for slow in step["slowest"]:
        assert (slow["room"], slow["phases_ms"]["transfer"]) == (None, None)
        assert 0 < slow["phases_ms"]["wait_for_kv"] < slow["ttft_ms"]
    assert "not reported one by one" in run("report", tmp_path / "r.jsonl").stdout


@pytest.mark.matrix
def test_verify_compares_chats_and_completions(served, cluster, models, tmp_path):
    plain = cluster.start(served.model)
    other = cluster.start(models("llama", tokenizer=True, seed=1))
    saved = tmp_path / "saved.jsonl"
    options = ["--prompts", served.prompts, "--max-new-tokens", 4, "--ignore-eos"]
    run_json("verify", "--reference", plain.wait().url, *options, "--save", saved)

    for target in served.targets.values():
        result = run_json("verify", *target, "--reference", saved, *options)
        assert (result["counts"]["match"], result["tokens_compared"]) == (4, sum(OUTPUT_TOKENS))
    flagged = run("verify", other.wait().url, "--reference", saved)
    assert "FAIL: 4 corrupt" in flagged.stdout
    assert "user: And you?" in flagged.stdout


@pytest.mark.matrix
def test_flush_cache_empties_a_pipelined_pair(cluster, models, tmp_path):
    pair = cluster.pair(models("llama"), flags=["--pp-size", 2])
    router = cluster.router([pair.prefill], [pair.decode])
    load = ["--requests", 4, "--input-len", 64, "--output-len", 3, "--stall-timeout", 30]
    load += ["--warm-cache", "--output", tmp_path / "run.jsonl", "--overwrite"]

    def cached_tokens(*arguments):
        return run_json("loadtest", *arguments, *load)["steps"][0]["cached_tokens"]

    assert cached_tokens(*sides(pair)) == 0
    assert cached_tokens(*sides(pair), "--flush-cache") == 0
    assert cached_tokens(router.url, "--flush-cache") == 0
    assert cached_tokens(router.url) > 0
    assert "flush_cache" in pair.decode.log()


@pytest.mark.matrix
def test_verify_flags_the_built_in_backend_on_nemotron_h_and_passes_ours(cluster, models):
    model = models("nemotron_h", n_groups=2)
    plain = cluster.start(model)
    ours, built_in = (
        cluster.pair(model, 1, 2, backend=b) for b in ("mooncake_ext", "mooncake_tcp")
    )
    options = ["--reference", plain.wait().url, "--limit", 8, "--input-len", 64]
    options += ["--max-new-tokens", 8, "--ignore-eos"]

    passed = run_json("verify", *sides(ours), *options)
    flagged = run_json("verify", *sides(built_in), *options, exit_code=1)

    assert passed["counts"]["match"] == 8
    assert flagged["counts"]["corrupt"] == 8
    assert flagged["first_divergence"]["divergence"]["position"] > 0


@pytest.mark.matrix
@pytest.mark.parametrize("frozen", ["server", "scheduler"])
def test_a_load_test_ends_by_itself_and_names_a_frozen_prefill(cluster, models, tmp_path, frozen):
    pair = cluster.pair(models("llama"), 1, 2)
    router = cluster.router([pair.prefill], [pair.decode])

    def freeze_part_way():
        # Each of the two ranks counts the 48 transfers of the warm-up.
        wait_for(
            lambda: pair.decode.metrics().total("sgl_disagg_transfer_seconds_count") > 140, 120
        )
        pair.prefill.freeze() if frozen == "server" else pair.prefill.schedulers()[0].suspend()

    threading.Thread(target=freeze_part_way).start()
    load = ["--requests", 2000, "--concurrency", 8, "--input-len", 32, "--output-len", 4]
    load += ["--stall-timeout", 15, "--output", tmp_path / "run.jsonl"]
    result = run_json("loadtest", router.url, *sides(pair), *load, exit_code=1)

    counts = result["counts"]
    assert result["steps"][0]["diagnosis"]["side"] == "prefill"
    assert 0 < counts["done"] < 2000
    # The router drops a server that answers no health check, and then refuses the rest at once.
    assert counts["failed" if frozen == "server" else "unsent"] > 0
    assert sum(counts[kind] for kind in ("done", "failed", "timed_out", "unsent")) == 2000


@pytest.mark.matrix
def test_all_of_gsm8k_under_retraction_equals_a_plain_server(cluster, models):
    questions = public_data("gsm8k-test.jsonl")
    model = models("qwen3_5", tokenizer=True)
    tight = ["--max-total-tokens", 3072, "--num-reserved-decode-tokens", 1]
    plain = cluster.start(model)
    pair = cluster.pair(model, 2, 1, decode={"flags": tight})
    router = cluster.router([pair.prefill], [pair.decode])
    options = ["--prompts", questions, "--concurrency", 256, "--max-new-tokens", 12, "--ignore-eos"]

    result = run_json("verify", router.url, "--reference", plain.wait().url, *options)

    assert sum(result["counts"][kind] for kind in ("match", "noise", "untested")) == 1319
    assert result["retractions"] > 0


@pytest.mark.matrix
def test_a_trace_replays_on_both_backends(cluster, models, tmp_path):
    trace, model = public_data("mooncake-conversation-trace.jsonl"), models("llama")
    load = ["--scenario", REPOSITORY / "bench/scenarios/trace-replay.toml", "--trace", trace]
    load += ["--requests", 100, "--input-scale", 0.01, "--output-scale", 0.02, "--time-scale", 1]
    results = [tmp_path / f"{backend}.jsonl" for backend in ("mooncake_ext", "mooncake_tcp")]
    # With Mooncake's defaults, the built-in backend overflows its queue when it slices heads.
    queues = {
        f"MC_TCP_MAX_{name}_PER_PEER": 65535 for name in ("QUEUED_TRANSFERS", "PENDING_ADMISSIONS")
    }

    for output in results:
        pair = cluster.pair(model, 1, 2, backend=output.stem, env=queues)
        router = cluster.router([pair.prefill], [pair.decode], settings=router_flags(output.stem))
        result = run_json("loadtest", router.url, *sides(pair), *load, "--output", output)
        assert result["counts"]["done"] == 100

    run_json("report", *results, "--html", tmp_path / "both.html")
    page = (tmp_path / "both.html").read_text()
    assert all(output.stem in page for output in results)


@pytest.mark.matrix
def test_sglangs_own_benchmark_runs_against_our_pair(cluster, models, tmp_path):
    model = models("qwen3_5", tokenizer=True)
    pair = cluster.pair(model, 1, 2)
    router = cluster.router([pair.prefill], [pair.decode])
    command = [sys.executable, "-m", "sglang.benchmark.server_traffic", "--base-url", router.url]
    command += ["--backend", "sglang", "--model", model.path, "--dataset-name", "random-ids"]
    command += ["--num-prompts", 20, "--random-input-len", 64, "--random-output-len", 8]

    subprocess.run(
        [*map(str, command), "--output-file", tmp_path / "result.jsonl"],
        env=pair.decode.environment,
        check=True,
    )

    assert json.loads((tmp_path / "result.jsonl").read_text())["completed"] == 20
