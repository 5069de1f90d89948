"""Finds a model's config.json and hf_quant_config.json and, where it can, its checkpoint's size."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from sgl_disagg_ext.tools.planning.config import MAX_CONFIG_BYTES, Config, ModelError
from sgl_disagg_ext.tools.workload.textfile import read_text

_CONFIG_FILE, _QUANT_FILE = "config.json", "hf_quant_config.json"
_SHARD = re.compile(r"-of-(\d{1,9})\.safetensors$")
# A clone made without Git LFS has pointers of about 130 bytes in place of the weights.
_MIN_WEIGHT_FILE_BYTES = 1024
_HUB_SECONDS = 20
_OTHERWISE = "or give the path of its config.json"


class OutOfReach(ModelError):
    """No config could be had: there is no such path, or the Hub is down or withholds it."""


class _Withheld(OutOfReach):
    """The Hub has no such file for this user."""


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
    if model.lower().endswith(".json") or not _is_hub_name(model):
        raise OutOfReach(
            f"{model!r:.200} is not a file, a folder or a Hugging Face name such as Qwen/Qwen3-8B."
        )
    from huggingface_hub import try_to_load_from_cache

    try:
        return _from_hub(model, revision or None)
    except OutOfReach as error:
        try:
            cached = try_to_load_from_cache(model, _CONFIG_FILE, revision=revision or None)
        except (OSError, ValueError):
            raise error from None
        if not isinstance(cached, str):
            raise
        return replace(_from_disk(Path(cached)), model_path=model, revision=revision)


def _is_hub_name(model: str) -> bool:
    from huggingface_hub.utils import HFValidationError, validate_repo_id

    try:
        validate_repo_id(model)
    except HFValidationError:
        return False
    return model.isprintable()


def _from_hub(name: str, revision: str | None) -> Source:
    config = _fetch(name, revision, _CONFIG_FILE)
    files, quant_file = _listed_sizes(name, revision), None
    if _QUANT_FILE in files or not files:
        try:
            quant_file = _fetch(name, revision, _QUANT_FILE)
        except _Withheld:
            if files:
                raise
    return Source(config, name, _checkpoint_bytes(files), revision, quant_file)


def _fetch(name: str, revision: str | None, file: str) -> Config:
    import huggingface_hub as hub
    from huggingface_hub.utils import httpx

    origin, url = f"{name}/{file}", hub.hf_hub_url(name, file, revision=revision)
    try:
        # The client's own complaint would quote the token.
        if not ((token := hub.get_token() or "").isascii() and token.isprintable()):
            raise OutOfReach("The Hugging Face token holds a character that HTTP forbids.")
        # A download takes a file of any size, and retries for long while the Hub is down.
        if (hub.get_hf_file_metadata(url, timeout=_HUB_SECONDS).size or 0) > MAX_CONFIG_BYTES:
            raise ModelError(f"{origin}: larger than the limit of {MAX_CONFIG_BYTES >> 20} MiB")
        # The user's own cache would come to point at a newer commit, for which it has no weights.
        with TemporaryDirectory() as cache:
            path = hub.hf_hub_download(name, file, revision=revision, cache_dir=cache)
            return Config.parse(origin, read_text(Path(path), MAX_CONFIG_BYTES))
    except hub.errors.OfflineModeIsEnabled:
        raise OutOfReach(
            f"{name} is not in the cache. Unset HF_HUB_OFFLINE, {_OTHERWISE}."
        ) from None
    except hub.errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403, 404):
            raise _Withheld(
                f"{name} is not a local path, and the Hub gives no {file} for it (HTTP {status}). "
                f"Check the name and revision, set HF_TOKEN if it needs a login, {_OTHERWISE}."
            ) from None
        problem = f"HTTP {status}"
    except (OSError, ValueError, httpx.HTTPError, httpx.InvalidURL) as error:
        problem = str(error.__cause__ or error).rstrip(".")
    raise OutOfReach(f"Cannot fetch {name} from the Hub: {problem}. Try again, {_OTHERWISE}.")


def _listed_sizes(name: str, revision: str | None) -> dict[str, int]:
    """A mirror may list no files, or list them in a form that the client cannot read."""
    from huggingface_hub import HfApi
    from huggingface_hub.utils import httpx

    try:
        info = HfApi().model_info(
            name, revision=revision, files_metadata=True, timeout=_HUB_SECONDS
        )
        return {str(file.rfilename): int(file.size or 0) for file in info.siblings or ()}
    except (OSError, httpx.HTTPError, AttributeError, LookupError, TypeError, ValueError):
        return {}


def _from_disk(path: Path) -> Source:
    file = path / _CONFIG_FILE if os.path.isdir(path) else path
    if not os.access(file, os.R_OK):
        raise OutOfReach(f"{file} does not exist, or you may not read it.")
    config, folder = _read(file), file.absolute().parent
    # What lies beside a file of another name may be another model's.
    if file.name != _CONFIG_FILE:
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
