"""Real servers on the GPU, against Transformers on the CPU."""

import pytest

from bench.gpu.contenders import METADATA_ON_GPU
from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from tests.e2e.harness import Models, assert_matches_transformers, assert_same
from tests.e2e.harness.chats import ALWAYS, chat, link_up
from tests.e2e.harness.layerwise import CHUNKS, DEEP, LAYERWISE
from tests.e2e.test_recompute import NO_STORE
from tests.e2e.test_whole_reply import differences
from tests.gpu.cluster import SharedGpuCluster
from tests.gpu.device import ON_GPU, TRANSPORTS, WIRES
from tests.waiting import wait_for

FAMILIES = ["llama", "qwen3_5", "nemotron_h", "gemma3"]
CHECKSUM = "--disaggregation-enable-kv-checksum"
# Shorter and longer than Gemma-3's window of 16, and longer than a chunk.
LENGTHS = (1, 3, 16, 17, 40, 150)
PAIRS = {
    "llama-P1D1": ("llama", 1, 1, "nvlink", ["--page-size", 16], {}),
    "llama-P1D2": ("llama", 1, 2, "nvlink", [CHECKSUM], {}),
    "llama-P2D2": ("llama", 2, 2, "nvlink", [], METADATA_ON_GPU),
    "qwen3_5-P1D1": ("qwen3_5", 1, 1, "nvlink", [CHECKSUM], METADATA_ON_GPU),
    "qwen3_5-P2D1": ("qwen3_5", 2, 1, "tcp", [], {"SGL_DISAGG_PATH": "packed"}),
    "nemotron_h-P1D1": ("nemotron_h", 1, 1, "tcp", [], {"SGL_DISAGG_PATH": "direct"}),
    "nemotron_h-P1D2": ("nemotron_h", 1, 2, "nvlink", [CHECKSUM], {}),
    "gemma3-P1D1": ("gemma3", 1, 1, "nvlink", [], {}),
    "gemma3-P2D1": ("gemma3", 2, 1, "nvlink", ["--page-size", 8], {"SGL_DISAGG_PATH": "packed"}),
    "llama-P1D2-mapped": ("llama", 1, 2, "mapped", [CHECKSUM], {}),
    "qwen3_5-P1D1-mapped": ("qwen3_5", 1, 1, "mapped", [], METADATA_ON_GPU),
    "nemotron_h-P2D1-mapped": ("nemotron_h", 2, 1, "mapped", [], {}),
    "qwen3_5-P1D2-nixl": ("qwen3_5", 1, 2, "nixl", [CHECKSUM], {}),
    "gemma3-P1D1-mapped": ("gemma3", 1, 1, "mapped", ["--page-size", 8], {}),
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    return Models(tmp_path_factory.mktemp("models"))


@pytest.fixture
def cluster(tmp_path):
    with SharedGpuCluster(tmp_path) as cluster:
        yield cluster


def start_pair(cluster, model, prefill_tp, decode_tp, wire, env, **options):
    if not ON_GPU:
        wire = wire.replace("nvlink", "tcp")
        env = {name: env[name] for name in env.keys() - METADATA_ON_GPU.keys()}
    pair = cluster.pair(model, prefill_tp, decode_tp, env=WIRES[wire] | env, **options)
    assert all(f"transport {TRANSPORTS[wire]}," in x.log() for x in (pair.prefill, pair.decode))
    return pair


def assert_replayed_graphs(server, expected):
    passes = server.metrics()
    mode = "decode_cuda_graph" if expected else "decode_none"
    assert passes.total("sglang:cuda_graph_passes_total", mode=mode) > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_a_plain_server_equals_transformers(cluster, models, family):
    """No transfer takes part. If this fails, the fault lies with SGLang or with the machine."""
    model = models(family)
    server = cluster.plain(model, tp=2, flags=["--chunked-prefill-size", 64])

    assert_matches_transformers(server, model, model.prompts(*LENGTHS))


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "wire", "flags", "env"), PAIRS.values(), ids=PAIRS
)
def test_a_pair_equals_transformers(
    cluster, models, family, prefill_tp, decode_tp, wire, flags, env
):
    model = models(family)
    flags = ["--chunked-prefill-size", 64, *flags]
    pair = start_pair(cluster, model, prefill_tp, decode_tp, wire, env, flags=flags)

    # The second time, prefill finds the prompts in its prefix cache.
    for _ in range(2):
        assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    assert pair.prefill.metrics().total("sgl_disagg_bytes_total") > 0
    assert_replayed_graphs(pair.decode, ON_GPU and decode_tp == 1)


