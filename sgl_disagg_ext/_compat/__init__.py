"""Keeps every name that was ever released working. The live code does not use it.

`MOVED` says where a module, or a package with all its modules, has gone. `RESTORED` lists the
modules that have lost a name; `restore.py` puts it back as the module is imported.
"""

import sys
from collections.abc import Sequence
from importlib import import_module, util
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import CodeType, ModuleType
from typing import Any

_ROOT = "sgl_disagg_ext."

MOVED = {
    "doctor": "tools.doctor",
    "installation": "plugin._release",
    "launch": "tools.launch",
    "loadtest": "tools.loadtest",
    "planning": "tools.planning",
    "verify": "tools.verify",
    "workload": "tools.workload",
    "plugin.selfcheck": "tools.doctor._selfcheck",
    "transfer.copier": "kernels.copier",
    "transfer.cuda_copier": "kernels.cuda_copier",
    "transfer.dialer": "_compat.dialer",
    "transfer.engine": "wire.engine",
    "transfer.fences": "_compat.fences",
    "transfer.host_copier": "kernels.host_copier",
    "transfer.routing": "_compat.routing",
    "transfer.sockets": "wire.sockets",
    "transfer.transport": "wire.transport",
    "transfer.triton_kernels": "kernels.triton_kernels",
}
RESTORED = {
    *("decode.sizing", "layout.geometry", "layout.pairing", "plugin._release", "plugin.intake"),
    *("protocol.expectations", "protocol.incoming", "protocol.lobby", "protocol.outgoing"),
    *("protocol.slots", "protocol.states", "protocol.withheld"),
    *("transfer.metrics", "transfer.prefill", "transfer.reactor", "wire.sockets", "wire.transport"),
}


class ReleasedNames(MetaPathFinder):
    """It must come first in `sys.meta_path`, or a moved package's modules would load twice."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not name.startswith(_ROOT):
            return None
        inner = name.removeprefix(_ROOT)
        for old, new in MOVED.items():
            if f"{inner}.".startswith(f"{old}."):
                moved = util.find_spec(_ROOT + new + inner.removeprefix(old))
                return moved and ModuleSpec(name, _Alias(moved), origin=moved.origin)
        if inner in RESTORED and (spec := PathFinder.find_spec(name, path)):
            spec.loader = _Restoring(spec.loader)  # type: ignore[assignment]
            return spec
        return None


class _Alias(Loader):
    def __init__(self, moved: Any) -> None:
        self._moved = moved

    def exec_module(self, module: ModuleType) -> None:
        # Python returns whatever stands in `sys.modules` afterwards, so both names give one module.
        sys.modules[module.__name__] = import_module(self._moved.name)

    def get_code(self, name: str) -> CodeType:
        """`python -m` asks for this."""
        return self._moved.loader.get_code(self._moved.name)


class _Restoring:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        restore = import_module(f"{__name__}.restore")
        getattr(restore, module.__name__.removeprefix(_ROOT).replace(".", "_"))(module)
