"""Asks our own Mooncake engine what it tells its peers, which its Python calls do not report."""

import socket
import struct

import msgspec

from sgl_disagg_ext.layout.regions import Region

# A handshake message is its length, one byte for its kind, and JSON. Kind 1 asks for metadata.
_LENGTH = struct.Struct("=Q")
_QUESTION = b"\x01{}"
_TIMEOUT_SECONDS = 30


class Buffer(msgspec.Struct):
    addr: int
    length: int


class Segment(msgspec.Struct):
    protocol: str
    tcp_data_port: int = 0
    buffers: list[Buffer] = []

    def publishes(self, region: Region) -> bool:
        return any(b.addr <= region.address < b.addr + b.length for b in self.buffers)


def ask_segment(host: str, handshake_port: int) -> Segment:
    with (
        socket.create_connection((host, handshake_port), _TIMEOUT_SECONDS) as connection,
        connection.makefile("rb") as reply,
    ):
        connection.sendall(_LENGTH.pack(len(_QUESTION)) + _QUESTION)
        (length,) = _LENGTH.unpack(reply.read(_LENGTH.size))
        return msgspec.json.decode(reply.read(length)[1:], type=Segment)
