"""Keeps a write that was meant for one decode process from the next one on the same port.

A library connects by itself, and a frozen rank may resume at any point of a write. So nothing that
the writer checks is enough. Instead, the new process admits a host only once a rank there holds a
claim on its port, and no rank can get one while any rank of its host holds a claim for another
process. A rank keeps its claim for as long as it has a write, whether it is frozen or not.

A claim is a shared lock on a few bytes of the file of the network namespace. Every process with the
same addresses has that file, even in another container, and the kernel ends a dead process's locks.
"""

import fcntl
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator

import xxhash

# A lock's offset has 63 bits: 40 for the port, 2 for a part, and 21 bits of the process's epoch.
_PORT_BITS, _PARTS, _PART_BITS = 40, 3, 21
_NAP_SECONDS = 0.05
_FLOCK = struct.Struct("hhqqi4x")


class Claim:
    """Raises OSError if the kernel has no such locks."""

    def __init__(self, addresses: Iterable[str], epoch: str) -> None:
        self._bytes = [each for address in addresses for each in _bytes_of(address, epoch)]
        self._file = os.open("/proc/thread-self/ns/net", os.O_RDONLY)

    def take(self) -> bool:
        """False if a claim for another process stands. Of two rivals, one always sees the other."""
        for _, own in self._bytes:
            self._call(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, range(own, own + 1))
        beside = (
            others
            for part, own in self._bytes
            for others in (range(part.start, own), range(own + 1, part.stop))
        )
        if any(others and self._is_locked(others) for others in beside):
            self._unlock()
            return False
        return True

    def close(self) -> None:
        # A forked child shares the file, so closing it would not be enough.
        self._unlock()
        os.close(self._file)

    def _unlock(self) -> None:
        # A length of zero means all.
        self._call(fcntl.F_OFD_SETLK, fcntl.F_UNLCK, range(0))

    def _is_locked(self, span: range) -> bool:
        return self._call(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, span) != fcntl.F_UNLCK

    def _call(self, command: int, kind: int, span: range) -> int:
        lock = _FLOCK.pack(kind, os.SEEK_SET, span.start, len(span), 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._file, command, lock))[0])


def await_claim(take: Callable[[], bool], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not take():
        if time.monotonic() > deadline:
            raise ConnectionError(
                "a prefill rank on this host may still write to the process that had its port "
                "before. Resume or kill a frozen prefill here, or restart that decode"
            )
        time.sleep(_NAP_SECONDS)


def _bytes_of(address: str, epoch: str) -> Iterator[tuple[range, int]]:
    """Each part of the port's bytes, and the one byte in it that stands for the epoch."""
    port = xxhash.xxh3_64_intdigest(address.encode()) % (1 << _PORT_BITS)
    bits = xxhash.xxh3_64_intdigest(epoch.encode())
    for number in range(_PARTS):
        start = (port << 2 | number) << _PART_BITS
        bits, own = divmod(bits, 1 << _PART_BITS)
        yield range(start, start + (1 << _PART_BITS)), start + own
