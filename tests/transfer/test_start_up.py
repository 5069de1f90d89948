"""Real Mooncake on a machine without RDMA, where it would quietly use TCP."""

import os
import socket
import sys
from contextlib import closing

import numpy as np
import pytest

from bench.bare import Spec
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.ports import free_port
from sgl_disagg_ext.wire.guards.gates import kept_out_as
from sgl_disagg_ext.wire.mooncake.engine import Engine
from sgl_disagg_ext.wire.mooncake.library import load_mooncake
from sgl_disagg_ext.wire.mooncake.transport import TransportRequest
from tests.transfer.ranks import Prefill, begin
from tests.transfer.remote import CONTEXT

without_rdma = pytest.mark.skipif(os.path.isdir("/sys/class/infiniband"), reason="has RDMA")


def transport_or_error(*resolved):
    try:
        return Engine("127.0.0.1", TransportRequest.resolve(*resolved, {})).protocol
    except ConfigError as error:
        return str(error)


@without_rdma
@pytest.mark.parametrize(
    ("transport", "ib_devices", "cuda", "outcome"),
    [
        ("auto", None, False, "tcp"),
        ("tcp", "mlx5_0", True, "tcp"),
        ("auto", "mlx5_0", False, "fell back to TCP, but --disaggregation-ib-device names mlx5_0"),
        ("auto", None, True, "fell back to TCP, but the KV cache is on a GPU"),
        ("rdma", None, False, "fell back to TCP, but SGL_DISAGG_TRANSPORT is rdma"),
    ],
)
def test_a_silent_fall_back_to_tcp_stops_start_up(transport, ib_devices, cuda, outcome):
    with CONTEXT.Pool(1) as fresh:
        said = fresh.apply(transport_or_error, (Settings(transport=transport), ib_devices, cuda))

    assert said == outcome if outcome == "tcp" else outcome in said


def start_after_losing_the_port(times):
    """The fault is Mooncake's answer when another process binds the port that it has picked."""
    mooncake, losses = load_mooncake(), iter(range(times, 0, -1))

    class Unlucky(mooncake.TransferEngine):
        def initialize(self, *arguments):
            if next(losses, 0):
                raise RuntimeError("bind: Address already in use")
            return super().initialize(*arguments)

    mooncake.TransferEngine = Unlucky
    return transport_or_error(Settings(transport="tcp"), None, False)


@pytest.mark.parametrize(("times", "outcome"), [(2, "tcp"), (99, "Address already in use")])
def test_a_port_that_another_rank_takes_first_is_picked_again(times, outcome):
    with CONTEXT.Pool(1) as fresh:
        assert fresh.apply(start_after_losing_the_port, (times,)).endswith(outcome)


@pytest.mark.parametrize("environ", [{"MC_FORCE_TCP": "1"}, {"MOONCAKE_PROTOCOL": "tcp"}])
def test_sglangs_own_ways_to_ask_for_tcp_count(environ):
    assert TransportRequest.resolve(Settings(), "mlx5_0", True, environ).needs_fabric is None
    with pytest.raises(ConfigError, match="contradicts"):
        TransportRequest.resolve(Settings(transport="rdma"), None, True, environ)


def test_mooncakes_treacherous_variables_are_refused(monkeypatch):
    with pytest.raises(ConfigError, match="MC_FORCE_TCP='0' forces TCP"):
        TransportRequest.resolve(Settings(), None, False, {"MC_FORCE_TCP": "0"})
    monkeypatch.setenv("MC_TCP_PROTO", "1")
    with pytest.raises(ConfigError, match="before they have landed"):
        Engine("127.0.0.1", TransportRequest(protocol="tcp"))


def test_a_registration_error_stops_start_up(ranks):
    (decode,), memory = ranks.decodes(), np.zeros(4096, np.uint8)

    with pytest.raises(ConfigError, match=r"could not register 2 buffers.*overlap"):
        decode.node.wire.engine.register(
            [Region(memory.ctypes.data + at, 2048) for at in (0, 1024)], writable=True
        )


def test_a_missing_mooncake_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)

    with pytest.raises(ConfigError, match="pip install 'mooncake-transfer-engine"):
        load_mooncake()


def test_control_sockets_keep_to_their_port_range():
    port = free_port()
    only_one = Spec(settings=Settings(staging_mb=8, control_ports=f"{port}-{port}"))

    with closing(Prefill(only_one)) as first:
        assert first.rank.record.port == port
        with pytest.raises(ConfigError, match="SGL_DISAGG_CONTROL_PORTS"):
            Prefill(only_one)


def start_with_a_caller_before_the_gate():
    mooncake, callers = load_mooncake(), []

    class Visited(mooncake.TransferEngine):
        def initialize(self, *arguments):
            status = super().initialize(*arguments)
            if not callers:
                callers.append(socket.create_connection(("127.0.0.1", self.get_rpc_port())))
            return status

    mooncake.TransferEngine = Visited
    engine = Engine("127.0.0.1", TransportRequest(protocol="tcp"))
    return [kept_out_as("127.0.0.1", port) for port in (engine.handshake_port, engine.data_port)]


def test_an_early_caller_cannot_leave_a_port_unguarded():
    with CONTEXT.Pool(1) as fresh:
        assert fresh.apply(start_with_a_caller_before_the_gate) == ["127.0.0.1"] * 2


@pytest.mark.parametrize(("path", "buffers"), [("auto", 3), ("packed", 1)])
def test_a_rank_offers_its_peers_only_the_memory_that_they_write_to(ranks, path, buffers):
    (prefill,), (decode,) = pair = ranks.pair(path=path)

    offered = [len(rank.node.wire.engine._segment().buffers) for rank in (prefill, decode)]

    assert offered == [0, buffers]
    begin(*pair).assert_arrives()
