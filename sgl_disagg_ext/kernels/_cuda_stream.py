"""A CUDA stream of our own, driven through the CUDA driver's C interface.

Torch hands its streams out from a pool of 32, so one of them may also be the model's. Torch also
gives up the GIL for each copy, and a busy scheduler is slow to give it back. The calls here only
queue work, and keep the GIL. The exception is `Event.synchronize`, which sleeps without it.
"""

import contextlib
import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

import torch

_LIBRARY = "libcuda.so.1"
SIGNATURES: dict[str, list[Any]] = {
    "cuCtxSetCurrent": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventSynchronize": [c_void_p],
    "cuGetErrorName": [c_int, c_void_p],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}
CU_EVENT_BLOCKING_SYNC = 1
CU_EVENT_DISABLE_TIMING = 2
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1
CUDA_ERROR_NOT_READY = 600


class Driver:
    def __init__(self) -> None:
        keeping_the_gil, releasing_it = ctypes.PyDLL(_LIBRARY), ctypes.CDLL(_LIBRARY)
        self._functions = {}
        for name, arguments in SIGNATURES.items():
            library = releasing_it if name == "cuEventSynchronize" else keeping_the_gil
            self._functions[name] = library[name]
            self._functions[name].argtypes = arguments

    def call(self, name: str, *arguments: Any) -> bool:
        """False if the driver answers "not ready"."""
        status = self._functions[name](*arguments)
        if status not in (0, CUDA_ERROR_NOT_READY):
            error = c_char_p(b"an unknown error")
            self._functions["cuGetErrorName"](status, byref(error))
            raise RuntimeError(f"{name} failed with {(error.value or b'').decode()} ({status})")
        return not status

    def create(self, name: str, *arguments: Any) -> int:
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle.value or 0


class Event:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        flags = CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING
        self.handle = driver.create("cuEventCreate", flags)

    def query(self) -> bool:
        return self._driver.call("cuEventQuery", self.handle)

    def synchronize(self) -> None:
        if not self.query():
            self._driver.call("cuEventSynchronize", self.handle)


class CudaStream:
    def __init__(self, device: Any) -> None:
        self._driver = driver = Driver()
        ordinal = c_int()
        driver.call("cuDeviceGet", byref(ordinal), device.index or 0)
        self._context = driver.create("cuDevicePrimaryCtxRetain", ordinal)
        driver.call("cuCtxSetCurrent", self._context)
        self._handle = driver.create("cuStreamCreate", CU_STREAM_NON_BLOCKING)
        self._for_torch = torch.cuda.ExternalStream(self._handle, device)
        self._default_stream_passed = self.new_event()

    def bind_thread(self) -> None:
        """In the default capture mode, a mere query would break another thread's graph capture."""
        self._driver.call("cuCtxSetCurrent", self._context)
        mode = c_int(CU_STREAM_CAPTURE_MODE_RELAXED)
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

    def follow_default_stream(self) -> None:
        self._driver.call("cuEventRecord", self._default_stream_passed.handle, CU_STREAM_LEGACY)
        self._driver.call("cuStreamWaitEvent", self._handle, self._default_stream_passed.handle, 0)


class InterpreterStream:
    """The same for Triton's interpreter, which runs each kernel on the host at once."""

    upload = download = staticmethod(ctypes.memmove)
    current = staticmethod(contextlib.nullcontext)
    new_event = staticmethod(torch.cpu.Event)
    bind_thread = record = follow_default_stream = staticmethod(lambda *_: None)

    def zero(self, target: int, size: int) -> None:
        ctypes.memset(target, 0, size)
