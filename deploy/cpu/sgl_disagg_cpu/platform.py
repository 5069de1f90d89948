"""The platform class. SGLang creates it while most of its own modules are not yet imported."""

from typing import Any

from sglang.srt.platforms.cpu import CpuDeviceMixin
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import SRTPlatform

from sgl_disagg_cpu.defaults import apply_defaults
from sgl_disagg_cpu.patches import install_patches


class CpuPlatform(CpuDeviceMixin, SRTPlatform):
    # As CPU, SGLang would call kernels that its wheels do not include.
    _enum = PlatformEnum.OOT

    def __init__(self) -> None:
        # `init_backend` would be too late: by then other modules hold the kernels by name.
        install_patches()

    def get_default_attention_backend(self) -> str:
        return "torch_native"

    def support_mamba_cache_extra_buffer(self) -> bool:
        return True

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return algorithm in ("EAGLE", "EAGLE3", "NEXTN", "NGRAM", "STANDALONE")

    def apply_server_args_defaults(self, server_args: Any) -> None:
        apply_defaults(server_args)
