"""All that the manual of the last release showed is still there."""

import json
import re
import subprocess
import sys
from pathlib import Path

from sgl_disagg_ext import api
from tests.compat.surface import interfaces

REPOSITORY = Path(__file__).parents[2]


def test_every_flag_setting_metric_route_and_name_remains():
    released = set(Path(__file__).with_name("released.txt").read_text().splitlines())

    assert {line.split()[0] for line in released} == {"api", "flag", "setting", "metric", "route"}
    assert released - set(interfaces()) == set()


def test_the_self_check_runs_as_the_manual_shows():
    command = [sys.executable, "-m", "sgl_disagg_ext.tools.doctor._selfcheck"]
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
