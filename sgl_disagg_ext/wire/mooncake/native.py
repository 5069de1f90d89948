"""What it takes to call Mooncake's C++ methods, where its Python calls lack an option."""

import ctypes
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from sgl_disagg_ext.layout.regions import Region

STRING_ARGUMENT = "RKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE"
# `mooncake::TransferEngine::registerLocalMemory(void*, size_t, std::string const&, bool, bool)`.
_REGISTER = f"_ZN8mooncake14TransferEngine19registerLocalMemoryEPvm{STRING_ARGUMENT}bb"
_ANY_LOCATION = b"*"
_REGISTRATIONS_AT_ONCE = 16


class String(ctypes.Structure):
    """libstdc++'s `std::string`, as far as a reader needs it."""

    _fields_ = (("text", ctypes.c_char_p), ("size", ctypes.c_size_t), ("rest", ctypes.c_char * 16))


def register_for_local_use(library: str, engine: int, regions: Sequence[Region]) -> int:
    """On RDMA, no peer can then read or write them. Returns the first status that is not 0."""
    method = ctypes.CDLL(library)[_REGISTER]
    location = ctypes.byref(String(_ANY_LOCATION, len(_ANY_LOCATION)))

    def register(region: Region) -> int:
        memory = ctypes.c_void_p(region.address), ctypes.c_size_t(region.size)
        is_remote, is_published = ctypes.c_bool(False), ctypes.c_bool(True)
        return int(method(ctypes.c_void_p(engine), *memory, location, is_remote, is_published))

    with ThreadPoolExecutor(_REGISTRATIONS_AT_ONCE) as pool:
        return next(filter(None, list(pool.map(register, regions))), 0)
