"""A model of the CUDA driver that runs nothing until an event is awaited. Its memory is the host's.

Triton's interpreter runs each kernel at once, so it cannot show a missing wait. This can. It says
nothing of visibility between devices, or of speed.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import threading
from functools import partial
from types import SimpleNamespace

import numpy as np

from sgl_disagg_ext.kernels import cuda_copier, cuda_driver, cuda_stream
from sgl_disagg_ext.layout.regions import Region

INVALID_VALUE, NOT_READY = 1, 600
# Torch cuts tensors out of larger allocations, so here none begins where its allocation does.
_OFFSET = 4608
_MAP_FIXED = 0x10
_LIBC = ctypes.CDLL(None)
_LIBC.mmap.restype = ctypes.c_size_t


def _map(size, descriptor=-1, at=0):
    flags = mmap.MAP_SHARED | (mmap.MAP_ANONYMOUS if descriptor < 0 else 0) | (at and _MAP_FIXED)
    place = ctypes.c_size_t(at), ctypes.c_size_t(size)
    return _LIBC.mmap(
        *place, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, ctypes.c_size_t()
    )


def _put(reference, value):
    reference._obj.value = value


class LazyGpu:
    """Each method that begins with `cu` is the driver's call of that name."""

    def __init__(self):
        # Whether new allocations are virtual memory, as those of SGLang's custom pool are.
        self.virtual = False
        # Calls that are to fail, and the work that was still queued at each unmapping.
        self.failing, self.queued_at_unmapping = set(), []
        # What a process holds of others' memory: each entry must be given back.
        self.held = []
        self._queue, self._done, self._marks, self._asked = [], 0, {}, set()
        self._allocations, self._handles = {}, itertools.count(2)
        self._lock = threading.RLock()

    def install(self, monkeypatch):
        names = cuda_driver.QUICK_CALLS | cuda_driver.SLOW_CALLS
        functions = {name: partial(self._call, name) for name in names}
        monkeypatch.setattr(cuda_driver.Driver, "__init__", lambda own: None)
        monkeypatch.setattr(cuda_driver.Driver, "_functions", functions, raising=False)
        cuda = SimpleNamespace(ExternalStream=lambda *_: None, stream=contextlib.nullcontext)
        monkeypatch.setattr(cuda_stream, "torch", SimpleNamespace(cuda=cuda))
        on_a_gpu = partial(cuda_stream.CudaStream, SimpleNamespace(index=0))
        monkeypatch.setattr(cuda_copier, "InterpreterStream", on_a_gpu)
        for name in ("copy_kernel", "digest_kernel"):
            monkeypatch.setattr(cuda_copier, name, _Deferred(getattr(cuda_copier, name), self))
        monkeypatch.setattr(cuda_copier.CudaCopier, "synchronize", lambda _: self.drain())
        monkeypatch.setattr(cuda_copier.CudaCopier, "allocate", lambda _, size: self.allocate(size))

    def allocate(self, size):
        descriptor, whole = os.memfd_create("lazy-gpu"), size + _OFFSET
        os.ftruncate(descriptor, whole)
        base = _map(whole, descriptor)
        self._allocations[base] = SimpleNamespace(size=whole, file=descriptor, virtual=self.virtual)
        return Region(base + _OFFSET, size)

    def enqueue(self, work, *arguments, **keywords):
        self._queue.append(partial(work, *arguments, **keywords))

    def drain(self, upto=None):
        with self._lock:
            while self._done < (len(self._queue) if upto is None else upto):
                self._queue[self._done]()
                self._done += 1

    def _call(self, name, *arguments):
        if name in self.failing:
            return INVALID_VALUE
        return getattr(self, name, lambda *_: 0)(*arguments) or 0

    def cuGetErrorName(self, status, name):
        _put(name, b"CUDA_ERROR_INVALID_VALUE")

    def cuEventCreate(self, handle, flags):
        _put(handle, next(self._handles))

    def cuEventRecord(self, event, stream):
        self._marks[event] = len(self._queue)

    def cuEventSynchronize(self, event):
        self.drain(self._marks.get(event, 0))

    def cuEventQuery(self, event):
        """The work is done at the second look, so that polling ends."""
        mark = self._marks.get(event, 0)
        if (event, mark) in self._asked:
            self.drain(mark)
        self._asked.add((event, mark))
        return 0 if self._done >= mark else NOT_READY

    def cuMemcpyHtoDAsync_v2(self, target, source, size, stream):
        self.enqueue(ctypes.memmove, target, source, size)

    cuMemcpyDtoHAsync_v2 = cuMemcpyHtoDAsync_v2

    def cuMemsetD8Async(self, target, value, size, stream):
        self.enqueue(ctypes.memset, target, value, size)

    def cuMemHostAlloc(self, address, size, flags):
        _put(address, _map(size))

    def cuMemGetAddressRange_v2(self, base, size, address):
        for start, allocation in list(self._allocations.items()):
            if start <= address < start + allocation.size:
                _put(base, start)
                _put(size, allocation.size)
                return 0
        return INVALID_VALUE

    def cuIpcGetMemHandle(self, handle, base):
        handle._obj.data[:8] = base.to_bytes(8, "little")
        return INVALID_VALUE * self._allocations[base].virtual

    def cuIpcOpenMemHandle_v2(self, address, handle, flags):
        allocation = self._allocations[_base_in(handle)]
        alias = _map(allocation.size, allocation.file)
        self._allocations[alias] = allocation
        self.held.append(("mapping", alias))
        _put(address, alias)

    def cuIpcCloseMemHandle(self, address):
        self.queued_at_unmapping.append(len(self._queue) - self._done)
        self.held.remove(("mapping", address))

    def cuMemRetainAllocationHandle(self, physical, base):
        if not self._allocations[base].virtual:
            return INVALID_VALUE
        self.held.append(("physical", base))
        return _put(physical, base)

    def cuMemExportToShareableHandle(self, handle, physical, kind, flags):
        handle._obj.data[:8] = physical.to_bytes(8, "little")

    def cuMemImportFromShareableHandle(self, physical, handle, kind):
        return self.cuMemRetainAllocationHandle(physical, _base_in(handle._obj))

    def cuMemRelease(self, physical):
        self.held.remove(("physical", physical))

    def cuMemAddressReserve(self, address, size, *_):
        _put(address, _map(size))
        self.held.append(("addresses", address._obj.value))

    def cuMemAddressFree(self, address, size):
        self.held.remove(("addresses", address))

    def cuMemMap(self, address, size, offset, physical, flags):
        """The memory appears only once access to it has been set."""
        self.held.append(("mapping", address))
        self._unreachable = self._allocations[physical]

    def cuMemSetAccess(self, address, size, access, count):
        _map(size, self._unreachable.file, address)

    def cuMemUnmap(self, address, size):
        self.cuIpcCloseMemHandle(address)


def _base_in(handle):
    return int(np.frombuffer(handle.data, dtype="<i8")[0])


class _Deferred:
    def __init__(self, kernel, gpu):
        self._kernel, self._gpu = kernel, gpu

    def __getitem__(self, grid):
        return partial(self._gpu.enqueue, self._kernel[grid])
