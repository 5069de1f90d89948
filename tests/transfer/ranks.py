"""Real ranks inside the test's own process, where their parts can be watched or broken."""

import ctypes
import itertools
from dataclasses import dataclass

import msgspec
import pytest

from bench.bare import BareDecode, BarePrefill, Spec, await_status
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.settings import Settings

ROOMS = itertools.count(1)
# Each process that loads NIXL also loads torch, which takes seconds.
NIXL_PATHS = [pytest.param(x, marks=pytest.mark.matrix) for x in ("nixl-packed", "nixl-direct")]


def spec(path="auto", token=None, withhold_limit=0.25, reuse=False, **fields):
    """`path` may also be "mapped", which has only the direct path, or begin with "nixl-"."""
    wire, _, path = path.rpartition("-")
    choice = {"transport": wire or "auto", "path": path}
    if path == "mapped":
        choice = {"transport": path}
    settings = Settings(staging_mb=8, token=token, reuse=reuse, **choice)
    settings = msgspec.structs.replace(settings, withhold_limit=withhold_limit)
    return Spec(**{"settings": settings} | fields)


class Spy:
    """Stands between a rank and Mooncake. A batch fails if `before_write` is true for any of it."""

    def __init__(self, engine):
        self.registered, self.writes, self.batches = [], [], []
        self.before_write = lambda source, target, length: None
        self._real, self._register = engine._engine, engine.register
        engine.register = self._note_registration
        engine._engine = self
        # Mooncake's destructor holds the GIL for up to a second, in whichever test collects it.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._real))

    def __getattr__(self, name):
        return getattr(self._real, name)

    def _note_registration(self, regions, writable):
        self.registered += [range(each.address, each.address + each.size) for each in regions]
        self._register(regions, writable)

    def transfer_submit_write(self, session, *descriptor):
        self._note(session, *descriptor)
        return self._real.transfer_submit_write(session, *descriptor)

    def batch_transfer_async_write(self, session, *columns):
        self.batches.append(len(columns[0]))
        for descriptor in zip(*columns, strict=True):
            self._note(session, *descriptor)
            if self.before_write(*descriptor):
                return 0
        return self._real.batch_transfer_async_write(session, *columns)

    def _note(self, session, source, target, length):
        self.writes.append(
            (session, range(source, source + length), range(target, target + length))
        )


class Spied:
    def start_wire(self, spec):
        wire = super().start_wire(spec)
        self.spy = Spy(wire.engine) if spec.settings.uses_mooncake else None
        return wire


class Prefill(Spied, BarePrefill):
    pass


class Decode(Spied, BareDecode):
    pass


class Gate:
    """Stands for a CUDA event: work behind it happens only once the test opens it."""

    def __init__(self):
        self.is_open, self.jobs = False, []

    def query(self):
        return self.is_open

    def delay(self, copier, kernel):
        run = getattr(copier, kernel)

        def enqueue(*arguments):
            self.jobs.append(DelayedJob(self, lambda: run(*arguments)))
            return self.jobs[-1]

        setattr(copier, kernel, enqueue)
        return self


class DelayedJob:
    def __init__(self, gate, work):
        self._gate, self._work, self._done = gate, work, None

    def query(self):
        if self._gate.is_open and self._done is None:
            self._done = self._work()
        return self._done is not None

    def digests(self):
        return self._done.digests()


@dataclass
class Transfer:
    room: int
    pages: list
    decodes: list
    outgoing: list
    incoming: list

    def outcomes(self):
        """Waits for every rank, and returns prefill's failures then decode's, None for success."""
        rooms = self.outgoing + self.incoming
        for room in rooms:
            await_status(room, Status.SUCCESS)
        return [room.failure for room in rooms]

    def assert_arrives(self):
        assert not any(self.outcomes()), self.outcomes()
        for decode in self.decodes:
            assert decode.holds(self.room, self.pages)
            assert self.room in decode.first_tokens


class Ranks:
    prefill_class, decode_class = Prefill, Decode

    def __init__(self):
        self._started = []

    def prefills(self, tp_size=1, **fields):
        group = []
        for tp_rank in range(tp_size):
            address = group[0].address if group else None
            group.append(
                self.prefill_class(spec(tp_rank=tp_rank, tp_size=tp_size, **fields), address)
            )
        self._started += group
        return group

    def decodes(self, tp_size=1, **fields):
        group = [
            self.decode_class(spec(tp_rank=r, tp_size=tp_size, **fields)) for r in range(tp_size)
        ]
        self._started += group
        return group

    def pair(self, prefill_tp=1, decode_tp=1, **fields):
        return self.prefills(prefill_tp, **fields), self.decodes(decode_tp, **fields)

    def close(self):
        for rank in reversed(self._started):
            rank.close()


def begin(prefills, decodes, source=range(3, 43), target=None, event=None, send=True):
    """Takes a request as far as `send`, or as far as it gets."""
    room, source = next(ROOMS), list(source)
    target = list(target or reversed(source))
    outgoing = [prefill.open(room) for prefill in prefills]
    incoming = [decode.connect(room, prefills[0].address) for decode in decodes]
    transfer = Transfer(room, target, decodes, outgoing, incoming)
    for decode, each in zip(decodes, incoming, strict=True):
        if await_status(each, Status.WAITING_FOR_INPUT) is Status.FAILED:
            transfer.outgoing = []
            return transfer
        decode.request(each, target)
    for prefill, each in zip(prefills, outgoing, strict=True):
        if event is None:
            prefill.fill(room, source)
        if await_status(each, Status.WAITING_FOR_INPUT) is not Status.FAILED and send:
            prefill.rank.send(each, prefill.computed(room, source, event))
    return transfer
