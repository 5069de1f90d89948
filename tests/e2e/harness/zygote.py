"""Starts servers in a fraction of a second, from processes that have SGLang imported."""

import select
import subprocess
import sys
import threading

import msgspec
from sgl_disagg_cpu.warm.job import Job, job_channel

from tests.e2e.harness import zygote_main

# Read at import by Python or the loader, where the zygote cannot record it.
READ_BEFORE_IMPORT = ("PYTHON", "LD_", "OMP_", "MALLOC_")
MAX_ZYGOTES = 4
# Neither imports this package, as -m would, nor puts its directory on the path, as a script would.
RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


class ForkedProcess:
    """The part of `Popen` that a `Service` uses."""

    def __init__(self, status):
        self._status = status
        self._code = None
        self.pid = int(status.recv(32))

    def poll(self):
        if self._code is None and select.select([self._status], [], [], 0)[0]:
            self._code = int(self._status.recv(32))
            self._status.close()
        return self._code


class Zygote:
    def __init__(self, environment, log_path):
        self.environment = environment
        self._log_path = log_path
        self._imported = None
        self._channel, theirs = job_channel()
        with theirs, log_path.open("ab") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-c", RUN_FILE, zygote_main.__file__, str(theirs.fileno())],
                env=environment,
                cwd=log_path.parent,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def _wait_until_imported(self):
        if self._imported is None:
            message = self._channel.recv(1 << 20)
            assert message, f"the zygote exited:\n{self._log_path.read_text()[-4000:]}"
            self._imported, self._environment_after_import = msgspec.json.decode(message)

    def fixed_part(self, environment):
        """The variables of `environment` that take effect only if they are set before import."""
        self._wait_until_imported()
        return {
            name: value
            for name, value in environment.items()
            if name in self._imported or name.startswith(READ_BEFORE_IMPORT)
        }

    def fork(self, arguments, environment, directory, log):
        self._wait_until_imported()
        ours, theirs = job_channel()
        with theirs:
            descriptors = {1: log.fileno(), 2: log.fileno(), zygote_main.STATUS: theirs.fileno()}
            environment = self._environment_after_import | environment
            Job(list(arguments), environment, str(directory), descriptors).send(self._channel)
        return ForkedProcess(ours)

    def close(self):
        self._channel.close()
        self._process.kill()
        self._process.wait()


class Zygotes:
    """One zygote for each setting of the variables that SGLang reads at import."""

    def __init__(self, environment, log_path):
        self.environment = environment
        self._log_path = log_path
        self._default = Zygote(environment, log_path)
        self._others = {}
        self._lock = threading.Lock()

    def fork(self, arguments, environment, directory, log):
        with self._lock:
            return self._choose(environment).fork(arguments, environment, directory, log)

    def _choose(self, environment):
        fixed = self._default.fixed_part(environment)
        differences = frozenset(fixed.items() - self.environment.items())
        if not differences:
            return self._default
        if differences not in self._others:
            if len(self._others) == MAX_ZYGOTES:
                self._others.pop(next(iter(self._others))).close()
            self._others[differences] = Zygote(self.environment | fixed, self._log_path)
        return self._others[differences]

    def close(self):
        for zygote in (self._default, *self._others.values()):
            zygote.close()
