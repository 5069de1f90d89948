"""What may not be pulled is computed, and so is what could not be."""

import copy
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from tests.e2e.harness import Pair, assert_same, vision
from tests.e2e.harness.adapters import save_adapter
from tests.e2e.harness.chats import (
    ALWAYS,
    MESSAGE,
    REUSE,
    TOKEN,
    ask,
    assert_nothing_is_held,
    flush,
    link_up,
    outcomes,
    reusing_pair,
    sources,
)
from tests.e2e.harness.collector import Collector
from tests.e2e.harness.models import Model
from tests.e2e.harness.plugins import PullDelay, install_plugin
from tests.e2e.test_operator_tools import sides
from tests.waiting import wait_for
from tests.workload.commands import run_json

matrix = pytest.mark.matrix
PATIENCE = 3
# The tokens of its prompt and its answer.
FIRST_TURN = 40 + 21


@pytest.fixture(scope="module")
def model(models):
    return models("llama")


@pytest.fixture(scope="module")
def delay(tmp_path_factory):
    return PullDelay(tmp_path_factory.mktemp("decode"))


@pytest.fixture(scope="module")
def tuned(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("lora") / "adapter"
    return save_adapter(model, path), path


@pytest.fixture(scope="module")
def pair(module_cluster, model, delay, tuned):
    flags = ["--lora-backend", "torch_native", "--lora-paths", f"tuned={tuned[1]}"]
    env, decode = {"SGL_DISAGG_PULL_SECONDS": PATIENCE}, {"cwd": delay.folder}
    return reusing_pair(module_cluster, model, 2, 1, flags=flags, env=env, decode=decode)


def second_turn(pair, model, seed, **fields):
    """Its prompt, once decode has the first turn and prefill has forgotten it."""
    prompt = model.prompt(40, seed)
    prompt += pair.generate(prompt, 21, **fields).tokens + model.prompt(MESSAGE)
    flush(pair.prefill)
    return prompt


def pulled_by(pair, model, prompt, **fields):
    before = sources(pair.prefill)
    assert_same(pair.generate(prompt, **fields), model.expected(prompt))
    return (sources(pair.prefill) - before)["pulled"]


@contextmanager
def in_mid_pull(pair, delay, prompt, **fields):
    """Gives a future of the answer, while decode holds the pull's writes back."""
    delay.set("inf")
    with ThreadPoolExecutor(1) as pool:
        try:
            answer = pool.submit(pair.generate, prompt, **fields)
            wait_for(lambda: pair.prefill.metrics().total("sgl_disagg_pull_tokens_held"))
            yield answer
        finally:
            delay.set(0)


def test_a_later_turn_computes_only_its_message(pair, model):
    _, counts = ask(pair, model, second_turn(pair, model, "plain"))

    assert counts == {"pulled": FIRST_TURN, "computed": MESSAGE}
    assert pair.prefill.metrics().total("sgl_disagg_pull_seconds_count") >= 2
    assert_nothing_is_held(pair.prefill, pair.decode)


def test_an_edited_answer_is_pulled_up_to_the_edit(pair, model):
    prompt = second_turn(pair, model, "edited")
    prompt[50] += 1

    assert pulled_by(pair, model, prompt) == 50


@pytest.mark.parametrize("field", ["cache_salt", "extra_key"])
def test_another_salt_pulls_nothing(pair, model, field):
    prompt = second_turn(pair, model, field, **{field: "a"})

    assert pulled_by(pair, model, prompt, **{field: "b"}) == 0
    assert pulled_by(pair, model, prompt) == 0
    # Only decode is given the first turn's salt.
    assert pulled_by(pair, model, prompt, **{field: "a"}, prefill={field: "c"}) == 0
    assert "cache_salt and extra_key differs" in pair.prefill.log()
    assert pulled_by(pair, model, prompt, **{field: "a"}) >= FIRST_TURN


def test_another_adapter_pulls_nothing(pair, model, tuned):
    prompt = second_turn(pair, model, "adapter", lora_path="tuned")

    assert pulled_by(pair, model, prompt) == 0
    assert pulled_by(pair, tuned[0], prompt, lora_path="tuned") == FIRST_TURN


def test_a_prompt_that_is_scored_is_pulled_only_up_to_there(pair, model):
    prompt = second_turn(pair, model, "scored")

    assert pulled_by(pair, model, prompt, logprob_start_len=30) == 30


def test_a_slow_pull_is_computed_and_its_late_write_harms_nobody(pair, model, delay):
    prompt, before = second_turn(pair, model, "slow"), outcomes(pair.prefill)

    with in_mid_pull(pair, delay, prompt) as answer:
        # The scheduler serves others meanwhile.
        ask(pair, model, model.prompt(30, "bystander"))
        assert not answer.done()
        assert_same(answer.result(), model.expected(prompt))
    assert_nothing_is_held(pair.decode)

    assert outcomes(pair.prefill) - before == {"failed": 1}
    # Decode has forgotten it, so this answer comes from the pages that the pull was given.
    assert ask(pair, model, prompt)[1] == {"cached": len(prompt) - 1, "computed": 1}
    assert_nothing_is_held(pair.prefill)


@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_an_abort_in_mid_pull_frees_both_sides(pair, model, delay, side):
    prompt = second_turn(pair, model, side)

    with in_mid_pull(pair, delay, prompt) as answer:
        getattr(pair, side).post("/abort_request", {"abort_all": True})
        assert answer.result().error
    assert_nothing_is_held(pair.prefill, pair.decode)

    assert pulled_by(pair, model, second_turn(pair, model, f"after {side}")) == FIRST_TURN


@matrix
@pytest.mark.parametrize("fault", ["kill", "freeze"])
@pytest.mark.parametrize("transport", ["tcp", "mapped", "nixl"])
def test_a_decode_that_fails_in_mid_pull_holds_nobody_up(
    cluster, models, tmp_path, transport, fault
):
    model, delay = models("gemma3"), PullDelay(tmp_path / "decode")
    env = {"SGL_DISAGG_TRANSPORT": transport, "UCX_TLS": "tcp"}
    pair = reusing_pair(cluster, model, 1, 2, env=env, decode={"cwd": delay.folder})
    flags = [DECODE_CACHE_FLAG]
    other = Pair(pair.prefill, cluster.start(model, "decode", flags=flags, env=ALWAYS | env).wait())
    link_up(other, model)

    with in_mid_pull(pair, delay, second_turn(pair, model, 0)) as answer:
        getattr(pair.decode, fault)()
        wait_for(lambda: not pair.prefill.metrics().total("sgl_disagg_pull_tokens_held"))
        assert pulled_by(other, model, second_turn(other, model, 1)) == FIRST_TURN
        assert pair.prefill.get("/health").ok
        pair.decode.resume() if fault == "freeze" else pair.decode.restart()
    assert answer.result().error

    assert_nothing_is_held(pair.prefill, pair.decode)
    link_up(pair, model)
    assert pulled_by(pair, model, second_turn(pair, model, 2)) == FIRST_TURN


@matrix
@pytest.mark.parametrize("flush_cache", [True, False])
def test_what_older_weights_computed_is_never_pulled(cluster, model, tmp_path, flush_cache):
    network = copy.deepcopy(model.network)
    network.get_parameter("model.layers.0.self_attn.k_proj.weight").mul_(1.5)
    network.save_pretrained(tmp_path / "newer")
    shutil.copy(model.path / "config.json", tmp_path / "newer")
    newer = Model(tmp_path / "newer", network, model.flags)
    pair = reusing_pair(cluster, model, flags=["--admin-api-key", "admin"])
    prompt = second_turn(pair, model, 0)

    for server in (pair.prefill, pair.decode):
        update = {"model_path": str(newer.path), "flush_cache": flush_cache}
        admin = {"Authorization": "Bearer admin"}
        assert server.post("/update_weights_from_disk", update, headers=admin).ok

    assert pulled_by(pair, newer, prompt) == 0
    assert pulled_by(pair, newer, second_turn(pair, newer, 1)) == FIRST_TURN


@matrix
def test_another_image_pulls_only_the_text_before_it(cluster, tmp_path):
    model, text = vision.build(tmp_path / "model"), f"Look at {vision.PLACEHOLDER} and tell me"
    plain, pair = cluster.start(model), reusing_pair(cluster, model, 1, 2)
    first, other = (vision.noise_image(seed) for seed in (1, 2))
    answer = pair.generate(text, image_data=first)
    text, pulled = f"{text}{answer.text} and more", []

    for image in (first, other):
        flush(pair.prefill)
        before, expected = sources(pair.prefill), plain.wait().generate(text, image_data=image)
        assert_same(pair.generate(text, image_data=image), expected)
        pulled.append((sources(pair.prefill) - before)["pulled"])

    assert pulled[0] >= answer.meta["prompt_tokens"] - 1
    assert 0 < pulled[1] <= 4


@matrix
def test_a_link_that_is_slower_than_computing_is_soon_left_alone(cluster, model, tmp_path):
    delay, unforced = PullDelay(tmp_path / "decode"), {"SGL_DISAGG_PULL_SECONDS": ""}
    pair = reusing_pair(cluster, model, env=unforced, decode={"cwd": delay.folder})
    delay.set(5)
    seconds = []

    for seed in range(7):
        prompt, began = second_turn(pair, model, seed), time.monotonic()
        answer = pair.generate(prompt)
        seconds.append(time.monotonic() - began)
        assert_same(answer, model.expected(prompt))

    counts = outcomes(pair.prefill)
    assert 1 <= counts["failed"] <= 3 <= counts["not_faster"], counts
    assert max(seconds) < 5


@matrix
@pytest.mark.parametrize("side", ["prefill", "decode"])
def test_a_server_with_reuse_serves_one_without(cluster, model, side):
    flags = [DECODE_CACHE_FLAG]
    options = {"prefill": {}, "decode": {"flags": flags}}
    options[side]["env"] = REUSE
    pair = cluster.pair(model, env={"SGL_DISAGG_TOKEN": TOKEN}, **options)

    assert pulled_by(pair, model, second_turn(pair, model, 0)) == 0
    assert "has no SGL_DISAGG_REUSE" in getattr(pair, side).log()


@matrix
def test_the_trace_shows_what_was_pulled_and_what_was_computed(cluster, model):
    collector = Collector()
    try:
        pair = reusing_pair(cluster, model, flags=collector.flags)
        ask(pair, model, second_turn(pair, model, 0))
        (pull,) = wait_for(lambda: collector.named("kv_pull", tokens_pulled=FIRST_TURN))
        (sent,) = wait_for(lambda: collector.named("kv_transfer", tokens_pulled=FIRST_TURN))
        steps = wait_for(lambda: collector.inside(pull))
    finally:
        collector.close()

    assert sent.attributes["kv.tokens_computed"] == MESSAGE
    assert sent.trace == pull.trace and sent.start <= pull.start < pull.end <= sent.end
    assert {"kv_wire", "kv_scatter"} <= {step.name for step in steps}


@matrix
def test_verify_passes_sound_pulls_and_flags_damaged_ones(cluster, model, pair, tmp_path):
    """Prefill scatters nothing but pulls, so only the later turns are damaged."""
    (folder := tmp_path / "prefill").mkdir()
    install_plugin(Path(__file__).with_name("zeroing_plugin.py"), folder)
    plain, damaged = cluster.start(model), reusing_pair(cluster, model, prefill={"cwd": folder})
    options = ["--reference", plain.wait().url, "--limit", 6, "--input-len", 20]
    options += ["--max-new-tokens", 24, "--ignore-eos"]

    passed = run_json("verify", *sides(pair), *options)
    flagged = run_json("verify", *sides(damaged), *options, exit_code=1)

    assert passed["counts"]["match"] == passed["after_own_answers"] == 6
    assert [bool(turn["corrupt"]) for turn in flagged["counts_by_turn"]] == [False, True]


@matrix
def test_loadtest_shows_prefills_own_count(pair):
    load = ["--requests", 3, "--turns", 3, "--input-len", 40, "--output-len", 20]

    (step,) = run_json("loadtest", *sides(pair), *load, "--message-len", MESSAGE)["steps"]

    counts = step["prefill_tokens"]
    assert (counts["computed"], counts["pulled"]) == (3 * (40 + 2 * MESSAGE), 3 * 2 * 20)
