"""Real servers never answer from the KV of another prompt, or of other weights."""

import json

import pytest

from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.examination import examine_servers
from sgl_disagg_ext.tools.workload.target import make_target
from tests.e2e.harness import Pair, assert_matches_transformers
from tests.waiting import wait_for

PROMPTLY = 15
ADMIN = {"Authorization": "Bearer admin"}


@pytest.fixture(scope="module")
def pair(module_cluster, models):
    """Prefill has a shorter context, to which it truncates."""
    truncating = {"flags": ["--context-length", 112, "--allow-auto-truncate"]}
    flags = ["--page-size", 64, "--admin-api-key", "admin"]
    return module_cluster.pair(models("llama"), 1, 2, flags=flags, prefill=truncating)


def assert_mismatch(answer, message):
    for side in (answer, answer.prefill):
        assert "mooncake_ext mismatch" in side.error
        assert message in side.error


def update_weights(server, update):
    """SGLang refuses while it still holds the pages of a failed request."""
    wait_for(lambda: server.post("/flush_cache", headers=ADMIN).ok)
    assert server.post("/update_weights_from_disk", update, headers=ADMIN).ok


def doctors_complaint(pair):
    target = make_target(None, [pair.prefill.url], [pair.decode.url], None)
    checks = examine_servers(target, Settings(), PROMPTLY, lambda step: None)
    return " ".join(check.detail for check in checks if check.status == "failed")


def test_unlike_prompts_in_one_room(pair, models):
    model = models("llama")
    mine = model.prompt(60)
    others = {
        "length differs: prefill has 40, decode has 60": mine[:40],
        "the digest of the prompt differs": model.prompt(60, 7),
    }

    for message, other in others.items():
        assert_mismatch(
            pair.generate(mine, timeout=PROMPTLY, prefill={"input_ids": other}), message
        )
    assert_mismatch(pair.generate(model.prompt(120), timeout=PROMPTLY), "decode has 120")

    assert_matches_transformers(pair, model, [mine])


@pytest.mark.parametrize(("first", "version"), [("prefill", "v1"), ("decode", "v2")])
def test_a_weight_update_on_one_side_alone(pair, models, first, version):
    model = models("llama")
    update = {"model_path": str(model.path), "weight_version": version}
    ahead, behind = (pair.prefill, pair.decode)[:: 1 if first == "prefill" else -1]

    update_weights(ahead, update)

    assert_mismatch(pair.generate(model.prompt(20), timeout=PROMPTLY), f"{first} has {version}")
    assert "weight_version differs" in doctors_complaint(pair)
    update_weights(behind, update)
    assert_matches_transformers(pair, model, model.prompts(20))


def test_another_rope_does_not_pair_but_another_path_does(cluster, pair, models, tmp_path):
    model = models("llama")
    rope = json.dumps({"rope_parameters": {"rope_type": "default", "rope_theta": 500000}})
    (tmp_path / "copy").symlink_to(model.path)
    unchecked = {"SGL_DISAGG_UNCHECKED": "weight_version"}
    stranger = cluster.start(model, "decode", flags=["--json-model-override-args", rope])
    twin = cluster.start(model, "decode", flags=["--model-path", tmp_path / "copy"], env=unchecked)
    cluster.wait(stranger, twin)

    answer = Pair(pair.prefill, stranger).generate(model.prompt(20), timeout=PROMPTLY)

    assert "mooncake_ext mismatch" in answer.error
    assert "prefill has rope_theta=10000.0" in answer.error
    assert "decode has rope_theta=500000.0" in answer.error
    assert "RoPE differs" in doctors_complaint(Pair(pair.prefill, stranger))
    assert_matches_transformers(Pair(pair.prefill, twin), model, model.prompts(20))
