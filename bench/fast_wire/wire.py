"""A model of Mooncake's engine. It keeps time, and moves no bytes."""

import contextlib
import itertools
import multiprocessing
import sys
import time
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType, SimpleNamespace
from unittest.mock import Mock

from bench.fast_wire.clock import Clock
from bench.fast_wire.profiles import ENGINE_CALL_SECONDS, Profile
from sgl_disagg_ext.transfer.inbound import Inbound

ADAPTERS = 64
# An engine's port names its adapter. Nothing listens on it.
_PORTS_PER_ADAPTER = 100
# The mean delay of the shipped wait's shortest nap.
_NAP_SECONDS = 45e-6

# When each adapter is next free to send, and to receive. The ranks inherit these as they fork.
_SENDING, _RECEIVING = (multiprocessing.RawArray("d", ADAPTERS) for _ in range(2))
_BOOKING = multiprocessing.get_context("fork").Lock()


class Adapter:
    """One rank's connection to the wire, which all its engines share."""

    def __init__(self, number: int, profile: Profile, clock: Clock) -> None:
        self.profile, self.clock = profile, clock
        self.ports = itertools.count((number + 1) * _PORTS_PER_ADAPTER)
        self.calls = self.bytes = 0
        self.number = number
        self._setting_up_until = 0.0

    def book(self, session: str, lengths: Sequence[int]) -> tuple[float, float]:
        """When the descriptors will have been set up, and when the write will be seen to end."""
        profile, size = self.profile, sum(lengths)
        peer = int(session.rpartition(":")[2]) // _PORTS_PER_ADAPTER - 1
        with _BOOKING:
            start = max(time.monotonic() + ENGINE_CALL_SECONDS, self._setting_up_until)
            set_up = self._setting_up_until = start + len(lengths) * profile.descriptor_seconds
        return set_up, max(set_up, self.send(peer, size, start)) + profile.latency_seconds

    def send(self, peer: int, size: int, start: float) -> float:
        """When the link will have carried the last byte."""
        with _BOOKING:
            self.calls += 1
            self.bytes += size
            sent = max(start, _SENDING[self.number], _RECEIVING[peer])
            sent += size / self.profile.bytes_per_second
            _SENDING[self.number] = _RECEIVING[peer] = sent
        return float(sent)


class Engine:
    """The calls of `mooncake.engine.TransferEngine` that either backend makes."""

    def __init__(self, adapter: Adapter) -> None:
        self._adapter, self._clock = adapter, adapter.clock
        self._port = next(adapter.ports)
        self._handles = itertools.count(1)
        self.ends: dict[int, float] = {}

    def succeed(self, *_: object) -> int:
        return 0

    initialize = register_memory = batch_register_memory = send_probe = succeed

    def get_rpc_port(self) -> int:
        return self._port

    def get_engine_ptr(self) -> "Engine":
        return self

    def batch_transfer_sync_write(self, session: str, *columns: Sequence[int]) -> int:
        _, end = self._adapter.book(session, columns[2])
        self._clock.release_until(end)
        return 0

    def batch_transfer_async_write(self, session: str, *columns: Sequence[int]) -> int:
        handle = next(self._handles)
        set_up, self.ends[handle] = self._adapter.book(session, columns[2])
        self._clock.release_until(set_up)
        return handle

    def transfer_submit_write(self, session: str, *descriptor: int) -> int:
        return self.batch_transfer_async_write(session, *([number] for number in descriptor))

    def transfer_check_status(self, handle: int) -> int:
        self._clock.release(ENGINE_CALL_SECONDS)
        if time.monotonic() < self.ends[handle]:
            return 0
        del self.ends[handle]
        return 1


class Batches:
    """Takes the place of the native wait, and overshoots by as much as that does on average."""

    def __init__(self, path: str, engine: Engine, precision: int) -> None:
        self._engine, self._precision = engine, precision

    def wait(self, batch: int, count: int, expected_seconds: float) -> bool:
        end = self._engine.ends.pop(batch)
        length = expected_seconds + max(0.0, end - time.monotonic())
        overshoot = _NAP_SECONDS + length / self._precision / 2
        self._engine._clock.release_until(end + overshoot)
        return True

    def close(self) -> None:
        pass


class Sessions:
    """No peer restarts here, so each keeps its name."""

    def __init__(self, library: str, engine: Engine) -> None:
        self.submitting = contextlib.nullcontext
        self.name_for = lambda session, process: session


def install_wire(adapter: Adapter) -> None:
    class TransferEngine(Engine):
        def __init__(self) -> None:
            super().__init__(adapter)

    module = sys.modules["mooncake.engine"] = ModuleType("mooncake.engine")
    vars(module).update(TransferEngine=TransferEngine, SUPPORT_INTRA_NVLINK=True, __file__="")
    segment = SimpleNamespace(protocol=adapter.profile.protocol, adapters=())
    ours = import_module("sgl_disagg_ext.wire.mooncake.engine")
    vars(ours).update(Batches=Batches, Sessions=Sessions, ask_segment=lambda *_: segment)
    # Nothing listens, so there is no port to guard.
    ours.Ports = lambda *_: Mock(are_guarded=False)
    # No bytes move, so there is no memory to check and no test write to find.
    ours.Engine._check_mappable = lambda *_: None
    Inbound.read_probe = lambda end, link, then: end._reactor.post(then, link.epoch.encode())
