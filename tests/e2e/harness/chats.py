"""Servers with SGL_DISAGG_REUSE, and chats whose every turn is compared with Transformers."""

from collections import Counter

from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from tests.e2e.harness.oracle import assert_matches_transformers
from tests.waiting import wait_for

REUSE = {"SGL_DISAGG_REUSE": "1", "SGL_DISAGG_TOKEN": "chats"}
# These tiny models compute too fast for a pull to be worth it every time.
ALWAYS = REUSE | {"SGL_DISAGG_PULL_SECONDS": "30"}
SOURCES = ("computed", "cached", "pulled")
OUTCOMES = ("pulled", "not_faster", "no_room", "no_link", "failed")


def reusing_pair(cluster, model, *sizes, env=None, decode=None, **options):
    decode = {**(decode or {})}
    decode["flags"] = [*decode.get("flags", ()), DECODE_CACHE_FLAG]
    pair = cluster.pair(model, *sizes, env=ALWAYS | (env or {}), decode=decode, **options)
    link_up(pair, model)
    return pair


def link_up(pair, model):
    """Links are made for the first request, and those for pulls just after it."""

    def pulls_work():
        before = outcomes(pair.prefill)["pulled"]
        prompt = model.prompt(70, seed=next(seeds))
        prompt += pair.generate(prompt, 70).tokens
        flush(pair.prefill)
        pair.generate([*prompt, 5, 6], 1)
        return outcomes(pair.prefill)["pulled"] > before

    seeds = iter(range(1000, 1010))
    while not pulls_work():
        pass


def flush(server):
    wait_for(lambda: server.post("/flush_cache").ok)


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


def assert_nothing_is_held(*servers):
    for server in servers:
        for name in ("sgl_disagg_pull_tokens_held", "sgl_disagg_pull_slots_in_use"):
            wait_for(lambda server=server, name=name: server.metrics().total(name) == 0)
        # SGLang looks for leaked pages at each flush.
        flush(server)