def test_a_killed_decode_is_unmapped_and_its_successor_is_served(cluster, models):
    model = models("llama", **DEEP["llama"])
    pair = start_pair(cluster, model, 1, 1, "mapped", {}, flags=CHUNKS, prefill={"env": LAYERWISE})

    def mapped_bytes():
        return pair.prefill.metrics().total("sgl_disagg_mapped_bytes")

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS, 1000))
    wait_for(mapped_bytes)
    pair.decode.kill()
    wait_for(lambda: not mapped_bytes())
    for server in (pair.decode, pair.prefill):
        server.restart()
        assert_matches_transformers(pair, model, model.prompts(*LENGTHS))


@pytest.mark.parametrize("graphs", [False, True], ids=["eager", "breakable"])
@pytest.mark.parametrize("family", FAMILIES)
def test_layers_are_sent_while_later_ones_run(cluster, models, family, graphs):
    model = models(family, **DEEP.get(family, {}))
    prefill = {"env": LAYERWISE, "graphs": graphs}
    pair = start_pair(cluster, model, 1, 2, "nvlink", {}, flags=CHUNKS, prefill=prefill)

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS, 300, 1000))
    assert_matches_transformers(pair, model, [model.prompt(100)] * 4)

    # A tiny model's pass may end before its first write, so the early bytes are not checked.
    assert "are sent layer by layer" in pair.prefill.log()
    assert "sent after the forward pass" not in pair.prefill.log()


@pytest.mark.parametrize(("family", "wire"), [("qwen3_5", "mapped"), ("gemma3", "nvlink")])
def test_retraction_is_lossless(cluster, models, family, wire):
    model = models(family)
    pair = start_pair(cluster, model, 1, 1, wire, {}, decode={"env": {"SGLANG_TEST_RETRACT": 1}})

    answers = assert_matches_transformers(pair, model, model.prompts(*[5, 20, 30] * 3), 40)

    scrape = pair.decode.metrics()
    assert sum(answer.meta["num_retractions"] for answer in answers) > 0
    assert scrape.total("sgl_disagg_retractions_total", outcome="offloaded") > 0
    assert scrape.total("sgl_disagg_retractions_total", outcome="recomputed") == 0
    assert_replayed_graphs(pair.decode, ON_GPU)


@pytest.mark.parametrize(
    ("family", "prefill_tp", "decode_tp", "wire", "flags", "slack"),
    [
        ("llama", 1, 2, "mapped", ["--page-size", 16], 16),
        ("gemma3", 2, 1, "nvlink", [CHECKSUM], 1),
        ("qwen3_5", 1, 1, "nixl", ["--mamba-track-interval", 64], 64),
        ("llama", 1, 1, "tcp", [], 1),
    ],
)
def test_later_turns_are_pulled(cluster, models, family, prefill_tp, decode_tp, wire, flags, slack):
    model, options = models(family), {"flags": flags, "decode": {"flags": [DECODE_CACHE_FLAG]}}
    pair = start_pair(cluster, model, prefill_tp, decode_tp, wire, ALWAYS, **options)
    link_up(pair, model)

    chat(pair, model, slack)


@pytest.mark.parametrize("wire", ["mapped", "nvlink"])
def test_a_recomputed_request_has_one_servers_whole_reply(cluster, models, wire):
    model, flags = models("llama"), ["--enable-return-hidden-states"]
    plain, decode = cluster.start(model, flags=flags), {"env": NO_STORE}
    pair = start_pair(cluster, model, 1, 1, wire, {}, flags=flags, decode=decode)
    asked = {"return_hidden_states": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    prompts = model.prompts(5, 20, 30, 300)

    answers = pair.generate_many(prompts, 24, token_ids_logprob=[7], **asked)

    assert pair.decode.metrics().total("sgl_disagg_retractions_total", outcome="recomputed") > 0
    for prompt, answer in zip(prompts, answers, strict=True):
        expected = plain.wait().generate(prompt, 24, token_ids_logprob=[7], **asked)
        assert_same(answer, expected)
        for name in ("hidden_states", "input_top_logprobs", "output_token_ids_logprobs"):
            assert list(differences(answer.meta[name], expected.meta[name], name)) == []
