"""Loads the plugin as a scheduler's process does, for `sgl-disagg doctor`."""

from importlib import import_module

from sgl_disagg_ext import BACKEND_NAME


def import_sglang() -> str:
    """Returns its version. With the scheduler imported, the plugin hooks it as it loads."""
    import_module("sglang.launch_server")
    import_module("sglang.srt.managers.scheduler")
    return import_module("sglang").__version__


def load_and_verify() -> int:
    """Returns the number of hooks."""
    from sglang.srt.arg_groups.choices import DISAGG_TRANSFER_BACKEND_CHOICES
    from sglang.srt.disaggregation import utils
    from sglang.srt.plugins import load_plugins

    load_plugins()
    if BACKEND_NAME not in DISAGG_TRANSFER_BACKEND_CHOICES:
        raise LookupError(f"--disaggregation-transfer-backend does not offer {BACKEND_NAME}")
    hooks = import_module("sgl_disagg_ext.plugin.hooks")
    hooks.verify()
    for kind, ours in hooks.CLASSES.items():
        if (found := utils.get_kv_class(utils.TransferBackend(BACKEND_NAME), kind)) is not ours:
            raise LookupError(f"SGLang would use {found} in place of {ours.__name__}")
    return len(hooks.HOOKS) + sum(map(len, hooks.NAMES.values()))
