"""Real servers pair only with the same weights, however those reached them."""

import copy
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from sgl_disagg_ext.tools.launch.ports import free_port
from tests.e2e.harness import Pair, assert_matches_transformers
from tests.e2e.harness.adapters import save_adapter
from tests.e2e.harness.models import Model
from tests.e2e.test_identity import ADMIN, PROMPTLY, assert_mismatch, update_weights

MATRIX = "model.layers.1.self_attn.k_proj.weight"
FLAGS = ["--admin-api-key", "admin"]


@pytest.fixture(scope="module")
def base(models):
    return models("llama")


@pytest.fixture(scope="module")
def tuned(base, tmp_path_factory):
    """It differs in one matrix, and is split into other files."""
    network, path = copy.deepcopy(base.network), tmp_path_factory.mktemp("tuned")
    network.get_parameter(MATRIX).mul_(1.5)
    network.save_pretrained(path, max_shard_size="200KB")
    shutil.copy(base.path / "config.json", path)
    assert len(list(path.glob("*.safetensors"))) > 1
    return Model(path, network, base.flags)


@pytest.fixture(scope="module")
def servers(module_cluster, base, tuned):
    """A prefill and a decode that begin with the base model, and a decode with the fine-tune."""
    started = [
        module_cluster.start(base, "prefill", flags=FLAGS),
        module_cluster.start(base, "decode", tp=2, flags=FLAGS),
        module_cluster.start(tuned, "decode"),
    ]
    module_cluster.wait(*started)
    return started


def assert_refused(prefill, decode, model):
    answer = Pair(prefill, decode).generate(model.prompt(20), timeout=PROMPTLY)
    assert_mismatch(answer, "the fingerprint of the weights differs")
    assert "name weights in SGL_DISAGG_UNCHECKED" in answer.error


def post(server, path, body=None):
    response = server.post(path, body or {}, headers=ADMIN)
    assert response.ok, response.text


def from_disk(server, model):
    update_weights(server, {"model_path": str(model.path)})


def from_tensors(server, model, load_format=None, name=MATRIX):
    from sglang.srt.utils import MultiprocessingSerializer

    torch.multiprocessing.set_sharing_strategy("file_system")
    tensors = [(name, model.network.get_parameter(name).data.clone())]
    ranks = range(len(server.schedulers()))
    copies = [MultiprocessingSerializer.serialize(tensors, output_str=True) for _ in ranks]
    post(server, "/begin_weight_update")
    update = {"serialized_named_tensors": copies, "load_format": load_format}
    post(server, "/update_weights_from_tensor", update)
    post(server, "/end_weight_update")


def over_the_network(server, model):
    from sglang.srt.utils import init_custom_process_group

    port, size = free_port(), 1 + len(server.schedulers())
    group = {"group_name": f"trainer{port}"}
    join = {
        "master_address": "127.0.0.1",
        "master_port": port,
        "rank_offset": 1,
        "world_size": size,
    }
    matrix = model.network.get_parameter(MATRIX).data
    update = {"names": [MATRIX], "dtypes": ["float32"], "shapes": [list(matrix.shape)]}
    with ThreadPoolExecutor() as pool:
        joined = pool.submit(
            post, server, "/init_weights_update_group", group | join | {"backend": "gloo"}
        )
        ours = init_custom_process_group(
            "gloo", f"tcp://127.0.0.1:{port}", world_size=size, rank=0, **group
        )
        joined.result()
        post(server, "/begin_weight_update")
        updated = pool.submit(post, server, "/update_weights_from_distributed", group | update)
        ours.broadcast([matrix]).wait()
        updated.result()
        post(server, "/end_weight_update")


@pytest.mark.parametrize("update", [from_disk, from_tensors, over_the_network])
def test_an_update_of_one_matrix_without_a_version(servers, base, tuned, update, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    prefill, decode, restarted = servers
    for server in (prefill, decode):
        from_disk(server, base)
    assert_refused(prefill, restarted, base)

    update(prefill, tuned)

    assert_refused(prefill, decode, base)
    assert_matches_transformers(Pair(prefill, restarted), tuned, tuned.prompts(21))
    update(decode, tuned)
    assert_matches_transformers(Pair(prefill, decode), tuned, tuned.prompts(22))


def test_an_update_that_bypasses_the_models_loader(servers, base):
    prefill, decode, _ = servers
    for server in (prefill, decode):
        from_disk(server, base)

    from_tensors(prefill, base, "direct", "model.norm.weight")

    assert_refused(prefill, decode, base)
    from_tensors(decode, base, "direct", "model.norm.weight")
    assert_matches_transformers(Pair(prefill, decode), base, base.prompts(23))


@pytest.mark.matrix
def test_dummy_weights_pair_with_each_other_and_with_a_side_that_waives_the_check(cluster, base):
    dummies = cluster.pair(base, 1, 2, flags=["--load-format", "dummy"])
    real = cluster.start(base, "decode")
    waiving = cluster.start(base, "decode", env={"SGL_DISAGG_UNCHECKED": "weights"})
    cluster.wait(real, waiving)

    assert dummies.generate(base.prompt(20)).error is None
    assert Pair(dummies.prefill, waiving).generate(base.prompt(20)).error is None
    assert_refused(dummies.prefill, real, base)


@pytest.mark.matrix
def test_two_adapters_under_one_name(cluster, base, tmp_path):
    adapted = save_adapter(base, tmp_path / "first")
    save_adapter(base, tmp_path / "second", seed=2)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")

    def side(same, other):
        paths = f"same={tmp_path / same}", f"other={tmp_path / other}"
        return {
            "flags": ["--enable-lora", "--lora-backend", "torch_native", "--lora-paths", *paths]
        }

    pair = cluster.pair(base, 1, 2, prefill=side("first", "first"), decode=side("copy", "second"))

    assert_mismatch(pair.generate(base.prompt(20), lora_path="other"), "LoRA adapter differs")
    assert (
        pair.generate(base.prompt(20), lora_path="same").tokens
        == adapted.expected(base.prompt(20)).tokens
    )
