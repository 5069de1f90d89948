"""A prefill server, a decode server and the router in front of them, all on this host."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from sgl_disagg_ext.proofs import new_nonce
from sgl_disagg_ext.tools.launch import commands
from sgl_disagg_ext.tools.launch.hidden_flags import hide_secrets
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port
from sgl_disagg_ext.tools.launch.service import Service, wait_until_ready

_STOP_GRACE_SECONDS = 2

# The flags that the two servers cannot share, and what decides each of them instead.
_OWN_FLAGS = {
    "--model": "MODEL",
    "--model-path": "MODEL",
    "--tp": "--prefill-tp and --decode-tp",
    "--tp-size": "--prefill-tp and --decode-tp",
    "--tensor-parallel-size": "--prefill-tp and --decode-tp",
    "--port": "--port, before the --",
    "--device": "--device, before the --",
    "--disaggregation-transfer-backend": "--backend",
    "--base-gpu-id": "CUDA_VISIBLE_DEVICES",
    "--host": None,
    "--nccl-port": None,
    "--disaggregation-mode": None,
    "--disaggregation-bootstrap-port": None,
}
# Each multiplies the GPUs that one server takes.
_PIPELINE_FLAGS = ("--pp-size", "--pipeline-parallel-size")
_REPLICA_FLAGS = ("--dp-size", "--data-parallel-size")


@dataclass(frozen=True)
class PairSpec:
    model: str
    prefill_tp: int
    decode_tp: int
    device: str
    backend: str
    port: int
    force_tcp: bool = False
    reuse: bool = False
    extra_flags: Sequence[str] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        if self.reuse and self.backend not in commands.OURS:
            raise ConfigError(f"--reuse needs --backend {' or '.join(commands.OURS)}.")
        for flag in self._flag_words():
            if flag in _OWN_FLAGS:
                advice = f"Use {instead}." if (instead := _OWN_FLAGS[flag]) else "Leave it out."
                raise ConfigError(f"{flag} is set for each server separately. {advice}")

    def _flag_words(self) -> list[str]:
        return [word for flag in self.extra_flags for word in flag.split("=", 1)]

    def flag_value(self, *names: str) -> str | None:
        """The value of an extra flag. As in SGLang, the last one counts."""
        words = self._flag_words()
        values = [words[at + 1] for at in range(len(words) - 1) if words[at] in names]
        return values[-1] if values else None

    def gpus(self, tp: int) -> int:
        for names in (_PIPELINE_FLAGS, _REPLICA_FLAGS):
            size = self.flag_value(*names) or "1"
            if not size.isdecimal():
                raise ConfigError(f"{names[0]} must be a whole number, not {size!r}.")
            tp *= int(size)
        return tp


class Deployment:
    def __init__(self, spec: PairSpec, log_directory: Path, model_path: str) -> None:
        self._spec = spec
        self._model_path = model_path
        self._log_directory = log_directory
        self._bootstrap_port = free_port()
        self._token = os.environ.get("SGL_DISAGG_TOKEN", "").strip() or new_nonce()
        self.prefill = self._server("prefill", spec.prefill_tp, first_gpu=0)
        self.decode = self._server("decode", spec.decode_tp, first_gpu=spec.gpus(spec.prefill_tp))
        self.router = self._router()
        self.services = (self.prefill, self.decode, self.router)

    @contextmanager
    def running(self, timeout: float, on_ready: Callable[[Service], None]) -> Iterator[None]:
        with ExitStack() as stack:
            # The router reads the servers' settings when it starts, so it comes after them.
            for stage in ((self.prefill, self.decode), (self.router,)):
                for service in stage:
                    stack.callback(service.stop, _STOP_GRACE_SECONDS)
                    service.start()
                wait_until_ready(stage, timeout, on_ready)
            yield

    def _server(self, role: commands.Role, tp: int, first_gpu: int) -> Service:
        spec, port = self._spec, free_port()
        on_cpu = spec.device == "cpu"
        environment = {"PYTHONUNBUFFERED": "1"}
        flags = commands.server_flags(self._model_path, tp, port)
        flags += ["--served-model-name", spec.model]
        flags += commands.role_flags(role, spec.backend, self._bootstrap_port)
        flags += ["--device", spec.device, "--enable-metrics"]
        if on_cpu:
            environment["SGLANG_PLATFORM"] = "disagg_cpu"
            # Most CPUs emulate 16-bit arithmetic, slowly.
            flags += ["--dtype", "float32"]
            flags += commands.cpu_role_flags(role, spec.backend)
        else:
            flags += ["--base-gpu-id", str(first_gpu)]
        if spec.force_tcp:
            environment["SGL_DISAGG_TRANSPORT"] = "tcp"
        if spec.reuse:
            environment |= {"SGL_DISAGG_REUSE": "1", "SGL_DISAGG_TOKEN": self._token}
            flags += [DECODE_CACHE_FLAG] if role == "decode" else []
        launcher = commands.WARM_LAUNCH_SERVER if on_cpu else commands.LAUNCH_SERVER
        command, secrets = hide_secrets([sys.executable, *launcher, *flags, *spec.extra_flags])
        return Service(
            name=f"The {role} server",
            command=command,
            url=commands.loopback_url(port),
            log_path=self._log_directory / f"{role}.log",
            environment={"SGLANG_HOST_IP": LOOPBACK, **os.environ, **environment, **secrets},
        )

    def _router(self) -> Service:
        command = commands.router_command(
            self._spec.port,
            [(self.prefill.url, self._bootstrap_port)],
            [self.decode.url],
            commands.router_flags(self._spec.backend),
        )
        command += commands.CHAT_ROUTER_FLAGS if self._spec.reuse else ()
        if api_key := self._spec.flag_value("--api-key"):
            command += ["--api-key", api_key]
        command, secrets = hide_secrets(command)
        return Service(
            name="The router",
            command=command,
            url=commands.loopback_url(self._spec.port),
            log_path=self._log_directory / "router.log",
            environment={**os.environ, **secrets},
            health_path="/readiness",
        )
