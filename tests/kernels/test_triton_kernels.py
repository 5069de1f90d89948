"""Both copiers are held to one oracle, so their digests are equal."""

import re

import pytest

from tests.kernels.isolated import run_module
from tests.kernels.oracle import CHECKS
from tests.kernels.table_checks import TABLE_CHECKS

pytestmark = pytest.mark.slow

PASSED = [f"passed {check.__name__}" for check in (*CHECKS, *TABLE_CHECKS)]


def test_under_the_interpreter_the_kernels_agree_with_numpy():
    output = run_module("tests.kernels.device_checks", "cpu", TRITON_INTERPRET="1")
    assert output.splitlines() == PASSED


@pytest.mark.parametrize("architecture", [90, 100])
@pytest.mark.parametrize("unit", [None, 4, 1], ids=["copy", "digest_4", "digest_1"])
def test_the_kernels_compile_with_64_bit_addresses(unit, architecture, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    from sgl_disagg_ext.kernels import cuda_copier as shipped

    kernel, options = shipped.copy_kernel, {"num_warps": shipped.COPY_WARPS}
    constants = {"BLOCK": shipped.COPY_BLOCK}
    if unit is not None:
        kernel, options = shipped.digest_kernel, {}
        constants = {"BLOCK": shipped.DIGEST_BLOCK, "UNIT": unit}
    # The scalars' types are the kernel's own annotations, as at a launch.
    signature = {p.name: p.annotation or "*i64" for p in kernel.params}
    target = GPUTarget("cuda", architecture, 32)
    compiled = compile(ASTSource(kernel, signature, constants), target, options).asm
    assert compiled["cubin"] and f".target sm_{architecture}" in compiled["ptx"]
    # The only 32-bit products allowed are scalars: counts of units, and places in the table.
    products = set(re.findall(r"arith\.muli [^:]*: (\S+)", compiled["ttir"]))
    assert products - {"i32", "i64"} == {f"tensor<{constants['BLOCK']}xi64>"}
    assert not re.search(r"arith\.trunci [^:]*: tensor", compiled["ttir"])
    if unit is None:
        assert re.search(r"ld\.global\S*\.v4\.b32", compiled["ptx"])
        assert re.search(r"st\.global\S*\.v4\.b32", compiled["ptx"])
