"""An SGLang platform that serves on plain PyTorch. SGLANG_PLATFORM=disagg_cpu selects it."""

import os

NAME = "disagg_cpu"

_ENVIRONMENT = {
    # Compiling costs more than a short-lived CPU server ever gains from it.
    "TORCHDYNAMO_DISABLE": "1",
    # The hot kernels have PyTorch replacements; the interpreter runs the remaining small ones.
    "TRITON_INTERPRET": "1",
    # Ranks share the host's memory with other processes, so their readings of it differ.
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": "0",
}


def is_selected() -> bool:
    return os.environ.get("SGLANG_PLATFORM") == NAME


def set_default_environment() -> None:
    for name, value in _ENVIRONMENT.items():
        os.environ.setdefault(name, value)


def activate() -> str | None:
    """The platform entry point. SGLang also calls it when no platform is selected."""
    if not is_selected():
        return None
    set_default_environment()
    return "sgl_disagg_cpu.platform.CpuPlatform"
