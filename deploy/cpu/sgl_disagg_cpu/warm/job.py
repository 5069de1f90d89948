"""A Python command line for a forked process to run, as it travels over a Unix socket."""

import fcntl
import os
import runpy
import socket
import sys

import msgspec

_MAX_MESSAGE_BYTES = 1 << 20
_MAX_DESCRIPTORS = 250


class Job(msgspec.Struct):
    arguments: list[str]
    environment: dict[str, str]
    directory: str
    descriptors: dict[int, int]
    """For each descriptor number that the job expects, the descriptor that goes there."""

    def send(self, channel: socket.socket) -> None:
        socket.send_fds(channel, [msgspec.json.encode(self)], list(self.descriptors.values()))

    @classmethod
    def receive(cls, channel: socket.socket) -> "Job | None":
        """None once the other end has closed."""
        message, received, _, _ = socket.recv_fds(channel, _MAX_MESSAGE_BYTES, _MAX_DESCRIPTORS)
        if not message:
            return None
        job = msgspec.json.decode(message, type=cls)
        job.descriptors = dict(zip(job.descriptors, received, strict=True))
        return job

    def close(self) -> None:
        for descriptor in self.descriptors.values():
            os.close(descriptor)

    def enter(self) -> None:
        """Gives this process the job's descriptors, environment and directory."""
        # Moved out of the way first, since one may have arrived on a number that another needs.
        above = max(self.descriptors, default=0) + 1
        moved = {n: fcntl.fcntl(fd, fcntl.F_DUPFD, above) for n, fd in self.descriptors.items()}
        self.close()
        for number, descriptor in moved.items():
            os.dup2(descriptor, number)
            os.close(descriptor)
        os.environ.clear()
        os.environ.update(self.environment)
        os.chdir(self.directory)


def job_channel() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def run_python(arguments: list[str]) -> None:
    """Does in this process what `python -m MODULE ...` or `python -c CODE ...` would do."""
    match arguments:
        case ["-m", module, *rest]:
            sys.argv = [module, *rest]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case ["-c", code, *rest]:
            sys.argv = ["-c", *rest]
            exec(code, {"__name__": "__main__"})
        case _:
            sys.exit("expected -m MODULE or -c CODE, followed by its arguments")
