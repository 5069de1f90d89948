"""What a launch is checked for, through SGLang's own flag parser and resolution."""

import json
import os
import sys
from itertools import chain
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs, prepare_server_args

from bench.rig.shapes import attention_config
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.reuse import rules as reuse
from sgl_disagg_ext.tools.check.verdict import judge

load_plugins()

from sgl_disagg_ext.plugin import arguments, hooks, memory, unsupported  # noqa: E402
from sgl_disagg_ext.settings import Settings  # noqa: E402
from sgl_disagg_ext.wire.mooncake import wire as mooncake_wire  # noqa: E402

REFUSED_FLAGS = [
    "--attn-cp-size 2 --tp-size 2",
    "--enable-prefill-cp",
    "--enable-cp-decode-attn-tp",
    "--dcp-size 2 --tp-size 2 --disaggregation-mode prefill",
    "--enable-dsa-cache-layer-split",
    "--enable-kv-cache-sharding",
    "--enable-hisparse",
    "--enable-unified-memory",
    "--enable-page-major-kv-layout",
    "--enable-unified-cache-external-linker",
    "--enable-pd-role-switch",
    "--enable-memory-saver",
    "--enable-linear-replayssm",
    "--enable-encoder-swa-bounded-replay",
    "--use-ray",
    "--dllm-algorithm LowConfidence",
    "--disaggregation-decode-allocation-policy prefill_complete",
    "--disaggregation-decode-host-receive-threshold 0.5",
    "--speculative-algorithm STANDALONE",
    "--device xpu",
]
REFUSED_VARIABLES = {
    "SGLANG_DISAGGREGATION_DEFERRED_DECODE_KV_RELEASE": "0",
    "SGLANG_MOONCAKE_TRANSFER_ENGINE": "tent",
    "SGLANG_RUST_SERVER": "1",
    "SGLANG_USE_HND_KVCACHE": "1",
}


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(attention_config(2, 4, 32)))

    def resolve(flags="", backend="mooncake_ext", **environment):
        words = [
            "--model-path",
            str(tmp_path),
            "--device",
            "cpu",
            "--disaggregation-mode",
            "decode",
        ]
        words += ["--disaggregation-transfer-backend", backend, *flags.split()]
        with mock.patch.dict(os.environ, environment):
            server_args = prepare_server_args(words)
            server_args.resolve_once()
            resolve.environ = dict(os.environ)
        return resolving_view(server_args)

    line = ["--model-path", str(tmp_path), "--disaggregation-mode", "decode"]
    resolve.check = lambda flags: judge([*line, *flags.split()], {})
    resolve.folder = tmp_path
    return resolve


def test_loading_the_plugin_and_checking_a_launch_do_not_import_prometheus(launch):
    """It comes first, because the tests that start an engine do import it."""
    launch()

    assert "sgl_disagg_ext.plugin.manager" in sys.modules
    assert "prometheus_client" not in sys.modules


def test_every_refusal_has_a_case():
    tested = {flags.split()[0][2:].replace("-", "_") for flags in REFUSED_FLAGS}

    rules = chain(unsupported.FLAGS, *unsupported.FLAGS_OF_ONE_SIDE.values())
    # SGLang's parser takes no layout unless a plugin has added one.
    assert {name for name, _, _ in rules} - tested == {"cp_kv_layout"}
    assert list(REFUSED_VARIABLES) == list(unsupported.VARIABLES)


@pytest.mark.parametrize("flags", REFUSED_FLAGS)
def test_an_unsupported_flag_is_refused_by_name(launch, flags):
    with pytest.raises(ConfigError, match=f"{flags.split()[0]}.*transfer-backend mooncake or nixl"):
        launch(flags)
    assert flags.split()[0] in launch.check(flags).refusals[0].problem


@pytest.mark.parametrize("variable", REFUSED_VARIABLES)
def test_an_unsupported_variable_is_refused_by_name(launch, variable):
    with pytest.raises(ConfigError, match=variable):
        launch(**{variable: REFUSED_VARIABLES[variable]})


REUSE = {"SGL_DISAGG_REUSE": "1", "SGL_DISAGG_TOKEN": "secret"}


@pytest.mark.parametrize(("name", "feature"), [rule[:2] for rule in reuse.FLAGS])
def test_what_reuse_does_not_cover_is_refused_by_name(launch, name, feature):
    flag = f"--{name.replace('_', '-')}"
    value = "2" if name.endswith(("_size", "_attempts", "_backend")) else ""
    of_prefill = name in [rule[0] for rule in unsupported.FLAGS_OF_ONE_SIDE["decode"]]
    side = "--disaggregation-mode prefill" if of_prefill else reuse.DECODE_CACHE_FLAG

    with pytest.raises(ConfigError, match=rf"REUSE does not cover .*{feature} \({flag}"):
        launch(f"{side} {flag} {value}", **REUSE)


