"""A random LoRA adapter, and the model that results from adding it to the weights."""

import copy
import json

from tests.e2e.harness.models import Model

RANK = 8
TARGETS = ("q_proj", "k_proj", "v_proj", "o_proj")


def save_adapter(model, path, seed=1):
    import torch
    from safetensors.torch import save_file

    merged, weights = copy.deepcopy(model.network), {}
    generator = torch.Generator().manual_seed(seed)
    for name, layer in merged.named_modules():
        if name.endswith(TARGETS):
            down = torch.randn(RANK, layer.in_features, generator=generator) * 0.2
            up = torch.randn(layer.out_features, RANK, generator=generator) * 0.2
            layer.weight += up @ down
            prefix = f"base_model.model.{name}"
            weights |= {f"{prefix}.lora_A.weight": down, f"{prefix}.lora_B.weight": up}
    path.mkdir()
    save_file(weights, path / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (path / "adapter_config.json").write_text(json.dumps(config))
    return Model(model.path, merged, model.flags)
