import os
import sys

import pytest

from sgl_disagg_ext.tools.doctor import software, system, transport
from tests.transfer.test_start_up import without_rdma

PEERMEM = {"sys/module/nvidia_peermem/refcnt": "0"}


@pytest.mark.slow
@without_rdma
@pytest.mark.parametrize(
    ("environ", "gpus", "protocol", "words"),
    [
        ({}, 0, "tcp", "Mooncake uses TCP"),
        ({"SGL_DISAGG_TRANSPORT": "mapped"}, 0, "mapped_host", "into another process's shared"),
        ({"SGL_DISAGG_TRANSPORT": "nixl"}, 0, "nixl", "NIXL starts on UCX"),
        ({"SGL_DISAGG_TRANSPORT": "nixl", "UCX_TLS": "none"}, 0, None, "could not start UCX"),
        # The variable alone decides nothing: this wheel does not have that transport.
        ({"MC_FORCE_MNNVL": "1"}, 8, None, "this build of Mooncake lacks that transport"),
    ],
)
def test_the_wire_is_asked_for_its_transport(host, environ, gpus, protocol, words):
    found, chosen = transport.check_transport(host(os.environ | environ, gpus=gpus))

    assert (chosen, found.status) == (protocol, "ok" if protocol else "failed")
    assert words in f"{found.detail} {found.fix}"


@pytest.mark.parametrize(
    ("protocol", "facts", "fix"),
    [
        ("rdma", {}, "modprobe nvidia-peermem"),
        ("rdma", {"files": PEERMEM}, None),
        ("rdma", {"environ": {"WITH_NVIDIA_PEERMEM": "0"}}, None),
        ("nvlink_intra", {"environ": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}}, "Take"),
        ("nvlink_intra", {}, None),
        ("nvlink", {}, "SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK"),
        ("nvlink", {"environ": {"SGLANG_MOONCAKE_CUSTOM_MEM_POOL": "True"}}, None),
        ("tcp", {}, None),
        ("mapped", {}, None),
        ("mapped", {"environ": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}}, "on decode"),
    ],
)
def test_each_transport_has_its_own_obstacles_to_gpu_memory(host, protocol, facts, fix):
    found = transport.check_gpu_memory(host(gpus=8, **facts), protocol)

    assert found.status == ("failed" if fix else "ok")
    assert fix is None or fix in found.fix


def test_adapters_are_needed_unless_mooncake_really_chose_nvlink(host):
    machine = host({"MC_FORCE_MNNVL": "1"}, gpus=8)

    assert system.check_rdma(machine, "nvlink").status == "ok"
    assert system.check_rdma(machine, "rdma").status == "failed"


def test_the_mapped_wire_needs_neither_mooncake_nor_adapters_nor_data_ports(host, monkeypatch):
    monkeypatch.setitem(sys.modules, "mooncake.engine", None)
    machine = host({"SGL_DISAGG_TRANSPORT": "mapped", "MC_MIN_RPC_PORT": "1"}, gpus=8)
    checks = software.check_mooncake, system.check_rdma, system.check_ports, system.check_settings

    found = [check(machine) for check in checks]

    assert {each.status for each in found} == {"ok"}
    assert "transport mapped, 0 MiB of staging" in found[-1].detail
