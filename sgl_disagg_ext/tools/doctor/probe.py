"""Starts a wire as a server would, to see which transport it really gets.

It does so in a process of its own, because Mooncake reads its variables once, and can crash.
"""

import json
import os
import subprocess
import sys
from collections.abc import Mapping

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import Settings

_SECONDS = 120
_REFUSED = 3


def probe_protocol(environ: Mapping[str, str], cuda: bool) -> str:
    """The wire's own name for the transport. Raises ConfigError if a server would not start."""
    command = [
        sys.executable,
        "-m",
        "sgl_disagg_ext.tools.doctor.probe",
        "cuda" if cuda else "cpu",
    ]
    try:
        probe = subprocess.run(
            command, env=environ, capture_output=True, errors="replace", timeout=_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ConfigError(f"The wire did not start in {_SECONDS} s.") from None
    answer = probe.stdout.strip().rpartition("\n")[2]
    if probe.returncode == _REFUSED:
        problem, fix = json.loads(answer)
        raise ConfigError(problem, fix=fix)
    if probe.returncode:
        last_words = probe.stderr.strip().rpartition("\n")[2][:300]
        raise ConfigError(f"Starting the wire ended with status {probe.returncode}: {last_words}")
    return answer


def _start(cuda: bool) -> str:
    settings = Settings.from_env()
    if settings.is_mapped:
        from sgl_disagg_ext.tools.doctor.mapping_trial import try_mapping

        return try_mapping(cuda)
    from sgl_disagg_ext.kernels.host_copier import HostCopier
    from sgl_disagg_ext.wire.registry import Site, start_wire

    site = Site(host="127.0.0.1", copier=HostCopier(), settings=settings, cuda=cuda)
    return start_wire(site).transport


def _answer(cuda: bool) -> None:
    try:
        answer, status = _start(cuda), 0
    except ConfigError as error:
        problem = str(error).removesuffix(error.fix).rstrip(". ")
        answer, status = json.dumps([problem, error.fix]), _REFUSED
    print(answer, flush=True)
    # The engine takes a second to shut down, and has nothing to lose.
    os._exit(status)


if __name__ == "__main__":
    _answer(sys.argv[1] == "cuda")
