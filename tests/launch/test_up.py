import socket

import pytest
import typer
from typer.testing import CliRunner

from sgl_disagg_ext.cli.up import up
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.deployment import Deployment, PairSpec
from sgl_disagg_ext.tools.launch.ports import LOOPBACK


def run_up(*arguments):
    app = typer.Typer()
    app.command()(up)
    return CliRunner().invoke(app, [str(a) for a in arguments], catch_exceptions=False)


def flag(service, name):
    return service.command[service.command.index(name) + 1]


@pytest.mark.parametrize(
    ("extra_flags", "first_decode_gpu"),
    [
        ([], "2"),
        (["--pp-size", "2"], "4"),
        (["--dp-size=3", "--pp-size", "2"], "12"),
        (["--attn-dp-size", "2"], "2"),
    ],
)
def test_decode_gets_the_gpus_after_those_of_prefill(tmp_path, extra_flags, first_decode_gpu):
    spec = PairSpec("model", 2, 4, "cuda", "mooncake_ext", 8000, extra_flags=extra_flags)
    deployment = Deployment(spec, tmp_path, spec.model)
    assert flag(deployment.prefill, "--base-gpu-id") == "0"
    assert flag(deployment.decode, "--base-gpu-id") == first_decode_gpu


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./no-such-model"], "no model at ./no-such-model"),
        (["a/b", "--reuse", "--backend", "mooncake"], "--reuse needs --backend mooncake_ext"),
        (["a/b", "2"], "Unexpected argument '2'"),
        (["a/b", "--", "--tp=2"], "Use --prefill-tp and --decode-tp"),
        (["a/b", "--device", "cuda", "--prefill-tp", "64", "--decode-tp", "64"], "need 128 GPUs"),
        (["a/b", "--device", "cuda", "--", "--pp-size", "two"], "must be a whole number"),
        (["a/b", "--device", "cpu", "--log-dir", f"{__file__}/logs"], "Cannot write logs"),
    ],
)
def test_mistakes_are_named_before_anything_starts(arguments, message):
    with pytest.raises(DisaggError, match=message):
        run_up(*arguments)


def test_a_port_in_use_is_refused():
    with socket.create_server((LOOPBACK, 0)) as listener:
        port = listener.getsockname()[1]
        with pytest.raises(DisaggError, match=f"Port {port} is not available"):
            run_up("a/b", "--port", port)


@pytest.mark.parametrize("flags", [["--api-key", "hunter2"], ["--api-key=hunter2"]])
def test_no_process_has_a_key_in_its_arguments(tmp_path, flags):
    extra = [*flags, "--admin-api-key", "hunter2", "--page-size", "16"]
    spec = PairSpec("model", 1, 1, "cuda", "mooncake_ext", 8000, extra_flags=extra)
    deployment = Deployment(spec, tmp_path, spec.model)

    for service in deployment.services:
        assert "hunter2" not in " ".join(service.command)
        assert "hunter2" in " ".join(service.environment.values())
    assert flag(deployment.decode, "--page-size") == "16"


def test_reuse_gives_both_servers_all_that_start_up_asks_for(tmp_path, monkeypatch):
    monkeypatch.delenv("SGL_DISAGG_TOKEN", raising=False)
    spec = PairSpec("model", 1, 1, "cuda", "mooncake_ext", 8000, reuse=True)

    prefill, decode, router = Deployment(spec, tmp_path, spec.model).services

    ours, theirs = (Settings.from_env(server.environment) for server in (prefill, decode))
    assert ours.reuse and theirs.reuse and ours.token == theirs.token is not None
    assert "--disaggregation-decode-enable-radix-cache" in set(decode.command) - set(
        prefill.command
    )
    assert "--routing-key-override" in router.command
