"""Checks of what is installed: SGLang, our plugin inside it, and Mooncake."""

import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import msgspec

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.release import check_sglang, installed_version
from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, refused, skipped, warned
from sgl_disagg_ext.tools.doctor.host import Host
from sgl_disagg_ext.tools.doctor.system import NOT_FOR_MAPPED, uses_mapped_wire, uses_nixl
from sgl_disagg_ext.wire.mooncake.library import load_mooncake

PLUGIN = "Plugin and hooks"
_SELF_CHECK = (sys.executable, "-m", "sgl_disagg_ext.tools.doctor._selfcheck")
_SELF_CHECK_SECONDS = 600
_CUDA_BUILDS = ("mooncake-transfer-engine", "mooncake-transfer-engine-cuda13")
_HOST_BUILD = "mooncake-transfer-engine-non-cuda"


def check_sglang_version() -> Check:
    version = installed_version("sglang", "sglang-cpu")
    try:
        check_sglang(version)
    except ConfigError as error:
        check = refused("SGLang", error, "Install a tested release.")
        # Start-up tries any release, and the next check shows whether the hooks fit this one.
        return check if version is None else warned(check.name, check.detail, error.fix)
    return passed("SGLang", str(version))


def check_plugin(host: Host) -> Check:
    """In a process of its own: importing SGLang is slow, noisy, and can crash."""
    if check_sglang_version().status == "failed":
        return skipped(PLUGIN, "needs SGLang")
    environ = dict(host.environ)
    if not host.gpus and find_spec("sgl_disagg_cpu"):
        environ.setdefault("SGLANG_PLATFORM", "disagg_cpu")
    by_hand = f"Run this to see where it stops: {' '.join(_SELF_CHECK)}"
    with tempfile.TemporaryDirectory() as directory:
        verdict = Path(directory, "verdict.json")
        try:
            process = subprocess.run(
                [*_SELF_CHECK, str(verdict)],
                env=environ,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                timeout=_SELF_CHECK_SECONDS,
            )
        except subprocess.TimeoutExpired:
            return failed(PLUGIN, f"SGLang did not load in {_SELF_CHECK_SECONDS} s", by_hand)
        if verdict.exists():
            return msgspec.json.decode(verdict.read_bytes(), type=Check)
    last_words = process.stderr.decode(errors="replace").strip().rpartition("\n")[2][:300]
    detail = f"loading SGLang ended with status {process.returncode}: {last_words}"
    return failed(PLUGIN, detail, by_hand)


def check_mooncake(host: Host) -> Check:
    if uses_mapped_wire(host):
        return passed("Mooncake", NOT_FOR_MAPPED)
    if uses_nixl(host) and not host.environ.get("SGLANG_MOONCAKE_CUSTOM_MEM_POOL"):
        return passed("Mooncake", "not needed, as NIXL is chosen")
    versions = {name: installed_version(name) for name in (*_CUDA_BUILDS, _HOST_BUILD)}
    builds = {name: version for name, version in versions.items() if version}
    found = " and ".join(f"{name} {version}" for name, version in builds.items())
    wanted = _CUDA_BUILDS[0] if host.gpus else _HOST_BUILD
    reinstall = f"Run: pip uninstall -y {' '.join(builds)} && pip install {wanted}"
    if len(builds) > 1:
        return failed("Mooncake", f"{found} overwrite each other's files", reinstall)
    try:
        load_mooncake()
    except ConfigError as error:
        return refused("Mooncake", error, reinstall)
    if host.gpus and _HOST_BUILD in builds:
        return failed("Mooncake", f"{found} cannot move the memory of this host's GPUs", reinstall)
    return passed("Mooncake", f"{found or 'a build from source'}; its libraries load")
