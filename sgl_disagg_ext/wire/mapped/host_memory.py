"""Pools in host memory that another process of the same user can map.

They are cut from one sparse memory file that has no name in any file system. So it does not count
against `/dev/shm`, and the kernel frees it with the last process that has it, however that ends.
"""

import fcntl
import functools
import mmap
import os
import secrets
import threading
from collections.abc import Sequence

import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.wire.base import read_from_peer
from sgl_disagg_ext.wire.mapped.sharing import Export, Mapping

# Only what is touched takes memory, so the file can be larger than any pools that would fit.
_ARENA_BYTES = 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
_NAME = "sgl-disagg-"


class _File(Struct, frozen=True):
    pid: int
    descriptor: int
    # It is random, so a process that merely has the same number is not mistaken for the owner.
    name: str


class Arena:
    def __init__(self) -> None:
        name = _NAME + secrets.token_hex(16)
        descriptor = os.memfd_create(name, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, _ARENA_BYTES)
        # If the file could shrink, a write to its end would kill the writer.
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self.file = _File(os.getpid(), descriptor, name)
        self._memory = np.frombuffer(mmap.mmap(descriptor, _ARENA_BYTES), dtype=np.uint8)
        self.address, self.used = self._memory.ctypes.data, 0
        self._lock = threading.Lock()

    def take(self, size: int) -> NDArray[np.uint8]:
        """Zeroed memory, which is never given back."""
        with self._lock:
            start, stop = self.used, self.used + size
            if stop > _ARENA_BYTES:
                fix = "Lower --max-total-tokens or --mem-fraction-static."
                raise ConfigError("The pools are over twice this host's memory", fix=fix)
            self.used = stop + -stop % mmap.PAGESIZE
        return self._memory[start:stop]


@functools.cache
def _arena_of(pid: int) -> Arena:
    return Arena()


def own_arena() -> Arena:
    """A forked process gets one of its own."""
    return _arena_of(os.getpid())


def allocate(size: int) -> Region:
    return Region(own_arena().take(size).ctypes.data, size)


class HostSharing:
    def export(self, regions: Sequence[Region]) -> list[Export]:
        arena = own_arena()
        end = arena.address + arena.used
        for region in regions:
            if not arena.address <= region.address <= end - region.size:
                raise ConfigError(
                    f"A buffer of {region.size} bytes is not in shared memory, because its pool "
                    "does not allocate it with torch.zeros or torch.empty",
                    fix="Set SGL_DISAGG_TRANSPORT=tcp on both servers.",
                )
        whole = Region(arena.address, arena.used)
        return [Export("shared memory", whole, msgspec.msgpack.encode(arena.file))]

    def map(self, export: Export) -> Mapping:
        try:
            memory = _map(read_from_peer(export.handle, _File), export.region.size)
        except (OSError, ValueError) as error:
            raise ConnectionError(
                f"its shared memory cannot be mapped ({error}). Run both servers on one host, as "
                "one user and in one PID namespace, or set SGL_DISAGG_TRANSPORT=tcp on both"
            ) from None
        return Mapping(np.frombuffer(memory, dtype=np.uint8).ctypes.data, memory.close)


def _map(file: _File, size: int) -> mmap.mmap:
    """The name is checked on a descriptor that opens nothing, so no other file is ever opened."""
    found = os.open(f"/proc/{file.pid}/fd/{file.descriptor}", os.O_PATH)
    try:
        path = f"/proc/self/fd/{found}"
        if not file.name.startswith(_NAME) or os.readlink(path) != f"/memfd:{file.name} (deleted)":
            raise OSError(f"process {file.pid} of this host is not that rank")
        with open(path, "r+b") as opened:
            return mmap.mmap(opened.fileno(), size)
    finally:
        os.close(found)
