"""The byte oracle between bare ranks, with SGLang's real pools on the GPU."""

import pytest

from bench.gpu.contenders import METADATA_ON_GPU
from bench.rig.driver import Contender, Rig, Servers, call
from bench.rig.shapes import Request, Shape, attention_config
from tests.gpu.device import DEVICE, TRANSPORTS, WIRES, needs_gpu
from tests.plugin.test_real_pools import CASES as CPU_CASES
from tests.plugin.test_real_pools import DEEPSEEK_V4_MTP, GPT_OSS, MLA, NEMOTRON_H, QWEN3_NEXT

TOKENS = 2000
DENSE = Shape(name="dense", config=attention_config(8, 4, 128))
CASES = {
    "dense-P1D1": (DENSE, (1, 1), (64, 64)),
    "dense-P1D4": (DENSE, (1, 4), (16, 16)),
    "mla-P1D1": (MLA, (1, 1), (1, 64)),
    "qwen3_next-P2D2": (QWEN3_NEXT, (2, 2), (16, 16)),
    "nemotron_h-P2D1": (NEMOTRON_H, (2, 1), (1, 1)),
    "window-P1D2": (GPT_OSS, (1, 2), (4, 16)),
}
# No server on the CPU can run these pools, so their GPU case matters most.
GPU_ONLY_POOLS = (
    *("minimax_m3-P1D4", "inkling-P4D1", "nvfp4-P1D2", "fp4_mla-P1D2", "replay_ssm-P1D2"),
    *("sharded_dsa-P2D2", "layer_split-P3D2", "dcp_dsa-P1D2"),
)
CASES |= {name: CPU_CASES[name] for name in GPU_ONLY_POOLS}
CASES["deepseek_v4-P1D2"] = (DEEPSEEK_V4_MTP, (1, 2), (256, 256))
REQUESTS = [
    Request(tokens=300, shuffled=True, chunk_ends=(128, 200), seed=1),
    Request(tokens=259, shuffled=True, prefix=128, seed=2),
    Request(tokens=20, seed=3),
]
# The dense shape's 31 MiB of it pass through the smallest staging several times over.
LONG_REQUEST = Request(tokens=TOKENS, shuffled=True, seed=4)


def contender(path, checksum, metadata, staging_mb):
    env = {"SGL_DISAGG_PATH": path, "SGL_DISAGG_STAGING_MB": str(staging_mb)}
    name = f"{path}, checksum {checksum}, metadata on {metadata}, {staging_mb} MiB of staging"
    return Contender(
        name, env=env | (METADATA_ON_GPU if metadata == "cuda" else {}), checksum=checksum
    )


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    log_path = tmp_path_factory.mktemp("rig") / "ranks.log"
    with log_path.open("wb") as log, Rig(log, device=DEVICE, import_in_ranks=True) as rig:
        yield rig


@pytest.mark.parametrize("wire", [pytest.param("nvlink", marks=needs_gpu), "tcp", "mapped", "nixl"])
@pytest.mark.parametrize(("shape", "tp_sizes", "page_sizes"), CASES.values(), ids=CASES)
def test_every_byte_arrives_once_and_no_other(rig, shape, tp_sizes, page_sizes, wire):
    """Starting a rank takes long, so one set of them runs every setting."""
    with Servers(rig, shape, tp_sizes, page_sizes, TOKENS, WIRES[wire]) as servers:
        for path, checksum, metadata, staging_mb in (
            ("packed", False, "cpu", 8),
            ("packed", True, "cpu", 128),
            ("packed", False, DEVICE, 128),
            ("direct", False, "cpu", 8),
            ("direct", True, "cpu", 8),
            ("direct", False, DEVICE, 16),
        ):
            if wire == "mapped" and path == "packed":
                continue
            ours = contender(path, checksum, metadata, staging_mb)
            servers.start(ours)
            in_use = {"transport": TRANSPORTS[wire], "pools": DEVICE, "metadata": metadata}
            assert call(servers.ranks, "describe", name=ours.name) == [in_use] * len(servers.ranks)
            for request in REQUESTS + [LONG_REQUEST] * (path == "packed" or wire == "mapped"):
                if request.prefix % page_sizes[1]:
                    continue
                needed = servers.assign(request)
                before = sum(call(servers.prefill, "bytes_counted", name=ours.name, path=path))

                servers.transfer(ours.name)

                assert servers.wrong_buffers(strays=True) == [], (ours.name, request)
                after = sum(call(servers.prefill, "bytes_counted", name=ours.name, path=path))
                # A window is sent from the start of its first page.
                sent, windowed = after - before, "sliding_window" in shape.config
                assert sent == needed or (windowed and sent > needed), (ours.name, request)


def test_the_oracle_notices_that_nothing_has_arrived(rig):
    with Servers(rig, DENSE, (1, 1), (64, 64), TOKENS, WIRES["tcp"]) as servers:
        servers.start(Contender("ours"))
        servers.assign(LONG_REQUEST)
        servers.transfer("ours")
        assert servers.wrong_buffers() == []

        call(servers.decode, "clear")

        assert len(servers.wrong_buffers()) == 2 * DENSE.config["num_hidden_layers"]
