"""GPU memory that another process can map: by CUDA IPC on one host, or over an NVLink fabric.

The allocator decides which. Ordinary allocations have IPC handles. Those of SGLang's custom pool
are virtual memory, and have fabric handles.
"""

import contextlib
from collections.abc import Sequence
from ctypes import byref, c_int, sizeof

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.kernels import cuda_driver as cuda
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.wire.mapped.sharing import Export, Mapping

_PLAIN_POOLS = "Take expandable_segments out of PYTORCH_CUDA_ALLOC_CONF."
_FABRIC = (
    "the nvidia-imex service, and a channel in /dev/nvidia-caps-imex-channels that both can open"
)
_REMEDIES = {
    "CUDA IPC": "CUDA IPC needs both servers on one host, in one IPC namespace, with each other's "
    "GPUs visible; choose GPUs with --base-gpu-id, not with CUDA_VISIBLE_DEVICES. Between hosts, "
    "set SGLANG_MOONCAKE_CUSTOM_MEM_POOL=NVLINK on decode",
    "fabric": f"Fabric handles need both servers in one NVLink domain, with {_FABRIC}",
}


class CudaSharing:
    """Its methods need a thread that is bound to the rank's GPU."""

    def __init__(self) -> None:
        self._driver = cuda.Driver()

    def export(self, regions: Sequence[Region]) -> list[Export]:
        try:
            allocations = dict.fromkeys(map(self._allocation_of, regions))
            return [self._export(Region(each.start, len(each))) for each in allocations]
        except cuda.DriverError as error:
            fix = f"{_PLAIN_POOLS} With SGLang's custom pool, the servers need {_FABRIC}."
            raise ConfigError(f"A pool cannot be exported: {error}", fix=fix) from None

    def map(self, export: Export) -> Mapping:
        if export.kind not in _REMEDIES or len(export.handle) != sizeof(cuda.Handle):
            raise ConnectionError(f"its handle for {export.kind} is not one of CUDA's")
        handle = cuda.Handle.from_buffer_copy(export.handle)
        try:
            with contextlib.ExitStack() as undo:
                if export.kind == "fabric":
                    address = self._map_fabric(handle, export.region.size, undo)
                else:
                    address = self._map_ipc(handle, undo)
                return Mapping(address, undo.pop_all().close)
        except cuda.DriverError as error:
            detail = f"its pools cannot be mapped: {error}. {_REMEDIES[export.kind]}"
            raise ConnectionError(detail) from None

    def _allocation_of(self, region: Region) -> range:
        allocation = cuda.allocation_of(self._driver, region.address)
        if region.address + region.size > allocation.stop:
            problem = f"A buffer of {region.size} bytes spans several of CUDA's allocations"
            raise ConfigError(problem, fix=_PLAIN_POOLS)
        return allocation

    def _export(self, allocation: Region) -> Export:
        driver, handle = self._driver, cuda.Handle()
        try:
            physical = driver.create("cuMemRetainAllocationHandle", allocation.address)
        except cuda.DriverError:
            # Only virtual memory has such a handle.
            driver.call("cuIpcGetMemHandle", byref(handle), allocation.address)
            return Export("CUDA IPC", allocation, bytes(handle))
        try:
            kind = cuda.CU_MEM_HANDLE_TYPE_FABRIC
            driver.call("cuMemExportToShareableHandle", byref(handle), physical, kind, 0)
        finally:
            driver.call("cuMemRelease", physical)
        return Export("fabric", allocation, bytes(handle))

    def _map_ipc(self, handle: cuda.Handle, undo: contextlib.ExitStack) -> int:
        driver, flags = self._driver, cuda.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        address = driver.create("cuIpcOpenMemHandle_v2", handle, flags)
        undo.callback(driver.call, "cuIpcCloseMemHandle", address)
        return address

    def _map_fabric(self, handle: cuda.Handle, size: int, undo: contextlib.ExitStack) -> int:
        driver, kind, device = self._driver, cuda.CU_MEM_HANDLE_TYPE_FABRIC, c_int()
        physical = driver.create("cuMemImportFromShareableHandle", byref(handle), kind)
        undo.callback(driver.call, "cuMemRelease", physical)
        address = driver.create("cuMemAddressReserve", size, 0, 0, 0)
        undo.callback(driver.call, "cuMemAddressFree", address, size)
        driver.call("cuMemMap", address, size, 0, physical, 0)
        undo.callback(driver.call, "cuMemUnmap", address, size)
        driver.call("cuCtxGetDevice", byref(device))
        where = cuda.CU_MEM_LOCATION_TYPE_DEVICE, device.value
        access = cuda.Access(*where, cuda.CU_MEM_ACCESS_FLAGS_PROT_READWRITE)
        driver.call("cuMemSetAccess", address, size, byref(access), 1)
        return address
