"""Errors name what really keeps a transport from working. Mooncake's answers are injected."""

import os
import time
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels import cuda_driver
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.wire.mooncake import causes, engine
from sgl_disagg_ext.wire.mooncake.transport import TransportRequest
from sgl_disagg_ext.wire.mooncake.wire import MooncakeWire
from tests.transfer.ranks import Spy, begin
from tests.waiting import wait_for

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True"}


@pytest.fixture
def reporting(monkeypatch):
    """Starts a real engine over TCP, whose description of itself has been changed."""
    ask = engine.ask_segment
    monkeypatch.setattr(cuda_driver, "Driver", lambda: None)
    monkeypatch.setattr(cuda_driver, "allocation_of", lambda _, at: range(at, at + 1))

    def start(**changes):
        monkeypatch.setattr(engine, "ask_segment", lambda *at: replace(ask(*at), **changes))
        started = engine.Engine("127.0.0.1", TransportRequest(protocol="tcp", cuda=True))
        Spy(started)
        return started

    return start


def test_the_transport_and_data_port_are_mooncakes_own_answer(ranks):
    (decode,) = ranks.decodes()
    wire = decode.node.wire.engine

    assert decode.node.wire.transport == wire.protocol == "tcp"
    assert wire.data_port not in (0, wire.handshake_port)
    assert wire._segment().buffer_of(decode.node.staging.region)
    assert not wire._segment().buffer_of(Region(8, 8))


def test_tcp_into_a_gpu_copies_in_large_slices():
    wire = MooncakeWire("127.0.0.1", TransportRequest(protocol="tcp", cuda=True), HostCopier())
    Spy(wire.engine)

    assert wire.lands_on_default_stream
    assert int(os.environ["MC_TCP_SLICE_SIZE"]) >= 1 << 20


def test_both_kinds_of_nvlink_share_their_costs_but_do_not_pair(ranks, reporting):
    assert reporting(protocol="nvlink_intra").costs is reporting(protocol="nvlink").costs
    prefills, decodes = ranks.pair()
    decodes[0].node.wire.transport = "nvlink_intra"

    (why,) = begin(prefills, decodes).outcomes()

    assert "prefill has nvlink, decode has nvlink_intra" in why.detail


def test_mnnvl_memory_that_peers_cannot_map_stops_decode_only(reporting):
    wire, memory = reporting(protocol="nvlink", buffers=[]), np.zeros(4096, np.uint8)

    wire.register([Region(memory.ctypes.data, 2048)], writable=False)
    with pytest.raises(ConfigError, match="SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK"):
        wire.register([Region(memory.ctypes.data + 2048, 2048)], writable=True)


@pytest.mark.parametrize("protocol", ["nvlink", "nvlink_intra"])
def test_a_pool_whose_writes_would_be_shifted_stops_decode(reporting, monkeypatch, protocol):
    """Over TCP, Mooncake publishes a region's own address, as it does with MC_USE_NVLINK_IPC."""
    wire, block = reporting(protocol=protocol), np.zeros(4096, np.uint8)
    whole = range(block.ctypes.data, block.ctypes.data + len(block))
    monkeypatch.setattr(cuda_driver, "allocation_of", lambda *_: whole)

    wire.register([Region(whole.start, 2048)], writable=True)
    with pytest.raises(ConfigError, match=r"would misplace KV.*Unset MC_USE_NVLINK_IPC"):
        wire.register([Region(whole.start + 2048, 2048)], writable=True)


@pytest.mark.parametrize(("protocol", "waits"), [("nvlink", 1), ("efa", 0)])
def test_a_failed_nvlink_write_is_reported_only_after_the_device_has_finished(
    ranks, reporting, protocol, waits
):
    reporting(protocol=protocol)
    (prefill,), _ = pair = ranks.pair(path="direct")
    begin(*pair).assert_arrives()
    running = []
    prefill.copier.synchronize = lambda: running.append(len(prefill.rank.sender.writing.writes))
    prefill.spy.before_write = lambda *_: True

    failed = begin(*pair, range(4))

    assert [why.cause for why in failed.outcomes()] == ["write_failed"] * 2
    assert running == [1] * waits
    if protocol == "efa":
        time.sleep(2.5)
        assert not failed.incoming[0].settled
        prefill.close()
    wait_for(lambda: failed.incoming[0].settled)


@pytest.mark.parametrize(
    ("protocol", "environ", "cause"),
    [
        ("rdma", {"WITH_NVIDIA_PEERMEM": "0"}, "ulimit -l"),
        ("nvlink_intra", EXPANDABLE, "Take them out of PYTORCH_CUDA_ALLOC_CONF"),
        ("nvlink_intra", {}, "plain GPU allocations"),
        ("nvlink", {}, "nvidia-imex"),
    ],
)
def test_a_failed_registration_names_its_transports_cause(
    reporting, monkeypatch, protocol, environ, cause
):
    os.environ.update(environ)
    wire = reporting(protocol=protocol)
    wire._engine.batch_register_memory = lambda *_: -1

    with pytest.raises(ConfigError, match=cause):
        wire.register([Region(4096, 4096)], writable=True)


def test_a_failed_probe_names_its_transports_cause(ranks, reporting):
    reporting(protocol="nvlink_intra")
    prefills, decodes = ranks.pair()
    prefills[0].spy.send_probe = lambda session: -1

    (why,) = begin(prefills, decodes).outcomes()

    assert why.cause == "write_failed"
    assert "CUDA IPC needs both servers on one host" in why.detail


@pytest.mark.parametrize(
    ("build", "protocol", "environ", "cause"),
    [
        ("SUPPORT_MNNVL", "rdma", {"MC_INTRANODE_NVLINK": "1"}, "have on x86 only"),
        ("SUPPORT_INTRA_NVLINK", "rdma", {"MC_FORCE_MNNVL": "1"}, "have on arm64 only"),
        ("SUPPORT_EFA", "rdma", {}, "set MOONCAKE_PROTOCOL=efa"),
        ("SUPPORT_CUDA", "efa", {}, "mooncake-transfer-engine-efa"),
        ("SUPPORT_CUDA", "rdma", {}, "no RDMA device"),
    ],
)
def test_a_fall_back_to_tcp_is_explained_by_the_wheel(build, protocol, environ, cause):
    assert cause in causes.why_tcp(SimpleNamespace(**{build: True}), protocol, environ)


@pytest.mark.parametrize(
    ("environ", "moves"),
    [({}, True), ({"MOONCAKE_PROTOCOL": "EFA"}, False), ({"MC_INTRANODE_NVLINK": "1"}, False)],
)
def test_efa_and_cuda_ipc_cannot_move_virtual_memory(environ, moves):
    assert causes.moves_virtual_memory(environ) is moves
