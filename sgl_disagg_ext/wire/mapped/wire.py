"""Maps a decode rank's allocations for as long as its link lives, and copies into them."""

import logging
import os
import threading
from collections.abc import Sequence
from typing import Annotated

import msgspec
import numpy as np
from msgspec import Meta, Struct

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.kernels.copier import Copier, block_until
from sgl_disagg_ext.layout.pieces import Copy, Indices, Pieces, Selection
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.messages import Hello
from sgl_disagg_ext.protocol.withheld import Fence
from sgl_disagg_ext.settings import MAPPED, MAPPED_HOST
from sgl_disagg_ext.wire.base import InBackground, Peer, SendersWord, Wire, read_from_peer
from sgl_disagg_ext.wire.costs import costs_of
from sgl_disagg_ext.wire.mapped.cuda_memory import CudaSharing
from sgl_disagg_ext.wire.mapped.host_memory import HostSharing
from sgl_disagg_ext.wire.mapped.sharing import Export, Mapping, Sharing

logger = logging.getLogger(__name__)

MAX_EXPORTS = 8192
_MOST_KNOWN = 128


class Pools(Struct, frozen=True):
    exports: Annotated[list[Export], Meta(min_length=1, max_length=MAX_EXPORTS)]


class MappedWire(Wire):
    def __init__(self, host: str, copier: Copier, cuda: bool) -> None:
        self.transport = MAPPED if cuda else MAPPED_HOST
        self.costs, self.address = costs_of(self.transport), f"{host} (process {os.getpid()})"
        self._copier = copier
        self._sharing: Sharing = CudaSharing() if cuda else HostSharing()
        self._exports: list[Export] = []
        self._peers: set[MappedPeer] = set()

    @property
    def mapped_bytes(self) -> int:  # type: ignore[override]
        return sum(peer.mapped_bytes for peer in self._peers)

    def register(self, regions: Sequence[Region], writable: bool) -> None:
        if writable:
            self._exports = self._sharing.export(regions)

    def metadata(self, link: str) -> bytes:
        return msgspec.msgpack.encode(Pools(self._exports))

    def connect(self, hello: Hello, limits: Limits, origin: str) -> Peer:
        return self.peer_of(hello.wire)

    def admit(self, link: str, note: bytes) -> None:
        """There is no port. Only a rank that was sent the handles can map the memory."""

    def dismiss(self, link: str) -> None:
        pass

    def peer_of(self, metadata: bytes) -> Peer:
        peer = MappedPeer(self._sharing, self._copier, read_from_peer(metadata, Pools).exports)
        self._peers = {peer, *(other for other in self._peers if not other.has_ended)}
        return peer

    def fence(self, in_background: InBackground) -> Fence:
        return SendersWord()

    def close(self) -> None:
        """It has no threads, and a copy ends by itself."""


class MappedPeer(Peer):
    def __init__(self, sharing: Sharing, copier: Copier, exports: list[Export]) -> None:
        self._sharing, self._copier = sharing, copier
        self._exports = sorted(exports, key=lambda export: export.region.address)
        self._starts = _column([export.region.address for export in self._exports])
        self._stops = self._starts + _column([export.region.size for export in self._exports])
        self._mappings: list[Mapping] = []
        # What to add to an address of each allocation in order to reach it from this process.
        self._shifts: Indices | None = None
        self._known: dict[object, tuple[Pieces, int]] = {}
        self._changed = threading.Condition()
        self._users, self._closed = 0, False
        self.mapped_bytes, self.has_ended = 0, False

    def approach(self) -> bytes:
        """A mapping is of one process's memory, so no write can reach a later process."""
        return b""

    def probe(self, copy: Copy) -> bytes:
        with self._changed:
            if self._shifts is None and not self._closed:
                self._map_all()
        if not self.write([copy]):
            raise ConnectionError("the test write was not launched; see the sender's log")
        return b""

    def write(self, copies: Sequence[Copy]) -> bool:
        with self._changed:
            if self._closed or self._shifts is None:
                return False
            self._users += 1
        try:
            here = [Copy(source, self._locate(target, self._shifts)) for source, target in copies]
        except ProtocolError as error:
            logger.error("Refused to launch a write: %s", error)
            self._leave()
            return False
        # If this raises, the copy may still be running. The memory then stays mapped for good.
        block_until(self._copier.push(here))
        self._leave()
        return True

    def answer(self, question: bytes) -> bytes:
        raise ProtocolError("the mapped wire's fence has no questions")

    def close(self) -> None:
        """A mapping keeps decode's memory alive, so a restarted decode needs this to start."""
        with self._changed:
            self._closed = True
            self._changed.wait_for(lambda: not self._users)
            self._unmap_all()
            self.has_ended = True

    def _leave(self) -> None:
        with self._changed:
            self._users -= 1
            self._changed.notify_all()

    def _map_all(self) -> None:
        try:
            for export in self._exports:
                self._mappings.append(self._sharing.map(export))
                self.mapped_bytes += export.region.size
        except Exception:
            self._unmap_all()
            raise
        self._shifts = _column([mapping.address for mapping in self._mappings]) - self._starts

    def _unmap_all(self) -> None:
        """One that fails must not keep the others mapped."""
        while self._mappings:
            try:
                self._mappings.pop().unmap()
            except Exception as error:
                logger.warning("Could not unmap some of a peer's memory: %s", error)
        self.mapped_bytes = 0

    def _locate(self, target: Selection, shifts: Indices) -> Selection:
        """The same bytes in this process. Each piece must lie wholly within one mapping."""
        here, last_row = self._located(target.pieces, shifts)
        # Read as unsigned, a negative row is also too large.
        if (furthest := int(target.rows.view(np.uint64).max())) > last_row:
            raise ProtocolError(f"row {furthest} of a piece is outside decode's mapped memory")
        return Selection(here, target.rows)

    def _located(self, pieces: Pieces, shifts: Indices) -> tuple[Pieces, int]:
        """Also gives the last row that is mapped. Requests repeat their pieces, so it is kept."""
        key = pieces.address.tobytes(), pieces.stride.tobytes(), *pieces[2:]
        if (known := self._known.get(key)) is None:
            index = self._starts.searchsorted(pieces.address, side="right") - 1
            room = self._stops[index] - pieces.address - pieces.length
            last_row = -1 if index.min() < 0 else int((room // pieces.stride).min())
            known = pieces._replace(address=pieces.address + shifts[index]), last_row
            if len(self._known) >= _MOST_KNOWN:
                self._known.clear()
            self._known[key] = known
        return known


def _column(values: list[int]) -> Indices:
    return np.array(values, dtype=np.int64)
