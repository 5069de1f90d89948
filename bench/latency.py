"""`python -m bench.latency`: one cached prompt through real CPU servers, on both backends."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from bench.command import run
from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table, stderr
from tests.e2e.harness import Cluster, Models, assert_same
from tests.e2e.harness.servers import base_environment
from tests.e2e.harness.zygote import Zygotes

PROMPT_TOKENS = 512
NEW_TOKENS = 2
MODEL = {"num_hidden_layers": 32, "num_attention_heads": 2, "head_dim": 128}
# The built-in backend's best settings for small descriptors over TCP.
BUILT_IN = {
    "MC_TCP_LANES_PER_PEER": 16,
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": 65535,
    "MC_TCP_MAX_PENDING_ADMISSIONS_PER_PEER": 65535,
    "MC_TCP_ADMISSION_TIMEOUT_MS": 600000,
}


def main(rounds: Annotated[int, typer.Option(min=1)] = 9, json: JsonFlag = False) -> None:
    """Request latency of a float32 Llama with 32 layers and 2 KV heads of 128, at P1→D2."""
    stderr.print("Starting four servers")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        zygotes = Zygotes(base_environment(), folder / "zygote.log")
        try:
            with Cluster(zygotes, folder) as cluster:
                seconds = _alternate(cluster, Models(folder), rounds)
        finally:
            zygotes.close()
    if json:
        print_json({"seconds": seconds})
        return
    ours = statistics.median(seconds["mooncake_ext"])
    print_table(
        f"A cached prompt of {PROMPT_TOKENS} tokens, and {NEW_TOKENS} new ones",
        ["Backend", "Median, s", "Range, s", "÷ ours"],
        (
            [
                *(backend, f"{statistics.median(times):.2f}"),
                *(f"{min(times):.2f}–{max(times):.2f}", f"{statistics.median(times) / ours:.1f}×"),
            ]
            for backend, times in seconds.items()
        ),
    )


def _alternate(cluster: Cluster, models: Models, rounds: int) -> dict[str, list[float]]:
    model = models("llama", initializer_range=0.05, **MODEL)
    flags = ["--max-total-tokens", 2048]
    pairs = {
        "mooncake_ext": cluster.pair(model, 1, 2, flags=flags),
        "built-in": cluster.pair(model, 1, 2, flags=flags, backend="mooncake_tcp", env=BUILT_IN),
    }
    prompt = model.prompt(PROMPT_TOKENS)
    expected, seconds = model.expected(prompt, NEW_TOKENS), {name: [] for name in pairs}
    for _ in range(rounds + 1):
        for name, pair in pairs.items():
            began = time.monotonic()
            answer = pair.generate(prompt, NEW_TOKENS)
            seconds[name].append(time.monotonic() - began)
            assert_same(answer, expected)
    # The first round fills prefill's cache.
    return {name: times[1:] for name, times in seconds.items()}


if __name__ == "__main__":
    run(main)
