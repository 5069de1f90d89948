"""The adapter to SGLang, and the only package that imports it."""

import sys

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.settings import NIXL_EXT


def register() -> None:
    """SGLang's plugin entry point. It runs in every process, before any flag is known."""
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices

    # This comes first, so that an untested SGLang accepts the flag and then shows our refusal.
    add_disagg_transfer_backend_choices([BACKEND_NAME, NIXL_EXT])

    from sgl_disagg_ext.plugin import arguments

    arguments.register()
    # Hooking imports the scheduler. A launcher does that only once our backend has been chosen.
    if "sglang.srt.managers.scheduler" in sys.modules:
        from sgl_disagg_ext.plugin import hooks

        hooks.install()
