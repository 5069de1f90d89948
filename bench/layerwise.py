"""`python -m bench.layerwise`: real CPU servers with layerwise sending on and off. Needs root."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from bench.command import run
from sgl_disagg_ext.cli.output import print_table, stderr, stdout
from tests.e2e.harness import Cluster, Models, Pair, assert_same
from tests.e2e.harness.servers import base_environment
from tests.e2e.harness.zygote import Zygotes
from tests.network import Network

MODEL = {"num_hidden_layers": 32, "num_attention_heads": 2, "head_dim": 128}
TOKEN_BYTES = 32 * 2 * 2 * 128 * 4
SHORT, LONG, BURST = 128, 1024, 4
_SETTINGS = {"off": 0, "on": 1}


def main(rounds: Annotated[int, typer.Option(min=2)] = 15) -> None:
    """Time to the first token of a float32 Llama with 32 layers, at P1→D1 on two hosts."""
    stderr.print("Starting three servers")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        zygotes, network = Zygotes(base_environment(), folder / "zygote.log"), Network("ipv4")
        try:
            with Cluster(zygotes, folder) as cluster:
                model = Models(folder)("llama", initializer_range=0.05, **MODEL)
                _compare(_start(cluster, network, model), network, model, rounds)
        finally:
            network.close()
            zygotes.close()


def _start(cluster: Cluster, network: Network, model: Any) -> dict[str, Pair]:
    # Without the cache, every round computes its prompt again.
    flags = ["--max-total-tokens", 8192, "--disable-radix-cache", "--page-size", 64]
    side = network.sides["prefill"]
    decode = cluster.start(model, "decode", flags=flags, **network.sides["decode"])
    pairs = {}
    for name, value in _SETTINGS.items():
        env = side["env"] | {"SGL_DISAGG_LAYERWISE": value, "SGL_DISAGG_SLOW_SECONDS": 60}
        prefill = cluster.start(model, "prefill", flags=flags, host=side["host"], env=env)
        pairs[name] = Pair(prefill, decode)
    cluster.wait(decode, *(pair.prefill for pair in pairs.values()))
    return pairs


def _compare(pairs: dict[str, Pair], network: Network, model: Any, rounds: int) -> None:
    cases = {
        f"{SHORT} tokens, unshaped": _alternate(pairs, model, SHORT, 1, 4 * rounds),
        f"{BURST} × {SHORT} tokens at once, unshaped": _alternate(
            pairs, model, SHORT, BURST, rounds
        ),
        f"{BURST} × {LONG} tokens at once, unshaped": _alternate(pairs, model, LONG, BURST, rounds),
        f"{LONG} tokens, unshaped": (unshaped := _alternate(pairs, model, LONG, 1, rounds)),
    }
    prefill = statistics.median(unshaped["off"])
    megabits = round(LONG * TOKEN_BYTES * 8 / prefill / 1e6)
    network.limit_rate("prefill", "decode", megabits)
    shaped = cases[f"{LONG} tokens, {megabits} Mbit/s"] = _alternate(pairs, model, LONG, 1, rounds)
    print_table(
        "Time to the first token, in ms. Each ratio is the median of the rounds' own",
        ["Case", "Off", "On", "On ÷ off", "Its quartiles"],
        ([name, *_figures(times)] for name, times in cases.items()),
    )
    off, on = (statistics.median(shaped[name]) for name in _SETTINGS)
    stdout.print(
        f"Shaping adds {(off - prefill) * 1000:.0f} ms with it off and "
        f"{(on - prefill) * 1000:.0f} ms with it on: {(off - on) / (off - prefill):.0%} is hidden."
    )


def _alternate(
    pairs: dict[str, Pair], model: Any, tokens: int, at_once: int, rounds: int
) -> dict[str, list[float]]:
    """The time until the last of `at_once` requests has its token. The first round warms up."""
    stderr.print(f"{at_once} × {tokens} tokens")
    prompt, seconds = model.prompt(tokens), {name: [] for name in pairs}
    for pair in pairs.values():
        # Only the second token depends on the KV that was moved.
        assert_same(pair.generate(prompt, 2), model.expected(prompt, 2))
    for number in range(rounds):
        for name in list(pairs)[:: 1 if number % 2 else -1]:
            began = time.monotonic()
            answers = pairs[name].generate_many([prompt] * at_once, 1)
            seconds[name].append(time.monotonic() - began)
            for answer in answers:
                assert_same(answer, model.expected(prompt, 1))
    return seconds


def _figures(times: dict[str, list[float]]) -> list[str]:
    ratios = [on / off for on, off in zip(times["on"], times["off"], strict=True)]
    low, median, high = statistics.quantiles(ratios)
    medians = [f"{statistics.median(times[name]) * 1000:.0f}" for name in _SETTINGS]
    return [*medians, f"{median:.3f}", f"{low:.2f}–{high:.2f}"]


if __name__ == "__main__":
    run(main)
