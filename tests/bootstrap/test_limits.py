"""The service bounds what it stores and how long it waits, and the client where it goes."""

import socket

import pytest

from sgl_disagg_ext.bootstrap import registry, schema, server
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.errors import BootstrapError, ConfigError
from sgl_disagg_ext.settings import Settings
from tests.bootstrap.service import Service, ranks
from tests.waiting import wait_for


def test_layouts_past_the_limit_are_refused_until_others_are_forgotten(monkeypatch):
    monkeypatch.setattr(registry, "MAX_LAYOUT_BYTES", 500)
    service, (first, second) = Service(), ranks(tp=2)

    answers = [service.register(first, f"server{n}") for n in range(4)]

    assert [answer.status_code for answer in answers] == [200, 200, 429, 429]
    assert "500 bytes of layouts" in answers[-1].text
    assert service.register(second, "server0").status_code == 200
    service.now += registry.FORGET_SECONDS + 1
    assert service.register(first, "server3").status_code == 200


@pytest.fixture
def daemon(monkeypatch):
    monkeypatch.setattr(server, "REQUEST_SECONDS", 1)
    monkeypatch.setattr(server, "IDLE_SECONDS", 1)
    running = server.BootstrapServer("127.0.0.1", 0).start()
    yield running
    running.stop()


HEALTH = b"GET /health HTTP/1.1\r\nHost: x\r\n\r\n"
UNFINISHED = b"POST /query_dp_ranks HTTP/1.1\r\nHost: x\r\nContent-Length: 900\r\n\r\n" + b" " * 600


@pytest.mark.parametrize("sent", [b"", b"GET /hea", UNFINISHED, HEALTH + b"GET /hea"])
def test_a_stalled_client_is_disconnected(daemon, sent):
    with socket.create_connection(("127.0.0.1", daemon.port), timeout=10) as client:
        client.sendall(sent)

        assert client.makefile("rb").read().count(b"200 OK") == sent.count(HEALTH)


def test_unfinished_bodies_share_one_limit(daemon, monkeypatch):
    monkeypatch.setattr(schema, "MAX_PENDING_BYTES", 1000)
    address = "127.0.0.1", daemon.port
    with socket.create_connection(address) as first, socket.create_connection(address) as second:
        first.sendall(UNFINISHED)
        wait_for(lambda: daemon._server.config.app.state.pending_bytes)
        second.sendall(UNFINISHED)

        assert b" 503 " in second.recv(100)
    wait_for(lambda: not daemon._server.config.app.state.pending_bytes)


@pytest.mark.parametrize(
    ("host", "allowed"),
    [
        ("10.1.2.3", True),
        ("11.1.2.3", False),
        ("10.example.org", False),
        ("fd00::7", True),
        ("P0.Prefill.svc", True),
        ("prefill.svc.example.org", False),
    ],
)
def test_the_hosts_that_decode_may_ask(host, allowed):
    settings = Settings.from_env({"SGL_DISAGG_PREFILL_HOSTS": "10.0.0.0/8, fd00::/8,*.prefill.svc"})

    assert settings.allows_prefill(host) is allowed


@pytest.mark.parametrize("entry", ["10.*", "*", "prefill:8998", "10.0.0.0/33"])
def test_a_bad_entry_stops_start_up(entry):
    with pytest.raises(ConfigError, match="SGL_DISAGG_PREFILL_HOSTS"):
        Settings.from_env({"SGL_DISAGG_PREFILL_HOSTS": f"*.svc,{entry}"})


@pytest.mark.parametrize("spelling", ["{}/.svc", "{}#.svc", "a.svc@{}", "{}\\@a.svc"])
def test_no_spelling_hides_a_host_that_is_not_allowed(daemon, spelling):
    client = BootstrapClient(Settings(prefill_hosts="*.svc"), 5, guarded=True)

    with pytest.raises(BootstrapError, match=r"'127\.0\.0\.1' is not in SGL_DISAGG_PREFILL_HOSTS"):
        client.identity(spelling.format(f"127.0.0.1:{daemon.port}"))
