"""`python -m bench.gpu`, which `make bench-gpu` runs."""

import dataclasses
import tempfile
from collections.abc import Iterator, Sequence
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
import typer

from bench.command import check_writable, run
from bench.floors.cases import CASES, SHORT
from bench.floors.measure import Result, measure
from bench.floors.report import print_times, print_verdicts, require_floors
from bench.floors.verdicts import Verdict, judge, judge_staging
from bench.gpu.contenders import CUDA_IPC, TCP, rivals
from bench.gpu.kernels import chunk_sizes, judge_kernels, measure_kernels, print_costs_to_a_pass
from bench.gpu.machine import NoGpuError, find_gpu
from bench.rig.driver import Outcome, Rig, Servers, call
from bench.transfer.cells import OURS, Series, matching
from sgl_disagg_ext.cli.output import stderr, stdout
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.settings import MIB, Settings

FORMAT_VERSION = 1
KERNELS = "kernels"
_REHEARSAL = "Rehearsal on the CPU"


class Report(msgspec.Struct):
    format: int
    setting: str
    versions: dict[str, str]
    results: list[Result] = []
    kernels: list[dict[str, Any]] = []
    verdicts: list[Verdict] = []
    # For each case that could not be measured, why not.
    failures: dict[str, str] = {}
    # False if the run was cut short.
    complete: bool = False


def main(
    only: Annotated[
        str, typer.Option(help=f"Only cases with all these words in their name, or {KERNELS}.")
    ] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 7,
    json: Annotated[Path | None, typer.Option(help="Write every timing here.")] = None,
    device: Annotated[
        Literal["cuda", "cpu"], typer.Option(help="cpu rehearses, on short requests over TCP.")
    ] = "cuda",
) -> None:
    """Time our two wires and the built-in backend on this machine's GPU, over CUDA IPC.

    Exits with 1 if a floor is missed or a byte is wrong.
    """
    check_writable(json)
    cases = [] if only == KERNELS else with_references(matching(CASES, only))
    title, gpu_bytes = _describe(device)
    settings = Settings.from_env(gpu_bytes=gpu_bytes)
    report = Report(FORMAT_VERSION, title, _versions())

    def save() -> None:
        staging = judge_staging(settings.staging_mb * MIB)
        report.verdicts = [*judge(report.results), *judge_kernels(report.kernels), staging]
        if json:
            json.write_bytes(msgspec.json.encode(report))

    if only in ("", KERNELS):
        stderr.print("Pack, scatter and push")
        report.kernels = measure_kernels(chunk_sizes(CASES, settings), device, rounds)
        save()
    for results in _measure_cases(cases, device, rounds, report.failures) if cases else ():
        report.results += results
        save()
    report.complete = True
    save()
    if report.results:
        print_times(report.setting, report.results)
    if report.kernels:
        print_costs_to_a_pass(report.setting, report.kernels)
    print_verdicts(report.setting, report.verdicts)
    if report.failures:
        raise DisaggError(f"These failed, as shown above: {'; '.join(report.failures)}.")
    if device == "cpu":
        stdout.print("No GPU took part. These figures mean nothing, so no floor is required.")
    else:
        require_floors(report.verdicts)


def with_references(chosen: Sequence[Series]) -> list[Series]:
    """Unequal TP is held against its shape's equal-TP case, so that has to run too."""
    shapes = {case.shape.name for case in chosen if case.prefill_tp != case.decode_tp}

    def is_reference(case: Series) -> bool:
        sizes = case.prefill_tp, case.decode_tp, case.page_size
        return case.shape.name in shapes and sizes == (1, 1, 64)

    return [case for case in CASES if case in chosen or is_reference(case)]


def _describe(device: str) -> tuple[str, int]:
    """The setting's title, and the GPU's memory, from which the default staging follows."""
    if device == "cpu":
        return _REHEARSAL, 0
    try:
        gpu = find_gpu()
    except NoGpuError as error:
        raise DisaggError(str(error)) from None
    return f"{gpu.name}, CUDA IPC", gpu.bytes


def _versions() -> dict[str, str]:
    names = (installed.name or "" for installed in metadata.distributions())
    wanted = {"torch", "triton", "sglang"} | {name for name in names if name.startswith("mooncake")}
    return {name: metadata.version(name) for name in sorted(wanted)}


def _measure_cases(
    cases: Sequence[Series], device: str, rounds: int, failures: dict[str, str]
) -> Iterator[list[Result]]:
    """A case that fails is noted in `failures`, and the others still run."""
    on_gpu = device == "cuda"
    rank_class = "bench.rig.rank:Rank" if on_gpu else "bench.gpu.rehearsal:RehearsalRank"
    wire, transport = (CUDA_IPC, "nvlink_intra") if on_gpu else (TCP, "tcp")

    def checked_transfer(servers: Servers, name: str, busy: bool) -> Outcome:
        outcome = servers.transfer(name, busy)
        if wrong := servers.wrong_buffers():
            raise DisaggError(f"{name} left wrong bytes in {', '.join(wrong[:3])}.")
        if name == OURS.name:
            (ours,) = call(servers.prefill[:1], "describe", name=name)
            if ours["transport"] != transport:
                raise DisaggError(f"Mooncake chose {ours['transport']}, and not {transport}.")
        return outcome

    with tempfile.NamedTemporaryFile(prefix="bench-ranks-", suffix=".log", delete=False) as log:
        stderr.print(f"The ranks log to {log.name}")
        with Rig(log, device=device, rank_class=rank_class) as rig:
            for case in cases:
                stderr.print(case.name)
                case = (
                    case
                    if on_gpu
                    else dataclasses.replace(case, tokens=(max(SHORT, case.page_size),))
                )
                try:
                    yield measure(rig, case, rivals(case, device), rounds, checked_transfer, wire)
                except DisaggError as error:
                    failures[case.name] = str(error)
                    stderr.print(str(error), markup=False)


if __name__ == "__main__":
    run(main)
