"""The parts of `bench.gpu` that decide what is measured, and what passes."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.floors.cases import CASES
from bench.gpu.__main__ import with_references
from bench.gpu.kernels import chunk_sizes, judge_kernels
from bench.transfer.cells import matching
from sgl_disagg_ext.settings import MIB, Settings


def test_unequal_tp_brings_the_case_that_it_is_held_against():
    def names(only):
        return [case.name for case in with_references(matching(CASES, only))]

    assert names("hybrid P2-D4") == [
        "hybrid P1→D1 page 64 shuffled",
        "hybrid P2→D4 page 64 shuffled",
    ]
    assert names("mla") == ["mla P1→D1 page 64 shuffled"]


def test_the_kernels_chunks_follow_the_staging():
    small, large = (chunk_sizes(CASES, Settings(staging_mb=size)) for size in (64, 512))

    assert 0 < max(small) <= 32 * MIB < min(large)


def test_each_kernel_has_to_reach_half_of_a_copy():
    cell = {"shape": "MLA", "bytes": MIB, "of_copy": {"pack": 0.5, "scatter": 0.49, "push": 0.6}}

    assert [verdict.met for verdict in judge_kernels([cell])] == [True, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [["bench.gpu"], ["pytest", "-x", "tests/gpu/test_kernels.py"]]
)
def test_without_a_gpu_the_commands_fail_and_say_why(arguments):
    finished = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "TEST_DEVICE": "cuda", "COLUMNS": "500"},
        capture_output=True,
        text=True,
    )

    assert finished.returncode == 1
    assert "finds no GPU" in finished.stdout + finished.stderr
