"""Loads NIXL, which is an optional extra."""

from importlib import import_module
from types import ModuleType

from sgl_disagg_ext.errors import ConfigError


def load_nixl() -> ModuleType:
    """Its bindings, because the layer above them makes the progress thread spin."""
    try:
        return import_module("nixl._bindings")
    except (ImportError, OSError) as error:
        raise ConfigError(
            f"NIXL cannot be loaded: {error}", fix="Run: pip install 'nixl>=1.5'"
        ) from None
