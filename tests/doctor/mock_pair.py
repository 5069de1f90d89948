"""Two mock SGLang servers, with the real bootstrap service and listeners for prefill's ranks."""

import socket
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Position, Section, Stream
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import Identity, RankRecord, Registration, Serving
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch.ports import LOOPBACK
from tests.bootstrap.service import KEY, OWNED
from tests.workload.mock_sglang import MockServer


def layout(row_tokens=1, opaque=False):
    part = Part("k", (0,), "bfloat16", (Section(2, 64),), opaque=opaque)
    return Layout({}, 2, 16, (Stream(KV, row_tokens, (part,)),))


@contextmanager
def mock_pair(ranks=(0, 1), token=None, dp_size=1, **shape):
    with ExitStack() as stack:
        bootstrap = BootstrapServer(LOOPBACK, 0, token, Identity(PROTOCOL_VERSION, OWNED)).start()
        stack.callback(bootstrap.stop)
        client, listeners = BootstrapClient(Settings(token=token), 30, key=KEY), []
        for rank in ranks:
            listeners.append(stack.enter_context(socket.create_server((LOOPBACK, 0))))
            position = Position(tp_rank=rank, dp_size=dp_size)
            record = RankRecord(position, "a", *listeners[-1].getsockname())
            registration = Registration(PROTOCOL_VERSION, record, layout(**shape), Serving())
            client.register(client.instance_url(f"{LOOPBACK}:{bootstrap.port}"), registration)
        flags = {"tp_size": 2, "page_size": 16, "disaggregation_bootstrap_port": bootstrap.port}
        prefill = stack.enter_context(MockServer("prefill", **flags))
        decode = stack.enter_context(MockServer("decode", peer=prefill, **flags))
        yield SimpleNamespace(prefill=prefill, decode=decode, listeners=listeners)
