"""Bare ranks on the guest's two adapters, and the cable between those."""

import contextlib
import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.wire.mooncake import segment
from sgl_disagg_ext.wire.nixl.library import load_nixl
from sgl_disagg_ext.wire.registry import Site, start_wire
from tests.transfer.ranks import ROOMS, spec
from tests.transfer.remote import DecodeAtFixedAddresses, PrefillCommands, Remote
from tests.waiting import wait_for

# 2 MiB, which is two packed chunks.
SHAPE = {"layers": 2, "heads": 4, "head_bytes": 512, "pages": 512}
PAGES = list(range(512))
# Imports take long under emulation, so the ranks are forked from this process.
FORK = multiprocessing.get_context("fork")
import_module("prometheus_client")
import_module("sgl_disagg_ext.wire.mooncake.wire")


def load_nixl_for_soft_roce():
    """Its wheel's own libibverbs knows only Mellanox adapters, so the system's must come first."""
    ctypes.CDLL("libibverbs.so.1", ctypes.RTLD_GLOBAL)
    load_nixl()


class OnAdapter:
    def remote_keys(self):
        """What a peer would need in order to read or write this rank's memory."""
        said = segment._exchange("127.0.0.1", self.ports()[0], segment._DESCRIBE, {})
        return [key for buffer in json.loads(said)["buffers"] for key in buffer["rkey"]]

    def __init__(self, adapter, environment, *arguments):
        # Each of Mooncake's workers spins while a write is outstanding.
        os.environ.update(SGL_DISAGG_TRANSPORT="rdma", MC_WORKERS_PER_CTX="1", **environment)
        if arguments[0].settings.transport == "nixl":
            os.environ.update(SGL_DISAGG_TRANSPORT="nixl", UCX_TLS="rc_v,ud_v")
        self._adapter = adapter
        super().__init__(*arguments)

    def start_wire(self, spec):
        where = {"host": spec.host, "copier": self.copier, "ib_devices": self._adapter}
        return start_wire(Site(settings=Settings.from_env(), **where))


class Prefill(OnAdapter, PrefillCommands):
    pass


class Decode(OnAdapter, DecodeAtFixedAddresses):
    def has_failed(self, room):
        return self.rooms[room].failure is not None

    def skip_the_fence(self):
        self.rank.receiver.withheld.fence._disconnect = lambda adapters: None
        if self.spec.settings.transport == "nixl":
            self.node.wire.agent.destroy = lambda: None


class Ranks:
    def __init__(self, path):
        self._path, self._started = path, []
        if "nixl" in path:
            load_nixl_for_soft_roce()

    def prefill(self, address=None, **fields):
        return self._start(Prefill, "rxe0", {}, fields, address)

    def decode(self, adapter="rxe1", environment=None, **fields):
        return self._start(Decode, adapter, environment or {}, fields)

    def close(self):
        for rank in self._started:
            rank.kill()

    def _start(self, kind, adapter, environment, fields, *rest):
        arguments = adapter, environment, spec(self._path, **SHAPE | fields), *rest
        self._started.append(Remote(kind, *arguments, context=FORK))
        return self._started[-1]


def attempt(prefill, decode, pages=PAGES):
    """One request. Returns its failure, or None if the right bytes arrived."""
    room = next(ROOMS)
    decode.receive(room, pages, prefill.address())
    if not decode.has_failed(room):
        prefill.send(room, pages)
    why = decode.outcome(room)
    assert why or decode.holds(room, pages)
    return why


def stop_before_a_write(prefill, decode):
    """Prefill freezes with a granted chunk in hand. After `resume()` it owes a `reply()`."""
    assert (why := attempt(prefill, decode, PAGES[:4])) is None, why
    room = next(ROOMS)
    prefill.signal_after(0, signal.SIGSTOP)
    decode.receive(room, PAGES, prefill.address())
    prefill.post("send", room, PAGES)
    wait_for(lambda: prefill.process.status() == "stopped")
    return room


@contextlib.contextmanager
def impaired_cable(*netem):
    subprocess.run(["tc", "qdisc", "add", "dev", "end0", "root", "netem", *netem], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "end0", "root"], check=True)


def delayed_packets():
    """How many the impaired cable has delivered, and how many it still holds."""
    (queue,) = json.loads(
        subprocess.check_output(["tc", "-s", "-j", "qdisc", "show", "dev", "end0"])
    )
    return SimpleNamespace(delivered=queue["packets"], held=queue["qlen"])


def received_bytes(interface):
    return int(Path("/sys/class/net", interface, "statistics/rx_bytes").read_text())


def queue_pairs(rank):
    shown = subprocess.check_output(["rdma", "resource", "show", "qp"], text=True)
    return shown.count(f" pid {rank.process.pid} ")
