"""The shipped CUDA copier and ranks on `lazy_driver.py`. They need Triton's interpreter."""

import ctypes
import faulthandler
import multiprocessing
import threading
from functools import partial

import pytest

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels import cuda_copier, cuda_stream
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.transfer import carrier, inbound
from sgl_disagg_ext.wire.mapped import wire as mapped
from tests.kernels.device_checks import DeviceMemory
from tests.kernels.lazy_driver import LazyGpu
from tests.kernels.oracle import check_push
from tests.kernels.table_checks import TABLE_CHECKS
from tests.transfer import ranks as bare
from tests.transfer.conftest import own_environment
from tests.transfer.test_layerwise import LAYERS, Running
from tests.waiting import wait_for

__all__ = ["own_environment"]

SMALL = {"pages": 64, "head_bytes": 64}


class OnLazyGpu:
    def make_copier(self, allocator):
        return cuda_copier.CudaCopier("cpu")

    def start_wire(self, spec):
        if spec.settings.is_mapped:
            return mapped.MappedWire(spec.host, self.copier, cuda=True)
        return super().start_wire(spec)


class Ranks(bare.Ranks):
    prefill_class = type("Prefill", (OnLazyGpu, bare.Prefill), {})
    decode_class = type("Decode", (OnLazyGpu, bare.Decode), {})


@pytest.fixture
def gpu(monkeypatch):
    gpu = LazyGpu()
    gpu.install(monkeypatch)
    return gpu


@pytest.fixture
def ranks(gpu):
    ranks = Ranks()
    yield ranks
    ranks.close()


@pytest.mark.parametrize(
    ("owner", "method"),
    [
        (None, "nothing"),
        (cuda_copier.DeviceJob, "detach"),
        (cuda_stream.Event, "synchronize"),
        (cuda_stream.CudaStream, "record"),
    ],
)
def test_the_copier_passes_its_checks_unless_it_leaves_out_a_wait(gpu, owner, method):
    """A kernel that reads another job's table can crash, so the checks run in a child."""

    def run_checks():
        faulthandler.disable()
        copier = cuda_copier.CudaCopier("cpu")
        if owner is not None:
            setattr(owner, method, lambda *_: None)
        for check in (*TABLE_CHECKS, check_push):
            check(copier, partial(DeviceMemory, "cpu"))

    child = multiprocessing.get_context("fork").Process(target=run_checks)
    child.start()
    child.join()

    assert (child.exitcode == 0) is (owner is None)


@pytest.mark.parametrize(
    ("path", "virtual"), [("packed", False), ("direct", False), ("mapped", False), ("mapped", True)]
)
def test_requests_arrive_with_their_checksums(gpu, ranks, path, virtual):
    gpu.virtual = virtual
    pair = ranks.pair(2, 1, path=path, limits={"checksum": True}, **SMALL)

    for transfer in [bare.begin(*pair, range(at, at + 9)) for at in (0, 20, 40)]:
        transfer.assert_arrives()
    assert not pair[1][0].metric("retries_total")


def test_layers_arrive_on_the_mapped_wire(ranks):
    running = Running(ranks, "mapped")

    for layer in range(LAYERS):
        running.run_layer(layer)

    running.finish()


@pytest.mark.parametrize(
    ("module", "path"), [(carrier, "packed"), (inbound, "packed"), (mapped, "mapped")]
)
def test_a_transfer_that_leaves_out_a_wait_is_caught(ranks, monkeypatch, module, path):
    pair = ranks.pair(path=path, **SMALL)
    bare.begin(*pair).assert_arrives()
    monkeypatch.setattr(module, "block_until", lambda job: None)

    with pytest.raises(AssertionError):
        bare.begin(*pair).assert_arrives()


@pytest.mark.parametrize("virtual", [False, True], ids=["ipc", "fabric"])
def test_a_lost_decode_is_unmapped_only_after_the_stream(gpu, ranks, monkeypatch, virtual):
    gpu.virtual = virtual
    (prefill,), (lost,) = pair = ranks.pair(path="mapped", **SMALL)
    bare.begin(*pair).assert_arrives()
    launched, finish, wait = threading.Event(), threading.Event(), mapped.block_until
    monkeypatch.setattr(
        mapped, "block_until", lambda job: (launched.set(), finish.wait(), wait(job))
    )
    bare.begin(*pair)
    assert launched.wait(30)

    lost.close()
    wait_for(lambda: not prefill.rank.uplinks.open)
    assert gpu.held and not finish.wait(0.3) and not gpu.queued_at_unmapping
    finish.set()

    wait_for(lambda: not gpu.held)
    assert set(gpu.queued_at_unmapping) == {0}


@pytest.mark.parametrize(
    ("virtual", "call", "remedy"),
    [
        (False, "cuIpcOpenMemHandle_v2", "in one IPC namespace"),
        (True, "cuMemImportFromShareableHandle", "one NVLink domain"),
        (True, "cuMemSetAccess", "one NVLink domain"),
    ],
)
def test_a_peer_that_cannot_be_mapped_gets_the_cause_and_the_remedy(
    gpu, ranks, virtual, call, remedy
):
    gpu.virtual, gpu.failing = virtual, {call}

    (why,) = bare.begin(*ranks.pair(path="mapped", **SMALL)).outcomes()

    assert f"{call} failed with CUDA_ERROR_INVALID_VALUE" in why.detail and remedy in why.detail
    assert not gpu.held


@pytest.mark.parametrize(
    ("failing", "beyond", "cause"),
    [({"cuMemExportToShareableHandle"}, 0, "cannot be exported"), (set(), 1, "spans several")],
)
def test_a_pool_that_cannot_be_exported_stops_start_up(gpu, failing, beyond, cause):
    gpu.virtual, gpu.failing = True, failing
    pool = gpu.allocate(4096)

    with pytest.raises(ConfigError, match=f"{cause}.*expandable_segments"):
        mapped.MappedWire("here", None, cuda=True).register(
            [Region(pool.address, 4096 + beyond)], True
        )
    assert not gpu.held


def test_pinned_memory_has_the_size_that_was_asked_for(gpu, monkeypatch):
    sizes, allocate = [], gpu.cuMemHostAlloc
    monkeypatch.setattr(gpu, "cuMemHostAlloc", lambda *a: (sizes.append(a[1]), allocate(*a))[1])

    region = cuda_copier.CudaCopier("cpu").allocate_host(5000 << 10)

    ctypes.memset(region.address, 1, region.size)
    assert sizes == [5000 << 10]
