"""`python -m bench.chaos`: real CPU servers under load, while faults strike them. Needs root."""

import random
import secrets
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from bench.command import run
from bench.soak import SPARE_THREAD_SECONDS
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.plugin.reuse.rules import DECODE_CACHE_FLAG
from tests.e2e.harness import Cluster, Models, Pair, assert_same
from tests.e2e.harness.chats import AT_EVERY_END, MESSAGE, REUSE, outcomes
from tests.e2e.harness.plugins import PullDelay
from tests.e2e.harness.servers import base_environment
from tests.e2e.harness.zygote import Zygotes
from tests.network import Network

CLIENTS = 6
NEW_TOKENS = 4
TURNS, PULL_SECONDS = 4, 3
LONGEST_FAULT_SECONDS = 14
# A request that takes longer has hung. Every timeout of the servers lies beyond it.
HANG_SECONDS = 60
TIMEOUT_SECONDS = 90
WARM_UP_REQUESTS = 12
# Mooncake opens this many connections for a link, but only as writes come to overlap. So that many
# are not counted as sockets.
LANES, MOONCAKE_PORTS = 4, range(15000, 17001)
ESTABLISHED = "01"
FAULTS = ("restart", "freeze", "partition", "abort")
# Both hosts are on one machine, where UCX would otherwise copy past the partitions.
WIRES = {"mooncake": {}, "nixl": {"SGL_DISAGG_TRANSPORT": "nixl", "UCX_TLS": "tcp"}}


def main(
    minutes: Annotated[float, typer.Option(min=0.1)] = 20,
    seed: Annotated[int, typer.Option()] = 0,
    wire: Literal["mooncake", "nixl"] = "mooncake",
    chats: Annotated[bool, typer.Option("--chats", help="Send chats, and pull their KV.")] = False,
) -> None:
    """Two prefills and two decodes of a hybrid model, with a router between their two hosts.

    Exits with 1 after a wrong answer or a hang, or if anything is not back at its baseline.
    """
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    stderr.print(f"The servers log to {folder}")
    zygotes, network = Zygotes(base_environment(), folder / "zygote.log"), Network("ipv4")
    try:
        with Cluster(zygotes, folder) as cluster:
            delay = PullDelay(folder / "decodes") if chats else None
            chaos = Chaos(cluster, network, Models(folder)("qwen3_5"), seed, WIRES[wire], delay)
            problems = chaos.run(minutes * 60)
    finally:
        network.close()
        zygotes.close()
    if problems:
        raise DisaggError("\n".join(problems[:20]))


