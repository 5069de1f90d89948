"""One HTTP server in a process group of its own, with its output in a log file."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Protocol

import requests

from sgl_disagg_ext.errors import DisaggError

_TAIL_LINES = 40
_POLL_SECONDS = 0.1


class LaunchError(DisaggError):
    """A server exited, or did not become ready."""


class Process(Protocol):
    pid: int

    def poll(self) -> int | None: ...


def loopback_session() -> requests.Session:
    session = requests.Session()
    session.trust_env = False  # A proxy in the environment cannot reach our loopback.
    return session


@dataclass
class Service:
    name: str
    command: Sequence[str]
    url: str
    log_path: Path
    environment: Mapping[str, str]
    directory: Path | None = None
    health_path: str = "/health"
    process: Process | None = field(default=None, init=False)

    def start(self) -> None:
        with self.log_path.open("ab") as log:
            self.process = self._spawn(log)

    def _spawn(self, log: IO[bytes]) -> Process:
        try:
            return subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                env=self.environment,
                cwd=self.directory,
                start_new_session=True,
            )
        except OSError as error:
            raise LaunchError(f"Cannot start {self.name}: {error}") from error

    def log(self) -> str:
        return self.log_path.read_text(errors="replace")

    def is_ready(self) -> bool:
        try:
            with loopback_session() as session:
                return session.get(self.url + self.health_path, timeout=10).ok
        except requests.RequestException:
            return False

    def check_running(self) -> None:
        if self.process is None:
            raise LaunchError(f"{self.name} is not started.")
        if (status := self.process.poll()) is not None:
            raise self.failure(f"exited with status {status}")

    def failure(self, what: str) -> LaunchError:
        tail = "\n".join(line[:500] for line in self.log().splitlines()[-_TAIL_LINES:])
        return LaunchError(f"{self.name} {what}. The end of {self.log_path}:\n{tail}")

    def send_signal(self, number: int) -> None:
        """Signals the server and every process that it started."""
        if self.process is not None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, number)

    def stop(self, grace_seconds: float = 0) -> None:
        """Ends the whole group, after giving the main process this long to end it in order."""
        if self.process is None:
            return
        try:
            if grace_seconds and self.process.poll() is None:
                os.kill(self.process.pid, signal.SIGTERM)
                self._wait_for_exit(self.process, grace_seconds)
        finally:
            self.send_signal(signal.SIGKILL)
            self._wait_for_exit(self.process, 30)
            self.process = None

    @staticmethod
    def _wait_for_exit(process: Process, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while process.poll() is None and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS / 5)


def wait_until_ready(
    services: Sequence[Service],
    timeout: float,
    on_ready: Callable[[Service], None] = lambda service: None,
) -> None:
    """Fails as soon as any of them exits."""
    deadline = time.monotonic() + timeout
    waiting = list(services)
    while waiting:
        for service in services:
            service.check_running()
        if time.monotonic() > deadline:
            raise waiting[0].failure(f"was not ready after {timeout:.0f} s")
        for service in [service for service in waiting if service.is_ready()]:
            waiting.remove(service)
            on_ready(service)
        time.sleep(_POLL_SECONDS)
