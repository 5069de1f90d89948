"""One NIXL agent: a UCX context with its own connections, keys and ports."""

import contextlib
import threading
import time
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from msgspec import Meta, Struct

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.layout.geometry import Name
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.settings import Network
from sgl_disagg_ext.wire.descriptors import Descriptors
from sgl_disagg_ext.wire.guards.sockets import own_tcp_sockets, shut_down
from sgl_disagg_ext.wire.nixl.library import load_nixl
from sgl_disagg_ext.wire.nixl.options import Options
from sgl_disagg_ext.wire.nixl.ports import Ports

# UCX wakes the progress thread when it has work, so this is only the longest that it sleeps.
_PROGRESS_MICROSECONDS = 10_000
_SHORTEST_NAP_SECONDS, _LONGEST_NAP_SECONDS, _WAIT_PRECISION = 0.00005, 0.02, 64
# An agent's listeners are told from another's by when they appeared.
_STARTING = threading.Lock()

Addresses = Annotated[tuple[Name, ...], Meta(max_length=256)]


class Endpoint(Struct, frozen=True):
    """What a peer needs in order to write through an agent."""

    name: Name
    metadata: bytes
    # The GPU that holds its memory, or None for host memory.
    gpu: Annotated[int, Meta(ge=0, lt=1 << 16)] | None
    # Where it listens for TCP, as `host:port`.
    listeners: Addresses


class Agent:
    def __init__(
        self, name: str, options: Options, gpu: int | None, nat: Sequence[Network] = ()
    ) -> None:
        self.name, self._gpu, self._nixl = name, gpu, load_nixl()
        config = self._nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay = True, _PROGRESS_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_RW
        with _STARTING:
            before = {found.inode for found in own_tcp_sockets()}
            try:
                self._native: Any = self._nixl.nixlAgent(name, config)
                self._native.createBackend("UCX", dict(options.parameters))
            except Exception as error:
                raise ConfigError(
                    f"NIXL could not start UCX ({error})",
                    fix="UCX has logged the cause. Check UCX_TLS and UCX_NET_DEVICES.",
                ) from None
            new = [x for x in own_tcp_sockets() if x.listening and x.inode not in before]
        # Another thread may have opened a port meanwhile. UCX's are in its address.
        address = self._native.getLocalMD()
        self.ports = Ports([x for x in new if x.port.to_bytes(2, "big") in address], nat)

    def register(self, regions: Sequence[Region]) -> None:
        listed = [(each.address, each.size, self._gpu or 0, "") for each in regions]
        try:
            self._native.registerMem(self._nixl.nixlRegDList(self._kind(self._gpu), listed), [])
        except Exception as error:
            size = sum(each.size for each in regions)
            raise ConfigError(
                f"NIXL could not register {len(regions)} buffers of {size} bytes ({error})",
                fix="UCX has logged the cause. Check `ulimit -l`, and that UCX_TLS has cuda_copy "
                "if they are on a GPU.",
            ) from None

    def endpoint(self) -> Endpoint:
        return Endpoint(self.name, self._native.getLocalMD(), self._gpu, self.ports.addresses)

    def add(self, remote: Endpoint) -> None:
        try:
            self._native.loadRemoteMD(remote.metadata)
        except Exception as error:
            raise ConnectionError(f"it cannot connect ({error})") from None

    def remove(self, remote: Endpoint) -> None:
        """Its writes must have ended. They would go on, and nobody could see them end."""
        # After some errors, NIXL has already forgotten it.
        with contextlib.suppress(self._nixl.nixlNotFoundError):
            self._native.invalidateRemoteMD(remote.name)
        # UCX keeps them open for as long as both processes live, and makes new ones each time.
        shut_down({x.inode for x in own_tcp_sockets() if x.peer in remote.listeners})

    def write(self, remote: Endpoint, descriptors: Descriptors) -> None:
        """Returns once it has landed, and raises once it has failed. NIXL cannot cancel it."""
        nixl, native, began = self._nixl, self._native, time.monotonic()
        sources = self._listed(descriptors.sources, descriptors.lengths, self._gpu)
        targets = self._listed(descriptors.targets, descriptors.lengths, remote.gpu)
        handle = native.createXferReq(nixl.NIXL_WRITE, sources, targets, remote.name)
        try:
            status = native.postXferReq(handle)
            while status == nixl.NIXL_IN_PROG:
                # NIXL has no call that blocks, and each look needs the GIL, so looks grow rarer.
                late = (time.monotonic() - began) / _WAIT_PRECISION
                time.sleep(min(_SHORTEST_NAP_SECONDS + late, _LONGEST_NAP_SECONDS))
                status = native.getXferStatus(handle)
        finally:
            native.releaseXferReq(handle)
        if status != nixl.NIXL_SUCCESS:
            raise ConnectionError(str(status))

    def destroy(self) -> None:
        """Ends its connections and voids its keys. It must have no write of its own."""
        self._native = None
        self.ports.close()

    def _kind(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG

    def _listed(self, addresses: list[int], lengths: list[int], gpu: int | None) -> Any:
        rows = np.empty((len(addresses), 3), dtype=np.uint64)
        rows[:, 0], rows[:, 1], rows[:, 2] = addresses, lengths, gpu or 0
        return self._nixl.nixlXferDList(self._kind(gpu), rows)
