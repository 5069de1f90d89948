"""Mooncake's engine as a `Wire`, with the care that each of its transports needs."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from sgl_disagg_ext.addresses import join_address, split_address
from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.kernels.copier import Copier, block_until
from sgl_disagg_ext.layout.geometry import Name
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Hello
from sgl_disagg_ext.protocol.withheld import Fence
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.base import InBackground, Peer, SendersWord, Wire, read_from_peer
from sgl_disagg_ext.wire.descriptors import descriptors_of
from sgl_disagg_ext.wire.guards.claims import Claim, await_claim
from sgl_disagg_ext.wire.guards.gates import kept_out_as, source_towards, why_kept_out
from sgl_disagg_ext.wire.guards.sockets import OwnConnections
from sgl_disagg_ext.wire.mooncake import causes
from sgl_disagg_ext.wire.mooncake.caretaker import Caretaker
from sgl_disagg_ext.wire.mooncake.engine import Engine, PendingWrite
from sgl_disagg_ext.wire.mooncake.fences import (
    CleanRecordFence,
    ConnectionFence,
    Names,
    Note,
    QueuePairFence,
)
from sgl_disagg_ext.wire.mooncake.transport import TCP, TransportRequest

# On RDMA, a write that takes this long may be shaking hands again, in order to be retried.
_SLOW_WRITE_SECONDS = 0.5


class Endpoint(Struct, frozen=True):
    session: Name
    # Where TCP data connections arrive, or 0 on a transport that has none.
    data_port: Annotated[int, Meta(ge=0, lt=65536)]
    adapters: Names


class MooncakeWire(Wire):
    def __init__(
        self, host: str, request: TransportRequest, copier: Copier, nat: Sequence[Network] = ()
    ) -> None:
        self.engine = engine = Engine(host, request, nat)
        self.ports = engine.ports
        self.transport, self.costs, self.address = engine.protocol, engine.costs, engine.session
        # TCP reaches a GPU through a copy from host memory, and acknowledges before that has ended.
        self.lands_on_default_stream = request.cuda and self.transport == TCP
        self.copier = copier
        self.peers: set[MooncakePeer] = set()
        # By a peer's session: the epoch of the last process there to which a write has failed.
        self.failed: dict[str, str] = {}
        self.connections = OwnConnections()

    @cached_property
    def caretaker(self) -> Caretaker:
        return Caretaker(self.copier.bind_thread)

    def register(self, regions: Sequence[Region], writable: bool) -> None:
        self.engine.register(regions, writable)

    def metadata(self, link: str) -> bytes:
        engine = self.engine
        return msgspec.msgpack.encode(Endpoint(engine.session, engine.data_port, engine.adapters))

    def connect(self, hello: Hello, limits: Limits, origin: str) -> Peer:
        peer = MooncakePeer(self, hello, limits)
        self.ports.admit_target(peer, origin)
        self.peers.add(peer)
        return peer

    def admit(self, link: str, note: bytes) -> None:
        self.ports.admit_writer(link, read_from_peer(note, str))

    def dismiss(self, link: str) -> None:
        self.ports.dismiss(link)

    def fence(self, in_background: InBackground) -> Fence:
        if self.transport == TCP:
            return ConnectionFence(self.ports.data_sockets)
        if self.engine.adapters:
            return QueuePairFence(self.engine.disconnect, in_background)
        return SendersWord() if self.transport in causes.NVLINK else CleanRecordFence()

    def close(self) -> None:
        self.engine.close()
        if "caretaker" in vars(self):
            self.caretaker.close()


class MooncakePeer(Peer):
    def __init__(self, wire: MooncakeWire, hello: Hello, limits: Limits) -> None:
        self._wire, self._engine, self._caretaker = wire, wire.engine, wire.caretaker
        self._epoch, self._limits = hello.epoch, limits
        self._endpoint = endpoint = read_from_peer(hello.wire, Endpoint)
        try:
            host, handshake_port = split_address(endpoint.session)
        except ValueError as error:
            raise ProtocolError(f"the peer's Mooncake has no valid address: {error}") from None
        self._handshake_address = host, handshake_port
        self._data_address = host, endpoint.data_port or handshake_port
        self._session = self._engine.session_for(endpoint.session, hello.epoch, hello.link)
        # Once a probe has succeeded: the registered address from which it was made.
        self._probed_from: int | None = None
        # The claim ends only after every call that could write, and every test write that is left.
        self._claim: Claim | None = None
        self._changed, self._users, self._closed = threading.Condition(), 0, False
        self._unended_probes: list[PendingWrite] = []

    def approach(self) -> bytes:
        with self._using() as is_open:
            if is_open and self._wire.ports.are_guarded:
                self._take_claim()
        return msgspec.msgpack.encode(source_towards(*self._data_address))

    def probe(self, copy: Copy) -> bytes:
        descriptors, timeout = descriptors_of([copy]), self._limits.probe_timeout
        with self._using() as is_open, self._caretaker.watching(self._session, timeout):
            if not is_open:
                raise ConnectionError("the link has closed")
            pending = self._engine.probe(self._session, descriptors, timeout)
            if not (has_ended := pending.query()):
                self._unended_probes.append(pending)
        if pending.failed or not has_ended:
            raise ConnectionError(self._why_unreachable())
        self._probed_from = descriptors.sources[0]
        return self._note(0, connections=())

    def write(self, copies: Sequence[Copy]) -> bool:
        watching = self._caretaker.watching(self._session, _SLOW_WRITE_SECONDS)
        with (
            self._using() as is_open,
            watching if self._endpoint.adapters else contextlib.nullcontext(),
        ):
            if not is_open:
                return False
            arrived = self._engine.deliver(self._session, descriptors_of(copies))
        if not arrived:
            self._wire.failed[self._endpoint.session] = self._epoch
            self._wire.connections.note_failure()
            if self._engine.protocol in causes.NVLINK:
                # Mooncake gives up a batch while its earlier copies may still be in its streams.
                self._wire.copier.synchronize()
        return arrived

    def answer(self, question: bytes) -> bytes:
        return self._note(
            read_from_peer(question, int), self._wire.connections.to(self._endpoint.data_port)
        )

    def close(self) -> None:
        with self._changed:
            self._closed = True
        self._wire.peers.discard(self)
        self._wire.ports.dismiss(self)
        try:
            if self._probed_from is not None:
                self._end_connections(self._probed_from)
        finally:
            with self._changed:
                self._changed.wait_for(lambda: not self._users)
            for pending in self._unended_probes:
                block_until(pending)
            if self._claim is not None:
                self._claim.close()

    @contextlib.contextmanager
    def _using(self) -> Iterator[bool]:
        with self._changed:
            self._users += 1
            is_open = not self._closed
        try:
            yield is_open
        finally:
            with self._changed:
                self._users -= 1
                self._changed.notify_all()

    def _take_claim(self) -> None:
        addresses = {join_address(*each) for each in (self._handshake_address, self._data_address)}
        self._claim = Claim(addresses, self._epoch)
        await_claim(self._claim.take, self._limits.probe_timeout)

    def _why_unreachable(self) -> str:
        if seen := kept_out_as(*self._handshake_address):
            return why_kept_out(source_towards(*self._data_address), seen)
        return causes.why_unreachable(self._engine.protocol)

    def _end_connections(self, source: int) -> None:
        if self._endpoint.adapters:
            self._engine.abandon(self._session)
        if self._endpoint.adapters or self._endpoint.data_port:
            # Mooncake closes a data connection only after a failed write. During a partition that
            # write would hang and hold up the peer's next link, so it is put off for a while.
            hang_up = partial(self._hang_up, source)
            self._caretaker.later(self._limits.bootstrap_timeout, hang_up)

    def _hang_up(self, source: int) -> None:
        if any(peer._data_address == self._data_address for peer in list(self._wire.peers)):
            return
        if self._endpoint.adapters:
            self._engine.disconnect(self._endpoint.adapters)
        else:
            block_until(self._engine.hang_up(self._session, source))

    def _note(self, census: int, connections: tuple[str, ...]) -> bytes:
        has_failed = self._wire.failed.get(self._endpoint.session) == self._epoch
        return msgspec.msgpack.encode(Note(census, connections, self._engine.adapters, has_failed))
