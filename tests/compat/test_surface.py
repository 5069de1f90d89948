"""All that each release offered is still there. `inside_surface.py` checks the plugin."""

import importlib
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from sgl_disagg_ext import api
from sgl_disagg_ext.protocol.slots import SlotPool
from tests.compat.surface import RELEASES, broken_in, interfaces, takes_the_same_calls

REPOSITORY = Path(__file__).parents[2]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda file: file.stem)


@each_release
def test_every_name_remains_and_takes_the_same_calls(release):
    assert broken_in(release, plugin=False) == []


@each_release
def test_every_flag_setting_metric_and_route_remains(release):
    released = set(json.loads(release.read_text())["interfaces"])

    assert {line.split()[0] for line in released} == {"flag", "setting", "metric", "route"}
    assert released - set(interfaces()) == set()


def test_a_lost_name_is_noticed(monkeypatch):
    monkeypatch.delattr(SlotPool, "take")

    assert broken_in(RELEASES[0], plugin=False) == [
        "sgl_disagg_ext.protocol.slots.SlotPool.take is gone"
    ]


@pytest.mark.parametrize(
    ("today", "same"),
    [
        ("a b=1 *c=2 *d=3", True),
        ("a=0 b=1 c=2", True),
        ("b=1 a=0 *c=2", False),
        ("a b=5 *c=2", False),
        ("a b=1", False),
        ("a b=1 *c=2 *d", False),
    ],
)
def test_a_changed_signature_is_noticed(today, same):
    assert takes_the_same_calls(["a", "b=1", "*c=2"], today.split()) is same


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("transfer.engine", "wire.engine"),
        ("doctor", "tools.doctor"),
        ("doctor.host", "tools.doctor.host"),
    ],
)
def test_an_old_path_gives_the_very_module_that_moved(old, new):
    modules = [importlib.import_module(f"sgl_disagg_ext.{name}") for name in (old, new)]

    assert modules[0] is modules[1]


def test_a_moved_package_has_no_module_that_it_lacked():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("sgl_disagg_ext.doctor.absent")


def test_a_moved_module_still_runs_as_a_command():
    command = [sys.executable, "-m", "sgl_disagg_ext.plugin.selfcheck"]
    finished = subprocess.run(
        command, env={"SGLANG_PLUGINS": "other"}, cwd=REPOSITORY, capture_output=True
    )

    assert "leaves out mooncake_ext" in json.loads(finished.stdout)["detail"]


def test_the_api_page_names_all_of_the_api_and_its_example_runs(tmp_path, monkeypatch, capsys):
    page = (REPOSITORY / "docs/api.md").read_text()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "torch_dtype": "bfloat16",
        "num_hidden_layers": 2,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "hidden_size": 512,
        "intermediate_size": 1024,
        "vocab_size": 1000,
    }
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.chdir(tmp_path)

    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {})

    assert "--tp-size 4" in capsys.readouterr().out
    assert [name for name in api.__all__ if f"`{name}" not in page] == []
