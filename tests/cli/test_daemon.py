"""`sgl-disagg bootstrap` and `sgl-disagg status`, as processes."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from sgl_disagg_ext.bootstrap.client import BootstrapClient, direct_session
from sgl_disagg_ext.bootstrap.lease import Lease
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Position, Section, Stream
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import RankRecord, Registration, Serving
from sgl_disagg_ext.settings import Settings
from tests.bootstrap.service import KEY, OWNED, ranks
from tests.waiting import wait_for

COMMAND = [sys.executable, "-m", "sgl_disagg_ext.cli"]
TOKEN = {"SGL_DISAGG_TOKEN": "s3cret"}


@pytest.fixture
def start():
    started = []

    def daemon(host="127.0.0.1", port=0):
        command = [*COMMAND, "bootstrap", "--host", host, "--port", str(port)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        started.append(subprocess.Popen(command, env=os.environ | TOKEN, **pipes))
        return started[-1], started[-1].stdout.readline().split()[-1]

    yield daemon
    for process in started:
        process.kill()
        process.communicate()


def status(*arguments, env=TOKEN):
    command = [*COMMAND, "status", *arguments]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def register(url, tp_rank):
    layout = Layout({}, 2, 1, (Stream(KV, 1, (Part("k", (0,), "x", (Section(2, 8),)),)),))
    rank = RankRecord(Position(tp_rank=tp_rank), "epoch", "::1", 17100 + tp_rank)
    registration = Registration(PROTOCOL_VERSION, rank, layout, Serving(model="[bold]model"))
    client = BootstrapClient(Settings(token="s3cret"), 10, key=KEY)
    client.register(f"{url}/v1/instances/{OWNED}", registration)


def test_status_marks_missing_ranks_and_fails_until_the_server_is_whole(start):
    _, url = start()
    register(url, 0)

    partial = status(url)
    register(url, 1)
    whole = status(url, "--json")

    assert partial.returncode == 1
    assert all(text in partial.stdout for text in ("MISSING", "[::1]:17100", "[bold]model"))
    assert whole.returncode == 0
    assert json.loads(whole.stdout)["instances"][0]["whole"]
    assert "SGL_DISAGG_TOKEN is missing" in status(url, env={}).stderr


def test_the_daemon_serves_ipv6_without_torch_and_ends_cleanly(start):
    process, url = start("::1")

    assert url.startswith("http://[::1]:")
    assert direct_session().get(f"{url}/health", timeout=30).ok
    loaded = {region.path for region in psutil.Process(process.pid).memory_maps()}
    assert any("msgspec" in path for path in loaded)
    assert not any(name in path for path in loaded for name in ("torch", "mooncake", "sglang"))
    process.send_signal(signal.SIGTERM)
    assert process.wait(30) == 0
    assert "Traceback" not in process.stderr.read()


def test_a_taken_port_and_an_absent_daemon_are_plain_errors(start):
    process, url = start()
    command = [*COMMAND, "bootstrap", "--port", url.rpartition(":")[2]]

    second = subprocess.run(command, capture_output=True, text=True)
    process.kill()
    process.wait()
    absent = status(url)

    assert second.returncode == absent.returncode == 1
    assert "cannot listen on" in second.stderr
    assert "cannot reach" in absent.stderr
    assert "Traceback" not in second.stderr + absent.stderr


@pytest.mark.slow
def test_512_leases_fill_a_restarted_daemon_again(start):
    daemon, url = start()
    settings, leases = Settings(bootstrap_url=url, token=TOKEN["SGL_DISAGG_TOKEN"]), []

    def whole_servers():
        return sum(instance.whole for instance in BootstrapClient(settings, 30).status(url))

    try:
        for server in range(64):
            for registration in ranks(tp=8):
                client = BootstrapClient(settings, 10, key=KEY)
                client.instance_url = lambda name: f"{url}/v1/instances/{OWNED}{name}"
                leases.append(Lease(client, str(server), registration))
        wait_for(lambda: whole_servers() == 64, timeout=60)

        daemon.kill()
        daemon.wait()
        restarted, _ = start(port=url.rpartition(":")[2])

        wait_for(lambda: whole_servers() == 64, timeout=30)
        assert restarted.poll() is None
    finally:
        for lease in leases:
            lease.stop()
