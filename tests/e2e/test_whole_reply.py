"""A pair's reply equals one server's, for seeded combinations of request fields."""

import base64
import json
import random
import re
import secrets

import numpy as np
import pytest

from tests.e2e.harness import Pair
from tests.e2e.test_retraction import FORCED, retractions

FLAGS = ["--enable-return-hidden-states", "--enable-return-routed-experts"]
FLAGS += ["--chunked-prefill-size", 64, "--served-model-name", "model"]
# Names and times, which differ between any two requests.
UNIQUE = re.compile(r"id|created|after_prefill|.*_(ts|time|latency|throughput|queue|wait)")
WORDS = ("the", "cache", "moves", "between", "two", "servers", "and", "returns", "nine", "tokens")


@pytest.fixture(scope="module")
def model(models):
    return models("qwen3_moe", tokenizer=True)


@pytest.fixture(scope="module")
def endpoints(module_cluster, model):
    plain = module_cluster.start(model, flags=FLAGS)
    pair = module_cluster.pair(model, 1, 2, flags=FLAGS)
    return plain.wait(), pair, module_cluster.router([pair.prefill], [pair.decode])


def some(chance, **choices):
    return {name: chance.choice(each) for name, each in choices.items() if chance.random() < 0.6}


def generate_request(chance, text):
    sampling = {"temperature": 0, "max_new_tokens": chance.choice([0, 1, 2, 7])}
    sampling |= some(chance, frequency_penalty=[0.5], repetition_penalty=[1.3], ignore_eos=[True])
    body = {"text": text, "sampling_params": sampling}
    body |= some(chance, return_hidden_states=[True], return_routed_experts=[True])
    if "return_routed_experts" in body:
        body |= some(chance, routed_experts_start_len=[0, 2])
    if chance.random() < 0.8:
        body |= {"return_logprob": True} | some(
            chance,
            logprob_start_len=[0, 0, 2],
            top_logprobs_num=[1, 5],
            token_ids_logprob=[[7], [11, 500, 9]],
            return_text_in_logprobs=[True],
        )
    return "/generate", body


def completion_request(chance, text):
    body = {"prompt": text, "max_tokens": chance.choice([0, 1, 6])}
    body |= some(chance, echo=[True], logprobs=[0, 1, 3])
    return "/v1/completions", body | openai_fields(chance)


def chat_request(chance, text):
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": chance.choice([1, 6])}
    if chance.random() < 0.6:
        body |= {"logprobs": True} | some(chance, top_logprobs=[1, 4])
    return "/v1/chat/completions", body | openai_fields(chance)


def openai_fields(chance):
    asked = some(chance, return_hidden_states=[True], return_routed_experts=[True])
    return {"model": "model", "temperature": 0} | asked


def request_of(seed):
    chance = random.Random(seed)
    text = " ".join(chance.choices(WORDS, k=chance.choice([3, 20, 150])))
    make = chance.choice([generate_request, generate_request, completion_request, chat_request])
    path, body = make(chance, text)
    return path, body | {"stream": chance.random() < 0.5}


def reply_to(endpoint, path, body):
    # A new salt keeps each reply free of cache hits.
    response = endpoint.send(path, body | {"cache_salt": secrets.token_hex(4)})[0]
    if not response.ok:
        return {"status": response.status_code}
    if not body.get("stream"):
        return response.json()
    lines = [line[5:] for line in response.content.split(b"\n") if line.startswith(b"data: {")]
    events = [json.loads(line) for line in lines]
    # Each event of `/generate` repeats the earlier ones.
    return events[-1] if path == "/generate" else joined(events)


