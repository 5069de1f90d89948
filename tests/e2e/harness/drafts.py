"""Draft models for speculative decoding, which Transformers does not build.

A wrong draft cache never changes the tokens, only how many are accepted. The random MTP and EAGLE
heads are hardly ever accepted, so only a draft that imitates its target can show that.
"""

import json

CHAIN = [
    *("--speculative-num-steps", "2", "--speculative-num-draft-tokens", "3"),
    *("--speculative-eagle-topk", "1"),
]
MTP_FLAGS = ["--speculative-algorithm", "NEXTN", *CHAIN]
NGRAM_FLAGS = [
    *("--speculative-algorithm", "NGRAM", "--speculative-num-draft-tokens", "4"),
    *("--speculative-ngram-min-bfs-breadth", "1", "--speculative-ngram-max-bfs-breadth", "1"),
]


def standalone_flags(draft):
    """With the target as its own draft, many tokens are accepted. A draft skips the first token."""
    path = ["--speculative-draft-model-path", str(draft.path)]
    return ["--speculative-algorithm", "STANDALONE", *path, *CHAIN]


def eagle_flags(llama, projection=None):
    """Saves an EAGLE head beside a Llama model, and returns the flags that use it."""
    from safetensors.torch import save_file

    path = llama.path.with_name(f"{llama.path.name}-eagle")
    path.mkdir(exist_ok=True)
    weights = _copy_of_layer(llama, 0, "layers.0.")
    weights["fc.weight"] = _projection(llama) if projection is None else projection
    weights["fc.bias"] = weights.pop("layers.0.input_layernorm.weight") * 0
    save_file(weights, path / "model.safetensors")
    config = json.loads((llama.path / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle"], "num_hidden_layers": 1}
    (path / "config.json").write_text(json.dumps(config))
    return ["--speculative-algorithm", "EAGLE", "--speculative-draft-model-path", str(path), *CHAIN]


def eagle3_flags(llama):
    """The flags for an EAGLE3 head whose weights SGLang makes up."""
    path = llama.path.with_name(f"{llama.path.name}-eagle3")
    path.mkdir(exist_ok=True)
    config = json.loads((llama.path / "config.json").read_text())
    config |= {"architectures": ["LlamaForCausalLMEagle3"], "num_hidden_layers": 1}
    config["draft_vocab_size"] = None
    (path / "config.json").write_text(json.dumps(config))
    draft = ["--speculative-draft-model-path", path, "--speculative-draft-load-format", "dummy"]
    return ["--speculative-algorithm", "EAGLE3", *draft, *CHAIN]


def imitating_eagle_flags(llama):
    """An EAGLE head that computes what a one-layer Llama does. It rescales the model's embeddings.

    The head has no input norm, which changes nothing once every embedding has a norm of one.
    """
    import torch

    embeddings = llama.network.get_input_embeddings().weight
    embeddings.copy_(torch.nn.functional.rms_norm(embeddings, embeddings.shape[1:], eps=1e-12))
    llama.network.save_pretrained(llama.path)
    size = llama.config.hidden_size
    return eagle_flags(llama, torch.eye(size, 2 * size))


def add_mtp_head(qwen):
    """Adds the `mtp.*` weights that a real Qwen3.5 checkpoint holds."""
    from safetensors.torch import load_file, save_file

    layer = qwen.config.layer_types.index("full_attention")
    head = _copy_of_layer(qwen, layer, "mtp.layers.0.") | {"mtp.fc.weight": _projection(qwen)}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        head[f"mtp.{norm}.weight"] = qwen.network.model.norm.weight.clone()
    checkpoint = qwen.path / "model.safetensors"
    weights = {name: weight.clone() for name, weight in load_file(checkpoint).items()}
    save_file(weights | head, checkpoint, metadata={"format": "pt"})


def _copy_of_layer(model, index, prefix):
    weights = model.network.model.layers[index].state_dict()
    return {prefix + name: weight.clone() for name, weight in weights.items()}


def _projection(model):
    """Maps a token's embedding and the target's hidden state to the draft's input."""
    import torch

    size = model.config.hidden_size
    return torch.randn(size, 2 * size, generator=torch.Generator().manual_seed(0)) * size**-0.5


def self_draft_rounds(model, prompt, new_tokens):
    """The `spec_verify_ct` of a request whose draft imitates `model`, with right caches."""
    tokens = model.expected(prompt, new_tokens).tokens
    done, rounds = 1, 0
    while done < new_tokens:
        proposed = model.expected(prompt[1:] + tokens[:done], 2).tokens
        accepted = max(n for n in range(3) if proposed[:n] == tokens[done : done + n])
        done += 1 + accepted
        rounds += 1
    return rounds
