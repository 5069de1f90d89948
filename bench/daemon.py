"""`python -m bench.daemon`: look-ups on our daemon while a fleet renews its leases.

SGLang's built-in bootstrap server, holding as many ranks, is asked in alternate rounds.
"""

import asyncio
import contextlib
import gc
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Annotated, Any
from urllib.parse import urlsplit

import aiohttp
import msgspec
import typer

from bench.command import run
from sgl_disagg_ext.bootstrap.schema import KEY_HEADER, LEASE_SECONDS, RENEW_SECONDS, Renewal
from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table, stderr
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.layout.geometry import KV, Layout, Part, Position, Section, Stream
from sgl_disagg_ext.proofs import new_instance_id
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.topology import RankRecord, Registration, Serving
from sgl_disagg_ext.tools.launch.commands import loopback_url
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port

TP_SIZE = 8
CLIENTS = 16
ROUND_SECONDS = 2

_PARTS = tuple(Part(name, (*range(80),), "bfloat16", (Section(8, 256),)) for name in "kv")
_KEY = "bench"
_LAYOUT = Layout({"architecture": "LlamaForCausalLM"}, TP_SIZE, 64, (Stream(KV, 1, _PARTS),))
_BUILT_IN = """
import sys, sglang.launch_server
from sglang.srt.disaggregation.common.conn import CommonKVBootstrapServer
CommonKVBootstrapServer(sys.argv[1], int(sys.argv[2])).thread.join()
"""


@contextlib.contextmanager
def serving(*arguments: str) -> Iterator[str]:
    port = free_port()
    inherited = {name: value for name, value in os.environ.items() if "SGL_DISAGG" not in name}
    process = subprocess.Popen(
        [sys.executable, *arguments, str(port)],
        env=inherited | {"SGLANG_PLATFORM": "disagg_cpu"},
        stdout=subprocess.DEVNULL,
    )
    try:
        yield loopback_url(port)
    finally:
        process.kill()
        process.wait()


class Fleet:
    def __init__(
        self, session: aiohttp.ClientSession, ours: str, built_in: str, ranks: int
    ) -> None:
        self.renewals: Counter[int] = Counter()
        self._session, self._ours, self._built_in = session, ours, built_in
        self._servers = ranks // TP_SIZE
        self._instances = [new_instance_id(_KEY) for _ in range(self._servers)]

    async def join(self) -> list["asyncio.Task[None]"]:
        for url in (self._ours, self._built_in):
            await self._await_health(url)
        tasks = []
        for server in range(self._servers):
            for tp_rank in range(TP_SIZE):
                await self._register_built_in(server, tp_rank)
                rank = RankRecord(Position(tp_rank=tp_rank), "epoch", LOOPBACK, 17100 + tp_rank)
                url = f"{self._ours}/v1/instances/{self._instances[server]}"
                body = msgspec.json.encode(Registration(PROTOCOL_VERSION, rank, _LAYOUT, Serving()))
                await self.fetch("PUT", f"{url}/ranks", data=body, headers={KEY_HEADER: _KEY})
                tasks.append(asyncio.create_task(self._keep_lease(url, rank)))
        return tasks

    async def fetch(self, method: str, url: str, **options: Any) -> bytes:
        async with self._session.request(method, url, raise_for_status=True, **options) as reply:
            return await reply.read()

    def our_lookup(self) -> str:
        return f"{self._ours}/v1/instances/{random.choice(self._instances)}"

    def built_in_lookup(self) -> str:
        dp_rank, tp_rank = random.randrange(self._servers), random.randrange(TP_SIZE)
        ranks = f"prefill_dp_rank={dp_rank}&target_tp_rank={tp_rank}"
        return f"{self._built_in}/route?{ranks}&prefill_cp_rank=0&target_pp_rank=0"

    async def latencies(self, next_url: Callable[[], str]) -> list[float]:
        samples, end = [], time.monotonic() + ROUND_SECONDS

        async def client() -> None:
            while (began := time.monotonic()) < end:
                await self.fetch("GET", next_url())
                samples.append(time.monotonic() - began)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        return samples

    async def _keep_lease(self, url: str, rank: RankRecord) -> None:
        """On a connection of its own, like a real rank. HTTP clients would take a core."""
        body, at = msgspec.json.encode(Renewal(rank.position, rank.epoch)), urlsplit(url)
        head = f"POST {at.path}/renewals HTTP/1.1\r\nHost: x\r\n{KEY_HEADER}: {_KEY}\r\n"
        head += f"Content-Length: {len(body)}\r\n\r\n"
        await asyncio.sleep(random.uniform(0, RENEW_SECONDS))
        reader, writer = await asyncio.open_connection(at.hostname, at.port)
        with contextlib.closing(writer):
            while True:
                writer.write(head.encode() + body)
                reply = await reader.readuntil(b"}")
                self.renewals[int(reply.split()[1])] += 1
                await asyncio.sleep(RENEW_SECONDS)

    async def _register_built_in(self, server: int, tp_rank: int) -> None:
        """It holds one prefill server, so the fleet is that server's DP ranks."""
        places = {"attn_tp": (TP_SIZE, tp_rank), "system_dp": (self._servers, server)}
        body: dict[str, Any] = {"rank_ip": LOOPBACK, "rank_port": 17100, "page_size": 64}
        for axis in ("attn_tp", "attn_cp", "attn_dp", "pp", "system_dp"):
            body[f"{axis}_size"], body[f"{axis}_rank"] = places.get(axis, (1, 0))
        await self.fetch("PUT", f"{self._built_in}/route", json=body | {"kv_cache_dtype": "auto"})

    async def _await_health(self, url: str) -> None:
        for _ in range(600):
            with contextlib.suppress(aiohttp.ClientError):
                await self.fetch("GET", f"{url}/health")
                return
            await asyncio.sleep(0.2)
        raise DisaggError(f"{url} did not start.")


