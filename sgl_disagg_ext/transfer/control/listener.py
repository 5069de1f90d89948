"""A sender's control port. A caller is a guest until it has a link, and guests get little."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from functools import partial

from sgl_disagg_ext.addresses import is_ipv6
from sgl_disagg_ext.errors import ConfigError, DisaggError, LayoutError, ProtocolError
from sgl_disagg_ext.proofs import are_equal, new_nonce
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in, require_our_protocol
from sgl_disagg_ext.protocol.topology import RankRecord
from sgl_disagg_ext.transfer.control.connection import Connection, Connections
from sgl_disagg_ext.transfer.control.dialing import TOKENS_DIFFER, proofs

logger = logging.getLogger(__name__)

# What a guest gets for its proof, and then for its one message and the answer.
PROOF_BYTES, PROOF_SECONDS = 512, 5.0
MESSAGE_BYTES, MESSAGE_SECONDS = 4 << 20, 120.0
# For all guests together. Past these, the oldest or the largest is closed.
MAX_GUESTS, MAX_GUEST_BYTES = 2048, 32 << 20
_ACCEPTS_PER_TURN = 64
_SECONDS_BETWEEN_WARNINGS = 1.0


def bind(host: str, ports: range | None) -> socket.socket:
    family = socket.AF_INET6 if is_ipv6(host) else socket.AF_INET
    for port in ports or [0]:
        try:
            return socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            reason = error.strerror
    fix = "Check SGLANG_HOST_IP and SGL_DISAGG_CONTROL_PORTS."
    raise ConfigError(f"Cannot listen for peers on {host}: {reason}", fix=fix)


class Listener:
    """`on_frame` and `on_end` hear only of callers that have proved the token."""

    def __init__(
        self,
        connections: Connections,
        bound: socket.socket,
        rank: RankRecord,
        token: str | None,
        on_frame: Callable[[Connection, bytes], None],
        on_end: Callable[[Connection], None],
    ) -> None:
        self._connections, self._socket, self._rank, self._token = connections, bound, rank, token
        self._on_frame, self._on_end = on_frame, on_end
        # From the oldest on, with the bytes that each has sent of a frame that has not ended.
        self._guests: dict[Connection, int] = {}
        self._guest_bytes = 0
        self._next_warning = 0.0
        bound.setblocking(False)
        self.resume()

    def trust(self, guest: Connection) -> None:
        self._guest_bytes -= self._guests.pop(guest)
        guest.trust()

    def resume(self) -> None:
        """After running out of descriptors, it accepts nobody until this is called."""
        if self._socket.fileno() not in self._connections.handlers:
            self._connections.watch(self._socket.fileno(), self._accept)

    def close(self) -> None:
        self._socket.close()

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            try:
                stream, _ = self._socket.accept()
            except BlockingIOError:
                return
            except OSError as error:
                self._warn(f"Cannot accept a control connection: {error}")
                self._connections.forget(self._socket.fileno())
                return
            if len(self._guests) >= MAX_GUESTS:
                next(iter(self._guests)).close()
            # The caller may have gone already.
            with contextlib.suppress(OSError):
                self._challenge(Connection(self._connections, stream, PROOF_SECONDS, PROOF_BYTES))

    def _challenge(self, guest: Connection) -> None:
        challenge, self._guests[guest] = new_nonce(), 0
        guest.on_frame = partial(self._check_proof, guest, challenge)
        guest.on_end = partial(self._ended, guest)
        guest.on_progress = partial(self._account_for, guest)
        guest.send(lone_frame(m.Challenge(challenge)))

    def _check_proof(self, guest: Connection, challenge: str, frame: bytes) -> None:
        try:
            if len(frame) > PROOF_BYTES or not isinstance(proof := messages_in(frame)[0], m.Proof):
                raise ProtocolError("the peer did not begin with a proof of the token")
            theirs, ours = proofs(self._token, self._rank, challenge, proof.nonce)
            if not are_equal(proof.proof, theirs):
                raise LayoutError(TOKENS_DIFFER)
        except DisaggError as error:
            self._refuse(guest, error)
            return
        guest.frames.limit, guest.deadline = MESSAGE_BYTES, time.monotonic() + MESSAGE_SECONDS
        guest.on_frame = partial(self._on_frame, guest)
        guest.send(lone_frame(m.Proof(ours)))

    def _account_for(self, guest: Connection) -> None:
        if guest not in self._guests:
            return
        self._guest_bytes += len(guest.frames.unended) - self._guests[guest]
        self._guests[guest] = len(guest.frames.unended)
        if guest.closed:
            del self._guests[guest]
            return
        try:
            require_our_protocol(guest.frames.unended)
        except ProtocolError as error:
            self._refuse(guest, error)
        while self._guest_bytes > MAX_GUEST_BYTES:
            max(self._guests, key=self._guests.__getitem__).close()

    def _ended(self, connection: Connection, error: ProtocolError | None) -> None:
        if error is not None:
            self._refuse(connection, error)
        self._on_end(connection)

    def _refuse(self, caller: Connection, error: DisaggError) -> None:
        why = failure("mismatch" if isinstance(error, LayoutError) else "protocol", error)
        self._warn(f"Refused a connection from {caller.peer_host}: {why.detail}")
        caller.send(lone_frame(m.Refuse(why)))
        caller.close()

    def _warn(self, text: str) -> None:
        if (now := time.monotonic()) >= self._next_warning:
            self._next_warning = now + _SECONDS_BETWEEN_WARNINGS
            logger.warning("%s", text)
