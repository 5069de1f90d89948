"""What the servers find in their prefix caches, whatever is sent and whatever it goes through."""

import contextlib
import hashlib
import json
import os

import pytest

from sgl_disagg_ext.tools.launch import commands
from sgl_disagg_ext.tools.launch.ports import free_port
from sgl_disagg_ext.tools.launch.service import Service, wait_until_ready
from tests.waiting import wait_for
from tests.workload.commands import run, run_json
from tests.workload.mock_sglang import MockServer

STORY = "Once upon a time there was a king. " * 3
TOOL = {"type": "function", "function": {"name": "f", "description": STORY}}
# The second record of each pair shares the story with the first, and nothing more.
FILES = {
    "text": [{"prompt": STORY + end} for end in ("a?", "b?")],
    "completion": [{"body": {"prompt": STORY + end}} for end in ("a?", "b?")],
    "chat": [{"messages": [{"role": "user", "content": STORY + end}]} for end in ("a?", "b?")],
    "parts": [
        {"messages": [{"role": "user", "content": [{"type": "text", "text": STORY + end}]}]}
        for end in ("a?", "b?")
    ],
    "tools": [
        {"messages": [{"role": "user", "content": end}], "tools": [TOOL]} for end in ("a?", "b?")
    ],
}
LABELS = ("rid", "cache_salt", "extra_key")
ROUTERS = {"smg": commands.LAUNCH_ROUTER, "sglang_router": ("-m", "sglang_router.launch_router")}
TWO_STEPS = ("--concurrency", "1,1", "--overwrite", "--output", "r.jsonl")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@contextlib.contextmanager
def running(name, prefill, decode, folder):
    pytest.importorskip(name)
    port = free_port()
    command = commands.router_command(port, [(prefill.url, 8765)], [decode.url])
    command[1 : 1 + len(commands.LAUNCH_ROUTER)] = ROUTERS[name]
    url, log = commands.loopback_url(port), folder / "router.log"
    # A router that looks for the mock model's tokenizer must not leave this host.
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_ENDPOINT": prefill.url}
    if name == "smg":
        command.append("--disable-tokenizer-autoload")
    router = Service(name, command, url, log, environment, health_path="/readiness")
    router.start()
    try:
        wait_until_ready([router], 120)
        yield router
    finally:
        router.stop()


@pytest.fixture(
    scope="module", params=["pair", *(pytest.param(n, marks=pytest.mark.matrix) for n in ROUTERS)]
)
def deployment(request, tmp_path_factory):
    """Mock servers, behind a real router or none."""
    with MockServer("prefill") as prefill, MockServer("decode", peer=prefill) as decode:
        if request.param == "pair":
            yield prefill, decode, ("--prefill", prefill.url, "--decode", decode.url), None
            return
        with running(request.param, prefill, decode, tmp_path_factory.mktemp("router")) as router:
            yield prefill, decode, (router.url,), router


def write(records):
    with open("in.jsonl", "w") as file:
        file.writelines(json.dumps(record) + "\n" for record in records)
    return "in.jsonl"


def found_in_two_runs(server, *arguments):
    """For each measured request of two sweeps in a row, what the server had cached."""
    server.cache, found = {}, []
    for _ in range(2):
        sent = run_json("loadtest", *arguments, *TWO_STEPS)["counts"]["done"]
        found += server.cached[-sent:]
    return found


def test_made_up_prompts_and_warm_ups_find_nothing_and_stay_the_same(deployment):
    _, decode, target, _ = deployment
    load = ("--requests", 4, "--input-len", 20, "--output-len", 1, "--vocab-size", 2)
    found_in_two_runs(decode, *target, *load)
    # Each run has a short request, four copies and two steps of four.
    assert decode.cached[-26:] == [0] * 26
    sent = [body["input_ids"] for body in decode.bodies[-26:]]
    assert sent[:13] == sent[13:]


@pytest.mark.parametrize("cache", [(), ("--warm-cache",)], ids=["cold", "warm"])
def test_the_warm_up_copies_the_busiest_step_and_leaves_it_nothing_to_hit(cache):
    load = ("--requests", 50, "--input-len", 20, "--output-len", 2, "--vocab-size", 2**20)
    with MockServer() as server:
        server.cache = {}
        run_json("loadtest", server.url, *load, "--concurrency", "1,2", *cache)
    sent = [tuple(body["input_ids"]) for body in server.bodies]
    copies, busiest = set(sent[1:-100]), set(sent[-50:])
    assert len(copies) == 47 and copies < busiest
    assert server.cached == [0] * 148


def test_a_copy_that_fails_in_the_warm_up_does_not_stop_the_load():
    with MockServer(fault={1: "abort"}.get) as server:
        assert run_json("loadtest", server.url, "--requests", 2)["counts"]["done"] == 2
    assert len(server.bodies) == 5


