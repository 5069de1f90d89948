"""Starts ranks on one machine or two, and sends them commands."""

import itertools
import os
import secrets
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection, Listener, wait
from pathlib import Path
from typing import IO, Any

import msgspec

from bench.rig.host import KEY_VARIABLE
from bench.rig.shapes import Request, Shape
from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.errors import DisaggError

REPOSITORY = Path(__file__).parents[2]
# In a built-in contender's `env`, this makes it write each layer in a call of its own.
PER_LAYER = {"BENCH_PER_LAYER": "1"}
# Enough for one rank to get a command.
_NOTICE_SECONDS = 0.001


class RankError(DisaggError):
    pass


@dataclass(frozen=True)
class Contender:
    name: str
    backend: str = BACKEND_NAME
    env: Mapping[str, str] = field(default_factory=dict)
    checksum: bool = False


def post(ranks: Sequence[Connection], command: str, **arguments: Any) -> None:
    for rank in ranks:
        rank.send_bytes(msgspec.json.encode([command, arguments]))


def collect(ranks: Sequence[Connection]) -> list[Any]:
    """Fails as soon as any rank does, since the others may be waiting for it."""
    replies = {}
    while len(replies) < len(ranks):
        for rank in wait([rank for rank in ranks if rank not in replies]):
            try:
                replies[rank], error = msgspec.json.decode(rank.recv_bytes())
            except (EOFError, OSError):
                error = "its process ended"
            if error:
                raise RankError(f"A rank failed: {error}")
    return [replies[rank] for rank in ranks]


def call(ranks: Sequence[Connection], command: str, **arguments: Any) -> list[Any]:
    post(ranks, command, **arguments)
    return collect(ranks)


class Rig:
    """With two hosts, `on_invitation` gets the command to run on the decode machine.

    The ranks are instances of `rank_class`, and run the code in `checkout`. Importing SGLang
    starts CUDA, which does not survive a fork, so on a GPU each rank imports it for itself.
    `import_in_ranks` does the same on the CPU.
    """

    def __init__(
        self,
        log: IO[bytes],
        prefill_host: str = "127.0.0.1",
        decode_host: str = "127.0.0.1",
        device: str = "cpu",
        ib_device: str | None = None,
        env: Mapping[str, str] | None = None,
        on_invitation: Callable[[str], None] = print,
        rank_class: str = "bench.rig.rank:Rank",
        checkout: Path = REPOSITORY,
        import_in_ranks: bool = False,
    ) -> None:
        self._host_settings = device, rank_class, import_in_ranks or device == "cuda"
        self.hosts = {"prefill": prefill_host, "decode": decode_host}
        self.device, self.ib_device, self._env = device, ib_device, dict(env or {})
        key = secrets.token_hex(16)
        self._listener = Listener((prefill_host, 0), backlog=64, authkey=key.encode())
        command = ["-m", "bench.rig.host", join_address(*self._listener.address)]
        self._process = subprocess.Popen(
            [sys.executable, *command],
            env=os.environ | {KEY_VARIABLE: key},
            cwd=checkout,
            stdout=log,
            stderr=log,
        )
        self._agents = dict.fromkeys(self.hosts, self._admit_host())
        if decode_host != prefill_host:
            on_invitation(f"{KEY_VARIABLE}={key} python {' '.join(command)}")
            self._agents["decode"] = self._admit_host()

    def __enter__(self) -> "Rig":
        return self

    def __exit__(self, *_: object) -> None:
        for agent in self._agents.values():
            agent.close()
        self._listener.close()
        self._process.kill()
        self._process.wait()

    def fork(self, role: str, env: Mapping[str, str]) -> Connection:
        self._agents[role].send_bytes(msgspec.json.encode(self._env | dict(env)))
        return self._accept()

    def _admit_host(self) -> Connection:
        agent = self._accept()
        agent.send_bytes(msgspec.json.encode(self._host_settings))
        try:
            agent.recv_bytes()
        except EOFError:
            raise RankError("SGLang could not be imported; the ranks' log has the cause.") from None
        return agent

    def _accept(self) -> Connection:
        connection = self._listener.accept()
        with socket.socket(fileno=os.dup(connection.fileno())) as same:
            same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return connection


