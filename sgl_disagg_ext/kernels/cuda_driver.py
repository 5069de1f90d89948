"""The calls, constants and structures of the CUDA driver that the backend uses."""

import ctypes
from ctypes import byref, c_char_p, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p
from typing import Any

_LIBRARY = "libcuda.so.1"

CU_EVENT_BLOCKING_SYNC = 1
CU_EVENT_DISABLE_TIMING = 2
CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = 1
CU_MEM_ACCESS_FLAGS_PROT_READWRITE = 3
CU_MEM_HANDLE_TYPE_FABRIC = 8
CU_MEM_LOCATION_TYPE_DEVICE = 1
CU_STREAM_CAPTURE_MODE_RELAXED = 2
CU_STREAM_LEGACY = 1
CU_STREAM_NON_BLOCKING = 1
CUDA_ERROR_NOT_READY = 600


class Handle(ctypes.Structure):
    """Both `CUipcMemHandle` and `CUmemFabricHandle`."""

    _fields_ = (("data", c_ubyte * 64),)


class Access(ctypes.Structure):
    """`CUmemAccessDesc`."""

    _fields_ = (("location_type", c_int), ("device", c_int), ("flags", c_int))


# These only queue work or answer at once, so they keep the GIL.
QUICK_CALLS: dict[str, list[Any]] = {
    "cuCtxGetDevice": [c_void_p],
    "cuCtxSetCurrent": [c_void_p],
    "cuDeviceGet": [c_void_p, c_int],
    "cuDevicePrimaryCtxRetain": [c_void_p, c_int],
    "cuEventCreate": [c_void_p, c_uint],
    "cuEventQuery": [c_void_p],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuGetErrorName": [c_int, c_void_p],
    "cuMemGetAddressRange_v2": [c_void_p, c_void_p, c_uint64],
    "cuMemcpyDtoHAsync_v2": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyHtoDAsync_v2": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemsetD8Async": [c_uint64, c_ubyte, c_size_t, c_void_p],
    "cuStreamCreate": [c_void_p, c_uint],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuThreadExchangeStreamCaptureMode": [c_void_p],
}
SLOW_CALLS: dict[str, list[Any]] = {
    "cuEventSynchronize": [c_void_p],
    "cuIpcCloseMemHandle": [c_uint64],
    "cuIpcGetMemHandle": [c_void_p, c_uint64],
    "cuIpcOpenMemHandle_v2": [c_void_p, Handle, c_uint],
    "cuMemAddressFree": [c_uint64, c_size_t],
    "cuMemAddressReserve": [c_void_p, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemExportToShareableHandle": [c_void_p, c_uint64, c_int, c_uint64],
    "cuMemFreeHost": [c_void_p],
    "cuMemHostAlloc": [c_void_p, c_size_t, c_uint],
    "cuMemImportFromShareableHandle": [c_void_p, c_void_p, c_int],
    "cuMemMap": [c_uint64, c_size_t, c_size_t, c_uint64, c_uint64],
    "cuMemRelease": [c_uint64],
    "cuMemRetainAllocationHandle": [c_void_p, c_void_p],
    "cuMemSetAccess": [c_uint64, c_size_t, c_void_p, c_size_t],
    "cuMemUnmap": [c_uint64, c_size_t],
}


class DriverError(RuntimeError):
    pass


class Driver:
    def __init__(self) -> None:
        self._functions = {}
        for load, signatures in ((ctypes.PyDLL, QUICK_CALLS), (ctypes.CDLL, SLOW_CALLS)):
            library = load(_LIBRARY)
            for name, arguments in signatures.items():
                self._functions[name] = library[name]
                self._functions[name].argtypes = arguments

    def call(self, name: str, *arguments: Any) -> bool:
        """False if the driver answers "not ready"."""
        status = self._functions[name](*arguments)
        if status not in (0, CUDA_ERROR_NOT_READY):
            error = c_char_p()
            self._functions["cuGetErrorName"](status, byref(error))
            cause = (error.value or b"an unknown error").decode()
            raise DriverError(f"{name} failed with {cause} ({status})")
        return not status

    def create(self, name: str, *arguments: Any) -> int:
        """For a call whose first argument receives a handle or an address."""
        handle = c_void_p()
        self.call(name, byref(handle), *arguments)
        return handle.value or 0


def allocation_of(driver: Driver, address: int) -> range:
    """Torch cuts its tensors out of larger allocations, and only a whole one can be shared."""
    size = c_size_t()
    base = driver.create("cuMemGetAddressRange_v2", byref(size), address)
    return range(base, base + size.value)
