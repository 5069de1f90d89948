"""The 290 published deployments of `../shared/data/pd-recipes.jsonl` (Apache-2.0)."""

import json

from tests.workload.commands import public_data

CHECKPOINTS = {
    "dsr1": "deepseek-ai--DeepSeek-R1",
    "dsv4": "deepseek-ai--DeepSeek-V4-Pro",
    "glm5": "zai-org--GLM-5",
    "qwen3": "Qwen--Qwen3-32B",
    "qwen3.5": "Qwen--Qwen3.5-397B-A17B",
}
ROLES = ("prefill", "decode")


def published_recipes():
    return [json.loads(line) for line in public_data("pd-recipes.jsonl").read_text().splitlines()]


def save_recipe(recipe, file):
    """In the form in which it was published. JSON is YAML too."""
    backend = {f"{role}_environment": recipe[role]["env"] for role in ROLES}
    backend["sglang_config"] = {role: recipe[role]["flags"] for role in ROLES}
    model = public_data("model-configs") / CHECKPOINTS[recipe["family"]]
    file.write_text(json.dumps({"model": {"path": str(model)}, "backend": backend}))
    return str(file)
