"""A fleet upgrades one server at a time, so today's servers pair with released ones."""

import pytest

from bench.release import export_release
from tests.compat.history import needs_history
from tests.e2e.harness import Pair, assert_matches_transformers


@needs_history
@pytest.mark.parametrize(
    ("path", "flags"),
    [
        ("packed", ["--disaggregation-enable-kv-checksum"]),
        pytest.param("direct", [], marks=pytest.mark.matrix),
    ],
)
def test_a_released_server_pairs_with_this_one_both_ways_round(
    cluster, models, tmp_path_factory, path, flags
):
    model = models("qwen3_5")
    options = {"env": {"SGL_DISAGG_PATH": path}, "flags": ["--page-size", 4, *flags]}
    # A server imports the package that lies in its working directory.
    old = {r: export_release(tmp_path_factory.mktemp(r), "sgl_disagg_ext") for r in ("p", "d")}
    old_prefill = cluster.start(model, "prefill", cwd=old["p"], **options)
    old_decode = cluster.start(model, "decode", tp=2, cwd=old["d"], **options)
    new = cluster.pair(model, 1, 2, **options)
    cluster.wait(old_prefill, old_decode)

    for pair in (Pair(old_prefill, new.decode), Pair(new.prefill, old_decode)):
        assert_matches_transformers(pair, model, model.prompts(5, 40, 150))
        assert pair.decode.metrics().total("sgl_disagg_bytes_total", path=path) > 0

    assert all("runs release 0.1.0" in server.log() for server in (new.prefill, new.decode))
    # Only a rank that ran the released code can have compiled its kernel there.
    assert all(list(folder.glob("*/transfer/*/host_copier*.nbi")) for folder in old.values())
