import json

import pytest

from tests.kernels.isolated import run_module

pytestmark = pytest.mark.slow

SIZES = {"slot-mib": 0.0625, "pool-mib": 0.25, "layers": 2, "rounds": 3, "launches": 1}
TINY = ["--device=cpu", *(f"--{name}={value}" for name, value in SIZES.items())]


def test_without_a_gpu_it_says_so_and_exits_cleanly():
    assert "no CUDA GPU" in run_module("bench.cuda_pack", CUDA_VISIBLE_DEVICES="")
    report = json.loads(run_module("bench.cuda_pack", "--json", CUDA_VISIBLE_DEVICES=""))
    assert "no CUDA GPU" in report["skipped"] and report["cells"] == []


def test_under_the_interpreter_it_measures_every_contender():
    report = json.loads(run_module("bench.cuda_pack", *TINY, "--json", TRITON_INTERPRET="1"))
    assert len(report["cells"]) == 3
    for cell in report["cells"]:
        seconds = cell["seconds"]
        assert set(seconds) == {"copy", "pack", "scatter", "push", "torch pack", "torch scatter"}
        assert set(cell["seconds_taken_from_a_pass"]) == {"push", "pack"}
        assert all(0 < s["min"] <= s["median"] <= s["max"] for s in seconds.values())
        assert 0 < cell["bytes"] <= 65536
        assert cell["of_copy"]["pack"] == seconds["copy"]["median"] / seconds["pack"]["median"]
        ours = min(cell["of_copy"]["pack"], cell["of_copy"]["scatter"])
        assert cell["meets_target"] == (ours >= 0.7)


def test_the_table_has_a_row_for_each_shape_and_owns_up_to_the_interpreter():
    table = run_module("bench.cuda_pack", *TINY, TRITON_INTERPRET="1")
    assert all(text in table for text in ("whole rows", "2 of 8 heads", "MLA", "interpreter"))
