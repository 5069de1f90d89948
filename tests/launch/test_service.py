import os
import socket
import sys
import time

import psutil
import pytest

from sgl_disagg_ext.tools.launch.commands import loopback_url
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port, is_free
from sgl_disagg_ext.tools.launch.service import LaunchError, Service, wait_until_ready

SERVER_WITH_STUBBORN_CHILD = """
import http.server, signal, subprocess, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
subprocess.Popen(["sleep", "60"])
http.server.HTTPServer(
    ("127.0.0.1", int(sys.argv[1])), http.server.SimpleHTTPRequestHandler
).serve_forever()
"""


@pytest.fixture
def start(tmp_path):
    services = []

    def start(code):
        port = free_port()
        name = f"server-{len(services)}"
        command = [sys.executable, "-c", code, str(port)]
        service = Service(
            name, command, loopback_url(port), tmp_path / name, os.environ, tmp_path, "/"
        )
        services.append(service)
        service.start()
        return service

    yield start
    for service in services:
        service.stop()


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_stop_ends_its_own_process_group_and_no_other(start):
    stopped, other = start(SERVER_WITH_STUBBORN_CHILD), start(SERVER_WITH_STUBBORN_CHILD)
    wait_until_ready([stopped, other], 60)
    (child,) = psutil.Process(stopped.process.pid).children()

    stopped.stop(grace_seconds=0.1)

    deadline = time.monotonic() + 10
    while is_alive(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_alive(child)
    assert not stopped.is_ready()
    assert other.is_ready()


def test_an_exit_is_reported_with_its_log_while_another_is_still_starting(start):
    services = [start("import time; time.sleep(60)"), start("raise SystemExit('no such model')")]
    with pytest.raises(LaunchError, match=r"(?s)server-1 exited with status 1.*no such model"):
        wait_until_ready(services, 30)


def test_a_server_that_never_listens_times_out(start):
    with pytest.raises(LaunchError, match="server-0 was not ready after 1 s"):
        wait_until_ready([start("import time; time.sleep(60)")], 1)


def test_a_missing_program_is_named(tmp_path):
    service = Service("router", [str(tmp_path / "absent")], "", tmp_path / "log", {})
    with pytest.raises(LaunchError, match=r"Cannot start router.*absent"):
        service.start()


def test_ports_are_not_repeated_and_a_listener_makes_one_busy():
    ports = [free_port() for _ in range(300)]
    assert len(set(ports)) == len(ports)
    with socket.create_server((LOOPBACK, ports[0])):
        assert not is_free(ports[0])


def test_metrics_sum_over_the_labels_not_asked_for():
    metrics = Metrics.parse(
        "# TYPE bytes_total counter\n"
        'bytes_total{rank="0",path="packed"} 1\n'
        'bytes_total{rank="1",path="packed"} 20\n'
        'bytes_total{rank="1",path="direct"} 300\n'
    )
    assert metrics.total("bytes_total") == 321
    assert metrics.total("bytes_total", path="packed") == 21
    assert metrics.total("absent") == 0