def test_a_shared_prefix_and_a_trace_keep_their_own_sharing(deployment):
    _, decode, target, _ = deployment
    load = ("--requests", 3, "--input-len", 20, "--shared-prefix", 12, "--output-len", 1)
    assert found_in_two_runs(decode, *target, *load, "--vocab-size", 2**20) == [0, 12, 12] * 4
    entry = {"timestamp": 0, "input_length": 24, "output_length": 1}
    trace = write(entry | {"hash_ids": ids} for ids in ([1, 2, 3], [1, 2, 4], [5, 6, 7], [1, 8, 9]))
    load = ("--trace", trace, "--block-tokens", 8, "--time-unit", "s", "--vocab-size", 2**20)
    assert found_in_two_runs(decode, *target, *load) == [0, 16, 0, 8] * 4


@pytest.mark.parametrize("kind", ["text", "completion", "chat"])
def test_each_pass_over_a_file_starts_cold_and_keeps_its_sharing(deployment, kind):
    _, decode, target, router = deployment
    load = ("--prompts", write(FILES[kind]), "--requests", 4, "--output-len", 1)
    found = found_in_two_runs(decode, *target, *load)
    marked = kind == "chat" and router is not None and router.name == "sglang_router"
    assert max(found[::2]) <= (7 if marked else 0)
    assert found[1::2] == [len(STORY) + 9 * marked] * 8
    assert ("eight digits" in run("report", "r.jsonl").stdout) == marked


def test_a_slow_requests_rid_reaches_both_servers_and_the_routers_log(deployment):
    prefill, decode, target, router = deployment
    (step,) = run_json("loadtest", *target, "--requests", 3, "--output-len", 1)["steps"]
    rids = {slow["rid"] for slow in step["slowest"]}
    assert len(rids) == 3
    assert all(rids <= {body.get("rid") for body in side.bodies} for side in (prefill, decode))
    if router:
        wait_for(lambda: all(rid in router.log() for rid in rids))


@pytest.mark.parametrize("how", ["drops", "refuses"])
@pytest.mark.parametrize("kind", ["completion", "parts", "tools"])
def test_a_mark_stands_in_where_a_gateway_takes_no_salt(kind, how):
    with MockServer("router") as gateway:
        setattr(gateway, how, LABELS)
        load = ("--prompts", write(FILES[kind]), "--requests", 4, "--warmup", 0)
        gateway.cache = {}
        (step, _) = run_json("loadtest", gateway.url, *load, *TWO_STEPS)["steps"]
    found = gateway.cached[-8:]
    assert max(found[::2]) < 8 < len(STORY) < min(found[1::2])
    assert {slow["rid"] for slow in step["slowest"]} == {"0" * 32}


def test_the_cached_share_of_a_second_run_is_the_firsts_unless_it_asks_for_a_warm_cache():
    def cached_tokens(name, *flags):
        load = ("--requests", 4, "--output-len", 1, "--warmup", 0, "--output", name)
        return run_json("loadtest", server.url, *load, *flags)["steps"][0]["cached_tokens"]

    with MockServer() as server:
        server.cache = {}
        cached_tokens("filling.jsonl", "--warm-cache")
        assert (cached_tokens("a.jsonl"), cached_tokens("b.jsonl")) == (0, 0)
        assert cached_tokens("warm.jsonl", "--warm-cache") == 4 * 511
    assert "differ (0.0% and 99.8%)" in run("report", "b.jsonl", "warm.jsonl").stdout


def test_a_chat_keeps_its_labels_where_the_replys_id_is_a_hash_as_kimi_k3s_is():
    with MockServer("router") as gateway:
        gateway.openai_id = lambda rid: "chatcmpl-0" + hashlib.sha256(rid.encode()).hexdigest()[:16]
        (step,) = run_json("loadtest", gateway.url, "--prompts", write(FILES["chat"][:1]))["steps"]
    assert gateway.bodies[-1]["messages"] == FILES["chat"][0]["messages"]
    assert step["slowest"][0]["rid"] == gateway.bodies[-1]["rid"]


def test_records_with_their_own_salts_stay_apart():
    records = [{"body": {"prompt": STORY, "cache_salt": salt}} for salt in "aba"]
    with MockServer() as server:
        found = found_in_two_runs(server, server.url, "--prompts", write(records))
    assert found == [0, 0, len(STORY) - 1] * 4


def test_a_scenario_that_asks_for_a_warm_cache_gets_one(tmp_path):
    (tmp_path / "s.toml").write_text(f'prompts = "{write(FILES["text"][:1])}"\nwarm_cache = true')
    with MockServer() as server:
        found = found_in_two_runs(server, server.url, "--scenario", "s.toml", "--output-len", 1)
    assert found == [0, *[len(STORY) + 1] * 3]
    assert "did not start cold" in run("report", "r.jsonl").stdout
