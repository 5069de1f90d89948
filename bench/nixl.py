"""`python -m bench.nixl`, which `make bench` runs: our NIXL wire against SGLang's NIXL backend."""

import statistics
import tempfile
from collections.abc import Iterator
from typing import Annotated, Literal

import typer

from bench.command import run
from bench.rig.driver import Contender, Rig, Servers, call
from bench.rig.shapes import DENSE, HYBRID, MLA, Request
from bench.transfer.cells import Series, matching
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError

OURS = Contender("ours", env={"SGL_DISAGG_TRANSPORT": "nixl"})
# The faster of the two is the rival in each case.
BUILT_IN = (
    Contender("default", "nixl"),
    Contender(
        "no pool", "nixl", {"SGLANG_DISAGGREGATION_NIXL_BACKEND_PARAMS": '{"num_threads":"0"}'}
    ),
)
EQUAL_FLOOR, SLICED_FLOOR = 1, 3
CASES = (
    Series(DENSE, 1, 1, 64, False, (128, 2048)),
    Series(DENSE, 1, 1, 64, True, (128, 2048)),
    Series(MLA, 1, 1, 64, True, (128, 2048)),
    Series(DENSE, 1, 1, 1, True, (1024,)),
    Series(DENSE, 1, 4, 1, True, (512,)),
    Series(DENSE, 4, 1, 64, True, (512,)),
    Series(HYBRID, 4, 1, 64, True, (2048,)),
)
UCX_TRANSPORTS = {"cpu": "tcp", "cuda": "tcp,cuda_copy,cuda_ipc"}
IDLE_SECONDS, MOST_IDLE_SHARE = 2, 0.03


def main(
    only: Annotated[str, typer.Option(help="Only cases with all these words in their name.")] = "",
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    device: Literal["cpu", "cuda"] = "cpu",
) -> None:
    """The backends take turns on the same processes and pools, and every byte is checked.

    Exits with 1 if a floor is missed.
    """
    env = {"UCX_TLS": UCX_TRANSPORTS[device], "UCX_NET_DEVICES": "lo"}
    with tempfile.NamedTemporaryFile(prefix="bench-ranks-", suffix=".log", delete=False) as log:
        stderr.print(f"Importing SGLang. The ranks log to {log.name}")
        with Rig(log, device=device, env=env) as rig:
            rows = [row for x in matching(CASES, only) for row in _measure(rig, x, rounds)]
    headings = ["Case", "Tokens", "Built-in", "Ours", "Ratio", "Floor", "Idle: ours", "All", "Met"]
    print_table("NIXL", headings, rows)
    if missed := [f"{row[0]} at {row[1]} tokens" for row in rows if row[-1] == "no"]:
        raise DisaggError(f"A floor is missed for {', '.join(missed)}.")


def _measure(rig: Rig, series: Series, rounds: int) -> Iterator[list[object]]:
    tp_sizes, page_sizes = (series.prefill_tp, series.decode_tp), (series.page_size,) * 2
    with Servers(rig, series.shape, tp_sizes, page_sizes, max(series.tokens)) as servers:
        servers.start(OURS)
        servers.assign(Request(tokens=series.tokens[0]))
        _time(servers, OURS)
        idle = [max(call(servers.ranks, "idle_share", seconds=IDLE_SECONDS))]
        for rival in BUILT_IN:
            servers.start(rival)
        # If the rivals spun, they would slow themselves on a small machine, and this would show it.
        idle.append(max(call(servers.ranks, "idle_share", seconds=IDLE_SECONDS)))
        for tokens in series.tokens:
            servers.assign(Request(tokens=tokens, shuffled=series.shuffled))
            times = [[_time(servers, x) for x in (OURS, *BUILT_IN)] for _ in range(rounds + 1)]
            ours, *rivals = map(statistics.median, zip(*times[1:], strict=True))
            ratio, floor = min(rivals) / ours, SLICED_FLOOR if series.built_in_cap else EQUAL_FLOOR
            shown = f"{min(rivals) * 1e3:.1f} ms", f"{ours * 1e3:.1f} ms", f"{ratio:.2f}×"
            met = "yes" if ratio >= floor and idle[0] < MOST_IDLE_SHARE else "no"
            row = [series.name, tokens, *shown, f"{floor}×", *(f"{x:.1%}" for x in idle), met]
            stderr.print(*row)
            yield row


def _time(servers: Servers, contender: Contender) -> float:
    seconds = servers.transfer(contender.name).seconds
    if wrong := servers.wrong_buffers():
        raise DisaggError(f"{contender.name} left wrong bytes in {', '.join(wrong[:3])}.")
    return seconds


if __name__ == "__main__":
    run(main)
