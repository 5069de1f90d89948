"""Checks that the SGLang and Mooncake beside us are ones that we can work with."""

import importlib
from importlib import metadata
from types import ModuleType

from packaging.specifiers import SpecifierSet

from sgl_disagg_ext.errors import ConfigError

# We hook SGLang's internals, which any release may change.
TESTED_SGLANG = SpecifierSet(">=1.0.1,<1.0.2")

_INSTALL_MOONCAKE = (
    "pip install 'mooncake-transfer-engine-cuda13>=0.3.13', or without a GPU "
    "'mooncake-transfer-engine-non-cuda>=0.3.13' (only one of the two)"
)


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def check_sglang(version: str | None) -> None:
    if version is None or not TESTED_SGLANG.contains(version, prereleases=True):
        found = "is not installed" if version is None else f"{version} is not a tested release"
        raise ConfigError(f"SGLang {found}. Run: pip install 'sglang{TESTED_SGLANG}'")


def load_mooncake() -> ModuleType:
    try:
        engine = importlib.import_module("mooncake.engine")
    except ModuleNotFoundError:
        raise ConfigError(f"Mooncake is not installed. Run: {_INSTALL_MOONCAKE}") from None
    except ImportError as error:
        fix = (
            "This is the CUDA build and needs a driver and CUDA runtime; without a GPU, replace it "
            "with mooncake-transfer-engine-non-cuda."
            if "libcuda" in str(error)
            else "Run: apt-get install libibverbs1 ibverbs-providers libnuma1 libcurl4"
        )
        raise ConfigError(f"Mooncake is installed but does not load ({error}). {fix}") from None
    if not hasattr(engine.TransferEngine, "send_probe"):
        raise ConfigError(f"This Mooncake is too old. Run: {_INSTALL_MOONCAKE}")
    return engine
