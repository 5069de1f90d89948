"""What the processes of one server's node tell each other, as files that exist only meanwhile."""

import os
import secrets
import tempfile
import time
from pathlib import Path

SERVER_ID = "SGLANG_MOONCAKE_EXT_SERVER_ID"


def new_server_id() -> str:
    return secrets.token_hex(8)


def server_id() -> str:
    """The same in all the processes of one node of a server. Empty without SGLang's launcher."""
    return os.environ.get(SERVER_ID, "")


def marker(kind: str, suffix: str = "") -> Path:
    return Path(tempfile.gettempdir(), f"sgl-disagg-{kind}-{server_id() or 'unknown'}{suffix}")


def report(reason: str | None, source: str = "") -> None:
    own = marker("unhealthy", f"-{os.getpid()}{source}")
    if reason is None:
        own.unlink(missing_ok=True)
    else:
        own.write_text(reason)


def complaint(lasting_seconds: float = 0) -> str | None:
    """Why a rank has been unhealthy for at least this long."""
    pattern = marker("unhealthy", "-*")
    for found in pattern.parent.glob(pattern.name):
        try:
            if not lasting_seconds or found.stat().st_mtime <= time.time() - lasting_seconds:
                return found.read_text() or "unhealthy"
        except FileNotFoundError:
            continue
    return None
