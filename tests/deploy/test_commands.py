"""Every flag and variable in deploy/ is one that its program knows."""

import argparse
import json
import re
import shlex
import sys

import pytest
import typer

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.settings import PREFIX, Settings
from sgl_disagg_ext.tools.launch.commands import router_flags
from tests.deploy.files import (
    DEPLOY,
    ROOT,
    SERVER_UNIT,
    UNIT,
    compose_process,
    dynamo_pod,
    kubernetes_process,
    pod,
    run,
)

PLATFORMS = pytest.mark.parametrize("process_of", [compose_process, kubernetes_process])

# In a process of its own, because loading plugins changes SGLang for good.
PARSE_SERVER_FLAGS = """
import argparse, json, sys
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from sgl_disagg_ext.plugin.unsupported import refuse_unsupported

load_plugins()
parser = argparse.ArgumentParser(allow_abbrev=False)
ServerArgs.add_cli_args(parser)
for flags in json.load(sys.stdin):
    refuse_unsupported(ServerArgs.from_cli_args(parser.parse_args(flags)))
"""


def test_every_variable_is_a_setting():
    paths = [p for p in DEPLOY.glob("*/*") if p.parent.name != "cpu"]
    paths += [ROOT / "docs/deploy.md", ROOT / "docs/metrics.md"]
    named = {name for path in paths for name in re.findall(rf"{PREFIX}(\w+)", path.read_text())}

    assert named
    assert named - {field.upper() for field in Settings.__struct_fields__} == set()


@PLATFORMS
def test_the_sides_agree_and_share_the_daemons_token(process_of):
    prefill, decode, daemon = (
        Settings.from_env(process_of(name).environment)
        for name in ("prefill", "decode", "bootstrap")
    )

    assert prefill == decode
    assert prefill.token == daemon.token is not None
    assert not decode.allows_prefill("203.0.113.7")


@PLATFORMS
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_server_has_its_role_our_backend_and_metrics(process_of, role):
    process = process_of(role)

    assert process.command[:2] == ["sglang", "serve"]
    assert process.flag("--disaggregation-mode") == role
    assert process.flag("--disaggregation-transfer-backend") == BACKEND_NAME
    assert "--enable-metrics" in process.command


@pytest.mark.slow
def test_sglang_parses_the_server_flags_and_the_backend_supports_them():
    flags = [
        process_of(role).command[2:]
        for process_of in (compose_process, kubernetes_process)
        for role in ("prefill", "decode")
    ]

    run(sys.executable, "-c", PARSE_SERVER_FLAGS, input=json.dumps(flags))


@PLATFORMS
def test_the_router_parses_its_flags(process_of):
    from smg.router_args import RouterArgs

    command = process_of("router").command
    parser = argparse.ArgumentParser(allow_abbrev=False)
    RouterArgs.add_cli_args(parser)

    assert command[:2] == ["smg", "launch"]
    assert RouterArgs.from_cli_args(parser.parse_args(command[2:])).pd_disaggregation


@PLATFORMS
def test_the_router_has_the_flags_that_up_and_the_readme_give_it(process_of):
    assert set(router_flags()) <= set(process_of("router").command)
    assert set(router_flags()) <= set((ROOT / "README.md").read_text().split())


def stop_commands():
    def before_stop(spec):
        command = spec["lifecycle"]["preStop"]["exec"]["command"]
        return shlex.split(command[2]) if command[0] == "sh" else command

    roles, graphs = ("prefill", "decode"), ("graph.yaml", "graph-gb200.yaml")
    pods = [pod(role)["spec"] for role in roles]
    pods += [dynamo_pod(role, graph) for role in roles for graph in graphs]
    found = [(before_stop(x["containers"][0]), x["terminationGracePeriodSeconds"]) for x in pods]
    unit = dict(re.findall(r"^(\w+)=-?(.*)", SERVER_UNIT.read_text(), re.M))
    return [*found, (shlex.split(unit["ExecStop"]), int(unit["TimeoutStopSec"]))]


@pytest.mark.parametrize(("command", "allowed_seconds"), stop_commands())
def test_a_server_is_drained_before_it_is_stopped(command, allowed_seconds):
    _, name, *flags = command
    parsed = typer.main.get_command(app).commands[name].make_context(name, flags).params

    assert name == "drain"
    assert parsed["timeout"] + 30 <= allowed_seconds


def daemon_arguments():
    dockerfile = (DEPLOY / "docker/daemon.Dockerfile").read_text()
    return {
        "image": json.loads(re.search(r"^CMD (.*)", dockerfile, re.M)[1]),
        "kubernetes": kubernetes_process("bootstrap").command[1:],
        "systemd": shlex.split(re.search(r"^ExecStart=(.*)", UNIT.read_text(), re.M)[1])[1:],
    }


@pytest.mark.parametrize("where", daemon_arguments())
def test_the_daemon_parses_its_flags_and_listens_on_every_interface(where):
    name, *flags = daemon_arguments()[where]
    parsed = typer.main.get_command(app).commands[name].make_context(name, flags).params

    assert (parsed["host"], parsed["port"]) == ("0.0.0.0", 8998)
