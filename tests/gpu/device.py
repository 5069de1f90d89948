"""The device under test. TEST_DEVICE=cpu rehearses the same tests without a GPU."""

import os

import pytest

from bench.gpu.contenders import CUDA_IPC, TCP

DEVICE = os.environ.get("TEST_DEVICE", "cuda")
if DEVICE not in ("cuda", "cpu"):
    raise pytest.UsageError(f"TEST_DEVICE is {DEVICE!r}, but must be cuda or cpu.")
ON_GPU = DEVICE == "cuda"
# The variables that select each transport. The mapped wire is the default for CUDA IPC.
WIRES = {"nvlink": CUDA_IPC, "tcp": TCP, "mapped": {"MC_INTRANODE_NVLINK": "1"}}
WIRES["nixl"] = {
    "SGL_DISAGG_TRANSPORT": "nixl",
    "UCX_TLS": "tcp,cuda_copy,cuda_ipc" if ON_GPU else "tcp",
}
# What a rank then calls its transport.
TRANSPORTS = {
    "nvlink": "nvlink_intra",
    "tcp": "tcp",
    "nixl": "nixl",
    "mapped": "mapped" if ON_GPU else "mapped_host",
}

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="this cannot be rehearsed on the CPU")
