"""Checks that the SGLang and Mooncake beside us are ones that we can work with."""

from importlib import metadata

from packaging.specifiers import SpecifierSet

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.wire.library import load_mooncake as load_mooncake

# We hook SGLang's internals, which any release may change.
TESTED_SGLANG = SpecifierSet(">=1.0.1,<1.0.2")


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
