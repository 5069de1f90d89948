"""Finds a model's config.json and, where it can, the size of its checkpoint."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_disagg_ext.tools.planning import hub
from sgl_disagg_ext.tools.planning.config import MAX_CONFIG_BYTES, Config, ModelError
from sgl_disagg_ext.tools.workload.textfile import read_text

_HUB_NAME = re.compile(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", re.ASCII)
_SHARD = re.compile(r"-of-(\d+)\.safetensors$")
# A clone made without Git LFS has pointers of about 130 bytes in place of the weights.
_MIN_WEIGHT_FILE_BYTES = 1024


@dataclass(frozen=True)
class Source:
    config: Config
    # What SGLang's --model-path takes.
    model_path: str
    checkpoint_bytes: int | None = None
    revision: str | None = None


def find_model(model: str, revision: str | None = None) -> Source:
    path = os.path.expanduser(model)
    if os.path.exists(path):
        if revision:
            raise ModelError(f"--revision is for Hugging Face names, and {model} is a local path.")
        return _from_disk(Path(path))
    if model.lower().endswith(".json") or not _HUB_NAME.fullmatch(model):
        raise ModelError(
            f"{model!r} is not a file, a folder or a Hugging Face name such as Qwen/Qwen3-8B."
        )
    try:
        text = hub.fetch_config(model, revision or "main")
    except hub.Unreachable:
        if (snapshot := hub.cached_snapshot(model, revision or "main")) is None:
            raise
        return replace(_from_disk(snapshot), model_path=model, revision=revision)
    config = Config.parse(f"{model}/config.json", text)
    files, total = hub.fetch_file_sizes(model, revision or "main")
    return Source(config, model, _checkpoint_bytes(files) or total, revision)


def _from_disk(path: Path) -> Source:
    file = path / "config.json" if path.is_dir() else path
    config = Config.parse(str(file), read_text(file, MAX_CONFIG_BYTES))
    folder = file.absolute().parent
    # Weights that lie beside a file of another name may be another model's.
    weights = folder.glob("*.safetensors") if file.name == "config.json" else ()
    sizes = {each.name: each.stat().st_size for each in weights if each.is_file()}
    return Source(config, str(folder), _checkpoint_bytes(sizes))


def _checkpoint_bytes(files: Mapping[str, int]) -> int | None:
    """None unless every shard is there. Mistral's consolidated file is a second copy."""
    shards = {
        name: size
        for name, size in files.items()
        if name.endswith(".safetensors")
        and "/" not in name
        and not name.startswith("consolidated")
        and size >= _MIN_WEIGHT_FILE_BYTES
    }
    expected = max((int(found[1]) for name in shards if (found := _SHARD.search(name))), default=1)
    return sum(shards.values()) if len(shards) >= expected else None