def test_reuse_is_refused_between_servers_that_may_differ(launch):
    assert not launch(reuse.DECODE_CACHE_FLAG, **REUSE).disable_radix_cache
    with pytest.raises(ConfigError, match="SGL_DISAGG_UNCHECKED"):
        launch(reuse.DECODE_CACHE_FLAG, SGL_DISAGG_UNCHECKED="weights", **REUSE)


def test_a_feature_that_a_model_turns_on_is_refused_too(launch):
    config = launch()
    settings = {name: getattr(config, name) for name, _, _ in unsupported.FLAGS}

    with pytest.raises(ConfigError, match="unified memory"):
        unsupported.refuse_unsupported(
            SimpleNamespace(**settings | {"enable_unified_memory": True})
        )


@pytest.mark.parametrize(
    "flags",
    ["--dcp-size 2", "--disaggregation-mode prefill --enable-prefill-cp --cp-strategy zigzag"],
)
def test_context_parallelism_passes_sglangs_lists_of_backends(launch, flags):
    config = launch(f"--tp-size 2 {flags}")

    assert config.disaggregation_transfer_backend == "mooncake_ext"
    assert launch.check(flags).refusals == []


def test_the_built_in_backend_is_left_alone(launch):
    config = launch("--enable-memory-saver", "mooncake", SGL_DISAGG_PATH="nonsense")

    assert config.disaggregation_decode_retraction_backup is None


@pytest.mark.parametrize("backend", ["mooncake", "mooncake_tcp"])
def test_one_variable_replaces_the_built_in_backend(launch, caplog, backend):
    with mock.patch("logging.basicConfig"):
        config = launch(
            "", backend, SGL_DISAGG_REPLACE_MOONCAKE="1", SGLANG_DISAGG_STAGING_BUFFER="1"
        )

    assert config.disaggregation_transfer_backend == "mooncake_ext"
    assert config.disaggregation_decode_retraction_backup == "mooncake_ext"
    assert "SGLANG_DISAGG_STAGING_BUFFER only tunes the built-in backend" in caplog.text


@pytest.mark.parametrize(("backend", "value"), [("nixl", "1"), ("mooncake", "0")])
def test_nothing_else_is_replaced(launch, backend, value):
    config = launch("", backend, SGL_DISAGG_REPLACE_MOONCAKE=value)

    assert config.disaggregation_transfer_backend == backend


@pytest.mark.parametrize(("chosen", "wire"), [("", "nixl"), ("auto", "nixl"), ("mapped", "mapped")])
@pytest.mark.parametrize(("backend", "replace"), [("nixl_ext", "0"), ("nixl", "1")])
def test_nixls_names_choose_its_wire_unless_mapped_is_asked_for(
    launch, backend, replace, chosen, wire
):
    env = {"SGL_DISAGG_TRANSPORT": chosen, "MC_INTRANODE_NVLINK": "1"}

    config = launch("", backend, SGL_DISAGG_REPLACE_NIXL=replace, **env)

    assert config.disaggregation_transfer_backend == "mooncake_ext"
    assert Settings.from_env(launch.environ).transport == wire


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("SGL_DISAGG_TRANSPORT", "tcp", "asks for NIXL, and SGL_DISAGG_TRANSPORT for Mooncake"),
        ("SGLANG_DISAGGREGATION_NIXL_BACKEND", "LIBFABRIC", "'LIBFABRIC' is not supported"),
        ("SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS", '{"a": 1}', "not a JSON object of strings"),
    ],
)
def test_what_nixl_cannot_honour_is_refused_by_name(launch, variable, value, cause):
    with pytest.raises(ConfigError, match=cause):
        launch("", "nixl_ext", **{"SGL_DISAGG_TRANSPORT": ""} | {variable: value})


def test_a_model_whose_pool_we_lack_is_refused_before_its_weights_load(launch):
    config = attention_config(2, 4, 32, indexer_n_heads=4)
    (launch.folder / "config.json").write_text(json.dumps(config))

    with pytest.raises(ConfigError, match="the KV pool of QSA"):
        launch()


def test_the_store_is_the_default_and_an_explicit_backup_wins(launch):
    flag = "--disaggregation-decode-retraction-backup cpu_tensor"

    assert launch().disaggregation_decode_retraction_backup == "mooncake_ext"
    assert launch(flag).disaggregation_decode_retraction_backup == "cpu_tensor"


def test_a_bad_setting_stops_the_launch(launch):
    with pytest.raises(ConfigError, match="SGL_DISAGG_STAGING_MB='lots'"):
        launch(SGL_DISAGG_STAGING_MB="lots")


def test_the_extra_buffer_needs_the_radix_cache(launch):
    with pytest.raises(ConfigError, match="add --disaggregation-decode-enable-radix-cache"):
        launch("--mamba-radix-cache-strategy extra_buffer")


