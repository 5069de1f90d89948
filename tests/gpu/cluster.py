"""The harness's servers, with what lets several of them share one GPU."""

import os
import sys

from bench.rig.driver import REPOSITORY
from tests.e2e.harness import Cluster
from tests.gpu.device import DEVICE, ON_GPU

FLAGS = [
    *("--sampling-backend", "pytorch", "--grammar-backend", "none", "--sleep-on-idle"),
    *("--disable-custom-all-reduce", "--disable-flashinfer-autotune"),
    *("--enforce-disable-flashinfer-allreduce-fusion", "--disable-prefill-cuda-graph"),
    # Left to itself, each server would take nearly all of the GPU's memory.
    *("--max-total-tokens", 16384, "--max-running-requests", 16, "--max-mamba-cache-size", 80),
    *("--cuda-graph-max-bs-decode", 16),
]
GPU_FLAGS = ["--attention-backend", "triton"]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK": 0,
    "SGLANG_MAMBA_CONV_DTYPE": "float32",
    # Triton's products would otherwise round float32 to ten bits.
    "TRITON_F32_DEFAULT": "ieee",
    "PYTHONPATH": os.pathsep.join(
        filter(None, [str(REPOSITORY), str(REPOSITORY / "deploy/cpu"), os.getenv("PYTHONPATH")])
    ),
}


class SharedGpuCluster(Cluster):
    def __init__(self, log_directory):
        super().__init__(None, log_directory, DEVICE)

    def start(self, model, role=None, *, tp=1, flags=(), env=None, graphs=False, **options):
        """With `graphs`, a GPU runs prefill in SGLang's default mode, which is breakable graphs."""
        own = [*FLAGS, *(GPU_FLAGS if ON_GPU else ())]
        if graphs and ON_GPU:
            own.remove("--disable-prefill-cuda-graph")
        if tp > 1:
            # A CUDA graph cannot capture gloo's collectives.
            own.append("--disable-decode-cuda-graph")
        return super().start(
            model,
            role,
            tp=tp,
            flags=[*own, *flags],
            env=ENVIRONMENT | (env or {}),
            command=[sys.executable, "-m", "tests.gpu.launch_server"],
            **options,
        )
