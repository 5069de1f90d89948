"""The driver calls are declared by hand, so hold them against NVIDIA's own header."""

import ctypes
import re
import sysconfig
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SCALARS = {
    "int": ctypes.c_int,
    "CUdevice": ctypes.c_int,
    "CUresult": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "size_t": ctypes.c_size_t,
    "CUdeviceptr": ctypes.c_uint64,
    **dict.fromkeys(("CUcontext", "CUevent", "CUstream"), ctypes.c_void_p),
}


def test_signatures_and_constants_are_those_of_cuda_h():
    from sgl_disagg_ext.kernels import _cuda_stream as cuda_stream

    (path,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h")
    header = path.read_text()

    for symbol, declared in cuda_stream.SIGNATURES.items():
        name = symbol.removesuffix("_v2")
        parameters = re.search(rf"^CUresult CUDAAPI {name}\((.*)\);", header, re.M)[1].split(", ")
        types = [ctypes.c_void_p if "*" in p else SCALARS[p.rpartition(" ")[0]] for p in parameters]
        assert declared == types, symbol
        # The header renames a call whose first version has other arguments.
        assert bool(re.search(rf"#define {name} .*{name}_v2", header)) == (name != symbol), symbol
    constants = {name: value for name, value in vars(cuda_stream).items() if name.startswith("CU")}
    for name, value in constants.items():
        assert int(re.search(rf"\b{name} +(?:= |\(\(CUstream\))(\w+)", header)[1], 0) == value, name
    assert len(constants) == 6
