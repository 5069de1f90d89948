"""Says what this Python lacks for a run on a GPU. It needs only the standard library."""

import subprocess
import sys
from importlib.util import find_spec
from typing import NamedTuple

_PACKAGES = ("torch", "triton", "sglang", "mooncake", "msgspec")
# In a process of its own, since the caller may fork later.
_ASK_TORCH = """
import torch
if torch.cuda.is_available():
    gpu = torch.cuda.get_device_properties(0)
    print(gpu.total_memory, gpu.name)
"""


class Gpu(NamedTuple):
    name: str
    bytes: int


class NoGpuError(Exception):
    def __init__(self, lack: str) -> None:
        super().__init__(
            f"This needs a CUDA GPU, SGLang and Mooncake, but {sys.executable} {lack}. "
            "docs/contributing.md shows how to get them, and how to rehearse with DEVICE=cpu."
        )


def find_gpu() -> Gpu:
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise NoGpuError(f"cannot import {', '.join(missing)}")
    answer = subprocess.run([sys.executable, "-c", _ASK_TORCH], stdout=subprocess.PIPE, text=True)
    if not (lines := answer.stdout.splitlines()):
        raise NoGpuError("finds no GPU")
    size, name = lines[-1].split(" ", 1)
    return Gpu(name, int(size))


if __name__ == "__main__":
    try:
        print(f"On {find_gpu().name}, with {sys.executable}")
    except NoGpuError as error:
        sys.exit(str(error))
