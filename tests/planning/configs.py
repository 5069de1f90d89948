"""The configs of real checkpoints, and a short way to plan one.

They are in `../shared/data/model-configs/`, from NVIDIA's aiconfigurator (Apache-2.0). A test that
needs one skips without it.
"""

import json
import shlex
from dataclasses import dataclass, field

from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.lines import read_lines, with_lines
from sgl_disagg_ext.tools.planning.planner import plan_deployment
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.wishes import Server, Wishes
from tests.workload.commands import public_data

QUANT_FILE = "hf_quant_config.json"
# These are at the top of a config that has a text_config.
_OUTER = ("architectures", "text_config", "quantization_config", "compression_config")


@dataclass(frozen=True)
class Checkpoint:
    """It is read only when a test runs. `checkpoint | fields` changes its language model."""

    name: str
    changes: dict = field(default_factory=dict)

    def __or__(self, changes):
        return Checkpoint(self.name, self.changes | changes)

    def files(self):
        folder = public_data("model-configs") / self.name
        files = {file.name: json.loads(file.read_text()) for file in folder.glob("*.json")}
        config = files["config.json"]
        text = config.get("text_config", config)
        for name, value in self.changes.items():
            (config if name in _OUTER else text)[name] = value
        return files

    def save(self, folder):
        folder.mkdir(exist_ok=True)
        for name, values in self.files().items():
            (folder / name).write_text(json.dumps(values))
        return folder


def all_checkpoints():
    return [Checkpoint(folder.name) for folder in sorted(public_data("model-configs").iterdir())]


LLAMA = Checkpoint("meta-llama--Meta-Llama-3.1-8B")
DEEPSEEK = Checkpoint("deepseek-ai--DeepSeek-V3")
DEEPSEEK_DSA = Checkpoint("deepseek-ai--DeepSeek-V3.2")
DEEPSEEK_V4 = Checkpoint("deepseek-ai--DeepSeek-V4-Flash")
QWEN = Checkpoint("Qwen--Qwen3.5-35B-A3B")
QWEN_MOE = Checkpoint("Qwen--Qwen3-235B-A22B")
NEMOTRON = Checkpoint("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")
GEMMA = Checkpoint("google--gemma-4-26B-A4B")
GPT_OSS = Checkpoint("openai--gpt-oss-20b")
# The public config has names that SGLang lacks. These are SGLang's own for the same fields.
MINIMAX = Checkpoint("MiniMaxAI--MiniMax-M3") | {
    "architectures": ["MiniMaxM3SparseForCausalLM"],
    "model_type": "mixtral",
}
# No public config is of these two, so they have Llama's shape.
INKLING = LLAMA | {
    "architectures": ["InklingForConditionalGeneration"],
    "model_type": "inkling_model",
    "local_layer_ids": list(range(0, 32, 2)),
    "swa_num_key_value_heads": 16,
    "use_sconv": True,
}
EAGLE3 = LLAMA | {
    "architectures": ["LlamaForCausalLMEagle3"],
    "num_hidden_layers": 1,
    "draft_vocab_size": 32000,
}


def plan_for(
    checkpoint, prefill_tp=1, decode_tp=1, *, decode_dp=1, gib=80, line="", size=None, **wishes
):
    """`line` is what follows `--`, and `size` the bytes of the checkpoint's files."""
    files = {name: Config(name, values) for name, values in checkpoint.files().items()}
    source = Source(files["config.json"], "org/model", size, quant_file=files.get(QUANT_FILE))
    servers = {
        "prefill": Server("prefill", prefill_tp, 1, gib),
        "decode": Server("decode", decode_tp, decode_dp, gib),
    }
    lines = read_lines(["org/model", *shlex.split(line)], {})
    return plan_deployment(source, with_lines(Wishes(**servers, **wishes), lines, wishes))
