"""Errors name what really keeps a transport from working. Mooncake's answers are injected."""

import os
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec.structs import replace

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.wire import _causes as causes
from sgl_disagg_ext.wire import engine
from sgl_disagg_ext.wire.transport import TransportRequest
from tests.transfer.ranks import Spy, begin

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:64, expandable_segments:True"}


@pytest.fixture
def reporting(monkeypatch):
    """Starts a real engine over TCP, whose description of itself has been changed."""
    ask = engine.ask_segment

    def start(**changes):
        monkeypatch.setattr(engine, "ask_segment", lambda *at: replace(ask(*at), **changes))
        started = engine.Engine("127.0.0.1", TransportRequest(protocol="tcp", cuda=True))
        Spy(started)
        return started

    return start


def test_the_transport_and_data_port_are_mooncakes_own_answer(ranks):
    (decode,) = ranks.decodes()
    wire = decode.node.engine

    assert (wire.transport, wire.protocol, wire.assumed_transport) == ("tcp",) * 3
    assert wire.data_port not in (0, wire.handshake_port)
    assert wire._segment().publishes(decode.node.staging.region)
    assert not wire._segment().publishes(Region(8, 8))


def test_tcp_into_a_gpu_copies_in_large_slices(reporting):
    assert reporting().copies_through_host
    assert int(os.environ["MC_TCP_SLICE_SIZE"]) >= 1 << 20


def test_both_kinds_of_nvlink_share_their_costs_but_do_not_pair(ranks, reporting):
    assert reporting(protocol="nvlink_intra").transport == reporting(protocol="nvlink").transport
    prefills, decodes = ranks.pair()
    decodes[0].node.engine.protocol = "nvlink_intra"

    (why,) = begin(prefills, decodes).outcomes()

    assert "prefill has nvlink, decode has nvlink_intra" in why.detail


def test_mnnvl_memory_that_peers_cannot_map_stops_decode_only(reporting):
    wire, memory = reporting(protocol="nvlink", buffers=[]), np.zeros(4096, np.uint8)

    wire.register([Region(memory.ctypes.data, 2048)])
    with pytest.raises(ConfigError, match="SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK"):
        wire.register([Region(memory.ctypes.data + 2048, 2048)], writable=True)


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
        wire.register([Region(4096, 4096)])


def test_a_failed_greeting_names_its_transports_cause(ranks, reporting):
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
