"""Serves multiprocessing's `spawn` from a copy of the process made before it did any work.

The standard `forkserver` method does not fit: its children have the server as their parent and
keep its environment, while SGLang's ranks signal their parent and are configured by environment.
"""

import ctypes
import multiprocessing.util
import os
import socket
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from typing import Any

from setproctitle import getproctitle, setproctitle

from sgl_disagg_cpu.warm.job import Job, job_channel, run_python
from sgl_disagg_cpu.warm.preload import ImportedEnvironment

_PR_SET_CHILD_SUBREAPER = 36
_start_interpreter = multiprocessing.util.spawnv_passfds


def run_with_fork_server(arguments: list[str], imported: ImportedEnvironment) -> None:
    # Each child passes through the loop too: a data-parallel controller starts ranks of its own.
    inherited: Iterable[int] = ()
    while job := _start_fork_server(imported, inherited):
        job.enter()
        arguments, inherited = job.arguments, job.descriptors
    run_python(arguments)


def _start_fork_server(imported: ImportedEnvironment, inherited: Iterable[int]) -> Job | None:
    """Returns None in the caller, and returns again, with its job, in every process it spawns."""
    ours, theirs = job_channel()
    if os.fork() == 0:
        ours.close()
        # Holding these pipes open would hide the caller's exit from its parent.
        for descriptor in inherited:
            os.close(descriptor)
        with theirs:
            return _serve(theirs)
    theirs.close()
    # Orphans now become the caller's children, which is how it gets the processes it asks for.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot adopt forked processes")
    _redirect_spawn(ours, imported)
    return None


def _serve(channel: socket.socket) -> Job:
    title = getproctitle()
    setproctitle("fork-server")
    try:
        while job := Job.receive(channel):
            if go_between := os.fork():
                job.close()
                os.waitpid(go_between, 0)
                continue
            _become_orphan()
            channel.send(str(os.getpid()).encode())
            setproctitle(title)
            return job
    except KeyboardInterrupt:
        pass
    os._exit(0)


def _become_orphan() -> None:
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)


def _redirect_spawn(channel: socket.socket, imported: ImportedEnvironment) -> None:
    lock = threading.Lock()

    def spawn(path: Any, command: Sequence[Any], descriptors: Sequence[int]) -> int:
        if "--multiprocessing-fork" not in command:
            return _start_interpreter(path, command, descriptors)
        if changed := imported.conflicts(os.environ):
            print(f"Importing SGLang again, for {', '.join(changed)}", file=sys.stderr)
            return _start_interpreter(path, command, descriptors)
        arguments = list(command[command.index("-c") :])
        with lock:
            Job(arguments, dict(os.environ), os.getcwd(), {n: n for n in descriptors}).send(channel)
            return int(channel.recv(32))

    multiprocessing.util.spawnv_passfds = spawn  # type: ignore[assignment]
