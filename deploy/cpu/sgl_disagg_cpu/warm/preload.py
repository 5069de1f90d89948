"""Imports what every SGLang process needs, and nothing that makes a later fork unsafe."""

import gc
import importlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from unittest import mock

from setproctitle import getproctitle

from sgl_disagg_cpu import set_default_environment

# No plugin is loaded here: each forked process loads them for itself, as a spawned one does.
_MODULES = (
    "sglang.launch_server",
    "sglang.srt.entrypoints.http_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
)

# SGLang's launcher sets these for its children, and only GPU code acts on them.
_IRRELEVANT = ("SGLANG_ENABLE_TORCH_COMPILE", "TRTLLM_", "CUTE_DSL_", "NCCL_", "CUDA_", "PYTORCH_")


@dataclass(frozen=True)
class ImportedEnvironment:
    """The variables that modules read while they were imported. A fork cannot change these."""

    values: dict[str, str | None]

    def conflicts(self, environment: Mapping[str, str]) -> list[str]:
        return [name for name, value in self.values.items() if environment.get(name) != value]


def preload() -> ImportedEnvironment:
    # setproctitle finds its memory by the original environment, which a job replaces.
    getproctitle()
    set_default_environment()
    names: set[str] = set()
    read = type(os.environ).__getitem__

    def read_and_record(environ: Any, name: str) -> str:
        names.add(name)
        return read(environ, name)

    gc.disable()
    with mock.patch.object(type(os.environ), "__getitem__", read_and_record):
        for module in _MODULES:
            importlib.import_module(module)
    # A collection in a child would otherwise touch, and so copy, every shared page.
    gc.freeze()
    gc.enable()
    relevant = (n for n in names if isinstance(n, str) and not n.startswith(_IRRELEVANT))
    return ImportedEnvironment({name: os.environ.get(name) for name in relevant})
