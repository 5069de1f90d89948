"""The kernel's uses against a device copy, at the sizes of chunk that the backend really packs."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence
from types import SimpleNamespace as Namespace
from typing import Any

from bench.floors.verdicts import Verdict
from bench.rig.driver import REPOSITORY
from bench.transfer.cells import Series
from sgl_disagg_ext.cli.output import print_table
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.slots import Slots
from sgl_disagg_ext.settings import MIB, Settings
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.wire.costs import NVLINK_COSTS

FLOOR = 0.5

# Triton's interpreter is this many times too slow for real chunks.
_REHEARSAL_SHRINK = 1024
_REHEARSAL_OPTIONS = ("--pool-mib=0.25", "--layers=2", "--launches=1")


def chunk_sizes(cases: Iterable[Series], settings: Settings) -> list[int]:
    """The bytes in a full packed chunk. They depend on how many partners a rank has."""
    copier = Namespace(allocate=lambda size: Region(0, size))
    staging = Node._allocate_staging(Namespace(copier=copier), settings.staging_bytes)
    sizes = set()
    for case in cases:
        partners = max(case.prefill_tp, case.decode_tp) // min(case.prefill_tp, case.decode_tp)
        # The side with more ranks has one partner each, and the two sides agree on the smaller.
        run = min(map(Slots(staging.slots, staging.slot_bytes).chunk_bytes, (1, partners)))
        sizes.add(max(staging.slot_bytes, min(run, NVLINK_COSTS.chunks.packed_bytes)))
    return sorted(sizes)


def measure_kernels(sizes: Sequence[int], device: str, rounds: int) -> list[dict[str, Any]]:
    """The cells of `bench.cuda_pack`. It runs apart, so that its memory is freed afterwards."""
    on_gpu = device == "cuda"
    unit = MIB if on_gpu else MIB * _REHEARSAL_SHRINK
    command = [sys.executable, "-m", "bench.cuda_pack", "--json", f"--device={device}"]
    command += [f"--rounds={rounds}", "--slot-mib", *(str(size / unit) for size in sizes)]
    finished = subprocess.run(
        [*command, *(() if on_gpu else _REHEARSAL_OPTIONS)],
        cwd=REPOSITORY,
        env=os.environ | {"TRITON_INTERPRET": "0" if on_gpu else "1"},
        stdout=subprocess.PIPE,
    )
    if finished.returncode or not (cells := json.loads(finished.stdout)["cells"]):
        raise DisaggError("bench.cuda_pack measured nothing. Its own message is above.")
    return list(cells)


def judge_kernels(cells: Iterable[dict[str, Any]]) -> list[Verdict]:
    return [
        Verdict(
            f"{kernel} ÷ device copy",
            f"{cell['shape']}, {cell['bytes'] / MIB:.3g} MiB",
            None,
            cell["of_copy"][kernel],
            FLOOR,
        )
        for cell in cells
        for kernel in ("pack", "scatter", "push")
    ]


def print_costs_to_a_pass(setting: str, cells: Iterable[dict[str, Any]]) -> None:
    print_table(
        f"{setting}: µs that one launch takes from matrix products beside it",
        ["Rows", "MiB", "Push", "Pack"],
        (
            [
                *(cell["shape"], f"{cell['bytes'] / MIB:.3g}"),
                *(f"{x * 1e6:.0f}" for x in cell["seconds_taken_from_a_pass"].values()),
            ]
            for cell in cells
        ),
    )
