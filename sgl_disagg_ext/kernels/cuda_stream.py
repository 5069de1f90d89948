"""A CUDA stream of our own, driven through the CUDA driver's C interface.

Torch hands its streams out from a pool of 32, so one of them may also be the model's. Torch also
gives up the GIL for each copy, and a busy scheduler is slow to give it back. The calls here only
queue work, and keep the GIL. The exception is `Event.synchronize`, which sleeps without it.
"""

import contextlib
import ctypes
import weakref
from ctypes import byref, c_int
from typing import Any

import torch

from sgl_disagg_ext.kernels import cuda_driver as cuda


class Event:
    def __init__(self, driver: cuda.Driver) -> None:
        self._driver = driver
        flags = cuda.CU_EVENT_BLOCKING_SYNC | cuda.CU_EVENT_DISABLE_TIMING
        self.handle = driver.create("cuEventCreate", flags)

    def query(self) -> bool:
        return self._driver.call("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        if not self.query():
            self._driver.call("cuEventSynchronize", self.handle)


class CudaStream:
    def __init__(self, device: Any) -> None:
        self._driver = driver = cuda.Driver()
        ordinal = c_int()
        driver.call("cuDeviceGet", byref(ordinal), device.index or 0)
        self._context = driver.create("cuDevicePrimaryCtxRetain", ordinal)
        driver.call("cuCtxSetCurrent", self._context)
        self._handle = driver.create("cuStreamCreate", cuda.CU_STREAM_NON_BLOCKING)
        self._for_torch = torch.cuda.ExternalStream(self._handle, device)
        self._default_stream_passed = self.new_event()

    def bind_thread(self) -> None:
        """In the default capture mode, a mere query would break another thread's graph capture."""
        self._driver.call("cuCtxSetCurrent", self._context)
        mode = c_int(cuda.CU_STREAM_CAPTURE_MODE_RELAXED)
        self._driver.call("cuThreadExchangeStreamCaptureMode", byref(mode))

    def current(self) -> Any:
        """A context in which Triton launches on this stream."""
        return torch.cuda.stream(self._for_torch)

    def new_event(self) -> Event:
        return Event(self._driver)

    def record(self, event: Event) -> None:
        self._driver.call("cuEventRecord", event.handle, self._handle)

    def upload(self, target: int, source: int, size: int) -> None:
        self._driver.call("cuMemcpyHtoDAsync_v2", target, source, size, self._handle)

    def download(self, target: int, source: int, size: int) -> None:
        self._driver.call("cuMemcpyDtoHAsync_v2", target, source, size, self._handle)

    def zero(self, target: int, size: int) -> None:
        self._driver.call("cuMemsetD8Async", target, 0, size, self._handle)

    def allocate_pinned(self, size: int) -> int:
        """Kernels reach this host memory at the same address. It lives as long as the stream."""
        address = self._driver.create("cuMemHostAlloc", size, 0)
        weakref.finalize(self, self._driver.call, "cuMemFreeHost", address).atexit = False
        return address

    def follow_default_stream(self) -> None:
        self._driver.call(
            "cuEventRecord", self._default_stream_passed.handle, cuda.CU_STREAM_LEGACY
        )
        self._driver.call("cuStreamWaitEvent", self._handle, self._default_stream_passed.handle, 0)


class InterpreterStream:
    """The same for Triton's interpreter, which runs each kernel on the host at once."""

    upload = download = staticmethod(ctypes.memmove)
    current = staticmethod(contextlib.nullcontext)
    new_event = staticmethod(torch.cpu.Event)
    bind_thread = record = follow_default_stream = staticmethod(lambda *_: None)

    def __init__(self) -> None:
        self._memory: list[Any] = []

    def allocate_pinned(self, size: int) -> int:
        self._memory.append(torch.empty(size, dtype=torch.uint8))
        return int(self._memory[-1].data_ptr())

    def zero(self, target: int, size: int) -> None:
        ctypes.memset(target, 0, size)
