"""`plan`'s figures against a real pair that is started with its flags."""

import json
import re

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.tools.planning.architectures import read_model
from sgl_disagg_ext.tools.planning.layouts import make_layout
from sgl_disagg_ext.tools.planning.source import find_model
from sgl_disagg_ext.tools.planning.storage import Storage
from tests.e2e.harness import assert_matches_transformers, chats, drafts
from tests.e2e.test_doctor import doctor
from tests.waiting import wait_for

PROMPT_TOKENS = 150
# Pools of some tens of MiB: small, yet many times the rounding of SGLang's report.
SMALL = ["--gpu-memory", 0.08, "--staging-mb", 16, "--dtype", "float32"]
FEW = ["--max-running-requests", 4]


def case(family, prefill_tp, decode_tp, *wishes, matrix=False):
    marks = [pytest.mark.matrix] if matrix else []
    return pytest.param(family, prefill_tp, decode_tp, wishes, id=family, marks=marks)


def run_plan(*arguments):
    words = ["plan", "--json", *map(str, arguments)]
    return json.loads(CliRunner().invoke(app, words, catch_exceptions=False).stdout)


def launch_options(side):
    return {"flags": side["launch"]["sizing_flags"], "env": side["launch"]["environment"]}


def shapes(layout):
    return {
        (stream.name, stream.row_tokens, part.name): (
            part.layers,
            part.dtype,
            part.sections,
            part.repeat,
        )
        for stream in layout.streams
        for part in stream.parts
    }


def assert_allocated(server, pools):
    usage = server.get("/server_info").json()["internal_states"][0]["memory_usage"]
    assert usage["token_capacity"] == pools["kv_tokens"]
    assert (usage["token_capacity_swa"] or 0) == pools["window_tokens"]
    planned_gib = (pools["kv_bytes"] + pools["window_bytes"]) / 2**30
    assert usage["kvcache"] == pytest.approx(planned_gib, abs=0.001)
    slots = re.findall(r"Mamba Cache is allocated. max_mamba_cache_size: (\d+)", server.log())
    assert set(map(int, slots or [0])) == {pools["mamba_slots"]}


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "wishes"),
    [
        case("llama", 2, 1, "--page-size", 16),
        case("qwen3_5", 1, 2, *FEW, "--max-mamba-cache-size", 10, matrix=True),
        case("gemma3", 1, 2, *FEW, "--page-size", 8, matrix=True),
        case("nemotron_h", 2, 1, matrix=True),
        case("kimi_linear", 1, 2, *FEW, matrix=True),
        case("deepseek_v3", 2, 2, matrix=True),
    ],
)
def test_pools_and_bytes_equal_a_real_pairs(cluster, models, family, prefill_tp, decode_tp, wishes):
    model = models(family)
    sizes = ["--prefill-tp", prefill_tp, "--decode-tp", decode_tp, "--input-len", PROMPT_TOKENS]
    plan = run_plan(model.path, *sizes, *SMALL, *wishes)
    sides = {role: launch_options(plan[role]) for role in ("prefill", "decode")}
    pair = cluster.pair(model, prefill_tp, decode_tp, **sides)

    assert_matches_transformers(pair, model, model.prompts(PROMPT_TOKENS))

    for role, server in (("prefill", pair.prefill), ("decode", pair.decode)):
        assert_allocated(server, plan[role]["pools"])
        # Prefill may count its last chunk after decode has answered.
        wait_for(lambda server=server: server.metrics().total("sgl_disagg_rooms") == 0)
        scrape = server.metrics()
        assert scrape.total("sgl_disagg_bytes_total") == plan["transfer"]["bytes_per_request"]
        for rank in range(plan[role]["tp"]):
            own = [r["bytes"] for r in plan["transfer"]["routes"] if r[f"{role}_rank"] == rank]
            assert scrape.total("sgl_disagg_bytes_total", rank=f"TP{rank}") == sum(own)

    state = pair.decode.get("/server_info").json()["internal_states"][0]
    assert state["effective_max_running_requests_per_dp"] == plan["decode"]["concurrency"]
    planned = read_model(find_model(str(model.path)).config)
    layout = make_layout(planned, Storage(**plan["storage"]), prefill_tp)
    assert shapes(layout) == shapes(pair.topology().layouts[0])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("prefill", "decode", "has_draft"),
    [(["--pp-size", 2], ["--tp", 4, "--dcp-size", 2], False), ([], ["--tp", 2], True)],
    ids=["pipeline_to_dcp", "eagle"],
)
def test_a_launch_lines_plan_equals_a_real_pair(cluster, models, prefill, decode, has_draft):
    model = models("llama")
    draft = drafts.eagle_flags(model) if has_draft else []
    lines = [
        word
        for role, flags in (("prefill", prefill), ("decode", decode))
        for word in ("--", "--disaggregation-mode", role, *flags, *draft)
    ]
    plan = run_plan(model.path, "--input-len", PROMPT_TOKENS, *SMALL, *FEW, *lines)
    sides = {role: launch_options(plan[role]) for role in ("prefill", "decode")}
    pair = cluster.pair(model, plan["prefill"]["tp"], plan["decode"]["tp"], **sides)

    assert_matches_transformers(pair, model, model.prompts(PROMPT_TOKENS))

    for role, server in (("prefill", pair.prefill), ("decode", pair.decode)):
        wait_for(lambda server=server: server.metrics().total("sgl_disagg_rooms") == 0)
        scrape, stages = server.metrics(), plan[role]["pp"]
        for rank in range(plan[role]["tp"] * stages):
            name = f"PP{rank} TP0" if stages > 1 else f"TP{rank}"
            own = [r["bytes"] for r in plan["transfer"]["routes"] if r[f"{role}_rank"] == rank]
            assert scrape.total("sgl_disagg_bytes_total", rank=name) == sum(own) > 0
        logged = re.findall(r"max_total_num_tokens=(\d+)", server.log())
        # SGLang logs the tokens of a whole DCP group.
        held = plan[role]["pools"]["kv_tokens"] * plan[role]["costs"]["token_ranks"]
        assert set(map(int, logged)) == {held}


@pytest.mark.matrix
@pytest.mark.parametrize("transport", ["auto", "mapped"])
def test_a_plan_with_reuse_equals_a_real_pair_that_pulls(cluster, models, monkeypatch, transport):
    model, token = models("llama"), {"SGL_DISAGG_TOKEN": chats.TOKEN}
    for name, value in {
        "SGL_DISAGG_REUSE": "1",
        "SGL_DISAGG_TRANSPORT": transport,
        **token,
    }.items():
        monkeypatch.setenv(name, value)
    plan = run_plan(model.path, "--decode-tp", 2, *SMALL, *FEW)
    sides = {role: launch_options(plan[role]) for role in ("prefill", "decode")}
    pair = cluster.pair(model, 1, 2, env=token, **sides)

    checks = doctor(pair.prefill, pair.decode, "--links", exit_code=0)

    assert checks[-1]["detail"] == "prefill can pull back over 2 of 2 links"
    for role, server in (("prefill", pair.prefill), ("decode", pair.decode)):
        assert_allocated(server, plan[role]["pools"])
