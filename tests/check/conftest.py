import json

import pytest

from sgl_disagg_ext.tools.check.verdict import judge

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_attention_heads": 16,
    "num_hidden_layers": 4,
    "vocab_size": 256,
}


@pytest.fixture
def model(tmp_path, monkeypatch):
    """The folder ./m, in the working directory."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m").mkdir()

    def save(**changes):
        (tmp_path / "m" / "config.json").write_text(json.dumps(LLAMA | changes))

    save()
    return save


@pytest.fixture
def judge_file(model, tmp_path):
    def run(text, name="run.sh", environ=None, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return judge([name], environ or {})

    return run
