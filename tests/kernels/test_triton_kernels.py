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


VARIANTS = [
    *(("copy_kernel", {"UNIT": u, "GATHER": g}) for u in (16, 4, 1) for g in (True, False)),
    *(("digest_kernel", {"UNIT": unit}) for unit in (4, 1)),
]


@pytest.mark.parametrize(("name", "constants"), VARIANTS, ids=str)
def test_the_kernels_compile_for_sm_90_with_64_bit_addresses(
    name, constants, tmp_path, monkeypatch
):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, compile

    from sgl_disagg_ext.kernels import cuda_copier

    kernel = getattr(cuda_copier, name)
    # The scalars' types are the kernel's own annotations, as at a launch.
    signature = {p.name: p.annotation or "*i64" for p in kernel.params}
    source = ASTSource(kernel, signature, constants | {"BLOCK": cuda_copier.BLOCK})
    compiled = compile(source, target=GPUTarget("cuda", 90, 32)).asm
    assert compiled["cubin"] and ".target sm_90" in compiled["ptx"]
    assert signature.get("slot", "i64") == "i64"
    # The only 32-bit products allowed are scalars: a block's first unit, and a place in the table.
    products = set(re.findall(r"arith\.muli [^:]*: (\S+)", compiled["ttir"]))
    assert products - {"i32", "i64"} == {f"tensor<{cuda_copier.BLOCK}xi64>"}
    assert "arith.trunci" not in compiled["ttir"]
    if constants["UNIT"] == 16:
        assert re.search(r"ld\.global\S*\.v4\.b32", compiled["ptx"])
        assert re.search(r"st\.global\S*\.v4\.b32", compiled["ptx"])
