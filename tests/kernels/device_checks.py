"""The Triton kernels' checks, for a machine with only torch, Triton and NumPy.

python -m tests.kernels.device_checks cuda
TRITON_INTERPRET=1 python -m tests.kernels.device_checks cpu
"""

import sys
from functools import partial

import torch

from sgl_disagg_ext.kernels.cuda_copier import CudaCopier
from tests.kernels.oracle import CHECKS, SHAPES, Scene, finish

# Some seconds on any GPU.
BUSY_CYCLES = 10_000_000_000


class DeviceMemory:
    def __init__(self, device, size):
        self._bytes = torch.empty(int(size), dtype=torch.uint8, device=device)
        self.address = self._bytes.data_ptr()

    def put(self, at, data):
        self._bytes[at : at + len(data)] = torch.from_numpy(data)
        torch.get_device_module(self._bytes.device).synchronize()

    def get(self, at, size):
        return self._bytes[at : at + size].cpu().numpy().copy()


def check_copies_do_not_wait_for_the_compute_stream(copier, memory_type):
    scene = Scene(memory_type, SHAPES[1])

    def copy():
        finish(copier.gather(scene.pieces, scene.rows, scene.slot, True))
        finish(copier.scatter(scene.pieces, scene.rows, scene.slot, True))

    # A first allocation may wait for the whole device.
    copy()
    torch.cuda._sleep(BUSY_CYCLES)
    computed = torch.cuda.Event()
    computed.record()
    copy()
    assert not computed.query()
    computed.synchronize()


def checks_for(device):
    on_gpu = torch.device(device).type == "cuda"
    return [*CHECKS, check_copies_do_not_wait_for_the_compute_stream] if on_gpu else CHECKS


def main(device="cuda"):
    if device != "cpu" and not torch.cuda.is_available():
        print("skipped: there is no CUDA GPU")
        return
    device = "cuda:0" if device == "cuda" else device
    copier = CudaCopier(device)
    for check in checks_for(device):
        check(copier, partial(DeviceMemory, device))
        print("passed", check.__name__, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
