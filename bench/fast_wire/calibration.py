"""Holds the model against an H200: release 0.1.0 must take about as long on both."""

from collections.abc import Sequence

from bench.floors.cases import CASES
from bench.floors.measure import BUILT_IN, ONE_WRITE, Result
from bench.floors.verdicts import Verdict
from bench.transfer.cells import OURS
from sgl_disagg_ext.cli.output import print_table

CASE = CASES[0]
TOLERANCE = 2

# Milliseconds on one H200 over CUDA IPC, by tokens and by the state of decode's main thread.
H200 = {
    (128, "idle"): {OURS.name: 9.8, BUILT_IN: 4.4, ONE_WRITE: 0.6},
    (2048, "idle"): {OURS.name: 40, BUILT_IN: 23, ONE_WRITE: 0.6},
    (16384, "idle"): {OURS.name: 346, BUILT_IN: 169, ONE_WRITE: 1.5},
    (16384, "busy"): {OURS.name: 1809, BUILT_IN: 156},
}


def compare_with_h200(results: Sequence[Result]) -> list[Verdict]:
    """Prints both times. A verdict's ratio is the shorter time over the longer."""
    samples = {result.tokens: result.samples for result in results}
    rows, verdicts = [], []
    for (tokens, condition), measured in H200.items():
        for name, real in measured.items():
            model = samples[tokens][name].median(condition) * 1e3
            closeness = min(model / real, real / model)
            verdicts.append(
                Verdict(f"{name}, {condition}", CASE.name, tokens, closeness, 1 / TOLERANCE)
            )
            outcome = "met" if verdicts[-1].met else "MISSED"
            rows.append(
                [name, tokens, condition, real, f"{model:.1f}", f"{model / real:.2f}", outcome]
            )
    print_table(
        f"Release 0.1.0 on the model and on an H200, in ms: within {TOLERANCE}× of each other",
        ["Contender", "Tokens", "Decode", "H200", "Model", "Model ÷ H200", ""],
        rows,
    )
    return verdicts
