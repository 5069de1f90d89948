"""A model of the torch, Triton and driver calls that the CUDA copier makes. It moves no bytes."""

import contextlib
import ctypes
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import torch

from bench.fast_wire import profiles
from bench.fast_wire.clock import Clock
from bench.fast_wire.wire import Adapter
from sgl_disagg_ext.kernels import cuda_driver
from sgl_disagg_ext.kernels.triton_kernels import HEADER_WORDS

# A rank's memory is one allocation. A peer's is mapped above it, at a multiple of this size that
# names the peer's adapter.
_ADDRESS_SPACE = 1 << 48
_FIRST_ADDRESS = 4096


class Gpu:
    """One stream's worth of a GPU: its work runs in order."""

    def __init__(self, clock: Clock, adapter: Adapter) -> None:
        self.clock, self.adapter = clock, adapter
        self.launches = 0
        # The pinned table that was uploaded last.
        self.table: Any = None
        self.idle_from = 0.0

    def call(self, name: str) -> None:
        held, released = profiles.CUDA_CALLS[name]
        self.clock.hold(held)
        if released:
            self.clock.release(released)

    def __getitem__(self, grid: tuple[int]) -> Callable[..., None]:
        """As the copy kernel. One that writes to a peer also has to wait for the link."""

        def launch(_: Any, copies: int, **__: int) -> None:
            # The work is queued inside the call, before the caller has the GIL back.
            start = time.monotonic() + sum(profiles.CUDA_CALLS["launch"])
            start = max(start + profiles.KERNEL_LATENCY_SECONDS, self.idle_from)
            table, words = self.table, HEADER_WORDS.value
            size = sum(
                table[at] * table[at + 1] * table[at + 2] for at in range(0, copies * words, words)
            )
            self.idle_from = start + size / profiles.KERNEL_BYTES_PER_SECOND
            if peer := table[table[words - 1]] // _ADDRESS_SPACE:
                self.idle_from = max(self.idle_from, self.adapter.send(peer - 1, size, start))
            self.launches += 1
            self.call("launch")

        return launch


class Tensor:
    """Its memory is real, so that addresses differ and pinned tables can be filled."""

    def __init__(self, memory: Any) -> None:
        self.data_ptr = memory.data_ptr


class Torch:
    """Stands for both `torch` and `torch.cuda`."""

    device, uint8, int64 = torch.device, torch.uint8, torch.int64

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.cuda = gpu, self
        self.ExternalStream = self.set_device = lambda *_: None
        self.get_device_module = lambda _: self

    def synchronize(self, device: Any) -> None:
        self._gpu.clock.release_until(self._gpu.idle_from)

    @contextlib.contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        self._gpu.call("switch stream")
        yield

    def empty(self, size: int, dtype: Any, **_: Any) -> Tensor:
        self._gpu.call("allocate")
        return Tensor(torch.empty(size, dtype=dtype))


class Driver:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handles = itertools.count(2)
        self._fires: dict[int, float] = {}

    def create(self, name: str, *arguments: Any) -> int:
        if name == "cuMemRetainAllocationHandle":
            raise cuda_driver.DriverError("the model has no virtual memory")
        if name == "cuIpcOpenMemHandle_v2":
            return int((arguments[0].data[0] + 1) * _ADDRESS_SPACE + _FIRST_ADDRESS)
        if name == "cuMemGetAddressRange_v2":
            size, address = arguments
            size._obj.value = _ADDRESS_SPACE - _FIRST_ADDRESS
            return int(address - address % _ADDRESS_SPACE + _FIRST_ADDRESS)
        return next(self._handles)

    def call(self, name: str, first: Any, *rest: Any) -> bool:
        self._gpu.call("driver copy" if name.startswith("cuMem") else "driver event")
        if name == "cuIpcGetMemHandle":
            first._obj.data[0] = self._gpu.adapter.number
        if name == "cuMemcpyHtoDAsync_v2":
            self._gpu.table = ctypes.cast(rest[0], ctypes.POINTER(ctypes.c_int64))
        if name == "cuEventRecord":
            self._fires[first] = self._gpu.idle_from
        elif name == "cuEventSynchronize":
            self._gpu.clock.release_until(self._fires[first] + profiles.WAKE_SECONDS)
        return name != "cuEventQuery" or time.monotonic() >= self._fires[first]


def install_cuda(gpu: Gpu) -> None:
    """Gives the backend its shipped CUDA copier, with the model beneath it."""
    model, copier = Torch(gpu), import_module("sgl_disagg_ext.kernels.cuda_copier")
    vars(copier).update(torch=model, copy_kernel=gpu, _launch_digest=lambda *_: None)
    vars(import_module("sgl_disagg_ext.kernels.cuda_stream")).update(torch=model)
    vars(cuda_driver).update(Driver=lambda: Driver(gpu))
    memory = import_module("sgl_disagg_ext.plugin.memory")
    start_wire = memory.start_wire
    vars(memory).update(
        copier_for=lambda *_: copier.CudaCopier("cuda:0"),
        start_wire=lambda site: start_wire(dataclasses.replace(site, cuda=True)),
    )
