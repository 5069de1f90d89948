"""Servers with SGL_DISAGG_REUSE, and chats whose every turn is compared with Transformers."""

from collections import Counter

from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from tests.e2e.harness.oracle import assert_matches_transformers
from tests.waiting import wait_for

TOKEN = "chats"
REUSE = {"SGL_DISAGG_REUSE": "1", "SGL_DISAGG_TOKEN": TOKEN}
# These tiny models compute too fast for a pull to be worth it every time.
ALWAYS = REUSE | {"SGL_DISAGG_PULL_SECONDS": "30"}
# With these, a hybrid has a checkpoint at the end of every answer.
AT_EVERY_END = ["--mamba-radix-cache-strategy", "no_buffer", "--disable-overlap-schedule"]
MESSAGE = 9
SOURCES = ("computed", "cached", "pulled")
OUTCOMES = ("pulled", "not_faster", "no_room", "no_link", "failed")


def reusing_pair(cluster, model, *sizes, env=None, decode=None, linked=True, **options):
    decode = {**(decode or {})}
    decode["flags"] = [*decode.get("flags", ()), DECODE_CACHE_FLAG]
    pair = cluster.pair(model, *sizes, env=ALWAYS | (env or {}), decode=decode, **options)
    if linked:
        link_up(pair, model)
    return pair


def link_up(pair, model):
    """Links are made for the first request, and those for pulls just after it."""

    for seed in range(1000, 1010):
        before = outcomes(pair.prefill)["pulled"]
        # The answer passes the first of SGLang's Mamba checkpoints.
        prompt = model.prompt(250, seed)
        prompt += pair.generate(prompt, 24).tokens
        flush(pair.prefill)
        pair.generate([*prompt, 5, 6], 1)
        if outcomes(pair.prefill)["pulled"] > before:
            return
    raise AssertionError(f"nothing is pulled: {outcomes(pair.prefill)}")


def flush(server):
    wait_for(lambda: server.post("/flush_cache", headers={"Authorization": "Bearer admin"}).ok)


def sources(prefill):
    metrics = prefill.metrics()
    return Counter({x: metrics.total("sgl_disagg_prompt_tokens_total", source=x) for x in SOURCES})


def outcomes(prefill):
    metrics = prefill.metrics()
    return Counter({x: metrics.total("sgl_disagg_pulls_total", outcome=x) for x in OUTCOMES})


def ask(pair, model, prompt, new_tokens=8, **options):
    """Returns the prompt with its answer, and prefill's own count of where its KV came from."""
    before = sources(pair.prefill)
    (answer,) = assert_matches_transformers(pair, model, [prompt], new_tokens, **options)
    return [*prompt, *answer.tokens], sources(pair.prefill) - before


def chat(pair, model, slack):
    """Prefill may compute `slack` tokens beyond each new message, with its cache warm or cold."""
    history, _ = ask(pair, model, model.prompt(75), 70)
    for turn, is_cold in enumerate((False, True, False)):
        if is_cold:
            flush(pair.prefill)
        history, counts = ask(pair, model, history + model.prompt(MESSAGE, turn), 70)
        assert MESSAGE <= counts["computed"] <= MESSAGE + slack, (turn, counts)
        assert counts["pulled"] and bool(counts["cached"]) != is_cold, (turn, counts)
    assert_nothing_is_held(pair.prefill, pair.decode)


def assert_shared_beginnings_are_right(pair, model):
    """Prompts branch off a cached one around its last window, and around a checkpoint at 64."""
    prompts = model.prompts(*range(60, 68))
    answers = assert_matches_transformers(pair, model, prompts, 4)
    whole = [[*prompt, *answer.tokens] for prompt, answer in zip(prompts, answers, strict=True)]
    for back in (0, 4, 5, 8, 12, 30):
        flush(pair.prefill)
        assert_matches_transformers(pair, model, [[*x[: len(x) - back], 7] for x in whole], 4)
    flush(pair.decode)


def assert_nothing_is_held(*servers):
    for server in servers:
        for name in ("sgl_disagg_pull_tokens_held", "sgl_disagg_pull_slots_in_use"):
            wait_for(lambda server=server, name=name: server.metrics().total(name) == 0)
        # SGLang looks for leaked pages at each flush.
        flush(server)
