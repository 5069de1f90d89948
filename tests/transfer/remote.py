"""Real ranks in processes of their own, which can be frozen and killed."""

import contextlib
import ctypes
import ipaddress
import itertools
import mmap
import multiprocessing
import os
import signal
import threading
import zlib
from functools import partial

import psutil

from bench.bare import BareDecode, BarePrefill, await_status, prompt_of
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.pulls import Pull
from sgl_disagg_ext.protocol.source import Held
from sgl_disagg_ext.protocol.states import GrantState, Status
from sgl_disagg_ext.protocol.withheld import Withheld
from tests.transfer.ranks import ROOMS, Gate
from tests.waiting import wait_for

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])
_STEP_SECONDS = 5
# A direct request may be a single write.
_SECOND_WRITE_SECONDS = 0.5


class Commands:
    def outcome(self, room):
        """Also waits out the transfer thread's step, so that its other effects can be seen."""
        await_status(self.rooms[room], Status.SUCCESS)
        finished = threading.Event()
        self.rank.post(finished.set)
        finished.wait(_STEP_SECONDS)
        return self.rooms[room].failure

    def ports(self):
        engine = self.node.wire.engine
        return engine.handshake_port, engine.data_port

    def admit_everybody(self):
        ports = self.node.wire.ports
        ports._nat = [ipaddress.ip_network("0.0.0.0/0")]
        ports.admit_writer("everybody", "127.0.0.1")

    def settled(self, room):
        return self.rooms[room].settled

    def seconds(self, room):
        return self.rooms[room].seconds

    def hog_the_gil(self, seconds):
        ctypes.PyDLL(None).usleep(int(seconds * 1e6))

    def _signal_at(self, owner, method, calls, number, pid=None):
        """The process signals itself, or `pid`, just before that call: in mid-transfer."""
        original, left = getattr(owner, method), iter(range(calls, -1, -1))

        def counted(*arguments):
            if next(left, None) == 0:
                os.kill(pid, number) if pid else signal.raise_signal(number)
            return original(*arguments)

        setattr(owner, method, counted)


class PrefillCommands(Commands, BarePrefill):
    def send(self, room, pages):
        self.fill(room, pages)
        self.rooms[room] = outgoing = self.open(room)
        if await_status(outgoing, Status.WAITING_FOR_INPUT) is not Status.FAILED:
            self.rank.send(outgoing, self.computed(room, pages))

    def signal_after(self, chunks, number, pid=None):
        self._signal_at(*self._last_step_of_a_write(), chunks, number, pid)

    def _last_step_of_a_write(self):
        wire, settings = self.node.wire, self.spec.settings
        if settings.uses_mooncake:
            return wire.engine, "deliver"
        return (self.copier, "push") if settings.is_mapped else (wire.agent, "write")

    def freeze_with_writes_in_hand(self):
        """It freezes once two writes have passed every check of ours, and Mooncake has neither."""
        engine = self.node.wire.engine
        both = threading.Barrier(2, partial(signal.raise_signal, signal.SIGSTOP))
        deliver, calls = engine.deliver, itertools.count()

        def deliver_after_a_freeze(*arguments):
            if next(calls) < both.parties:
                with contextlib.suppress(threading.BrokenBarrierError):
                    both.wait(_SECOND_WRITE_SECONDS)
                engine.deliver = deliver
                if both.broken:
                    signal.raise_signal(signal.SIGSTOP)
            return deliver(*arguments)

        engine.deliver = deliver_after_a_freeze

    def pull(self, room, pages, seconds=60):
        """Starts to take into `pages` what decode lends for the room."""
        outgoing, pulling = self.open(room), self.rank.pulling
        await_status(outgoing, Status.WAITING_FOR_INPUT)
        wait_for(lambda: outgoing.lender in pulling.pulls.ready, timeout=60)
        self.rooms[room] = pull = Pull(room, outgoing.lender, 0, outgoing.lent)
        pull.facts = prompt_of(room)
        pulling.start(pull, pages, [], seconds)

    def pull_slots_in_use(self):
        return self.node.backward.local.slots.in_use

    def pull_port(self):
        return self.node.backward.wire.engine.data_port

    def record(self):
        return self.rank.record

    def slots_in_use(self):
        return self.node.local.slots.in_use

    def keep_retrying(self):
        self.node.wire.engine.abandon = lambda session: None

    def writes_running(self):
        return len(self.rank.sender.writing.writes)