class Chaos:
    """The first server of each side is never restarted, so that a leak there adds up.

    With a `delay`, the clients send chats, and each fault waits for a pull that is under way.
    """

    def __init__(
        self,
        cluster: Cluster,
        network: Network,
        model: Any,
        seed: int,
        wire: dict[str, str],
        delay: PullDelay | None = None,
    ) -> None:
        self._network, self._rng, self._model = network, random.Random(seed), model
        self._delay, self._prompts = delay, model.prompts(5, 20, 40, 70, 150)
        self._chats = [self._chat(x, TURNS if delay else 1) for x in self._prompts]
        self._counts: Counter[str] = Counter()
        self._problems: list[str] = []
        self._stopped = threading.Event()

        def start(role: str, tp: int, path: str) -> Any:
            side = network.sides[role]
            env = (
                side["env"]
                | wire
                | {
                    "SGL_DISAGG_PATH": path,
                    # With steps this small, only the shortest prompts go in one piece.
                    "SGL_DISAGG_LAYERWISE": 1,
                    "SGL_DISAGG_LAYER_STEP_KB": 4,
                    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": TIMEOUT_SECONDS,
                    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": TIMEOUT_SECONDS,
                }
            )
            options: dict[str, Any] = {"env": env}
            if delay is not None:
                options = {"env": env | REUSE | {"SGL_DISAGG_PULL_SECONDS": PULL_SECONDS}}
                options["flags"] = [*AT_EVERY_END, *([DECODE_CACHE_FLAG] * (role == "decode"))]
                options["cwd"] = delay.folder if role == "decode" else None
            return cluster.start(model, role, tp=tp, host=side["host"], **options)

        self._prefills = [start("prefill", 1, "direct"), start("prefill", 2, "direct")]
        self._decodes = [start("decode", 1, "direct"), start("decode", 2, "packed")]
        cluster.wait(*self._prefills, *self._decodes)
        self._pairs = [Pair(*sides) for sides in product(self._prefills, self._decodes)]

    def run(self, seconds: float) -> list[str]:
        self._warm_up()
        baseline, end = self._resources(), time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            clients = [pool.submit(self._keep_asking, n) for n in range(CLIENTS)]
            try:
                while time.monotonic() < end:
                    time.sleep(self._rng.uniform(2, 10))
                    self._strike(self._rng.choice(FAULTS))
            finally:
                self._stopped.set()
            for client in clients:
                client.result()
        self._require_baseline(baseline)
        if self._delay is not None:
            # The other prefill has lost its counts at each restart.
            for outcome, count in outcomes(self._prefills[0]).items():
                self._counts[f"pulls of {self._prefills[0].name}: {outcome}"] = int(count)
        print_table("What happened", ["Event", "Count"], sorted(self._counts.items()))
        return self._problems

    def _chat(self, prompt: list[int], turns: int) -> list[list[int]]:
        """The prompt of each turn, which carries the right answer to the turn before."""
        answer = self._model.expected(prompt, NEW_TOKENS).tokens
        later = [*prompt, *answer, *self._model.prompt(MESSAGE, len(prompt))]
        return [prompt, *(self._chat(later, turns - 1) if turns > 1 else ())]

    def _warm_up(self) -> None:
        """The baseline must hold what a server makes once, when it first needs it."""
        # A scheduler starts its door's thread when it first turns a request down.
        for pair in self._pairs:
            pair.generate(self._prompts[0], NEW_TOKENS, logprob_start_len=1000)
        # Threads are added as writes come to overlap.
        with ThreadPoolExecutor(CLIENTS) as pool:
            pairs = [pair for pair in self._pairs for _ in range(WARM_UP_REQUESTS)]
            list(pool.map(lambda pair: self._talk(pair, self._chats[-1]), pairs))
        time.sleep(SPARE_THREAD_SECONDS)
        self._ask_every_pair()

    def _strike(self, fault: str) -> None:
        side = self._rng.choice((self._prefills, self._decodes))
        victim, lasting = self._rng.choice(side), self._rng.uniform(1, LONGEST_FAULT_SECONDS)
        victim = side[1] if fault == "restart" else victim
        if self._delay is not None:
            self._counts["fault: in mid-pull"] += self._await_pull(self._delay, victim)
        stderr.print(f"{time.strftime('%T')} {fault} {victim.name} {lasting:.0f} s")
        self._counts[f"fault: {fault}"] += 1
        if fault == "restart":
            victim.restart()
        elif fault == "abort":
            victim.post("/abort_request", {"abort_all": True})
        elif fault == "freeze":
            victim.freeze()
            time.sleep(lasting)
            victim.resume()
        else:
            self._network.forward(False)
            time.sleep(lasting)
            self._network.forward(True)

    def _await_pull(self, delay: PullDelay, victim: Any) -> bool:
        """The decodes hold their writes back from now until just after the fault has struck."""
        delay.set("inf")
        deadline, is_pulling = time.monotonic() + 2 * PULL_SECONDS, False
        while not is_pulling and time.monotonic() < deadline:
            time.sleep(0.1)
            is_pulling = victim.metrics().total("sgl_disagg_pull_slots_in_use") > 0
        threading.Timer(self._rng.uniform(0.05, 0.5), delay.set, [0]).start()
        return is_pulling

    def _keep_asking(self, client: int) -> None:
        rng = random.Random(client)
        while not self._stopped.is_set():
            self._talk(rng.choice(self._pairs), rng.choice(self._chats), rng)

    def _talk(self, pair: Pair, chat: list[list[int]], rng: random.Random | None = None) -> bool:
        """A chat stays on its decode. With `rng`, its turns go to any prefill."""
        # Under a new salt, no cache has the chat yet.
        fields = {"cache_salt": secrets.token_hex(8)} if len(chat) > 1 else {}
        for prompt in chat:
            if not self._ask(pair, prompt, fields):
                return False
            pair = Pair(rng.choice(self._prefills), pair.decode) if rng and fields else pair
        return True

    def _ask(self, pair: Pair, prompt: list[int], fields: dict[str, str]) -> bool:
        answer = pair.generate(prompt, NEW_TOKENS, timeout=HANG_SECONDS, **fields)
        where = f"{time.strftime('%T')} {pair.prefill.name} → {pair.decode.name}"
        if any("ReadTimeout" in (half.error or "") for half in (answer, answer.prefill)):
            self._problems.append(f"{where} hung: {answer.error}; {answer.prefill.error}")
        if answer.error:
            self._counts["answer: an error"] += 1
            return False
        self._counts["answer: tokens"] += 1
        try:
            assert_same(answer, self._model.expected(prompt, NEW_TOKENS))
        except AssertionError as error:
            self._problems.append(f"{where} answered wrongly: {error}")
        return True

    def _ask_every_pair(self) -> bool:
        answered = [self._talk(pair, self._chats[-1]) for pair in self._pairs]
        return all(answered)

    def _resources(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for server in self._prefills + self._decodes:
            metrics, ranks = server.metrics(), server.schedulers()
            gauges = ("rooms", "slots_in_use", "tokens_withheld")
            gauges += ("pull_slots_in_use", "pull_tokens_held") if self._delay else ()
            own = {name: metrics.total(f"sgl_disagg_{name}") for name in gauges}
            # SGLang flushes only when no request holds a page or a Mamba slot.
            own["busy pools"] = int(not server.post("/flush_cache").ok)
            links = metrics.total("sgl_disagg_peers") + metrics.total("sgl_disagg_pull_peers")
            lanes = min(sum(_data_connections_of(rank.pid) for rank in ranks), LANES * links)
            own["sockets"] = sum(len(_sockets_of(rank.pid)) for rank in ranks) - lanes
            own["threads"] = sum(rank.num_threads() for rank in ranks)
            found |= {f"{server.name} {name}": value for name, value in own.items()}
        return found

    def _require_baseline(self, baseline: dict[str, float]) -> None:
        """Prefill keeps its connections to a departed decode until its bootstrap timeout."""
        deadline = time.monotonic() + TIMEOUT_SECONDS + 30
        while True:
            serving = self._ask_every_pair()
            time.sleep(3)
            now = self._resources()
            above = [f"{k}: {baseline[k]:g} became {now[k]:g}" for k in now if now[k] > baseline[k]]
            if (serving and not above) or time.monotonic() > deadline:
                break
        self._problems += above if serving else [*above, "a pair no longer serves"]
        rows = ([name, f"{baseline[name]:g}", f"{now[name]:g}"] for name in now)
        print_table("Resources", ["", "Before", "After"], rows)


def _data_connections_of(pid: int) -> int:
    """This reads the tables of the process itself, because psutil sees only our own namespace."""
    own, count = {str(inode) for inode in _sockets_of(pid)}, 0
    tables = (Path(f"/proc/{pid}/net/{name}").read_text() for name in ("tcp", "tcp6"))
    for row in (row for table in tables for row in table.splitlines()[1:]):
        _, local, remote, state, *_, inode = row.split()[:10]
        ports = (int(end.partition(":")[2], 16) for end in (local, remote))
        if inode in own and state == ESTABLISHED:
            count += any(port in MOONCAKE_PORTS for port in ports)
    return count


def _sockets_of(pid: int) -> list[int]:
    return [entry.stat().st_ino for entry in Path(f"/proc/{pid}/fd").iterdir() if entry.is_socket()]


if __name__ == "__main__":
    run(main)
