import json
import shlex
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.errors import DisaggError
from tests.planning.configs import LLAMA, QWEN_NEXT


def run(*arguments):
    return CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)


def saved(folder, config):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_the_tables_show_routes_pools_limit_and_warnings(tmp_path):
    result = run(saved(tmp_path, QWEN_NEXT), "--prefill-tp", 4, "--decode-tp", 4)

    text = " ".join(result.stdout.split())
    assert result.exit_code == 0
    assert "3 3 KV head 1" in text
    assert "state heads 24–31" in text
    assert "A request sends 265.7 MiB: KV 192.0 MiB, Mamba state 73.7 MiB." in text
    for words in ("Mamba pool ~", "Limited by Mamba state KV cache", "estimate", "DeepEP"):
        assert words in text


def test_a_pasted_command_keeps_an_awkward_path_whole(tmp_path):
    folder = saved(tmp_path / "it's $(my) [bold]model; ok", LLAMA)

    lines = run(folder, "--decode-host", "::1", "--kv-cache-dtype", "fp8_e4m3").stdout.splitlines()

    words = shlex.split(lines[lines.index("# Decode") + 1])
    assert words[:5] == [
        "SGL_DISAGG_STAGING_MB=1024",
        "sglang",
        "serve",
        "--model-path",
        str(folder),
    ]
    assert words[words.index("--kv-cache-dtype") + 1] == "fp8_e4m3"
    assert "http://[::1]:30001" in shlex.split(lines[-1])


def test_json_needs_neither_torch_nor_sglang(tmp_path):
    program = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'sglang', 'transformers', "
        "'mooncake', 'huggingface_hub'])); from sgl_disagg_ext.cli.main import main; main()"
    )
    arguments = ["plan", saved(tmp_path, LLAMA), "--input-len", "8", "--json"]

    output = subprocess.check_output([sys.executable, "-c", program, *arguments], timeout=60)

    assert json.loads(output)["transfer"]["bytes_per_request"] == 1 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--gpu-memory", "nan"], "--gpu-memory is in GiB"),
        (["--gpu-memory", "81920"], "--gpu-memory is in GiB"),
        (["--weights", "-1"], "--weights is in GiB"),
        (["--mem-fraction-static", "85"], "between 0 and 1"),
        (["--prefill-host", "node:30000"], "without a port"),
        (["--revision", "v2"], "is a local path"),
        (["--prefill-tp", "5"], "cannot run with --prefill-tp 5"),
    ],
)
def test_mistakes_are_named(tmp_path, arguments, message):
    with pytest.raises(DisaggError, match=message):
        run(saved(tmp_path, LLAMA), *arguments)