@dataclass(frozen=True)
class Outcome:
    seconds: float
    # CPU time in the scheduler's calls: busiest prefill rank's plus busiest decode rank's.
    scheduler_seconds: float
    # The time for which decode rank 0's busy loop lacked the GIL or a core, and that of its polls.
    stopped_seconds: float
    polling_seconds: float

    @property
    def seconds_lost(self) -> float:
        return self.stopped_seconds + self.polling_seconds


class Servers:
    """The ranks of a prefill server and a decode server."""

    def __init__(
        self,
        rig: Rig,
        shape: Shape,
        tp_sizes: tuple[int, int],
        page_sizes: tuple[int, int],
        tokens: int,
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._rig, self._rooms = rig, itertools.count(1)
        self.needed, self.hosts = 0, list(rig.hosts.values())
        self.prefill, self.decode = sides = [
            [rig.fork(role, env or {}) for _ in range(size)]
            for role, size in zip(rig.hosts, tp_sizes, strict=True)
        ]
        self.ranks = self.prefill + self.decode
        for role, ranks, page_size in zip(rig.hosts, sides, page_sizes, strict=True):
            for tp_rank, rank in enumerate(ranks):
                place = {"role": role, "tp_rank": tp_rank, "tp_size": len(ranks)}
                machine = {
                    "host": rig.hosts[role],
                    "device": rig.device,
                    "ib_device": rig.ib_device,
                }
                sizes = {"shape": shape, "page_size": page_size, "tokens": tokens}
                post([rank], "set_up", **place, **machine, **sizes)
        try:
            collect(self.ranks)
        except RankError:
            self.__exit__()
            raise
        self._decode_clock = self._clock_offset() if len(set(rig.hosts.values())) > 1 else 0.0

    def __enter__(self) -> "Servers":
        return self

    def __exit__(self, *_: object) -> None:
        for rank in self.ranks:
            rank.close()

    def start(self, contender: Contender) -> None:
        (port,) = call(self.prefill[:1], "start_bootstrap", backend=contender.backend)
        where = {"host": self._rig.hosts["prefill"], "port": port}
        call(self.ranks, "start_backend", **vars(contender), **where)

    def assign(self, request: Request) -> int:
        """Returns the bytes that the decode ranks need."""
        self.needed = int(sum(call(self.ranks, "assign", request=request)[len(self.prefill) :]))
        return self.needed

    def transfer(self, name: str, busy: bool = False) -> Outcome:
        """From the first `send` to the last decode rank's success."""
        call(self.ranks, "open", name=name, room=next(self._rooms))
        # A server's ranks finish a forward pass together, so prefill's start together here.
        at = time.monotonic() + _NOTICE_SECONDS * len(self.ranks)
        post(self.decode, "transfer", busy=busy, at=at + self._decode_clock - _NOTICE_SECONDS)
        post(self.prefill, "transfer", busy=busy, at=at)
        replies = collect(self.ranks)
        senders, receivers = replies[: len(self.prefill)], replies[len(self.prefill) :]
        ended = max(reply["ended"] for reply in receivers) - self._decode_clock
        return Outcome(
            ended - min(reply["began"] for reply in senders),
            sum(max(reply["scheduler"] for reply in side) for side in (senders, receivers)),
            receivers[0]["stopped"],
            receivers[0]["polling"],
        )

    def wrong_buffers(self, strays: bool = False) -> list[str]:
        by_rank = call(self.decode, "check", strays=strays)
        return [f"decode TP{rank}: {name}" for rank, names in enumerate(by_rank) for name in names]

    def _clock_offset(self) -> float:
        def sample() -> tuple[float, float]:
            before = time.monotonic()
            (theirs,) = call(self.decode[:1], "clock")
            trip = time.monotonic() - before
            return trip, theirs - before - trip / 2

        return min(sample() for _ in range(200))[1]
