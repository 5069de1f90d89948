"""How much of a transfer a modelled forward pass hides, with SGL_DISAGG_LAYERWISE on."""

import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence

from bench.fast_wire.profiles import PROFILE_VARIABLE, PROFILES
from bench.rig.driver import Contender, Outcome, Rig, Servers, call
from bench.rig.shapes import Request
from bench.transfer.cells import Series
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError

LEAST_HIDDEN = 0.8
# A pass as long as the transfer is the hardest case. A real one is far longer on such a wire.
PASS_OVER_TRANSFER = (1, 10)
_OFF, _ON = Contender("off"), Contender("on", env={"SGL_DISAGG_LAYERWISE": "1"})

Transfer = Callable[[Servers, str, bool], Outcome]


def report_overlap(
    profile: str, cases: Sequence[Series], rounds: int, settings: dict[str, str], transfer: Transfer
) -> None:
    """Raises DisaggError if a case hides too little."""
    env = settings | PROFILES[profile].env | {PROFILE_VARIABLE: profile}
    with tempfile.NamedTemporaryFile(prefix="bench-ranks-", suffix=".log", delete=False) as log:
        stderr.print(f"Importing SGLang. The ranks log to {log.name}")
        with Rig(log, rank_class="bench.fast_wire.forward_pass:PassRank") as rig:
            found = [row for case in cases for row in _measure(rig, case, rounds, env, transfer)]
    print_table(
        f"Model of {PROFILES[profile].title}: ms from the end of the pass to decode's success",
        ["Case", "Decode", "Off", *(f"On, pass {n}× as long" for n in PASS_OVER_TRANSFER)],
        (
            [
                name,
                state,
                f"{off * 1000:.1f}",
                *(f"{x * 1000:.1f}: {1 - x / off:.0%} hidden" for x in on),
            ]
            for name, state, off, on in found
        ),
    )
    if missed := sum(x > off * (1 - LEAST_HIDDEN) for _, _, off, on in found for x in on):
        raise DisaggError(f"{missed} of these hide less than {LEAST_HIDDEN:.0%}.")


def _measure(
    rig: Rig, case: Series, rounds: int, env: dict[str, str], transfer: Transfer
) -> Iterator[tuple[str, str, float, list[float]]]:
    stderr.print(case.name)
    tokens, sizes = max(case.tokens), ((case.prefill_tp, case.decode_tp), (case.page_size,) * 2)
    with Servers(rig, case.shape, *sizes, tokens, env) as servers:

        def timed(contender: Contender, pass_seconds: float, busy: bool) -> float:
            call(servers.ranks, "set_pass", seconds=pass_seconds)
            return transfer(servers, contender.name, busy).seconds

        for contender in (_OFF, _ON):
            servers.start(contender)
        servers.assign(Request(tokens=tokens, shuffled=case.shuffled))
        for busy in (False, True):
            usual = statistics.median(timed(_OFF, 0, busy) for _ in range(3))
            turns = [(_OFF, 0.0), *((_ON, usual * factor) for factor in PASS_OVER_TRANSFER)]
            times = [[timed(*turn, busy) for turn in turns] for _ in range(rounds)]
            off, *on = map(statistics.median, zip(*times, strict=True))
            yield f"{case.name}, {tokens}", "busy" if busy else "idle", off, on