class DecodeCommands(Commands, BareDecode):
    def receive(self, room, pages, address):
        self.rooms[room] = incoming = self.connect(room, address)
        if await_status(incoming, Status.WAITING_FOR_INPUT) is not Status.FAILED:
            self.request(incoming, pages)

    def lend(self, room, pages, address):
        """It also asks for the room's KV, as a request whose loan this is would."""
        self.rank.inbound.lenders = (self.rank.lending.record,)
        self.fill(room, pages)
        loan, tokens = Outgoing(room), len(pages) * self.spec.page_size
        loan.facts, loan.held = prompt_of(room), Held(pages, tokens, [], {})
        self.rank.lend(loan)
        self.rooms[room] = incoming = self.connect(room, address)
        await_status(incoming, Status.WAITING_FOR_INPUT)
        incoming.lends = tokens
        self.request(incoming, [0])

    def signal_at_a_pulls_write(self, number):
        wire, settings = self.node.backward.wire, self.spec.settings
        if settings.is_mapped:
            self._signal_at(self.copier, "push", 0, number)
        else:
            step = (wire.engine, "deliver") if settings.uses_mooncake else (wire.agent, "write")
            self._signal_at(*step, 0, number)

    def probe_address(self):
        return self.node.wire.engine.session, self.node.staging.spare

    def data_address(self):
        return self.node.wire.engine.data_port, self.pools[0].ctypes.data

    def digest_of_memory(self):
        regions = *self.node.addresses.all_regions(), self.node.staging.region
        return [zlib.crc32(ctypes.string_at(each.address, each.size)) for each in regions]

    def slots_in_use(self):
        return self.node.local.slots.in_use

    def holds_back(self):
        return len(self.rank.receiver.withheld.holds)

    def delay_scatters(self):
        self.gate = Gate().delay(self.copier, "scatter")

    def scatters_waiting(self):
        return len(self.gate.jobs)

    def run_scatters(self):
        self.gate.is_open = True

    def turn_withholding_off(self):
        add = Withheld.add

        def add_and_release(withheld, *arguments):
            (hold := add(withheld, *arguments)).become(GrantState.FENCING)
            withheld.release(hold)

        Withheld.add, Withheld.start_fence = add_and_release, lambda *_: None


def _allocate_at(address, size):
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_size_t
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    where, length, offset = map(ctypes.c_size_t, (address, size, 0))
    assert libc.mmap(where, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, offset) == address
    return Region(address, size)


class DecodeAtFixedAddresses(DecodeCommands):
    """Each has its memory at the same addresses, so that a stale write could reach a successor."""

    def __init__(self, *arguments):
        addresses = itertools.count(1 << 45, 1 << 30)
        HostCopier.allocate = lambda copier, size: _allocate_at(next(addresses), size)
        super().__init__(*arguments)


def _serve(connection, kind, arguments):
    # On one host, UCX would otherwise copy between the processes, and leave nothing in a socket.
    os.environ.setdefault("UCX_TLS", "tcp")
    rank = kind(*arguments)
    rank.rooms = {}
    while True:
        name, arguments = connection.recv()
        member = getattr(rank, name)
        connection.send(member(*arguments) if callable(member) else member)


class Remote:
    """Any member of the rank is called, or read, by calling it here."""

    def __init__(self, kind, *arguments, context=CONTEXT):
        self._connection, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, kind, arguments), daemon=True)
        self._child.start()
        theirs.close()
        self.process = psutil.Process(self._child.pid)

    def post(self, name, *arguments):
        self._connection.send((name, arguments))

    def reply(self):
        assert self._connection.poll(90), "the rank did not answer"
        return self._connection.recv()

    def _call(self, name, *arguments):
        self.post(name, *arguments)
        return self.reply()

    def __getattr__(self, name):
        return partial(self._call, name)

    def resume(self):
        os.kill(self._child.pid, signal.SIGCONT)

    def kill(self):
        self._child.kill()
        self._child.join()


class Remotes:
    def __init__(self):
        self._started = []

    def prefill(self, spec, address=None, port=0):
        return self.start(PrefillCommands, spec, address, port)

    def decode(self, spec):
        return self.start(DecodeCommands, spec)

    def start(self, kind, *arguments):
        self._started.append(Remote(kind, *arguments))
        return self._started[-1]

    def close(self):
        for remote in self._started:
            remote.kill()


def pull(prefill, decode, source, target):
    """One whole pull, which must arrive."""
    decode.lend(room := next(ROOMS), source, prefill.address())
    prefill.pull(room, target)
    assert (why := prefill.outcome(room)) is None, why
    assert prefill.holds(room, target)


def freeze_in_mid_pull(prefill, decode, pages):
    """Returns the pull's room, once decode has stopped with a granted chunk in hand."""
    pull(prefill, decode, pages[:4], pages[:4])
    decode.signal_at_a_pulls_write(signal.SIGSTOP)
    decode.lend(room := next(ROOMS), pages, prefill.address())
    prefill.pull(room, pages, 1)
    wait_for(lambda: decode.process.status() == "stopped")
    return room


def move(room, prefills, decodes, source, target):
    """One whole request, which must arrive."""
    # Each answers only once it has registered.
    address, *_ = [prefill.address() for prefill in prefills]
    for decode in decodes:
        decode.receive(room, target, address)
    for prefill in prefills:
        prefill.post("send", room, source)
    for prefill in prefills:
        prefill.reply()
    failures = [rank.outcome(room) for rank in prefills + decodes]
    assert not any(failures), failures
    assert all(decode.holds(room, target) for decode in decodes)
