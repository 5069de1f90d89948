"""`python -m bench.reuse`: chats on real CPU servers, with SGL_DISAGG_REUSE on and off."""

import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal

import typer

from bench.command import run
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from sgl_disagg_ext.tools.launch.commands import CHAT_ROUTER_FLAGS
from sgl_disagg_ext.tools.launch.download import local_model
from sgl_disagg_ext.tools.launch.service import loopback_session
from tests.e2e.harness import Cluster, Models
from tests.e2e.harness.chats import REUSE, flush, sources
from tests.e2e.harness.models import TOKENIZER as SMOLLM2
from tests.e2e.harness.servers import base_environment
from tests.e2e.harness.zygote import Zygotes

TURNS, FIRST, MESSAGE, ANSWER = 6, 128, 32, 256
LLAMA = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4}
LLAMA |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 64}
# The least that off ÷ on may be.
FLOORS = {"later, warm": 2.0, "later, cold": 5.0, "first or unrelated": 1 / 1.03}
DECODES = {"llama": 1, "llama-two-decodes": 2, "smollm2-chat-api": 2}
Case = Literal["llama", "llama-two-decodes", "smollm2-chat-api", "all"]

_TOPICS = ("lighthouse keeper", "desert caravan", "clockmaker", "river pilot", "beekeeper")
_QUESTIONS = (
    "Go on, and tell what happened on the next morning.",
    "Now describe the storm that came after that.",
    "Who arrived then, and what did they want?",
    "Tell me about the long journey home.",
    "How did it all end, many years later?",
)


