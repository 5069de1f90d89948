import os
from dataclasses import replace

import pytest

from sgl_disagg_ext.tools.doctor import software
from sgl_disagg_ext.tools.doctor.host import Host

CUDA, NON_CUDA = "mooncake-transfer-engine", "mooncake-transfer-engine-non-cuda"


@pytest.fixture
def host():
    return replace(Host.current(), gpus=0)


def pretend_installed(monkeypatch, versions):
    monkeypatch.setattr(software, "installed_version", lambda name, *_: versions.get(name))


def with_environment(host, **variables):
    return replace(host, environ=os.environ | variables)


def test_without_sglang_the_plugin_is_not_loaded(monkeypatch, host):
    pretend_installed(monkeypatch, {})

    assert "pip install 'sglang" in software.check_sglang_version().fix
    assert software.check_plugin(host).status == "skipped"


def test_an_untested_sglang_gets_a_warning(monkeypatch):
    pretend_installed(monkeypatch, {"sglang": "1.1.0"})

    check = software.check_sglang_version()

    assert (check.status, "pip install 'sglang" in check.fix) == ("warning", True)


@pytest.mark.parametrize(
    ("builds", "gpus", "status", "words"),
    [
        ([NON_CUDA], 0, "ok", "its libraries load"),
        ([NON_CUDA], 8, "failed", f"pip install {CUDA}"),
        ([CUDA, NON_CUDA], 0, "failed", "overwrite each other"),
    ],
)
def test_the_mooncake_build_must_suit_the_host(monkeypatch, host, builds, gpus, status, words):
    pretend_installed(monkeypatch, dict.fromkeys(builds, "0.3.13"))

    found = software.check_mooncake(replace(host, gpus=gpus))

    assert found.status == status
    assert words in f"{found.detail} {found.fix}"


def test_a_missing_library_is_named(monkeypatch, host):
    def fail(name):
        raise ImportError("libibverbs.so.1: cannot open shared object file")

    with monkeypatch.context() as patch:
        patch.setattr("sgl_disagg_ext.wire.mooncake.library.importlib.import_module", fail)
        found = software.check_mooncake(host)

    assert "libibverbs.so.1" in found.detail
    assert "apt-get install libibverbs1" in found.fix


def test_a_plugin_list_that_leaves_us_out(host):
    found = software.check_plugin(with_environment(host, SGLANG_PLUGINS="another"))

    assert (found.status, found.fix) == (
        "failed",
        "Add mooncake_ext to SGLANG_PLUGINS, or unset it.",
    )


@pytest.mark.parametrize(
    ("code", "words"),
    [("raise ImportError('no libcudart')", "no libcudart"), ("import os; os._exit(7)", "status 7")],
)
def test_an_sglang_that_does_not_load(host, tmp_path, code, words):
    (tmp_path / "sglang.py").write_text(code)

    found = software.check_plugin(with_environment(host, PYTHONPATH=str(tmp_path)))

    assert found.status == "failed"
    assert words in found.detail


@pytest.mark.slow
def test_the_hooks_take_hold_in_the_installed_sglang(host):
    found = software.check_plugin(host)

    assert found.status == "ok", found


@pytest.mark.slow
@pytest.mark.matrix
def test_a_hook_point_that_another_plugin_removed_is_named(host, tmp_path):
    (tmp_path / "other.py").write_text(
        "def register():\n"
        "    from sglang.srt.mem_cache import common\n"
        "    del common.restore_kv_cache\n"
    )
    (metadata := tmp_path / "other-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: other\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[sglang.srt.plugins]\nother = other:register\n")

    found = software.check_plugin(with_environment(host, PYTHONPATH=str(tmp_path)))

    assert found.status == "failed"
    assert "could not hook sglang.srt.mem_cache.common.restore_kv_cache" in found.detail
