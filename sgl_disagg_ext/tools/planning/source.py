"""Finds a model's config.json and hf_quant_config.json and, where it can, its checkpoint's size."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from sgl_disagg_ext.tools.planning import hub
from sgl_disagg_ext.tools.planning.config import MAX_CONFIG_BYTES, Config, ModelError
from sgl_disagg_ext.tools.workload.textfile import read_text

_QUANT_FILE = "hf_quant_config.json"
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
    quant_file: Config | None = None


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
        return _from_hub(model, revision)
    except hub.Unreachable:
        if (snapshot := hub.cached_snapshot(model, revision or "main")) is None:
            raise
        return replace(_from_disk(snapshot), model_path=model, revision=revision)


def _from_hub(name: str, revision: str | None) -> Source:
    at = revision or "main"
    config = Config.parse(f"{name}/config.json", hub.fetch_config(name, at))
    files, total = hub.fetch_file_sizes(name, at)
    may_have_one = _QUANT_FILE in files or not files
    text = hub.fetch_if_present(name, at, _QUANT_FILE) if may_have_one else None
    quant_file = None if text is None else Config.parse(f"{name}/{_QUANT_FILE}", text)
    return Source(config, name, _checkpoint_bytes(files) or total, revision, quant_file)


def _from_disk(path: Path) -> Source:
    file = path / "config.json" if path.is_dir() else path
    config, folder = _read(file), file.absolute().parent
    # What lies beside a file of another name may be another model's.
    if file.name != "config.json":
        return Source(config, str(folder))
    weights = folder.glob("*.safetensors")
    sizes = {each.name: each.stat().st_size for each in weights if each.is_file()}
    beside = file.with_name(_QUANT_FILE)
    quant_file = _read(beside) if os.path.lexists(beside) else None
    return Source(config, str(folder), _checkpoint_bytes(sizes), quant_file=quant_file)


def _read(file: Path) -> Config:
    return Config.parse(str(file), read_text(file, MAX_CONFIG_BYTES))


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
