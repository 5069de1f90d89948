"""A model of the torch, Triton and driver calls that the CUDA copier makes. It moves no bytes."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch

from bench.fast_wire import profiles
from bench.fast_wire.clock import Clock


class Gpu:
    """One stream's worth of a GPU: its work runs in order."""

    def __init__(self, clock: Clock) -> None:
        self.clock = clock
        self.launches = 0
        self.idle_from = 0.0

    def call(self, name: str) -> None:
        held, released = profiles.CUDA_CALLS[name]
        self.clock.hold(held)
        if released:
            self.clock.release(released)

    def __getitem__(self, grid: tuple[int, int]) -> Callable[..., None]:
        """As a Triton kernel."""

        def launch(_: Any, __: Any, pieces: int, units: int, *___: Any, **constants: int) -> None:
            # The work is queued inside the call, before the caller has the GIL back.
            start = time.monotonic() + sum(profiles.CUDA_CALLS["launch"])
            start = max(start + profiles.KERNEL_LATENCY_SECONDS, self.idle_from)
            size = pieces * units * constants["UNIT"]
            self.idle_from = start + size / profiles.KERNEL_BYTES_PER_SECOND
            self.launches += 1
            self.call("launch")

        return launch


class Tensor:
    """Its memory is real, so that addresses differ and pinned tables can be filled."""

    def __init__(self, gpu: Gpu, memory: Any) -> None:
        self._gpu = gpu
        self.data_ptr, self.numel, self.numpy = memory.data_ptr, memory.numel, memory.numpy

    def pin_memory(self) -> "Tensor":
        self._gpu.call("pin")
        return self

    def to(self, *_: Any, **__: Any) -> "Tensor":
        self._gpu.call("torch copy")
        return self

    copy_ = to


class TorchEvent:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self._fires = gpu, 0.0

    def record(self, stream: Any) -> None:
        self._fires = self._gpu.idle_from
        self._gpu.call("torch record")

    def query(self) -> bool:
        fired = time.monotonic() >= self._fires
        self._gpu.call("torch query")
        return fired


class Torch:
    """Stands for both `torch` and `torch.cuda`."""

    device, uint8, int64 = torch.device, torch.uint8, torch.int64

    def __init__(self, gpu: Gpu) -> None:
        self._gpu, self.cuda = gpu, self
        self.Stream = self.ExternalStream = self.set_device = lambda *_: None
        self.Event = lambda: TorchEvent(gpu)
        self.get_device_module = lambda _: self

    def synchronize(self, device: Any) -> None:
        self._gpu.clock.release_until(self._gpu.idle_from)

    @contextlib.contextmanager
    def stream(self, stream: Any) -> Iterator[None]:
        self._gpu.call("switch stream")
        yield

    def empty(self, size: int, dtype: Any, **_: Any) -> Tensor:
        self._gpu.call("allocate")
        return Tensor(self._gpu, torch.empty(size, dtype=dtype))

    zeros = empty

    def from_numpy(self, array: Any) -> Tensor:
        self._gpu.call("wrap array")
        return Tensor(self._gpu, SimpleNamespace(data_ptr=None, numel=None, numpy=None))


class Driver:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handles = itertools.count(2)
        self._fires: dict[int, float] = {}

    def create(self, name: str, *_: Any) -> int:
        return next(self._handles)

    def call(self, name: str, first: Any, *_: Any) -> bool:
        self._gpu.call("driver copy" if name.startswith("cuMem") else "driver event")
        if name == "cuEventRecord":
            self._fires[first] = self._gpu.idle_from
        elif name == "cuEventSynchronize":
            self._gpu.clock.release_until(self._fires[first] + profiles.WAKE_SECONDS)
        return name != "cuEventQuery" or time.monotonic() >= self._fires[first]


def install_cuda(gpu: Gpu) -> None:
    """Gives the backend its shipped CUDA copier, with the model beneath it."""
    model, copier = Torch(gpu), import_module("sgl_disagg_ext.kernels.cuda_copier")
    vars(copier).update(torch=model, copy_kernel=gpu, digest_kernel=gpu)
    stream = import_module("sgl_disagg_ext.kernels.cuda_stream")
    vars(stream).update(torch=model, Driver=lambda: Driver(gpu))
    memory = import_module("sgl_disagg_ext.plugin.memory")
    vars(memory).update(copier_for=lambda *_: copier.CudaCopier("cuda:0"))