async def compare(ours: str, built_in: str, ranks: int, rounds: int) -> dict[str, Any]:
    async with aiohttp.ClientSession() as session:
        fleet = Fleet(session, ours, built_in, ranks)
        stderr.print(f"Registering {ranks:,} ranks")
        leases = await fleet.join()
        # By now a rank that had not renewed would be stale.
        await asyncio.sleep(LEASE_SECONDS)
        # The client's own pauses would be charged to the servers.
        gc.disable()
        lookups = {"daemon": fleet.our_lookup, "built-in": fleet.built_in_lookup}
        samples: dict[str, list[list[float]]] = {name: [] for name in lookups}
        began, renewed = time.monotonic(), fleet.renewals[200]
        for _ in range(rounds):
            for name, next_url in lookups.items():
                samples[name].append(await fleet.latencies(next_url))
        renewal_rate = (fleet.renewals[200] - renewed) / (time.monotonic() - began)
        instances = msgspec.json.decode(await fleet.fetch("GET", f"{ours}/v1/instances"))
        broken = (
            sum(lease.done() for lease in leases) + fleet.renewals.total() - fleet.renewals[200]
        )
        for lease in leases:
            lease.cancel()
        await asyncio.gather(*leases, return_exceptions=True)
    return {
        "live_ranks": sum(r["state"] == "live" for each in instances for r in each["ranks"]),
        "renewals_per_second": renewal_rate,
        "failed_renewals": broken,
        "lookups": {
            name: {
                "per_second": statistics.median(len(each) / ROUND_SECONDS for each in by_round),
                "p99_ms": statistics.median(
                    statistics.quantiles(each, n=100)[-1] * 1e3 for each in by_round
                ),
            }
            for name, by_round in samples.items()
        },
    }


def main(
    ranks: Annotated[int, typer.Option(min=TP_SIZE, max=16384)] = 4096,
    rounds: Annotated[int, typer.Option(min=1)] = 9,
    json: JsonFlag = False,
) -> None:
    """Look-up rate and p99 of `sgl-disagg bootstrap` and of SGLang's bootstrap server."""
    ranks -= ranks % TP_SIZE
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with (
        serving("-m", "sgl_disagg_ext.cli", "bootstrap", "--port") as ours,
        serving("-c", _BUILT_IN, LOOPBACK) as built_in,
    ):
        result = asyncio.run(compare(ours, built_in, ranks, rounds))
    if json:
        print_json(result)
    else:
        print_table(
            f"{result['live_ranks']:,} live ranks, {result['renewals_per_second']:,.0f} renewals/s",
            ["Server", "Look-ups a second", "p99, ms"],
            (
                [name, f"{each['per_second']:,.0f}", f"{each['p99_ms']:.1f}"]
                for name, each in result["lookups"].items()
            ),
        )
    if result["live_ranks"] != ranks or result["failed_renewals"]:
        raise DisaggError("The daemon did not keep every lease.")


if __name__ == "__main__":
    run(main)
