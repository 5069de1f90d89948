"""Features that add no buffer of their own, or only a draft's, through real servers."""

import pytest

from tests.e2e.harness import assert_matches_transformers, assert_same, drafts, vision
from tests.e2e.harness.adapters import save_adapter
from tests.e2e.test_production import CHECKSUM, LENGTHS
from tests.e2e.test_retraction import FORCED, retractions

pytestmark = pytest.mark.matrix


def test_lora(cluster, models, tmp_path):
    model = models("llama")
    tuned = save_adapter(model, tmp_path / "adapter")
    flags = ["--lora-backend", "torch_native", "--lora-paths", f"tuned={tmp_path / 'adapter'}"]
    pair = cluster.pair(model, 1, 2, flags=[*flags, *CHECKSUM])

    for prompt in model.prompts(3, 40, 150):
        assert_same(pair.generate(prompt, lora_path="tuned"), tuned.expected(prompt))
        assert_same(pair.generate(prompt), model.expected(prompt))
    crossed = pair.generate(prompt, lora_path="tuned", prefill={"lora_path": None})

    assert tuned.expected(prompt).tokens != model.expected(prompt).tokens
    assert "the LoRA adapter differs" in crossed.error


def test_images(cluster, tmp_path):
    model, prompt = vision.build(tmp_path / "model"), f"What is {vision.PLACEHOLDER} this?"
    plain, pair = cluster.start(model), cluster.pair(model, 1, 2, flags=CHECKSUM)
    images = [vision.noise_image(seed) for seed in (1, 2)]
    expected = [plain.wait().generate(prompt, image_data=image) for image in images]

    for image, answer in zip(images, expected, strict=True):
        assert_same(pair.generate(prompt, image_data=image), answer)
    crossed = pair.generate(prompt, image_data=images[0], prefill={"image_data": images[1]})

    assert expected[0].logprobs != pytest.approx(expected[1].logprobs, abs=0.01)
    assert "mooncake_ext mismatch" in crossed.error


def test_eagle3(cluster, models):
    model = models("llama", num_hidden_layers=8)
    pair = cluster.pair(model, 2, 1, flags=[*drafts.eagle3_flags(model), *CHECKSUM])

    answers = assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    assert answers[-1].meta["spec_verify_ct"] > 0
    assert pair.topology().layouts[0].has_draft()


def test_ngram_speculation(cluster, models):
    model = models("llama")
    pair = cluster.pair(model, 1, 2, flags=CHECKSUM, decode={"flags": drafts.NGRAM_FLAGS})

    first, again = (assert_matches_transformers(pair, model, model.prompts(40), 24) for _ in "12")

    # The second time, the corpus holds the answer.
    assert again[0].meta["spec_verify_ct"] < first[0].meta["spec_verify_ct"]


def test_hicache_on_prefill(cluster, models):
    model = models("llama")
    hicache = ["--enable-hierarchical-cache", "--hicache-ratio", 8, "--max-total-tokens", 256]
    hicache += ["--hicache-io-backend", "direct", "--hicache-mem-layout", "layer_first"]
    pair = cluster.pair(model, 1, 2, flags=CHECKSUM, prefill={"flags": hicache})
    first, *evicting = model.prompts(150, 150, 150)

    for prompt in (first, *evicting, first):
        (answer,) = assert_matches_transformers(pair, model, [prompt])

    assert answer.prefill.meta["cached_tokens_details"]["host"] > 0


def test_replay_ssm_on_decode_is_recomputed_when_retracted(cluster, models):
    model = models("qwen3_5", mtp=True, linear_key_head_dim=64)
    decode = {"flags": ["--enable-linear-replayssm-spec"], "env": FORCED}
    pair = cluster.pair(model, 2, 1, flags=[*drafts.MTP_FLAGS, *CHECKSUM], decode=decode)

    assert_matches_transformers(pair, model, model.prompts(5, 20, 30), 12)

    assert retractions(pair.decode, "recomputed") > 0
    assert pair.decode.metrics().total("sgl_disagg_retraction_store_capacity_bytes") == 0
