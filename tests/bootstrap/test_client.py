"""The real client against the real app, joined in this process instead of by a socket."""

import io
from urllib.parse import urlsplit

import psutil
import pytest
import requests
from requests.adapters import BaseAdapter
from starlette.applications import Starlette
from starlette.testclient import TestClient

from sgl_disagg_ext.bootstrap import client as client_module
from sgl_disagg_ext.bootstrap.client import BootstrapClient, BootstrapError, Unavailable
from sgl_disagg_ext.bootstrap.guard import problem
from sgl_disagg_ext.bootstrap.schema import TOKEN_REFUSAL
from sgl_disagg_ext.bootstrap.server import BootstrapServer
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import Identity
from sgl_disagg_ext.settings import Settings
from tests.bootstrap.service import KEY, OWNED, Service, ranks

PREFILL, DAEMON = "prefill:8998", "daemon:8998"


class InProcess(BaseAdapter):
    def __init__(self, listeners):
        self._listeners = listeners

    def send(self, request, **_):
        http = self._listeners.get(urlsplit(request.url).netloc)
        if http is None:
            raise requests.ConnectionError("Connection refused")
        answer = http.request(
            request.method, request.path_url, content=request.body, headers=dict(request.headers)
        )
        response = requests.Response()
        response.status_code, response.raw = answer.status_code, io.BytesIO(answer.content)
        response.headers.update(answer.headers)
        return response

    def close(self):
        pass


@pytest.fixture
def listeners(monkeypatch):
    listeners, session = {}, client_module.direct_session()
    session.mount("http://", InProcess(listeners))
    monkeypatch.setattr(client_module, "direct_session", lambda: session)
    return listeners


def client(**settings):
    return BootstrapClient(Settings(**settings), timeout=1, key=KEY)


def prefill(token=None, protocol=PROTOCOL_VERSION, uses_daemon=False):
    return Service(token, Identity(protocol, f"{OWNED}a", uses_daemon)).http


def test_renewals_refill_a_restarted_daemon(listeners):
    listeners[PREFILL] = prefill("secret", uses_daemon=True)
    ours, server = client(bootstrap_url=f"http://{DAEMON}/", token="secret"), ranks(tp=2)
    url = ours.instance_url(PREFILL)
    with pytest.raises(Unavailable, match="cannot reach"):
        ours.topology(PREFILL)
    for _ in range(2):
        listeners[DAEMON] = Service("secret").http
        for registration in server:
            with pytest.raises(Unavailable):
                ours.topology(PREFILL)
            ours.renew(url, registration)
        assert list(ours.topology(PREFILL).ranks) == [registration.rank for registration in server]
    assert [instance.whole for instance in ours.status(f"http://{DAEMON}")] == [True]


def test_dp_ranks_come_back_as_numbers(listeners):
    listeners[PREFILL] = prefill()
    client().register_dp_rank(PREFILL, 2**62, 3)
    assert client().query_dp_ranks(PREFILL, [2**62, *range(20_000)]) == {2**62: 3}


@pytest.mark.parametrize(
    ("listener", "complaint"),
    [
        (lambda: prefill("secret"), "SGL_DISAGG_TOKEN"),
        (lambda: prefill(protocol=99), f"prefill has 99, decode has {PROTOCOL_VERSION}"),
        (lambda: prefill(uses_daemon=True), "SGL_DISAGG_BOOTSTRAP_URL is unset"),
        (lambda: Service().http, "this is a bootstrap daemon"),
        (lambda: TestClient(Starlette()), "the transfer backend differs"),
    ],
)
def test_a_mismatch_is_final_and_named(listeners, listener, complaint):
    listeners[PREFILL] = listener()
    with pytest.raises(BootstrapError, match=complaint) as refusal:
        client().topology(PREFILL)
    assert not isinstance(refusal.value, Unavailable)


def test_an_address_with_daemon_in_its_name_is_not_taken_for_a_daemon(listeners):
    listeners["prefill-daemonset:8998"] = TestClient(Starlette())
    with pytest.raises(BootstrapError, match="the transfer backend differs"):
        client().topology("prefill-daemonset:8998")


def test_a_prefill_of_protocol_1_that_wants_the_token_itself_is_refused_by_name(listeners):
    listeners[PREFILL] = TestClient(problem(401, TOKEN_REFUSAL, {"WWW-Authenticate": "Bearer"}))
    with pytest.raises(BootstrapError, match="protocol version differs: prefill has 1"):
        client(token="secret").topology(PREFILL)


@pytest.mark.parametrize(
    "url", ["http://me:hunter2@gone:1", "http://me:hunter2@gone:x", "me:hunter2@"]
)
def test_no_error_shows_the_password_of_the_daemons_url(listeners, url):
    listeners[PREFILL] = prefill(uses_daemon=True)
    with pytest.raises(DisaggError) as raised:
        settings = Settings.from_env(
            {"SGL_DISAGG_BOOTSTRAP_URL": url, "SGL_DISAGG_TOKEN": "hunter2"}
        )
        assert "hunter2" not in repr(settings)
        BootstrapClient(settings, 1).topology(PREFILL)
    assert "hunter2" not in str(raised.value)


def test_only_a_frequent_call_leaves_a_connection_open():
    server = BootstrapServer("127.0.0.1", 0, identity=Identity(PROTOCOL_VERSION, "a", False))
    ours, address = client(), f"127.0.0.1:{server.start().port}"

    def connections():
        every = psutil.Process().net_connections("tcp")
        return sum(bool(each.raddr) and each.raddr.port == server.port for each in every)

    try:
        ours.identity(address)
        assert connections() == 0
        for _ in range(3):
            ours.query_dp_ranks(address, [1])
        assert connections() == 1
    finally:
        server.stop()
