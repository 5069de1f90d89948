"""Loads NIXL, which is an optional extra."""

import contextlib
import ctypes
from importlib import import_module
from types import ModuleType

from sgl_disagg_ext.errors import ConfigError


def load_nixl() -> ModuleType:
    """Its bindings, because the layer above them makes the progress thread spin."""
    # The wheel has its own copy of this, and the system's RDMA drivers bring the system's. Unless
    # that one is loaded first, the process crashes as it exits.
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnl-route-3.so.200")
    try:
        return import_module("nixl._bindings")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"NIXL cannot be loaded: {error}", fix="Run: pip install 'nixl>=1.5'"
        ) from None
