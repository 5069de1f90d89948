"""Runs the checks in order. `announce` hears of each step before it starts."""

import asyncio
from collections.abc import Callable
from itertools import product
from urllib.parse import urlsplit

import aiohttp

from sgl_disagg_ext.protocol.topology import Topology
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor import software, system, transport
from sgl_disagg_ext.tools.doctor.check import Check, skipped
from sgl_disagg_ext.tools.doctor.compatibility import check_compatibility
from sgl_disagg_ext.tools.doctor.dp_links import open_links
from sgl_disagg_ext.tools.doctor.host import Host
from sgl_disagg_ext.tools.doctor.links import Link, check_links, check_pulls, measure_links
from sgl_disagg_ext.tools.doctor.ranks import check_control_ports, check_topology
from sgl_disagg_ext.tools.doctor.request import check_request
from sgl_disagg_ext.tools.doctor.salt import check_salt
from sgl_disagg_ext.tools.doctor.servers import Launched, check_server
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.http import open_session
from sgl_disagg_ext.tools.workload.target import Target

Announce = Callable[[str], None]

_DEFAULT_BOOTSTRAP_PORT = 8998


def examine_machine(host: Host, announce: Announce) -> list[Check]:
    announce("Loading SGLang and the plugin, which can take a minute")
    installed = [software.check_sglang_version(), software.check_plugin(host)]
    needed = [software.check_mooncake(host), system.check_settings(host)]
    chosen, protocol = skipped(transport.TRANSPORT, "needs Mooncake and valid settings"), None
    if all(check.status == "ok" for check in needed):
        chosen, protocol = transport.check_transport(host)
    return [
        *installed,
        *needed,
        chosen,
        system.check_rdma(host, protocol),
        transport.check_gpu_memory(host, protocol),
        system.check_locked_memory(host),
        system.check_ports(host),
        system.check_open_files(host),
    ]


def examine_servers(
    target: Target, settings: Settings, seconds: float, announce: Announce
) -> list[Check]:
    return _examine(target, settings, seconds, announce, every_link=False).checks


def examine_links(
    target: Target, settings: Settings, seconds: float, announce: Announce
) -> tuple[list[Check], list[Link]]:
    """The checks of `examine_servers`, whose requests open the links, and the links' speeds."""
    done = _examine(target, settings, seconds, announce, every_link=True)
    topologies = {url: found for url, found in done.topologies.items() if found is not None}
    links = measure_links(topologies, settings.token or "", seconds, announce)
    return [*done.checks, check_links(links), *check_pulls(links)], links


def _examine(
    target: Target, settings: Settings, seconds: float, announce: Announce, every_link: bool
) -> "_Examination":
    async def run() -> _Examination:
        async with open_session(target.api_key) as session:
            examination = _Examination(target, settings, seconds, announce, session, every_link)
            await examination.run()
            return examination

    return asyncio.run(run())


class _Examination:
    def __init__(
        self,
        target: Target,
        settings: Settings,
        seconds: float,
        announce: Announce,
        session: aiohttp.ClientSession,
        every_link: bool,
    ) -> None:
        self._target, self._settings, self._seconds = target, settings, seconds
        self._announce, self._session, self._every_link = announce, session, every_link
        self.checks: list[Check] = []
        self._servers: dict[tuple[str, str], Launched] = {}
        self.topologies: dict[str, Topology | None] = {}

    async def run(self) -> None:
        target = self._target
        for role, url in target.sides:
            await self._examine_server(role, url)
        for prefill, decode in product(target.prefill, target.decode):
            await self._examine_pair(prefill, decode)
        if target.url:
            client = Client(target, self._session, [])
            await client.learn_models(target.url)
            await self._send(f"Request through {target.url}", client)
            if self.checks[-1].status == "ok":
                self._announce("Sending one prompt under several cache salts")
                page_size = max((x.page_size or 1 for x in self._servers.values()), default=1)
                self.checks.append(await check_salt(client, page_size, self._seconds))

    async def _examine_server(self, role: str, url: str) -> None:
        self._announce(f"Asking {role} at {url}")
        check, server = await check_server(self._session, role, url, self._seconds)
        self.checks.append(check)
        if server is None:
            return
        self._servers[role, url] = server
        if role == "prefill":
            host = self._bootstrap_host(url)
            port = server.disaggregation_bootstrap_port or _DEFAULT_BOOTSTRAP_PORT
            check, topology = check_topology(host, port, self._settings, self._seconds)
            self.checks.append(check)
            self.topologies[url] = topology
            if topology is not None:
                self.checks.append(check_control_ports(topology, host, port))

    async def _examine_pair(self, prefill_url: str, decode_url: str) -> None:
        pair = Target(None, (prefill_url,), (decode_url,), None, self._target.bootstrap_host)
        # With one pair, the rows above already name it.
        which = f" {pair}" if len(self._target.sides) > 2 else ""
        prefill = self._servers.get(("prefill", prefill_url))
        decode = self._servers.get(("decode", decode_url))
        if prefill is None or decode is None:
            self.checks.append(skipped(f"Request{which}", "needs both servers"))
            return
        topology = self.topologies[prefill_url]
        self.checks.append(check_compatibility(f"Compatibility{which}", prefill, decode, topology))
        if self.checks[-1].status == "failed":
            self.checks.append(skipped(f"Request{which}", "needs compatible servers"))
            return
        if prefill.is_dynamo_worker or decode.is_dynamo_worker:
            if not self._target.url:
                self.checks.append(skipped(f"Request{which}", "needs the URL of Dynamo's frontend"))
            return
        await self._send(f"Request{which}", Client(pair, self._session, [prefill, decode]))
        has_dp = prefill.dp_ranks * decode.dp_ranks > 1
        if self._every_link and has_dp and self.checks[-1].status == "ok":
            self._announce(f"Sending a request for each pairing of DP ranks: {pair}")
            host = self._bootstrap_host(prefill_url).strip("[]")
            if fault := await open_links(self._session, prefill, decode, host, self._seconds):
                self.checks.append(fault)

    def _bootstrap_host(self, url: str) -> str:
        return self._target.bootstrap_host or urlsplit(url).hostname or ""

    async def _send(self, name: str, client: Client) -> None:
        self._announce(f"Sending a request: {client.target}")
        self.checks.append(await check_request(name, client, self._seconds))
