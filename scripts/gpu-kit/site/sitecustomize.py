"""Lets SGLang run without the packages that the bundle leaves out. Python loads this at start."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from sgl_disagg_cpu.after_import import patch_after_import

# SGLang imports these whether or not it will use them.
LEFT_OUT = {"sgl_kernel", "soundfile", "watchfiles"}
# SGLang reads this one as it loads, and has a substitute for when the import fails.
_REPLACED_BY_SGLANG = "sgl_kernel.scalar_type"


class LeftOutPackages(MetaPathFinder, Loader):
    """Their names can be imported, but calling one is an error that says why."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name.split(".")[0] not in LEFT_OUT or name == _REPLACED_BY_SGLANG:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: Any) -> None:
        def look_up(name: str) -> Any:
            def fail(*_: Any, **__: Any) -> NoReturn:
                raise RuntimeError(f"The GPU kit leaves out {module.__name__}.{name}.")

            if name.startswith("__"):
                raise AttributeError(name)
            return fail

        module.__getattr__ = look_up
        if module.__name__ == "sgl_kernel":
            # Breakable graphs ask for this. A strong reference merely keeps more memory.
            module.weak_ref_tensor = lambda tensor: tensor.detach()
        if module.__name__ == "sgl_kernel.utils":
            # Triton attention asks this. Without it, kernels merely do not overlap their launches.
            module.is_arch_support_pdl = lambda: False


def convolve_with_triton(module: Any) -> None:
    module._HAS_CONV1D_KERNEL = False


def do_without_cutlass(module: Any) -> None:
    module.DualGemm._select_mode = lambda *_, **__: None


sys.meta_path.append(LeftOutPackages())
patch_after_import(
    {
        "sglang.srt.layers.attention.mamba.causal_conv1d": convolve_with_triton,
        "sglang.srt.layers.dual_gemm": do_without_cutlass,
    }
)
