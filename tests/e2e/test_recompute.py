"""A retracted request is computed again as it was, by its own prefill or by another."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.e2e.harness import Pair, assert_same, vision
from tests.e2e.harness.adapters import save_adapter
from tests.e2e.test_identity import ADMIN
from tests.e2e.test_retraction import FORCED, retractions
from tests.waiting import wait_for

ADMIN_FLAGS = ["--admin-api-key", "admin"]
NO_STORE = FORCED | {"SGL_DISAGG_RETRACTION_STORE_MB": 0}


def loads(server):
    return server.get("/v1/loads").json()["loads"][0]


def control(server, path, **body):
    response = server.post(path, body, headers=ADMIN)
    assert response.ok, response.text
    return response


def requests_in(server):
    return control(server, "/sgl_disagg/drain").json()["requests"]


@contextmanager
def paused_in_mid_answer(pair, *arguments, send=None, **fields):
    """Gives a future of the answer, while its request is retracted on a paused decode."""
    control(pair.decode, "/slow_down", forward_sleep_time=0.1)
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(send or pair.generate, *arguments, **fields)
        wait_for(lambda: loads(pair.decode)["num_running_reqs"] or answer.done())
        control(pair.decode, "/pause_generation", mode="retract")
        control(pair.decode, "/slow_down", forward_sleep_time=None)
        assert not answer.done()
        try:
            yield answer
        finally:
            control(pair.decode, "/continue_generation")


@pytest.fixture(scope="module")
def adapted(module_cluster, models, tmp_path_factory):
    model, path = models("llama"), tmp_path_factory.mktemp("lora") / "adapter"
    tuned = save_adapter(model, path)
    flags = ["--lora-backend", "torch_native", "--lora-paths", f"tuned={path}", *ADMIN_FLAGS]
    return module_cluster.pair(model, 1, 2, flags=flags), tuned, flags


def test_a_lora_request_survives_a_pause_under_its_own_salt(adapted):
    (pair, tuned, _), fields = adapted, {"lora_path": "tuned", "extra_key": "k", "cache_salt": "a"}
    prompt = tuned.prompt(20)

    with paused_in_mid_answer(pair, prompt, 30, **fields) as future:
        control(pair.prefill, "/flush_cache?timeout=20")
    answer = future.result()

    assert_same(answer, tuned.expected(prompt, 30))
    assert answer.meta["num_retractions"] == 1
    assert pair.generate(prompt, **fields | {"cache_salt": "b"}).meta["cached_tokens"] == 0
    assert pair.generate(prompt, **fields).meta["cached_tokens"] == 19


def test_a_recompute_that_decode_gives_up_leaves_a_paused_prefill(adapted):
    pair, tuned, _ = adapted

    with paused_in_mid_answer(pair, tuned.prompt(21), 30):
        control(pair.prefill, "/pause_generation", mode="retract")
        control(pair.decode, "/continue_generation")
        wait_for(lambda: requests_in(pair.prefill))
        control(pair.decode, "/abort_request", abort_all=True)

        wait_for(lambda: not requests_in(pair.prefill), timeout=5)
        control(pair.prefill, "/continue_generation")


@pytest.mark.parametrize("moment", ["before", "during"])
def test_another_prefill_takes_over_from_one_that_has_gone(cluster, models, adapted, moment):
    other, tuned, flags = adapted
    first = cluster.start(models("llama"), "prefill", flags=flags).wait()
    pair, prompt = Pair(first, other.decode), tuned.prompt(22)
    assert other.generate(prompt).error is None

    with paused_in_mid_answer(pair, prompt, 30, lora_path="tuned") as future:
        if moment == "during":
            control(first, "/pause_generation", mode="retract")
            control(pair.decode, "/continue_generation")
            wait_for(lambda: requests_in(first))
        first.kill()

    assert_same(future.result(), tuned.expected(prompt, 30))


@pytest.mark.matrix
def test_images_are_recomputed(cluster, tmp_path):
    model, prompt = vision.build(tmp_path / "model"), f"What is {vision.PLACEHOLDER} this?"
    flags = ["--chat-template", "qwen2-vl", *ADMIN_FLAGS]
    plain = cluster.start(model, flags=flags)
    pair = cluster.pair(model, flags=flags, decode={"env": NO_STORE})
    images = [vision.noise_image(seed) for seed in (1, 2, 3)]
    expected = [plain.wait().generate(prompt, 24, image_data=image) for image in images]

    with ThreadPoolExecutor(3) as pool:
        answers = list(pool.map(lambda image: pair.generate(prompt, 24, image_data=image), images))
    content = [{"type": "image_url", "image_url": {"url": images[0]}}]
    chat = {"model": "any", "messages": [{"role": "user", "content": content}]}
    chat |= {"temperature": 0, "max_tokens": 24, "ignore_eos": True}
    with paused_in_mid_answer(pair, "/v1/chat/completions", chat, send=pair.send) as paused:
        pass

    for answer, reference in zip(answers, expected, strict=True):
        assert_same(answer, reference)
    (reference,) = plain.send("/v1/chat/completions", chat)
    assert paused.result()[0].json()["choices"] == reference.json()["choices"]
    assert retractions(pair.decode, "recomputed") > 0


@pytest.mark.matrix
def test_a_prefill_with_several_tokenizers_recomputes(cluster, models):
    model = models("llama", tokenizer=True)
    pair = cluster.pair(model, flags=["--tokenizer-worker-num", 2], decode={"env": NO_STORE})
    prompts = model.prompts(9, 10, 11)

    for prompt, answer in zip(prompts, pair.generate_many(prompts, 24), strict=True):
        assert_same(answer, model.expected(prompt, 24))
    assert retractions(pair.decode, "recomputed") > 0
