"""Loads the plugin as an SGLang server would, and reports whether every hook took hold.

`python -m sgl_disagg_ext.tools.doctor._selfcheck [FILE]` writes the verdict as JSON. The manual
shows that command, so this module keeps its name.
"""

import logging
import os
import sys
from importlib import metadata
from pathlib import Path

import msgspec

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.plugin.selfcheck import import_sglang, load_and_verify
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed
from sgl_disagg_ext.tools.doctor.software import PLUGIN

_REINSTALL_SGLANG = (
    "Reinstall SGLang unmodified: pip install --force-reinstall --no-deps sglang=={}"
)


class _Errors(logging.Handler):
    """SGLang only logs a plugin or a hook that fails."""

    def __init__(self) -> None:
        super().__init__(logging.ERROR)
        self.messages: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        cause = f": {record.exc_info[1]!r}" if record.exc_info else ""
        self.messages.append(f"{record.getMessage()}{cause}")


def check() -> Check:
    if BACKEND_NAME not in metadata.entry_points(group="sglang.srt.plugins").names:
        return failed(
            PLUGIN,
            f"SGLang finds no plugin called {BACKEND_NAME}",
            "Install this package with pip into SGLang's environment; PYTHONPATH is not enough.",
        )
    chosen = os.environ.get("SGLANG_PLUGINS", "")
    if chosen and BACKEND_NAME not in map(str.strip, chosen.split(",")):
        return failed(
            PLUGIN,
            f"SGLANG_PLUGINS={chosen} leaves out {BACKEND_NAME}",
            f"Add {BACKEND_NAME} to SGLANG_PLUGINS, or unset it.",
        )
    errors = _Errors()
    logging.getLogger("sglang.srt.plugins").addHandler(errors)
    try:
        version = import_sglang()
    except Exception as error:
        fix = "Repair SGLang's installation: `pip check` lists missing or conflicting packages."
        return failed(PLUGIN, f"SGLang cannot be imported: {error!r}", fix)
    try:
        hooks = load_and_verify()
    except Exception as error:
        detail = "; ".join([f"{type(error).__name__}: {error}", *errors.messages])
        fix = _REINSTALL_SGLANG.format(version)
        return failed(PLUGIN, detail, f"Leave other plugins out with SGLANG_PLUGINS. {fix}")
    return passed(PLUGIN, f"{BACKEND_NAME} is a backend, and all {hooks} hooks took hold")


if __name__ == "__main__":
    verdict = msgspec.json.encode(outcome := check())
    if len(sys.argv) > 1:
        Path(sys.argv[1]).write_bytes(verdict)
    else:
        print(verdict.decode())
    sys.exit(outcome.status != "ok")
