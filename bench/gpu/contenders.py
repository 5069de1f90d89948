"""The wires between ranks that share a GPU, and the built-in backend's settings on them."""

from dataclasses import replace

from bench.floors.measure import BUILT_IN, STAGED
from bench.rig.driver import PER_LAYER, Contender
from bench.transfer.cells import MAPPED, Series

CUDA_IPC = {"MC_INTRANODE_NVLINK": "1", "SGL_DISAGG_TRANSPORT": "mooncake"}
TCP = {"MOONCAKE_PROTOCOL": "tcp", "MC_FORCE_TCP": "1"}
# CUDA IPC cannot reach host memory, where the built-in backend would otherwise keep its metadata.
METADATA_ON_GPU = {"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "INTRA_NODE_NVLINK"}

_TUNINGS = {
    "defaults": {},
    "batches of 256 pages": {"SGLANG_MOONCAKE_MAX_TRANSFER_BATCH_INDICES": "256"},
    "per layer": PER_LAYER,
}
# It gives each layer to a thread only where it slices heads.
_SLICING_TUNINGS = {
    "defaults": {},
    "8 threads": {
        "SGLANG_DISAGGREGATION_QUEUE_SIZE": "1",
        "SGLANG_DISAGGREGATION_THREAD_POOL_SIZE": "8",
    },
}


def rivals(series: Series, device: str) -> dict[str, list[Contender]]:
    """For each rival, the settings of which the fastest will be timed."""
    # A rehearsal runs over TCP, whose queue the built-in backend's defaults overflow.
    needed = METADATA_ON_GPU if device == "cuda" else series.built_in_settings()[0].env
    equal_tp = series.prefill_tp == series.decode_tp
    settings = [
        Contender(f"{BUILT_IN}, {name}", "mooncake", {**needed, **env})
        for name, env in (_TUNINGS if equal_tp else _SLICING_TUNINGS).items()
    ]
    staged = replace(settings[0], name=STAGED, env={**needed, "SGLANG_DISAGG_STAGING_BUFFER": "1"})
    return {MAPPED.name: [MAPPED], BUILT_IN: settings} | ({} if equal_tp else {STAGED: [staged]})
