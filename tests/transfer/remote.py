"""Real ranks in processes of their own, which can be frozen and killed."""

import ctypes
import multiprocessing
import os
import signal
import threading
import time
from functools import partial

import psutil

from bench.bare import BareDecode, BarePrefill, await_status
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.protocol.withheld import Withheld
from tests.transfer.ranks import Gate

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__])
_HEAD_START_SECONDS = 0.5
_STEP_SECONDS = 5


class Commands:
    def outcome(self, room):
        """Also waits out the transfer thread's step, so that its other effects can be seen."""
        await_status(self.rooms[room], Status.SUCCESS)
        finished = threading.Event()
        self.rank.post(finished.set)
        finished.wait(_STEP_SECONDS)
        return self.rooms[room].failure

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
        self.rooms[room] = outgoing = self.rank.open(room)
        if await_status(outgoing, Status.WAITING_FOR_INPUT) is not Status.FAILED:
            self.rank.send(outgoing, self.computed(room, pages))

    def signal_after(self, chunks, number, pid=None):
        wire = self.node.wire
        owner, method = (
            (wire.engine, "deliver") if wire.costs.needs_staging else (self.copier, "push")
        )
        self._signal_at(owner, method, chunks, number, pid)

    def freeze_with_a_grant_in_hand(self):
        """On waking, the writer gets a head start on the thread that would hear of a lost link."""
        carrier, carry, awake = self.rank._carrier, self.rank._carrier._carry, threading.Event()

        def freeze():
            signal.raise_signal(signal.SIGSTOP)
            awake.set()
            time.sleep(_HEAD_START_SECONDS)

        def carry_after_a_freeze(*arguments):
            carrier._carry = carry
            self.rank.post(freeze)
            awake.wait()
            return carry(*arguments)

        carrier._carry = carry_after_a_freeze

    def trust_links_blindly(self):
        self.rank._carrier._wait_until_links_are_trusted = lambda write: None

    def slots_in_use(self):
        return self.rank.sender.slots.in_use

    def keep_retrying(self):
        self.node.wire.engine.abandon = lambda session: None

    def writes_running(self):
        return len(self.rank.sender.writes)


class DecodeCommands(Commands, BareDecode):
    def receive(self, room, pages, address):
        self.rooms[room] = incoming = self.connect(room, address)
        if await_status(incoming, Status.WAITING_FOR_INPUT) is not Status.FAILED:
            self.request(incoming, pages)

    def probe_address(self):
        return self.node.wire.engine.session, self.node.staging.spare

    def data_address(self):
        return self.node.wire.engine.data_port, self.pools[0].ctypes.data

    def grant_nothing_early(self):
        self.rank.receiver._granting.grant_early = lambda rule: None

    def settled(self, room):
        return self.rooms[room].settled

    def slots_in_use(self):
        return self.rank.receiver.slots.in_use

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
            add(withheld, *arguments)
            for hold in list(withheld.holds):
                withheld.release(hold)

        Withheld.add = add_and_release


def _serve(connection, kind, arguments):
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


def move(room, prefills, decodes, source, target):
    """One whole request, which must arrive."""
    for decode in decodes:
        decode.receive(room, target, prefills[0].address())
    for prefill in prefills:
        prefill.post("send", room, source)
    for prefill in prefills:
        prefill.reply()
    assert [rank.outcome(room) for rank in prefills + decodes] == [None] * len(prefills + decodes)
    assert all(decode.holds(room, target) for decode in decodes)
