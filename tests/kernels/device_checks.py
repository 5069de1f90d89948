"""The Triton kernels' checks, for a machine with only torch, Triton and NumPy.

python -m tests.kernels.device_checks cuda [CHECK...]
TRITON_INTERPRET=1 python -m tests.kernels.device_checks cpu [CHECK...]
"""

import sys
from functools import partial

import torch

from sgl_disagg_ext.kernels.cuda_copier import CudaCopier
from tests.kernels.oracle import CHECKS
from tests.kernels.stream_checks import STREAM_CHECKS
from tests.kernels.table_checks import TABLE_CHECKS


class DeviceMemory:
    def __init__(self, device, size):
        self._bytes = torch.empty(int(size), dtype=torch.uint8, device=device)
        self.address = self._bytes.data_ptr()

    def put(self, at, data):
        self._bytes[at : at + len(data)] = torch.from_numpy(data)
        torch.get_device_module(self._bytes.device).synchronize()

    def put_late(self, at, data, cycles):
        """Returns at once, and leaves the copy on the default stream behind a long kernel."""
        self._late = torch.from_numpy(data).to(self._bytes.device)
        torch.cuda._sleep(cycles)
        self._bytes[at : at + len(data)].copy_(self._late)

    def get(self, at, size):
        return self._bytes[at : at + size].cpu().numpy().copy()


def checks_for(device):
    on_gpu = torch.device(device).type == "cuda"
    return [*CHECKS, *TABLE_CHECKS, *(STREAM_CHECKS if on_gpu else ())]


def main(device="cuda", *names):
    if device != "cpu" and not torch.cuda.is_available():
        print("skipped: there is no CUDA GPU")
        return
    device = "cuda:0" if device == "cuda" else device
    checks = {check.__name__: check for check in checks_for(device)}
    if unknown := set(names) - set(checks):
        sys.exit(f"There is no {min(unknown)} on {device}. Choose from: {', '.join(checks)}")
    copier = CudaCopier(device)
    for name in names or checks:
        checks[name](copier, partial(DeviceMemory, device))
        print("passed", name, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
