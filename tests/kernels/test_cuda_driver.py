"""The driver calls are declared by hand, so hold them against NVIDIA's own header."""

import ctypes
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from sgl_disagg_ext.kernels import cuda_driver as cuda

pytestmark = pytest.mark.slow

SCALARS = {
    "int": ctypes.c_int,
    "CUdevice": ctypes.c_int,
    "CUresult": ctypes.c_int,
    "unsigned int": ctypes.c_uint,
    "unsigned char": ctypes.c_ubyte,
    "size_t": ctypes.c_size_t,
    "CUdeviceptr": ctypes.c_uint64,
    "CUmemAllocationHandleType": ctypes.c_int,
    "CUipcMemHandle": cuda.Handle,
    **dict.fromkeys(("unsigned long long", "CUmemGenericAllocationHandle"), ctypes.c_uint64),
    **dict.fromkeys(("CUcontext", "CUevent", "CUstream"), ctypes.c_void_p),
}


@pytest.fixture
def header():
    (path,) = Path(sysconfig.get_path("purelib")).glob("nvidia/*/include/cuda.h")
    return path


def test_the_signatures_are_those_of_cuda_h(header):
    text = header.read_text()

    for symbol, declared in (cuda.QUICK_CALLS | cuda.SLOW_CALLS).items():
        name = symbol.removesuffix("_v2")
        parameters = re.search(rf"^CUresult CUDAAPI {name}\((.*)\);", text, re.M)[1].split(", ")
        types = [ctypes.c_void_p if "*" in p else SCALARS[p.rpartition(" ")[0]] for p in parameters]
        assert declared == types, symbol
        # The header renames a call whose first version has other arguments.
        assert bool(re.search(rf"#define {name} .*{name}_v2", text)) == (name != symbol), symbol


def test_the_constants_and_structures_are_those_of_cuda_h(header):
    facts = {name: value for name, value in vars(cuda).items() if name.startswith("CU")}
    assert len(facts) == 10
    facts |= {
        "sizeof(CUipcMemHandle)": ctypes.sizeof(cuda.Handle),
        "sizeof(CUmemFabricHandle)": ctypes.sizeof(cuda.Handle),
        "sizeof(CUmemAccessDesc)": ctypes.sizeof(cuda.Access),
        "offsetof(CUmemAccessDesc, location.type)": cuda.Access.location_type.offset,
        "offsetof(CUmemAccessDesc, location.id)": cuda.Access.device.offset,
        "offsetof(CUmemAccessDesc, flags)": cuda.Access.flags.offset,
    }
    source = f'#include <stddef.h>\n#include "{header}"\n'
    source += "".join(f'_Static_assert((long){k} == {v}, "{k}");\n' for k, v in facts.items())

    subprocess.run(["gcc", "-fsyntax-only", "-xc", "-"], input=source, text=True, check=True)
