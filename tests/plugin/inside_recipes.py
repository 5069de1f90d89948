"""`check` against start-up, on 290 published deployments.

Start-up's side shares no reading of flags with `check`: SGLang's parser makes the arguments, and
the plugin's hook gets them with the recipe's variables in this process's environment.
"""

import argparse
import os
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import pytest
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import REMOVED_FLAGS, ServerArgs

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.tools.check.verdict import judge
from tests.check.recipes import ROLES, published_recipes, save_recipe

load_plugins()

from sgl_disagg_ext.plugin import arguments, placement  # noqa: E402

ServerArgs.add_cli_args(PARSER := argparse.ArgumentParser())
# The recipes are for SGLang 0.5. Its 1.0 has renamed or dropped these flags, or values of them.
RENAMED = {"mamba-scheduler-strategy": "mamba-radix-cache-strategy"}
DROPPED = {flag[2:] for flag in REMOVED_FLAGS} | {
    *("cuda-graph-bs", "cuda-graph-max-bs", "moe-a2a-backend", "speculative-moe-a2a-backend")
}


@pytest.fixture(autouse=True)
def build(monkeypatch):
    """Mooncake as it is built for GB200, for which most recipes were written."""
    build = SimpleNamespace(SUPPORT_MNNVL=True)
    monkeypatch.setattr(arguments, "load_mooncake", lambda: build)
    monkeypatch.setattr(arguments, "_install_hooks", lambda: None)
    return build


def refusal_at_start_up(role, side):
    words = ["--model-path", "model", "--device", "cuda", "--disaggregation-mode", role]
    for flag, value in side["flags"].items():
        if value is not False and flag not in DROPPED:
            flag = f"--{RENAMED.get(flag, flag)}"
            words += [flag] if value is True else [flag, str(value)]
    switch = {"SGL_DISAGG_REPLACE_MOONCAKE": "1", "SGL_DISAGG_REPLACE_NIXL": "1"}
    with mock.patch.dict(os.environ, side["env"] | switch):
        os.environ.pop("SGL_DISAGG_TRANSPORT", None)
        os.environ.pop("MC_FORCE_TCP", None)
        try:
            server_args = ServerArgs.from_cli_args(PARSER.parse_known_args(words)[0])
            arguments._when_chosen(server_args, lambda _: None)
        except ConfigError as error:
            return str(error)
    return None


@pytest.fixture(scope="module")
def verdicts(tmp_path_factory):
    file = tmp_path_factory.mktemp("recipes") / "recipe.yaml"
    return [(recipe, judge([save_recipe(recipe, file)], {})) for recipe in published_recipes()]


def test_check_and_start_up_refuse_the_same_servers_for_the_same_reasons(verdicts):
    outcomes = Counter()
    for recipe, verdict in verdicts:
        checked = {
            server.split()[0]: f"{each.problem}. {each.remedy}"
            for each in verdict.refusals
            for server in each.servers
        }
        started = {role: refusal_at_start_up(role, recipe[role]) for role in ROLES}
        assert checked == {role: why for role, why in started.items() if why}
        outcomes[(verdict.verdict, *(why.split()[0] for why in checked.values()))] += 1

    assert outcomes == {
        ("accepted",): 288,
        ("refused", "--mamba-radix-cache-strategy"): 2,
    }


def test_nixls_recipes_need_only_one_variable(verdicts):
    flag = "disaggregation-transfer-backend"
    on_nixl = [
        verdict for recipe, verdict in verdicts if recipe["decode"]["flags"].get(flag) == "nixl"
    ]

    remedies = {change.remedy for verdict in on_nixl for change in verdict.changes}

    assert remedies == {"To switch, set SGL_DISAGG_REPLACE_NIXL=1."}
    assert Counter(verdict.verdict for verdict in on_nixl) == {"accepted": 198}


def test_check_names_each_heartbeat_limit_that_a_rank_would_wait_days_for(verdicts, monkeypatch):
    monkeypatch.setattr(placement, "get_disagg", mock.Mock)
    named = 0
    for recipe, verdict in verdicts:
        with mock.patch.dict(os.environ, recipe["decode"]["env"]):
            days = placement.own_limits()["peer_timeout"] / 86400

        is_named = any(f"wait {days:.1f} days for a" in each.problem for each in verdict.hazards)
        assert is_named == (days > 1)
        named += is_named

    assert named == 216


def test_a_build_that_ignores_the_request_for_mnnvl_is_not_refused(build):
    side = {"flags": {}, "env": {"MC_FORCE_MNNVL": "1"}}
    assert "custom pool" in refusal_at_start_up("decode", side)

    build.SUPPORT_MNNVL = False

    assert refusal_at_start_up("decode", side) is None
