"""A few small reads from the Hugging Face Hub, under the variables that its own client honours.

That client is not used because `plan` must run where only this package is installed.
"""

import os
from pathlib import Path
from urllib.parse import quote

import msgspec
import requests

from sgl_disagg_ext.bootstrap.client import root_cause
from sgl_disagg_ext.tools.planning.config import MAX_CONFIG_BYTES, ModelError

_TIMEOUT_SECONDS = 20
_OTHERWISE = "or give the path of its config.json"


class Unreachable(ModelError):
    """The Hub gave no verdict on the model, so a cached copy may stand in."""


class _Absent(ModelError):
    """The Hub has no such file."""


class _File(msgspec.Struct):
    rfilename: str
    size: int | None = None


class _Totals(msgspec.Struct, rename="camel"):
    total_file_size: int | None = None


class _Listing(msgspec.Struct):
    siblings: list[_File] = []
    safetensors: _Totals | None = None


def fetch_config(name: str, revision: str) -> str:
    return _fetch_text(name, revision, "config.json")


def fetch_if_present(name: str, revision: str, file: str) -> str | None:
    try:
        return _fetch_text(name, revision, file)
    except _Absent:
        return None


def _fetch_text(name: str, revision: str, file: str) -> str:
    content = _get(name, f"{name}/resolve/{quote(revision, safe='')}/{file}")
    return content.decode("utf-8-sig", errors="replace")


def fetch_file_sizes(name: str, revision: str) -> tuple[dict[str, int], int | None]:
    """Each file's size, and the weights' total. A mirror may report either, or neither."""
    at = "" if revision == "main" else f"/revision/{quote(revision, safe='')}"
    try:
        content = _get(name, f"api/models/{name}{at}?blobs=true")
        listing = msgspec.json.decode(content, type=_Listing)
    except (ModelError, msgspec.MsgspecError, UnicodeError):
        return {}, None
    sizes = {file.rfilename: file.size or 0 for file in listing.siblings}
    return sizes, listing.safetensors.total_file_size if listing.safetensors else None


def cached_snapshot(name: str, revision: str) -> Path | None:
    cache = Path(os.environ.get("HF_HUB_CACHE") or _home() / "hub").expanduser()
    repository = cache / f"models--{name.replace('/', '--')}"
    snapshot = repository / "snapshots" / (_read_word(repository / "refs" / revision) or revision)
    return snapshot if os.path.isfile(snapshot / "config.json") else None


def _get(name: str, path: str) -> bytes:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "true", "yes", "on"):
        raise Unreachable(f"{name} is not in the cache. Unset HF_HUB_OFFLINE, {_OTHERWISE}.")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    content = bytearray()
    try:
        with requests.get(
            f"{endpoint}/{path}", headers=_authorization(), timeout=_TIMEOUT_SECONDS, stream=True
        ) as response:
            _check_status(name, response.status_code)
            for block in response.iter_content(1 << 16):
                content += block
                if len(content) > MAX_CONFIG_BYTES:
                    raise ModelError(f"{path} is larger than {MAX_CONFIG_BYTES >> 20} MiB.")
    except requests.RequestException as error:
        raise Unreachable(
            f"Cannot fetch {name} from the Hub: {root_cause(error)}. Try again, {_OTHERWISE}."
        ) from None
    return bytes(content)


def _check_status(name: str, status: int) -> None:
    if status in (401, 403, 404):
        raise _Absent(
            f"{name} is not a local path, and the Hub gives no config.json for it (HTTP {status}). "
            f"Check the name and revision, set HF_TOKEN if it is gated or private, {_OTHERWISE}."
        )
    if status != 200:
        raise Unreachable(f"The Hub answered HTTP {status} for {name}. Try again, {_OTHERWISE}.")


def _authorization() -> dict[str, str]:
    token = os.environ.get("HF_TOKEN", "").strip() or _read_word(_home() / "token")
    if not (token.isascii() and token.isprintable()):
        raise ModelError("The Hugging Face token holds a character that HTTP forbids.")
    return {"Authorization": f"Bearer {token}"} if token else {}


def _home() -> Path:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(os.environ.get("HF_HOME") or f"{cache}/huggingface"))


def _read_word(path: Path) -> str:
    try:
        return path.read_text().strip()
    except (OSError, UnicodeError):
        return ""
