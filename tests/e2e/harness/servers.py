"""Real SGLang servers on the CPU platform or a GPU, and what a test can do to one."""

import os
import signal
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.launch import commands
from sgl_disagg_ext.tools.launch.metrics import Metrics
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port
from sgl_disagg_ext.tools.launch.service import Service, loopback_session, wait_until_ready
from tests.e2e.harness.client import Endpoint

if TYPE_CHECKING:
    from tests.e2e.harness.zygote import Zygotes

START_TIMEOUT = 400


def base_environment(device="cpu"):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
    if device == "cpu":
        inherited["SGLANG_PLATFORM"] = "disagg_cpu"
    return inherited | {
        "SGLANG_HOST_IP": LOOPBACK,
        "OMP_NUM_THREADS": "1",
        "PYTHONUNBUFFERED": "1",
    }


@dataclass
class Server(Service):
    role: str | None = None
    host: str = LOOPBACK
    bootstrap_port: int | None = None
    zygotes: "Zygotes | None" = None
    _log_start: int = 0

    def start(self):
        self._log_start = len(self.log()) if self.log_path.exists() else 0
        super().start()

    def _spawn(self, log):
        if self.zygotes is None:
            return super()._spawn(log)
        return self.zygotes.fork(self.command[1:], self.environment, self.directory, log)

    def is_ready(self):
        # /health would run a request, which takes a second and shows up in the metrics.
        log = self.log()[self._log_start :]
        # SGLang only logs this, and a test's fault would then not be planted.
        assert "Failed to apply hooks" not in log
        return "The server is fired up" in log

    def wait(self, timeout=START_TIMEOUT):
        wait_until_ready([self], timeout)
        return self

    def kill(self):
        self.stop()

    def restart(self):
        """Kills it if it runs, and starts it again on the same ports. The log goes on."""
        self.stop()
        self.start()
        self.wait()

    def freeze(self):
        self.send_signal(signal.SIGSTOP)

    def resume(self):
        self.send_signal(signal.SIGCONT)

    def schedulers(self):
        """The ranks' processes, in the order of their titles (sglang::scheduler_TP0, ...)."""
        children = psutil.Process(self.process.pid).children(recursive=True)
        ranks = [p for p in children if "".join(p.cmdline()).startswith("sglang::scheduler")]
        return sorted(ranks, key=lambda process: process.cmdline())

    def metrics(self):
        return Metrics.scrape(self.url)

    def get(self, path, timeout=60, **options):
        with loopback_session() as session:
            return session.get(self.url + path, timeout=timeout, **options)

    def post(self, path, json=None, timeout=60, **options):
        with loopback_session() as session:
            return session.post(self.url + path, json=json, timeout=timeout, **options)


class PlainServer(Server, Endpoint):
    def targets(self):
        return [self.url], {}


class Router(Service, Endpoint):
    def targets(self):
        return [self.url], {}


@dataclass
class Pair(Endpoint):
    """Sends each request to both servers, as the router would."""

    prefill: Server
    decode: Server

    def targets(self):
        fields = {
            "bootstrap_host": self.prefill.host,
            "bootstrap_port": self.prefill.bootstrap_port,
            "bootstrap_room": int.from_bytes(os.urandom(8), "little") >> 1,
        }
        return [self.decode.url, self.prefill.url], fields

    def topology(self):
        return BootstrapClient(Settings(), 30).topology(
            join_address(self.prefill.host, self.prefill.bootstrap_port)
        )


class Daemon(Service):
    def restart(self):
        self.stop()
        self.start()
        wait_until_ready([self], START_TIMEOUT)

    def instances(self):
        headers = {"Authorization": f"Bearer {self.environment['SGL_DISAGG_TOKEN']}"}
        with loopback_session() as session:
            return session.get(f"{self.url}/v1/instances", headers=headers, timeout=30).json()


