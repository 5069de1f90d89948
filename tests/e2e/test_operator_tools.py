"""`verify` and `loadtest` against real servers, and SGLang's own benchmark against ours."""

import json
import subprocess
import sys
import threading

import pytest

from tests.waiting import wait_for
from tests.workload.commands import REPOSITORY, public_data, run_json


def sides(pair):
    return ["--prefill", pair.prefill.url, "--decode", pair.decode.url]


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
        wait_for(lambda: pair.decode.metrics().total("sgl_disagg_transfer_seconds_count") > 40, 120)
        pair.prefill.freeze() if frozen == "server" else pair.prefill.schedulers()[0].suspend()

    threading.Thread(target=freeze_part_way).start()
    load = ["--requests", 2000, "--concurrency", 8, "--input-len", 32, "--output-len", 4]
    load += ["--stall-timeout", 15, "--output", tmp_path / "run.jsonl"]
    result = run_json("loadtest", router.url, *sides(pair), *load, exit_code=1)

    counts = result["counts"]
    assert result["steps"][0]["diagnosis"]["side"] == "prefill"
    assert counts["done"] > 0
    assert counts["unsent"] > 0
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

    assert result["counts"]["match"] + result["counts"]["noise"] == 1319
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
        router = cluster.router([pair.prefill], [pair.decode])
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
