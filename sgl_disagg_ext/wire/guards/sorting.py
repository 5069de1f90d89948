"""Compiles a list of hosts into a classic BPF program, which sorts connections by their source.

The kernel runs it for each new connection to a port that two listeners share, and gives the
connection to the listener whose number it returns.
"""

import secrets
import struct
from collections.abc import Collection, Iterable, Iterator, Sequence
from ipaddress import IPv4Address, IPv6Address

from sgl_disagg_ext.settings import Network

Address = IPv4Address | IPv6Address
# An operation, how many instructions to skip if it is true and if it is false, and its constant.
Instruction = tuple[int, int, int, int]

_LOAD_WORD, _LOAD_BYTE, _LOAD_X, _COPY_TO_X = 0x20, 0x30, 0x01, 0x07
_ADD_X, _MULTIPLY, _AND, _SHIFT_RIGHT = 0x0C, 0x24, 0x54, 0x74
_JUMP, _IF_EQUAL, _RETURN = 0x05, 0x15, 0x06
# Loads from this offset on read the IP header. The source lies at 12 in IPv4, and at 8 in IPv6.
_IP_HEADER = -0x100000 % (1 << 32)
_SOURCE = {4: _IP_HEADER + 12, 6: _IP_HEADER + 8}
_LONGEST_SKIP = 255

_LET_IN, _KEEP_OUT = (_RETURN, 0, 0, 0), (_RETURN, 0, 0, 1)


class Sorter:
    """A program may have 4,096 instructions, and about 2,500 under Linux before 6.9.

    An IPv4 host takes one. An IPv6 host takes two, because the program compares two hashes of the
    address with secret factors, and not its four words. Among 1,000 hosts, another address passes
    both with a chance of about 2**-42.
    """

    def __init__(self) -> None:
        self._factors = [[secrets.randbits(32) for _ in range(16)] for _ in range(2)]
        self._hashes: dict[Address, list[int]] = {}

    def compile(self, hosts: Collection[Address], networks: Sequence[Network]) -> bytes:
        self._hashes = {x: self._hashes.get(x) or self._hash(x) for x in hosts if x.version == 6}
        ipv4 = [*_in_networks(networks, 4), (_LOAD_WORD, 0, 0, _SOURCE[4])]
        ipv4 += [*_require_one_of(int(host) for host in hosts if host.version == 4), _LET_IN]
        ipv6 = list(_in_networks(networks, 6))
        for number, factors in enumerate(self._factors if self._hashes else ()):
            ipv6 += _hash_source(factors)
            ipv6 += _require_one_of(hashes[number] for hashes in self._hashes.values())
        ipv6.append(_LET_IN if self._hashes else _KEEP_OUT)
        by_version = [
            (_LOAD_BYTE, 0, 0, _IP_HEADER),
            (_SHIFT_RIGHT, 0, 0, 4),
            (_IF_EQUAL, 1, 0, 4),
            (_JUMP, 0, 0, len(ipv4)),
        ]
        return b"".join(struct.pack("HBBI", *each) for each in by_version + ipv4 + ipv6)

    def _hash(self, host: Address) -> list[int]:
        sums = (sum(map(int.__mul__, factors, host.packed)) for factors in self._factors)
        return [total % (1 << 32) >> 1 for total in sums]


def _hash_source(factors: list[int]) -> Iterator[Instruction]:
    """The hash has 31 bits, because the kernel spends two instructions on a constant of 32."""
    yield _LOAD_X, 0, 0, 0
    for offset, factor in enumerate(factors):
        yield _LOAD_BYTE, 0, 0, _SOURCE[6] + offset
        yield from ((_MULTIPLY, 0, 0, factor), (_ADD_X, 0, 0, 0), (_COPY_TO_X, 0, 0, 0))
    yield _SHIFT_RIGHT, 0, 0, 1


def _require_one_of(values: Iterable[int]) -> list[Instruction]:
    """Goes on after these instructions if the accumulator is one of `values`, or else keeps out.

    A comparison cannot skip far, so each batch of them ends in a jump that can.
    """
    remaining, program = list(values), [_KEEP_OUT]
    while remaining:
        batch, remaining = remaining[:_LONGEST_SKIP], remaining[_LONGEST_SKIP:]
        comparisons = [(_IF_EQUAL, len(batch) - at, 0, value) for at, value in enumerate(batch)]
        program = [*comparisons, (_JUMP, 0, 0, 1), (_JUMP, 0, 0, len(program)), *program]
    return program


def _in_networks(networks: Sequence[Network], version: int) -> Iterator[Instruction]:
    for network in (each for each in networks if each.version == version):
        addresses, masks = _words(network.network_address), _words(network.netmask)
        for at, (word, mask) in enumerate(zip(addresses, masks, strict=True)):
            yield from ((_LOAD_WORD, 0, 0, _SOURCE[version] + 4 * at), (_AND, 0, 0, mask))
            yield _IF_EQUAL, 0, 3 * (len(masks) - at - 1) + 1, word
        yield _LET_IN


def _words(address: Address) -> list[int]:
    return [word for (word,) in struct.iter_unpack("!I", address.packed)]
