"""What this host can run: its GPUs, its RDMA devices and its installed packages."""

import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

from sgl_disagg_ext.errors import ConfigError

_RDMA_DEVICES = Path("/sys/class/infiniband")
_INSTALL_HINTS = {
    "sglang": "SGLang is not installed. In a clone, run: pip install '.[sglang]'",
    "smg": "The router is not installed. Run: pip install smg",
    "sgl_disagg_cpu": "The CPU platform is not installed. In a clone, run: pip install deploy/cpu",
}


def gpu_count() -> int:
    """The NVIDIA GPUs that a child process would see."""
    try:
        listing = subprocess.run(
            ["nvidia-smi", "--list-gpus"], capture_output=True, text=True, check=True, timeout=60
        ).stdout
    except (OSError, subprocess.SubprocessError):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return sum(name.strip() not in ("", "-1") for name in visible.split(","))
    return sum(line.startswith("GPU ") for line in listing.splitlines())


def has_rdma_device() -> bool:
    return _RDMA_DEVICES.is_dir() and any(_RDMA_DEVICES.iterdir())


def require_installed(*packages: str) -> None:
    for package in packages:
        if find_spec(package) is None:
            raise ConfigError(_INSTALL_HINTS[package])
