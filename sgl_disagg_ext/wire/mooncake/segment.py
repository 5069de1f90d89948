"""Talks to our own Mooncake engine as a peer would, for what its Python calls cannot do."""

import socket
import struct

import msgspec

from sgl_disagg_ext.addresses import is_ipv6
from sgl_disagg_ext.layout.regions import Region

# A handshake message is its length, one byte for its kind, and JSON.
_LENGTH = struct.Struct("=Q")
_CONNECT, _DESCRIBE = b"\x00", b"\x01"
_TIMEOUT_SECONDS = 30
# Our calls come from these, by IP version. Admitting 127.0.0.1 would admit every local process.
OWN_SOURCES = {4: "127.0.0.2", 6: "::1"}


class Buffer(msgspec.Struct):
    addr: int
    length: int


class Device(msgspec.Struct):
    name: str


class Segment(msgspec.Struct):
    protocol: str
    name: str = ""
    rdma_server_name: str = ""
    tcp_data_port: int = 0
    buffers: list[Buffer] = []
    devices: list[Device] = []

    def buffer_of(self, region: Region) -> Buffer | None:
        """The first that covers it, which is the one that a peer's Mooncake would use."""
        end = region.address + region.size
        return next(
            (b for b in self.buffers if b.addr <= region.address <= end <= b.addr + b.length), None
        )

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names by which Mooncake knows this engine's end of a queue pair."""
        return tuple(f"{self.rdma_server_name or self.name}@{each.name}" for each in self.devices)


class _Connected(msgspec.Struct):
    reply_msg: str = ""


def ask_segment(host: str, handshake_port: int) -> Segment:
    return msgspec.json.decode(_exchange(host, handshake_port, _DESCRIBE, {}), type=Segment)


def break_queue_pairs(host: str, handshake_port: int, own: str, peer: str) -> None:
    """After this, our adapter `own` drops whatever `peer` has sent to it so far.

    We ask for a connection in the peer's name, with no queue pairs. Mooncake takes that for a
    restart: it puts the old ones into the error state, and then refuses the new connection.
    """
    request = {"local_nic_path": peer, "peer_nic_path": own, "local_gid": "none", "qp_num": []}
    reply = msgspec.json.decode(_exchange(host, handshake_port, _CONNECT, request), type=_Connected)
    if reply.reply_msg.startswith(("Local RDMA", "Invalid")):
        raise ConnectionError(f"Mooncake did not look at the queue pairs: {reply.reply_msg}")


def _exchange(host: str, port: int, kind: bytes, body: object) -> bytes:
    message = kind + msgspec.json.encode(body)
    source = OWN_SOURCES[6 if is_ipv6(host) else 4], 0
    with (
        socket.create_connection((host, port), _TIMEOUT_SECONDS, source) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(_LENGTH.pack(len(message)) + message)
        (length,) = _LENGTH.unpack(reply.read(_LENGTH.size))
        return reply.read(length)[1:]
