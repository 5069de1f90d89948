"""`python -m bench.fast_wire`."""

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import typer

from bench.command import check_writable, run
from bench.fast_wire.overlap import report_overlap
from bench.fast_wire.profiles import GPU_BYTES, PROFILE_VARIABLE, PROFILES
from bench.floors.cases import CASES
from bench.floors.measure import BUILT_IN, Result, measure
from bench.floors.report import print_times, print_verdicts, require_floors
from bench.floors.verdicts import judge, judge_staging
from bench.rig.driver import PER_LAYER, Contender, Outcome, Rig, Servers, call
from bench.transfer.cells import DEPLOYED, MAPPED, Series, matching
from sgl_disagg_ext.cli.output import stderr, stdout
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.settings import MIB, Settings

FORMAT_VERSION = 1
_NOTICE = "This is a MODEL of a wire and of CUDA. No GPU or network took part, and no bytes moved."


def main(
    profile: Annotated[
        Literal["nvlink", "400g"] | None, typer.Option(help="Only this wire.")
    ] = None,
    only: Annotated[str, typer.Option(help="Only cases with all these words in their name.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 15,
    json: Annotated[Path | None, typer.Option(help="Write every timing here.")] = None,
    layerwise: Annotated[
        bool, typer.Option("--layerwise", help="Time SGL_DISAGG_LAYERWISE; on 400g by default.")
    ] = False,
) -> None:
    """Time both backends' own threads over a model of NVLink and of 400G RDMA. Needs no GPU.

    Exits with 1 if a floor is missed.
    """
    check_writable(json)
    cases = matching(CASES, only)
    names = [profile] if profile else list(PROFILES)
    staging_mb = Settings.from_env(gpu_bytes=GPU_BYTES).staging_mb
    staging = {"SGL_DISAGG_STAGING_MB": str(staging_mb)}
    if layerwise:
        stdout.print(_NOTICE)
        cases = [case for case in cases if only or case not in DEPLOYED]
        report_overlap(profile or "400g", cases, rounds, staging, _checked_transfer)
        return
    results = _measure_all(names, cases, rounds, staging)
    stdout.print(_NOTICE)
    verdicts = []
    for name in names:
        wire = PROFILES[name]
        found = judge(results[name], wire.bytes_per_second if name == "400g" else None)
        found.append(judge_staging(staging_mb * MIB))
        print_times(f"Model of {wire.title}", results[name])
        print_verdicts(f"Model of {wire.title}", found)
        verdicts += found
    if json:
        saved = {"format": FORMAT_VERSION, "setting": "model", "results": results}
        json.write_bytes(msgspec.json.encode(saved))
    require_floors(verdicts)


def _measure_all(
    names: Sequence[str],
    cases: Sequence[Series],
    rounds: int,
    settings: dict[str, str],
) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {name: [] for name in names}
    with tempfile.NamedTemporaryFile(prefix="bench-ranks-", suffix=".log", delete=False) as log:
        stderr.print(f"Importing SGLang. The ranks log to {log.name}")
        with Rig(log, rank_class="bench.fast_wire.rank:ModelRank") as rig:
            for name in names:
                env = settings | PROFILES[name].env | {PROFILE_VARIABLE: name}
                for case in cases:
                    stderr.print(f"{PROFILES[name].title}: {case.name}")
                    rivals = _rivals(case, on_nvlink=name == "nvlink")
                    results[name] += measure(rig, case, rivals, rounds, _checked_transfer, env)
    return results


def _rivals(case: Series, on_nvlink: bool) -> dict[str, list[Contender]]:
    rivals = {MAPPED.name: [MAPPED]} if on_nvlink else {}
    # Where it slices heads, the floors compare us with its equal-TP time instead.
    if case.prefill_tp == case.decode_tp:
        rivals[BUILT_IN] = [
            Contender(f"{BUILT_IN}, one batch", "mooncake"),
            Contender(f"{BUILT_IN}, per layer", "mooncake", PER_LAYER),
        ]
    return rivals


def _checked_transfer(servers: Servers, name: str, busy: bool) -> Outcome:
    """The model has no bytes to compare, so check that enough of them were put on the wire."""

    def bytes_sent() -> int:
        return sum(counts["bytes"] for counts in call(servers.prefill, "counts"))

    before = bytes_sent()
    outcome = servers.transfer(name, busy)
    if (sent := bytes_sent() - before) < servers.needed:
        raise DisaggError(f"{name} sent {sent} of the {servers.needed} bytes that decode needs.")
    return outcome


if __name__ == "__main__":
    run(main)
