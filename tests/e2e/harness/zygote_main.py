"""The process that imports SGLang once and forks every test server. `zygote.py` is its client."""

import contextlib
import ctypes
import os
import select
import signal
import socket
import sys

import msgspec
from numba.core.registry import cpu_target
from sgl_disagg_cpu.warm.fork_server import run_with_fork_server
from sgl_disagg_cpu.warm.job import Job
from sgl_disagg_cpu.warm.preload import preload

# Among a job's descriptors, the socket on which the server's pid and exit status are reported.
STATUS = -1
# In a job's environment, the file of the network namespace to run it in.
NAMESPACE = "TEST_NETWORK_NAMESPACE"


def enter_namespace(path):
    """Moves the calling thread, and whatever it starts."""
    with open(path) as namespace:
        if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {path}")


def supervise(pid, status):
    """Reports the server's exit, and kills its group if the test run goes away first."""
    status.send(str(pid).encode())
    readable, _, _ = select.select([status, os.pidfd_open(pid)], [], [])
    if status in readable:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with contextlib.suppress(OSError):
        status.send(str(code).encode())
    os._exit(0)


def serve(channel):
    """Returns only in a new server process, with its job."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while job := Job.receive(channel):
        if os.fork():
            job.close()
            continue
        channel.close()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        with socket.socket(fileno=job.descriptors.pop(STATUS)) as status:
            if pid := os.fork():
                supervise(pid, status)
        os.setsid()
        return job
    os._exit(0)


def main():
    channel = socket.socket(fileno=int(sys.argv[1]))
    imported = preload()
    # Every rank would spend a second on this when it loads its pack kernel.
    cpu_target.target_context.refresh()
    assert "sgl_disagg_ext" not in sys.modules, "servers must import the code under test themselves"
    channel.send(msgspec.json.encode([imported.values, dict(os.environ)]))
    job = serve(channel)
    job.enter()
    # As `python -m` does.
    sys.path.insert(0, os.getcwd())
    if namespace := os.environ.get(NAMESPACE):
        enter_namespace(namespace)
    run_with_fork_server(job.arguments, imported)


if __name__ == "__main__":
    main()