def test_an_ib_device_is_validated_unless_tcp_was_asked_for(launch):
    flag = "--disaggregation-ib-device no_such_device"

    with pytest.raises(
        ConfigError, match=r"--disaggregation-ib-device: .*SGL_DISAGG_TRANSPORT=tcp"
    ):
        launch(flag)
    assert launch(flag, SGL_DISAGG_TRANSPORT="tcp").disaggregation_ib_device is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_ib_device_file_is_read_however_it_was_saved(launch, tmp_path, monkeypatch, encoding):
    (file := tmp_path / "devices.json").write_text('{\r\n"0": "mlx5_0"}\r\n', encoding)
    sysfs, isdir, listdir = "/sys/class/infiniband", os.path.isdir, os.listdir
    monkeypatch.setattr(os.path, "isdir", lambda path: path == sysfs or isdir(path))
    monkeypatch.setattr(os, "listdir", lambda path: ["mlx5_0"] if path == sysfs else listdir(path))

    config = launch(f"--disaggregation-ib-device {file}")

    assert json.loads(config.disaggregation_ib_device) == {"0": "mlx5_0"}


@pytest.mark.parametrize("form", ["list", "json", "file"])
def test_every_form_of_the_ib_device_reaches_the_engine(tmp_path, monkeypatch, form):
    by_gpu = json.dumps({"0": "mlx5_0", "1": "mlx5_2,mlx5_3"})
    (file := tmp_path / "devices.json").write_text(by_gpu)
    given = {"list": "mlx5_2,mlx5_3", "json": by_gpu, "file": str(file)}[form]
    monkeypatch.setattr(mooncake_wire, "MooncakeWire", lambda host, request, *_: request)
    kv_args = SimpleNamespace(ib_device=given, gpu_id=1)

    request = memory.wire_for("", kv_args, Settings(), None, True)

    assert (request.protocol, request.ib_devices) == ("rdma", "mlx5_2,mlx5_3")


@pytest.mark.parametrize(
    "allocator",
    [
        {"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "NVLINK"},
        {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
    ],
)
def test_efa_refuses_virtual_memory_as_sglangs_own_backend_does(allocator):
    from sglang.srt.disaggregation.mooncake import utils

    environ = {"MOONCAKE_PROTOCOL": "efa", **allocator}
    with mock.patch.dict(os.environ, environ), pytest.raises(ValueError, match="efa"):
        utils._validate_efa_allocator_compatibility(*utils.check_mooncake_custom_mem_pool_enabled())

    (refusal,) = judge(["--disaggregation-mode", "prefill"], environ).refusals

    assert refusal.problem.startswith("EFA cannot")


@pytest.mark.parametrize(("protocol", "planned"), [("efa", False), ("rdma", True)])
def test_efa_turns_post_capture_sizing_off(monkeypatch, protocol, planned):
    monkeypatch.setenv("MOONCAKE_PROTOCOL", protocol)
    hook = hooks.HOOKS["sglang.srt.arg_groups.overrides.post_capture_kv_sizing_planned"]

    server_args = ServerArgs(model_path="dummy", disaggregation_transfer_backend="mooncake_ext")

    assert hook(lambda _: True, server_args) is planned


def test_a_hook_that_did_not_take_hold_stops_the_launch(launch, monkeypatch):
    monkeypatch.setattr("sglang.srt.mem_cache.common.restore_kv_cache", lambda: None)

    with pytest.raises(ConfigError, match=r"could not hook sglang.srt.mem_cache.common.restore_kv"):
        launch()


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, names in hooks.NAMES.items() for name in names]
)
def test_a_name_that_sglang_no_longer_uses_stops_the_launch(launch, monkeypatch, module, name):
    names_in = hooks._names_in
    monkeypatch.setattr(hooks, "_names_in", lambda module: names_in(module) - {name})

    with pytest.raises(ConfigError, match=f"{name} in sglang.srt.{module}"):
        launch()


def test_an_unknown_release_whose_hooks_fit_runs_with_a_warning(launch, monkeypatch, caplog):
    monkeypatch.setattr(arguments, "sglang_version", lambda: "1.1.0")

    with mock.patch("logging.basicConfig"):
        assert launch().disaggregation_transfer_backend == "mooncake_ext"

    assert "has not been tested with SGLang 1.1.0" in caplog.text


def test_a_release_without_our_first_hook_stops_only_those_who_chose_us(monkeypatch):
    monkeypatch.setattr(type(arguments.release()), "last_resolution_step", "a_step_that_has_gone")
    monkeypatch.setattr(arguments, "_when_chosen", lambda args, previous: previous(args))
    arguments.register()

    monkeypatch.setenv("SGL_DISAGG_REPLACE_MOONCAKE", "1")
    with pytest.raises(SystemExit, match=r"(?s)a_step_that_has_gone.*Run: pip install 'sglang"):
        arguments.register()
