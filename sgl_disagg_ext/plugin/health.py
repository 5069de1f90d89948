"""Carries a rank's bad health to its server's HTTP process, as a file that exists only then."""

import os
import secrets
import tempfile
from pathlib import Path

SERVER_ID = "SGLANG_MOONCAKE_EXT_SERVER_ID"


def new_server_id() -> str:
    return secrets.token_hex(8)


def server_id() -> str:
    """The same in all the processes of one node of a server. Empty without SGLang's launcher."""
    return os.environ.get(SERVER_ID, "")


def _stem() -> str:
    return f"sgl-disagg-unhealthy-{server_id() or 'unknown'}"


def report(reason: str | None, source: str = "") -> None:
    marker = Path(tempfile.gettempdir(), f"{_stem()}-{os.getpid()}{source}")
    if reason is None:
        marker.unlink(missing_ok=True)
    else:
        marker.write_text(reason)


def complaint() -> str | None:
    for marker in Path(tempfile.gettempdir()).glob(f"{_stem()}-*"):
        try:
            return marker.read_text() or "unhealthy"
        except FileNotFoundError:
            continue
    return None