@dataclass(eq=False)
class Fleet:
    """One prefill and its decodes behind a router. Both fleets have decode's radix cache on."""

    prefill: Any
    router: Any
    # For each kind of turn: the seconds to the first token, and the tokens that prefill computed.
    seconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    computed: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def post(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> Any:
        with loopback_session() as session:
            response = session.post(self.router.url + path, json=body, headers=headers, timeout=900)
        if not response.ok:
            raise DisaggError(f"A request failed: {response.text}")
        return response.json()


class TokenChat:
    """Token ids on /generate, with a routing key."""

    def __init__(self, fleet: Fleet, model: Any, number: int) -> None:
        self.fleet, self._model, self._number = fleet, model, number
        self._prompt = model.prompt(FIRST, number)

    def ask(self, tokens: int) -> Any:
        sampling = {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}
        body = {"input_ids": self._prompt, "sampling_params": sampling}
        key = {"X-SMG-Routing-Key": str(self._number)}
        return self.fleet.post("/generate", body, key)["output_ids"]

    def go_on(self, turn: int) -> None:
        self._prompt += self.ask(ANSWER) + self._model.prompt(MESSAGE, (self._number, turn))


class TextChat:
    """Messages on the chat API, with no routing key."""

    def __init__(self, fleet: Fleet, model: Any, number: int) -> None:
        self.fleet, topic = fleet, _TOPICS[number % len(_TOPICS)]
        request = f"{number * 7919}: Write a very long and detailed story about a {topic}."
        self._messages = [{"role": "user", "content": request}]

    def ask(self, tokens: int) -> Any:
        body = {"model": SMOLLM2, "messages": self._messages, "temperature": 0}
        body |= {"max_tokens": tokens, "min_tokens": tokens}
        return self.fleet.post("/v1/chat/completions", body, {})["choices"][0]["message"]["content"]

    def go_on(self, turn: int) -> None:
        self._messages.append({"role": "assistant", "content": self.ask(ANSWER)})
        self._messages.append({"role": "user", "content": _QUESTIONS[turn]})


def main(
    case: Case = "all",
    chats: Annotated[int, typer.Option(min=1, max=4, help="Warm ones, and as many cold.")] = 3,
    unrelated: Annotated[int, typer.Option(min=2)] = 150,
) -> None:
    """Time to the first token in chats of six turns, whose answers have 256 tokens.

    Each turn is first timed alone, with one new token, on the two fleets in turn. Then all the
    chats get their real answers. A cold turn follows a flush of prefill's cache. Exits with 1 if a
    ratio misses its floor.
    """
    rows, missed = [], []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        zygotes = Zygotes(base_environment(), folder / "zygote.log")
        try:
            for each in DECODES if case == "all" else [case]:
                stderr.print(f"Starting the servers of {each}")
                with Cluster(zygotes, folder) as cluster:
                    off, on = _measure(cluster, folder, each, chats, unrelated)
                for kind, floor in FLOORS.items():
                    figures, ratio = _figures(off, on, kind)
                    rows.append([each, kind, *figures])
                    missed += [f"{each}, {kind}: {ratio:.2f} < {floor:.2f}"] * (ratio < floor)
        finally:
            zygotes.close()
    columns = ["Case", "Turns", "Off", "On", "Off ÷ on", "Its quartiles", "Computed off", "and on"]
    print_table("Medians: ms to the first token, and prefill's own count of tokens", columns, rows)
    if missed:
        raise DisaggError(f"Below the floor: {'; '.join(missed)}")


def _measure(cluster: Cluster, folder: Path, case: str, count: int, unrelated: int) -> list[Fleet]:
    if case.startswith("llama"):
        kind, model = TokenChat, Models(folder)("llama", initializer_range=0.05, **LLAMA)
    else:
        flags = ["--dtype", "float32", "--served-model-name", SMOLLM2]
        kind, model = TextChat, SimpleNamespace(path=local_model(SMOLLM2, None), flags=flags)
    fleets = [_start(cluster, model, DECODES[case], env) for env in ({}, REUSE)]
    # The first few make the links, and are not counted.
    for number in range(100, 110 + unrelated):
        label = "first or unrelated" if number >= 110 else ""
        _time([kind(fleet, model, number) for fleet in fleets], label, number)
    twins = [[kind(fleet, model, number) for fleet in fleets] for number in range(2 * count)]
    for turn in range(TURNS):
        stderr.print(f"Turn {turn + 1}")
        for number, pair in enumerate(twins):
            later = "later, warm" if number < count else "later, cold"
            _time(pair, later if turn else "first or unrelated", turn + number)
        if turn < TURNS - 1:
            with ThreadPoolExecutor(4 * count) as pool:
                everyone = [chat for pair in twins for chat in pair]
                list(pool.map(kind.go_on, everyone, [turn] * len(everyone)))
    return fleets


def _start(cluster: Cluster, model: Any, decodes: int, env: dict[str, str]) -> Fleet:
    prefill = cluster.start(model, "prefill", env=env)
    flags = [DECODE_CACHE_FLAG]
    others = [cluster.start(model, "decode", env=env, flags=flags) for _ in range(decodes)]
    cluster.wait(prefill, *others)
    return Fleet(prefill, cluster.router([prefill], others, flags=CHAT_ROUTER_FLAGS))


def _time(twins: list[Any], kind: str, number: int) -> None:
    for chat in twins[:: 1 if number % 2 else -1]:
        fleet = chat.fleet
        if kind == "later, cold":
            flush(fleet.prefill)
        before, began = sources(fleet.prefill)["computed"], time.monotonic()
        chat.ask(1)
        fleet.seconds[kind].append(time.monotonic() - began)
        fleet.computed[kind].append(sources(fleet.prefill)["computed"] - before)


def _figures(off: Fleet, on: Fleet, kind: str) -> tuple[list[str], float]:
    medians = [statistics.median(fleet.seconds[kind]) for fleet in (off, on)]
    ratios = [a / b for a, b in zip(off.seconds[kind], on.seconds[kind], strict=True)]
    (low, _, high), ratio = statistics.quantiles(ratios), medians[0] / medians[1]
    times = [f"{1000 * each:.0f}" for each in medians]
    tokens = [f"{statistics.median(fleet.computed[kind]):.0f}" for fleet in (off, on)]
    return [*times, f"{ratio:.3f}", f"{low:.2f}–{high:.2f}", *tokens], ratio


if __name__ == "__main__":
    run(main)
