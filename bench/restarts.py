"""`python -m bench.restarts`: two prefills and two decodes restart in turn, under traffic."""

import json
import random
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import requests
import typer

from bench.command import run
from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.cli.output import print_table, stderr
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.launch.commands import router_flags
from tests.e2e.harness import Cluster, Models
from tests.e2e.harness.servers import base_environment
from tests.e2e.harness.zygote import Zygotes

BUILT_IN = "mooncake_tcp"
# The built-in backend runs behind both kinds of router, so that it can be judged by its better one.
CASES = [(BACKEND_NAME, "ours", way) for way in ("drain", "SIGTERM", "SIGKILL")]
CASES += [(BUILT_IN, x, way) for x in ("ours", "default") for way in ("SIGTERM", "SIGKILL")]
REQUESTS_A_SECOND, NEW_TOKENS = 4, 32
# Decode sleeps this long in each step, as it would wait for a GPU. The cores then have time to
# start a server, which in a cluster would have cores of its own.
STEP_SECONDS = 0.025
HANG_SECONDS, EXIT_SECONDS, SETTLE_SECONDS = 30, 30, 6
KEY = "admin"
# With `drain`, no request may take more than this many medians. Otherwise none may take 10 s.
MOST_MEDIANS, MOST_SECONDS = 3, 10


class Outcome(NamedTuple):
    seconds: float
    fault: str | None


def main(
    rounds: Annotated[int, typer.Option(min=1, help="How often each server restarts.")] = 1,
    only: Annotated[str, typer.Option(help="Only the rows whose name has this word.")] = "",
) -> None:
    """Half of the requests are streamed, and every answer is compared with Transformers'.

    SIGKILL strikes only the prefills. Exits with 1 if our backend misses a target.
    """
    folder = Path(tempfile.mkdtemp(prefix="restarts-"))
    stderr.print(f"The servers log to {folder}")
    zygotes, rows, misses = Zygotes(base_environment(), folder / "zygote.log"), [], []
    try:
        model = Models(folder)("llama")
        for backend, router, way in (case for case in CASES if only in " ".join(case)):
            (logs := folder / f"{backend}-{router}-{way}").mkdir()
            with Cluster(zygotes, logs) as cluster:
                outcomes = Fleet(cluster, model, backend, router).serve_through(way, rounds)
            faults = [outcome.fault for outcome in outcomes if outcome.fault]
            times = [outcome.seconds for outcome in outcomes]
            median, slowest = statistics.median(times), max(times)
            counts = len(outcomes), len(faults) - faults.count("hung"), faults.count("hung")
            shown = f"{median:.2f} s", f"{slowest:.2f} s", f"{slowest / median:.1f}×"
            rows.append([backend, router, way, *counts, *shown])
            stderr.print(" ".join(map(str, [*rows[-1], *set(faults)])), markup=False)
            limit = MOST_MEDIANS * median if way == "drain" else MOST_SECONDS
            if backend == BACKEND_NAME and (faults or slowest > limit):
                misses.append(way)
    finally:
        zygotes.close()
    headings = [
        "Backend",
        "Router's flags",
        "Stopped by",
        "Requests",
        "Failed",
        "Hung",
        "Median",
        "Slowest",
        "Ratio",
    ]
    print_table("Restarts", headings, rows)
    if misses:
        raise DisaggError(f"A request failed or was too slow with {', '.join(misses)}.")


class Fleet:
    def __init__(self, cluster: Cluster, model: Any, backend: str, router: str) -> None:
        self._prompts = model.prompts(*range(40, 56))
        self._expected = [model.expected(prompt, NEW_TOKENS).tokens for prompt in self._prompts]
        options = {"backend": backend, "flags": ["--admin-api-key", KEY]}
        self._prefills = [cluster.start(model, "prefill", **options) for _ in range(2)]
        self._decodes = [cluster.start(model, "decode", **options) for _ in range(2)]
        cluster.wait(*self._prefills, *self._decodes)
        for decode in self._decodes:
            _pace(decode)
        settings = router_flags(backend) if router == "ours" else []
        # Its keep-alive frames would hide a hung stream from the client's timeout.
        quiet = ["--sse-keepalive-secs", 0]
        self._router = cluster.router(self._prefills, self._decodes, quiet, settings=settings)

    def serve_through(self, way: str, rounds: int) -> list[Outcome]:
        futures: list[Future[Outcome]] = []
        has_ended = threading.Event()

        def keep_sending() -> None:
            chance = random.Random(0)
            while not has_ended.wait(chance.expovariate(REQUESTS_A_SECOND)):
                index, is_streamed = chance.randrange(len(self._prompts)), chance.random() < 0.5
                futures.append(pool.submit(self._ask, index, is_streamed))

        with ThreadPoolExecutor(2 + REQUESTS_A_SECOND * HANG_SECONDS * 2) as pool:
            sender = pool.submit(keep_sending)
            try:
                for server in (
                    self._prefills + ([] if way == "SIGKILL" else self._decodes)
                ) * rounds:
                    time.sleep(SETTLE_SECONDS)
                    _restart(server, way)
                time.sleep(SETTLE_SECONDS)
            finally:
                has_ended.set()
                sender.result()
        return [future.result() for future in futures]

    def _ask(self, index: int, is_streamed: bool) -> Outcome:
        sampling = {"temperature": 0, "max_new_tokens": NEW_TOKENS, "ignore_eos": True}
        body = {"input_ids": self._prompts[index], "sampling_params": sampling}
        began, fault = time.monotonic(), None
        try:
            (response,) = self._router.send(
                "/generate", body | {"stream": is_streamed}, HANG_SECONDS
            )
            *_, last = (x for x in response.content.split(b"data: ") if x.startswith(b"{"))
            if json.loads(last).get("output_ids") != self._expected[index]:
                fault = f"{response.status_code} {last[:200]!r}"
        except (requests.RequestException, ValueError) as error:
            fault = type(error).__name__
        seconds = time.monotonic() - began
        return Outcome(seconds, "hung" if seconds >= HANG_SECONDS else fault)


def _restart(server: Any, way: str) -> None:
    stderr.print(f"{time.strftime('%T')} {way} {server.name}")
    if way == "drain":
        command = [sys.executable, "-m", "sgl_disagg_ext.cli", "drain", server.url]
        subprocess.run([*command, "--admin-api-key", KEY], check=True, stdout=subprocess.DEVNULL)
    server.stop(0 if way == "SIGKILL" else EXIT_SECONDS)
    server.restart()
    if server.role == "decode":
        _pace(server)


def _pace(decode: Any) -> None:
    body, headers = {"forward_sleep_time": STEP_SECONDS}, {"Authorization": f"Bearer {KEY}"}
    decode.post("/slow_down", body, headers=headers).raise_for_status()


if __name__ == "__main__":
    run(main)
