"""Loads Mooncake, and sets the variables that it reads as it loads."""

import importlib
import os
from collections.abc import Mapping, MutableMapping
from types import ModuleType

from sgl_disagg_ext.errors import ConfigError

# The variables that bound the ports which Mooncake listens on, and their defaults.
PORT_BOUNDS = {"MC_MIN_RPC_PORT": 15000, "MC_MAX_RPC_PORT": 17000}
PORT_RANGE = " to ".join(PORT_BOUNDS)

_PORTS_REFUSED = range(32768, 61000)
_INSTALL = (
    "pip install 'mooncake-transfer-engine-cuda13>=0.3.13', or without a GPU "
    "'mooncake-transfer-engine-non-cuda>=0.3.13' (only one of the two)"
)
_TCP_DEFAULTS = {
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    # An overflow wedges a peer for good, and writes from a lost link stay queued.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "65535",
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": "65535",
}
# TCP reaches a GPU's memory with one blocking copy for each slice, of 64 KiB by default.
_GPU_DEFAULTS = {"MC_TCP_SLICE_SIZE": str(1 << 20)}
_DEFAULT_LANES, _MOST_LANES = 4, 16


def load_mooncake() -> ModuleType:
    try:
        engine = importlib.import_module("mooncake.engine")
    except ModuleNotFoundError:
        raise ConfigError("Mooncake is not installed", fix=f"Run: {_INSTALL}") from None
    except ImportError as error:
        fix = (
            "This is the CUDA build and needs a driver and CUDA runtime; without a GPU, replace it "
            "with mooncake-transfer-engine-non-cuda."
            if "libcuda" in str(error)
            else "Run: apt-get install libibverbs1 ibverbs-providers libnuma1 libcurl4"
        )
        raise ConfigError(f"Mooncake is installed but does not load ({error})", fix=fix) from None
    if not hasattr(engine.TransferEngine, "send_probe"):
        raise ConfigError("This Mooncake is too old", fix=f"Run: {_INSTALL}")
    return engine


def check_environment(environ: Mapping[str, str]) -> None:
    if environ.get("MC_TCP_PROTO") == "1":
        raise ConfigError("MC_TCP_PROTO=1 reports writes before they have landed", fix="Unset it.")


def force_tcp(environ: MutableMapping[str, str] = os.environ) -> None:
    """Makes this process and its children use TCP, as SGLang's `mooncake_tcp` does."""
    environ["MC_FORCE_TCP"] = "1"


def prepare_environment(tcp: bool, ipv6: bool, cuda: bool) -> None:
    check_environment(os.environ)
    for name, value in (_TCP_DEFAULTS | (_GPU_DEFAULTS if cuda else {})).items():
        os.environ.setdefault(name, value)
    if tcp:
        force_tcp()
    if ipv6:
        os.environ["MC_USE_IPV6"] = "1"


def tcp_lanes() -> int:
    """The connections that Mooncake keeps to each peer."""
    lanes = os.environ.get("MC_TCP_LANES_PER_PEER", "")
    return min(int(lanes), _MOST_LANES) if lanes.isdecimal() else _DEFAULT_LANES


def accepts_port_bound(bound: str) -> bool:
    port = int(bound) if bound.isdecimal() and len(bound) <= 5 else 0
    return 1024 <= port <= 65535 and port not in _PORTS_REFUSED
