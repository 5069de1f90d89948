import socket

import pytest

from sgl_disagg_ext.tools.doctor import system
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port

TCP = {"SGL_DISAGG_TRANSPORT": "tcp"}
UVERBS = {"dev/infiniband/uverbs0": ""}


def port(device, state):
    return {f"sys/class/infiniband/{device}/ports/1/state": f"{state}\n"}


ACTIVE = port("mlx5_0", "4: ACTIVE") | UVERBS


@pytest.mark.parametrize(
    ("check", "facts", "status", "words"),
    [
        ("settings", {"environ": {"SGL_DISAGG_TOKEN": "s3cret"}}, "ok", "a token"),
        ("settings", {"environ": {"SGL_DISAGG_STAGING": "8"}}, "ok", "256 MiB"),
        ("settings", {"environ": {"SGL_DISAGG_TRANSPRT": "tcp"}}, "failed", "Did you mean"),
        ("settings", {"environ": {"SGL_DISAGG_STAGING_MB": "1"}}, "failed", "from 8 to 16384"),
        ("settings", {"environ": {"MC_FORCE_TCP": "0"}}, "failed", "set it to 1"),
        ("settings", {"environ": {"MC_TCP_PROTO": "1"}}, "failed", "Unset it"),
        ("rdma", {}, "warning", "TCP is used"),
        ("rdma", {"gpus": 8}, "failed", "SGL_DISAGG_TRANSPORT=tcp"),
        ("rdma", {"gpus": 8, "environ": TCP}, "ok", "TCP is chosen"),
        ("rdma", {"gpus": 8, "files": ACTIVE}, "ok", "mlx5_0:1 active"),
        ("rdma", {"gpus": 8, "files": port("mlx5_0", "1: DOWN")}, "failed", "mlx5_0:1 is DOWN"),
        ("rdma", {"files": port("mlx5_0", "4: ACTIVE")}, "failed", "--device /dev/infiniband"),
        ("rdma", {"files": ACTIVE | port("mlx5_1", "2: INIT")}, "warning", "ib-device"),
        ("rdma", {"environ": {"SGL_DISAGG_TRANSPORT": "udp"}}, "skipped", "valid settings"),
        ("locked_memory", {"files": ACTIVE, "max_locked_bytes": 8 << 20}, "warning", "8 MiB"),
        ("locked_memory", {"max_locked_bytes": 8 << 20}, "ok", "without RDMA"),
        ("ports", {}, "ok", "15000–17000"),
        ("ports", {"environ": {"MC_MAX_RPC_PORT": "40000"}}, "failed", "does not accept"),
        ("ports", {"environ": {"MC_MIN_RPC_PORT": "low"}}, "failed", "does not accept"),
        ("ports", {"environ": {"MC_MIN_RPC_PORT": "18000"}}, "failed", "does not accept"),
        ("ports", {"gpus": 8, "environ": {"MC_MAX_RPC_PORT": "15009"}}, "failed", "16 are needed"),
        (
            "ports",
            {"files": {"proc/sys/net/ipv4/ip_local_port_range": "50000\t50999"}},
            "warning",
            "only 1,000 ports",
        ),
        ("open_files", {"max_open_files": 1024}, "failed", "LimitNOFILE"),
        ("open_files", {"max_open_files": 8192}, "warning", "8,192"),
        ("open_files", {"max_open_files": 65535}, "ok", "65,535"),
    ],
)
def test_each_fault_comes_with_a_fix(host, check, facts, status, words):
    found = getattr(system, f"check_{check}")(host(**facts))

    assert found.status == status
    assert words in f"{found.detail} {found.fix}"
    assert bool(found.fix) == (status in ("failed", "warning"))
    assert "s3cret" not in repr(found)


def test_a_control_port_that_is_taken(host):
    number = free_port()
    machine = host({"SGL_DISAGG_CONTROL_PORTS": f"{number}-{number}"})

    with socket.create_server((LOOPBACK, number)):
        assert "Widen SGL_DISAGG_CONTROL_PORTS" in system.check_ports(machine).fix
    assert system.check_ports(machine).status == "ok"