def joined(events):
    """What a client makes of a stream, however its tokens were grouped into events."""

    def add(whole, part):
        for name, value in part.items():
            if isinstance(value, dict):
                add(whole.setdefault(name, {}), value)
            elif name == "choices":
                for choice in value:
                    add(whole.setdefault(name, {}), choice)
            elif isinstance(value, list) or (name in ("text", "content") and value is not None):
                whole[name] = whole.get(name, type(value)()) + value
            elif value is not None:
                whole[name] = value

    whole = {}
    for event in events:
        add(whole, event)
    # One server, too, drops the log-probability of half a character if that is alone in its step.
    if (logprobs := whole.get("choices", {}).get("logprobs", {})).get("content"):
        logprobs["content"] = [x for x in logprobs["content"] if "\ufffd" not in x["token"]]
    return whole


def differences(ours, theirs, place="reply"):
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for name in sorted({*ours, *theirs}):
            if not UNIQUE.fullmatch(name):
                mine, expected = (side.get(name, "missing") for side in (ours, theirs))
                yield from differences(mine, expected, f"{place}.{name}")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, both in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*both, f"{place}[{index}]")
    elif isinstance(ours, float) and isinstance(theirs, float):
        if abs(ours - theirs) > 2e-3:
            yield f"{place}: {ours} != {theirs}"
    elif ours != theirs:
        yield f"{place}: {str(ours)[:150]} != {str(theirs)[:150]}"


@pytest.mark.parametrize(
    "seeds", [range(60), pytest.param(range(60, 600), marks=pytest.mark.matrix)], ids=str
)
def test_a_pair_replies_as_one_server_does(endpoints, seeds):
    plain, pair, router = endpoints
    faults, answered = [], 0
    for seed in seeds:
        path, body = request_of(seed)
        expected = reply_to(plain, path, body)
        answered += "status" not in expected
        for name, endpoint in {"pair": pair, "router": router}.items():
            if found := list(differences(reply_to(endpoint, path, body), expected)):
                shown = {k: v for k, v in body.items() if k not in ("text", "prompt", "messages")}
                faults.append(f"{seed} {name} {path} {shown}: {found[:4]}")

    assert not faults, "\n".join(faults)
    assert answered > 0.8 * len(seeds)


def test_prefills_own_reply_lacks_what_decode_was_sent(endpoints, model):
    body = {"input_ids": model.prompt(30), "return_logprob": True, "logprob_start_len": 0}
    body |= {"return_routed_experts": True, "return_hidden_states": True}
    body["sampling_params"] = {"max_new_tokens": 3, "ignore_eos": True}

    decode, prefill = (x.json()["meta_info"] for x in endpoints[1].send("/generate", body))

    for name in ("input_token_logprobs", "routed_experts", "hidden_states"):
        assert decode[name]
        assert not prefill.get(name)


def test_a_reply_past_the_limit_is_refused_at_once(endpoints, model):
    body = {"input_ids": model.prompt(1000), "return_logprob": True, "logprob_start_len": 0}
    body["token_ids_logprob"] = list(range(20000))

    for response in endpoints[1].send("/generate", body, timeout=10):
        assert response.status_code == 400
        assert "mooncake_ext carries 268435456" in response.text


@pytest.mark.parametrize(
    ("outcome", "store_mb"),
    [("offloaded", 64), pytest.param("recomputed", 0, marks=pytest.mark.matrix)],
)
def test_the_reply_is_whole_after_a_retraction(cluster, endpoints, model, outcome, store_mb):
    plain, pair, _ = endpoints
    env = FORCED | {"SGL_DISAGG_RETRACTION_STORE_MB": store_mb}
    retracting = Pair(pair.prefill, cluster.start(model, "decode", flags=FLAGS, env=env).wait())
    prompts = model.prompts(9, 10, 11, 12)
    asked = {"return_routed_experts": True, "return_hidden_states": True, "logprob_start_len": 0}

    answers = retracting.generate_many(prompts, 24, cache_salt=outcome, **asked)

    assert retractions(retracting.decode, outcome) > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = plain.generate(prompt, 24, cache_salt=outcome, **asked).meta
        assert np.frombuffer(base64.b64decode(expected["routed_experts"]), np.int32).any()
        for name in ("routed_experts", "hidden_states", "input_token_logprobs"):
            assert list(differences(answer.meta[name], expected[name], name)) == []
