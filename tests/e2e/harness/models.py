"""Small random-weight models, built with Transformers and saved for SGLang to load."""

import json
import random
from pathlib import Path

from tests.e2e.harness.architectures import ARCHITECTURES, COMMON
from tests.e2e.harness.drafts import add_mtp_head
from tests.e2e.harness.oracle import greedy_answer

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Model:
    def __init__(self, path, network, flags):
        self.path = path
        self.network = network
        self.config = network.config.get_text_config()
        self.flags = flags
        self._expected = {}

    def prompt(self, length, seed=0):
        """Random token ids. Prompts of different lengths or seeds share no prefix."""
        generator = random.Random(f"{length}/{seed}")
        return [generator.randrange(3, self.config.vocab_size) for _ in range(length)]

    def prompts(self, *lengths):
        return [self.prompt(length, seed) for seed, length in enumerate(lengths)]

    def expected(self, prompt, new_tokens=8):
        """Transformers' greedy tokens and log-probabilities, in float32."""
        key = (tuple(prompt), new_tokens)
        if key not in self._expected:
            self._expected[key] = greedy_answer(self.network, prompt, new_tokens)
        return self._expected[key]


class Models:
    """`models("llama", num_key_value_heads=6)` builds that model once and returns it each time."""

    def __init__(self, directory):
        self._directory = Path(directory)
        self._built = {}

    def __call__(self, family, *, seed=0, dtype="float32", tokenizer=False, mtp=False, **overrides):
        key = json.dumps([family, seed, dtype, tokenizer, mtp, overrides], sort_keys=True)
        if key not in self._built:
            path = self._directory / f"{family}-{len(self._built)}"
            self._built[key] = _build(path, family, seed, dtype, tokenizer, overrides)
            if mtp:
                add_mtp_head(self._built[key])
        return self._built[key]


def _build(path, family, seed, dtype, with_tokenizer, overrides):
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)  # The servers need the other cores.
    architecture = ARCHITECTURES[family]
    settings = COMMON | architecture.config
    flags = ["--dtype", dtype]
    if with_tokenizer:
        tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
        tokenizer.save_pretrained(path)
        settings["vocab_size"] = len(tokenizer)
    else:
        flags.append("--skip-tokenizer-init")

    model_class = getattr(transformers, architecture.model_class)
    config = model_class.config_class(**(settings | overrides))
    torch.manual_seed(seed)
    network = model_class(config).eval().requires_grad_(False)
    _make_sensitive(network)
    _remove_time_step_floor(network)
    network.save_pretrained(path)
    for old, new in architecture.renames.items():
        _rename_weights(path / "model.safetensors", old, new)

    config_path = path / "config.json"
    saved = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(saved | architecture.sglang_config(config), indent=2))
    return Model(path, network, flags)


def _rename_weights(checkpoint, old, new):
    from safetensors.torch import load_file, save_file

    weights = {name.replace(old, new): w.clone() for name, w in load_file(checkpoint).items()}
    save_file(weights, checkpoint, metadata={"format": "pt"})


def _make_sensitive(network):
    """Changes the weights whose initial values would let a wrong cache give the right answer."""
    for name, weight in network.named_parameters():
        if name.endswith("A_log"):
            # Slow decay, so that the recurrent state still remembers the start of the prompt.
            weight.uniform_(0.01, 0.2).log_()
    if network.config.tie_word_embeddings:
        # With tied embeddings, the input token would dominate and repeat for ever.
        network.get_input_embeddings().weight.mul_(0.05)
        network.model.norm.weight.add_(15)


def _remove_time_step_floor(network):
    """Transformers' Nemotron-H clamps dt to `time_step_min`. SGLang has no floor, on any device."""
    for module in network.modules():
        if hasattr(module, "time_step_limit"):
            module.time_step_limit = (0.0, float("inf"))
