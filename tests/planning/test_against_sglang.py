"""Transformers' default config of each architecture, as `plan` and as SGLang read it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from sgl_disagg_ext.tools.planning.architectures import read_model, text_config
from sgl_disagg_ext.tools.planning.layouts import make_layout
from sgl_disagg_ext.tools.planning.source import find_model
from sgl_disagg_ext.tools.planning.storage import choose_storage
from sgl_disagg_ext.tools.planning.weights import count_parameters
from sgl_disagg_ext.tools.planning.wishes import Server, Wishes
from tests.planning.sglang_shapes import NAMES

pytestmark = [pytest.mark.slow, pytest.mark.matrix]


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("configs")
    subprocess.run(
        [sys.executable, "-m", "tests.planning.sglang_shapes", directory],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SGLANG_PLATFORM": "disagg_cpu", "HF_HUB_OFFLINE": "1"},
        check=True,
    )
    return directory


@pytest.mark.parametrize("name", NAMES)
def test_layers_and_bytes_equal_sglangs(directory, name):
    expected = json.loads((directory / "report.json").read_text())[name]
    whole = find_model(str(directory / name)).config
    model, config = read_model(whole), text_config(whole)
    storage = choose_storage(
        model, config, Wishes(prefill=Server("prefill"), decode=Server("decode"))
    )

    assert storage.dtype == expected["dtype"]
    for tp, row_bytes in expected["row_bytes"].items():
        layout = make_layout(model, storage, int(tp))
        assert {s.name: list(s.parts[0].layers) for s in layout.streams} == expected["layers"]
        assert {
            stream: layout.stream(stream).row_bytes(int(tp)) for stream in row_bytes
        } == row_bytes
    if expected["parameters"]:
        assert sum(count_parameters(model, config)) == pytest.approx(
            expected["parameters"], rel=0.02
        )
