"""The facts that the plugin reads from SGLang's own requests, configs and layers."""

from array import array
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang.srt.environ import envs
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.managers.embed_types import PositionalEmbeds
from sglang.srt.managers.req import Req
from sglang.srt.managers.req_types import Modality, MultimodalDataItem, MultimodalInputs
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import ServerArgs
from transformers import Gemma3TextConfig, LlamaConfig

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.plugin.identity import Identity, rope_of
from sgl_disagg_ext.protocol.facts import require_same

YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 512}


@pytest.fixture(scope="module", autouse=True)
def settings():
    publish(ServerArgs(model_path="dummy"), role="scheduler", ranks=SpawnRanks(0, None, 0))


def identity(recipe="auto", k_scale=None, adapters=(), unchecked=()):
    layer = RadixAttention(2, 16, 1.0, 2, layer_id=3)
    layer.k_scale = k_scale and torch.tensor(k_scale)
    runner = SimpleNamespace(
        model=layer,
        kv_cache_dtype=torch.float8_e4m3fn,
        lora_manager=SimpleNamespace(
            lora_refs={ref.lora_id: ref for ref in adapters},
            loras={ref.lora_id: SimpleNamespace(scaling=1) for ref in adapters},
        ),
    )
    scheduler = mock.Mock(tp_worker=mock.Mock(model_runner=runner))
    scheduler.model_config.hf_text_config = LlamaConfig()
    scheduler.model_config.vocab_size = 1000
    return Identity(scheduler, SimpleNamespace(kv_cache_dtype_str=recipe), frozenset(unchecked))


def request(tokens=(1, 2, 3), output=(), image=None, **fields):
    req = Req("rid", "", array("q", tokens), SamplingParams(), **fields)
    req.output_ids.extend(output)
    if image is not None:
        item = MultimodalDataItem(modality=Modality.IMAGE, feature=torch.full((2, 2), image))
        item.set_pad_value()
        req.multimodal_inputs = MultimodalInputs(mm_items=[item])
        req.origin_input_ids.append(item.pad_value)
    return req


def difference(prefill, decode):
    try:
        require_same(prefill, decode)
    except LayoutError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("prefill", "decode", "message"),
    [
        ({"recipe": "auto"}, {"recipe": "fp8_e4m3"}, None),
        ({"recipe": "nvfp4"}, {"recipe": "fp4_mx_block16"}, "nvfp4, decode has fp4_mx_block16"),
        ({"k_scale": 1.0}, {}, None),
        ({"k_scale": 0.5}, {}, "layer 3 differs: prefill has k 0.5, v 1, decode has k 1, v 1"),
        ({"k_scale": 0.5}, {"unchecked": ["kv_scales"]}, None),
    ],
)
def test_kv_quantization(prefill, decode, message):
    found = difference(identity(**prefill).about.model, identity(**decode).about.model)

    assert found is None if message is None else message in found


def test_rope_is_spelled_alike_for_equal_models_only():
    plain = rope_of(LlamaConfig(rope_theta=10000))

    assert rope_of(LlamaConfig(rope_theta=10000.0, max_position_embeddings=99)) == plain
    assert rope_of(LlamaConfig(rope_theta=500000)) != plain
    assert "factor=4.0" in rope_of(LlamaConfig(rope_scaling=dict(YARN)))
    assert rope_of(Gemma3TextConfig(rope_local_base_freq=5)) != rope_of(Gemma3TextConfig())


@pytest.mark.parametrize(
    ("prefill", "decode", "message"),
    [
        ({}, {}, None),
        ({"tokens": (1, 2, 3, 7)}, {"output": (7, 8)}, None),
        ({}, {"tokens": (1, 2, 4)}, "the digest of the prompt differs"),
        ({"image": 1.0}, {"image": 1.0}, None),
        ({"image": 1.0}, {"image": 2.0}, "the digest of the images"),
        ({"input_embeds": [[1.0]] * 3}, {"input_embeds": [[2.0]] * 3}, "of the prompt differs"),
    ],
)
def test_requests(prefill, decode, message):
    found = difference(*(identity().request(request(**side)) for side in (prefill, decode)))

    assert found is None if message is None else message in found


@pytest.mark.parametrize("skips_hashes", [False, True])
def test_the_text_beside_an_image_is_compared_whatever_becomes_of_the_image(skips_hashes):
    def facts(tokens, image):
        return identity(unchecked=[] if skips_hashes else ["media"]).request(
            request(tokens, image=image)
        )

    with envs.SGLANG_MM_SKIP_COMPUTE_HASH.override(skips_hashes):
        assert difference(facts((1, 2), 1.0), facts((1, 2), 2.0)) is None
        assert "of the prompt differs" in difference(facts((1, 2), 1.0), facts((1, 3), 1.0))


def test_the_values_of_embedding_overrides_are_compared():
    def facts(value):
        overrides = PositionalEmbeds(torch.full((1, 4), value), [1])
        return identity().request(request(positional_embed_overrides=overrides))

    assert difference(facts(1.0), facts(1.0)) is None
    assert "of the prompt differs" in difference(facts(1.0), facts(2.0))


def test_a_loader_that_shows_no_tensors_is_named_and_pairs_with_any(caplog):
    facts = identity().weights()

    assert "shows no whole tensors" in caplog.text
    assert difference(facts, facts | {"weights": "abc"}) is None


def test_an_adapter_is_known_by_its_name_and_not_by_a_servers_id_for_it():
    def facts(name):
        ref = LoRARef(lora_name=name, lora_path="somewhere")
        return identity(adapters=[ref]).request(request(lora_id=ref.lora_id))

    assert difference(facts("sql"), facts("sql")) is None
    assert "decode has 'poems'" in difference(facts("sql"), facts("poems"))
    assert "decode has none" in difference(facts("sql"), identity().request(request()))
