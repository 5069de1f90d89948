"""Fetches a model before its servers start."""

from fnmatch import fnmatch
from pathlib import Path

from sgl_disagg_ext.errors import ConfigError

# Weights, configuration and tokenizer, without a repository's training records and exports.
_NEEDED = (
    "*.safetensors*",
    "*config.json",
    "*token*",
    "vocab.*",
    "merges.txt",
    "chat_template.*",
    "*.model",
    "*.py",
)


def local_model(model: str, revision: str | None = None) -> str:
    """The model's directory, downloaded if need be; or its name, to leave the job to SGLang.

    Files are fetched one by one: some Hub mirrors lack the tree listing that SGLang's loader needs.
    """
    if Path(model).exists():
        return model
    import huggingface_hub as hub
    from huggingface_hub.utils import httpx

    try:
        listing = hub.model_info(model, revision=revision).siblings or []
    except (hub.errors.RepositoryNotFoundError, hub.errors.HFValidationError) as error:
        raise ConfigError(
            f"{model} is neither a directory nor a Hugging Face model that you can read."
        ) from error
    except (OSError, httpx.HTTPError):
        return model  # Offline, SGLang finds it in the cache.
    names = [file.rfilename for file in listing if "/" not in file.rfilename]
    names = [name for name in names if any(fnmatch(name, pattern) for pattern in _NEEDED)]
    if not any(name.endswith(".safetensors") for name in names):
        return model
    try:
        paths = [hub.hf_hub_download(model, name, revision=revision) for name in names]
    except (OSError, httpx.HTTPError) as error:
        raise ConfigError(f"Cannot download {model}: {error}") from error
    return str(Path(paths[0]).parent)