class Cluster:
    """Owns the servers that it starts, and kills them when it closes.

    Without `zygotes`, as on a GPU, every server imports SGLang itself.
    """

    def __init__(self, zygotes, log_directory, device="cpu"):
        self._zygotes, self._device = zygotes, device
        self._environment = zygotes.environment if zygotes else base_environment(device)
        self._log_directory = Path(log_directory)
        self._services = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for service in self._services:
            service.stop()

    def start(
        self,
        model,
        role=None,
        *,
        tp=1,
        flags=(),
        env=None,
        backend=commands.BACKEND,
        bootstrap_port=None,
        command=None,
        cwd=None,
        host=LOOPBACK,
    ):
        """Starts a server and does not wait for it. Later flags override the harness's own.

        `command` starts it as a user would, such as `[python, "-m", "sglang.launch_server"]` or
        `[sglang, "serve"]`. Every process then imports SGLang itself.
        """
        port, env = free_port(), {"SGLANG_HOST_IP": host} | (env or {})
        arguments = commands.server_flags(str(model.path), tp, port)
        arguments += ["--device", self._device, "--enable-metrics", "--host", host, *model.flags]
        if role:
            bootstrap_port = bootstrap_port or free_port()
            arguments += commands.role_flags(role, backend, bootstrap_port)
            arguments += commands.cpu_role_flags(role, backend) if self._device == "cpu" else []
        launcher = command or [sys.executable, *commands.LAUNCH_SERVER]
        name = f"{role or 'plain'}-{len(self._services)}"
        server = (Server if role else PlainServer)(
            name=name,
            command=[str(word) for word in (*launcher, *arguments, *flags)],
            url=f"http://{join_address(host, port)}",
            log_path=self._log_directory / f"{name}.log",
            environment=self._environment | {k: str(v) for k, v in env.items()},
            directory=cwd or self._log_directory,
            role=role,
            host=host,
            bootstrap_port=bootstrap_port,
            zygotes=None if command else self._zygotes,
        )
        self._services.append(server)
        server.start()
        return server

    def wait(self, *servers):
        wait_until_ready(servers, START_TIMEOUT)

    def plain(self, model, **options):
        return self.start(model, **options).wait()

    def pair(self, model, prefill_tp=1, decode_tp=1, *, prefill=None, decode=None, **options):
        """`options` are `start`'s, for both servers; `prefill` and `decode` add to one side's."""
        pair = Pair(
            self.start(model, "prefill", tp=prefill_tp, **_merge(options, prefill or {})),
            self.start(model, "decode", tp=decode_tp, **_merge(options, decode or {})),
        )
        self.wait(pair.prefill, pair.decode)
        return pair

    def daemon(self, token=""):
        port, name = free_port(), f"daemon-{len(self._services)}"
        daemon = Daemon(
            name=name,
            command=[sys.executable, "-m", "sgl_disagg_ext.cli", "bootstrap", "--port", str(port)],
            url=commands.loopback_url(port),
            log_path=self._log_directory / f"{name}.log",
            environment=self._environment | {"SGL_DISAGG_TOKEN": token},
        )
        self._services.append(daemon)
        daemon.start()
        self.wait(daemon)
        return daemon

    def router(self, prefills, decodes, flags=(), launcher=commands.LAUNCH_ROUTER, settings=None):
        """`settings` take the place of the flags that `up` gives its router."""
        port, settings = free_port(), commands.router_flags() if settings is None else settings
        command = commands.router_command(
            port, [(p.url, p.bootstrap_port) for p in prefills], [d.url for d in decodes], settings
        )
        command[1 : 1 + len(commands.LAUNCH_ROUTER)] = launcher
        name = f"router-{len(self._services)}"
        router = Router(
            name=name,
            command=[*command, *map(str, flags)],
            url=commands.loopback_url(port),
            log_path=self._log_directory / f"{name}.log",
            environment=self._environment,
            health_path="/readiness",
        )
        self._services.append(router)
        router.start()
        wait_until_ready([router], START_TIMEOUT)
        return router


def _merge(shared, own):
    return (shared | own) | {
        "flags": [*shared.get("flags", ()), *own.get("flags", ())],
        "env": shared.get("env", {}) | own.get("env", {}),
    }
