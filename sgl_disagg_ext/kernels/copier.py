"""What the kernels do, on either kind of memory.

Packed, a chunk is its pieces one after another, each with all its rows. A piece's digest is the
sum, modulo 2**64, of each word times two odd keys: that of its place in its block, and that of the
block's number. Each row is cut into blocks of `KEY_BLOCK` words. So it changes with any one word.
It is read from the pool, never from the slot, and is the same on host and GPU.
"""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from sgl_disagg_ext.layout.pieces import Copy, Indices, Pieces

if TYPE_CHECKING:
    from sgl_disagg_ext.layout.regions import Region

KEY_STEP = 0x9E3779B1
KEY_SHIFT = 15
KEY_BLOCK = 256

_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS = 0.0001, 0.02


def digest_key(index: int) -> int:
    spread = index * KEY_STEP % (1 << 32)
    return spread ^ spread >> KEY_SHIFT | 1


class Pollable(Protocol):
    def query(self) -> bool:
        """True once the work has finished."""


def block_until(pending: Pollable) -> None:
    """Sleep in its `synchronize`, which a CUDA event has. Only what lacks one is polled."""
    if synchronize := getattr(pending, "synchronize", None):
        synchronize()
        return
    began = time.monotonic()
    while not pending.query():
        time.sleep(
            min(_SHORTEST_NAP_SECONDS + (time.monotonic() - began) / 8, _LONGEST_NAP_SECONDS)
        )


class Job(Pollable, Protocol):
    def digests(self) -> bytes:
        """Eight bytes a piece, if they were asked for. Only valid once `query` is true."""


class Copier(Protocol):
    """Several threads may use it at once. It does not check addresses."""

    def allocate(self, size: int) -> "Region":
        """Memory beside the pools, which lives as long as the copier."""

    def allocate_host(self, size: int) -> "Region":
        """Host memory that the kernels can reach, which lives as long as the copier."""

    def bind_thread(self) -> None:
        """Prepare one of the backend's own threads, before it touches the device or the wire."""

    def synchronize(self) -> None:
        """Wait for all work on the device, the model's included."""

    def gather(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Job: ...

    def scatter(self, pieces: Pieces, rows: Indices, slot: int, digest: bool = False) -> Job: ...

    def digest(self, pieces: Pieces, rows: Indices) -> Job: ...

    def push(self, copies: Sequence[Copy]) -> Job:
        """Copy into a peer's mapped memory, in one launch that leaves the model most processors."""

    def read(self, ranges: Sequence[tuple[int, int]]) -> bytes:
        """The bytes at each (address, size), joined. Blocks."""

    def write(self, contents: Sequence[tuple[int, bytes]]) -> None:
        """Put each (address, bytes) in place, in this order. Blocks."""

    def follow_default_stream(self) -> Job:
        """Put this job, and all later ones, after what is now on CUDA's default stream."""


class Finished:
    def __init__(self, digests: bytes = b"") -> None:
        self._digests = digests

    def query(self) -> bool:
        return True

    def digests(self) -> bytes:
        return self._digests
