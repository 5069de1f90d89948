"""One link's writes through NIXL, which follow decode from one agent to the next."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import msgspec

from sgl_disagg_ext.kernels.copier import Copier
from sgl_disagg_ext.layout.pieces import Copy
from sgl_disagg_ext.protocol.messages import SPARE_BYTES, Hello
from sgl_disagg_ext.wire.base import Peer, read_from_peer
from sgl_disagg_ext.wire.descriptors import Descriptors, descriptors_of
from sgl_disagg_ext.wire.guards.claims import await_claim
from sgl_disagg_ext.wire.guards.gates import kept_out_as, why_kept_out
from sgl_disagg_ext.wire.guards.sockets import bytes_sent_to
from sgl_disagg_ext.wire.nixl.agent import Agent, Endpoint
from sgl_disagg_ext.wire.nixl.notes import Move, Position
from sgl_disagg_ext.wire.nixl.remotes import Remotes
from sgl_disagg_ext.wire.nixl.target import Target

_TRIAL_BYTES = SPARE_BYTES // 2
_FELL_BACK = (
    "UCX fell back to TCP, though the KV cache is on a GPU. Check the adapters and "
    "UCX_NET_DEVICES, or set UCX_TLS=tcp,cuda_copy on both sides to accept it"
)


class NixlPeer(Peer):
    def __init__(
        self,
        agent: Agent,
        remotes: Remotes,
        copier: Copier,
        hello: Hello,
        origin: str,
        *,
        probe_timeout: float,
        refuses_tcp: bool,
    ) -> None:
        self._agent, self._remotes, self._copier = agent, remotes, copier
        self._link, self._spare, self._origin = hello.link, hello.staging.spare, origin
        self._probe_timeout, self._refuses_tcp = probe_timeout, refuses_tcp
        self._changed, self._is_closed = threading.Condition(), False
        # New writes go to the current one. Before it come those that are being left, and after it
        # the one that decode has asked for, and has yet to admit this link to.
        self._targets: list[Target] = []
        self._current = self._approached = self._aim_at(read_from_peer(hello.wire, Endpoint))

    def approach(self) -> bytes:
        with self._using() as target:
            await_claim(target.claim, self._probe_timeout)
        return self._position()

    def probe(self, copy: Copy) -> bytes:
        """The caller is not kept waiting by a write that hangs, since NIXL cannot cancel it."""
        outcome: list[Exception | None] = []

        def run() -> None:
            try:
                self._copier.bind_thread()
                self._try_out(descriptors_of([copy]))
                outcome.append(None)
            except Exception as error:
                outcome.append(error)

        (thread := threading.Thread(target=run, name="sgl-disagg-probe", daemon=True)).start()
        thread.join(self._probe_timeout)
        if outcome == [None]:
            return self._position()
        error = outcome[0] if outcome else "its test write did not end"
        raise error if isinstance(error, _OverTcp) else ConnectionError(self._diagnose(error))

    def write(self, copies: Sequence[Copy]) -> bool:
        try:
            with self._using() as target:
                self._deliver(target, descriptors_of(copies))
        except ConnectionError:
            return False
        return True

    def answer(self, question: bytes) -> bytes:
        move = read_from_peer(question, Move)
        with self._changed:
            if self._targets[-1].name != move.to.name:
                self._aim_at(move.to)
            if (newest := self._targets[-1]).claim():
                self._approached = newest
                if self._link in move.admitted:
                    self._current = newest
            kept = self._current, newest
            for left in [x for x in self._targets if x not in kept and not x.users]:
                self._targets.remove(left)
                threading.Thread(target=left.close, name="sgl-disagg-leave", daemon=True).start()
            return self._position()

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.wait_for(lambda: not any(target.users for target in self._targets))
        for target in self._targets:
            target.close()

    def _aim_at(self, endpoint: Endpoint) -> Target:
        self._targets.append(Target(endpoint, self._origin, self._agent.ports, self._remotes))
        return self._targets[-1]

    def _position(self) -> bytes:
        with self._changed:
            uses = tuple(x.name for x in self._targets if x.users or x is self._current)
            position = Position(uses, self._approached.name, self._approached.own_hosts)
        return msgspec.msgpack.encode(position)

    @contextlib.contextmanager
    def _using(self) -> Iterator[Target]:
        with self._changed:
            if self._is_closed:
                raise ConnectionError("the link has closed")
            (target := self._current).users += 1
        try:
            yield target
        finally:
            with self._changed:
                target.users -= 1
                self._changed.notify_all()

    def _deliver(self, target: Target, descriptors: Descriptors) -> None:
        with self._remotes.writing(target.remote):
            try:
                self._agent.write(target.remote.endpoint, descriptors)
                return
            except Exception as error:  # NIXL's errors have no base class of their own.
                target.remote.is_broken, reason = True, str(error)
        # Over NVLink, its earlier copies may still be in UCX's streams.
        self._copier.synchronize()
        raise ConnectionError(reason)

    def _try_out(self, probe: Descriptors) -> None:
        """NIXL does not say which transport UCX has chosen, but the kernel counts TCP's bytes."""
        with self._using() as target:
            self._deliver(target, probe)
            if self._refuses_tcp:
                before = bytes_sent_to(target.listeners, self._agent.ports.addresses)
                # The second half of either side's spare bytes is free for tests of the link.
                source, spare = probe.sources[0] + _TRIAL_BYTES, self._spare + _TRIAL_BYTES
                self._deliver(target, Descriptors([source], [spare], [_TRIAL_BYTES]))
                after = bytes_sent_to(target.listeners, self._agent.ports.addresses)
                if after - before >= _TRIAL_BYTES:
                    raise _OverTcp(_FELL_BACK)

    def _diagnose(self, error: object) -> str:
        for listener in self._current.listeners:
            if seen := kept_out_as(*listener):
                return why_kept_out(" or ".join(self._current.own_hosts), seen)
        return (
            f"NIXL says: {error}. Check that UCX_TLS and UCX_NET_DEVICES leave the two sides a "
            "transport in common, and that no firewall blocks UCX_TCP_PORT_RANGE"
        )


class _OverTcp(ConnectionError):
    pass
