"""Keeps released module paths importable after their code has moved."""

import sys
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED = {
    f"sgl_disagg_ext.{old}": f"sgl_disagg_ext.{new}"
    for old, new in {
        "transfer.copier": "kernels.copier",
        "transfer.cuda_copier": "kernels.cuda_copier",
        "transfer.host_copier": "kernels.host_copier",
        "transfer.triton_kernels": "kernels.triton_kernels",
        "transfer.engine": "wire.engine",
        "transfer.fences": "wire.fences",
        "transfer.sockets": "wire.sockets",
        "transfer.transport": "wire.transport",
    }.items()
}


class MovedModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        # Python returns whatever stands in `sys.modules` afterwards, so both names give one module.
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])
