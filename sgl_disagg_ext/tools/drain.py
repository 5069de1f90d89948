"""Takes a server out of its routers and waits for its requests, or puts it back."""

import asyncio
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from urllib.parse import quote, urlsplit

import aiohttp
import msgspec

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.bootstrap.drain import DRAIN_PATH, DrainOrder, DrainStatus, State
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.http import HttpError, fetch, fetch_of_server, open_session
from sgl_disagg_ext.tools.workload.probe import read_queues
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.workers import Worker, workers_of

_ANSWER_SECONDS, _POLL_SECONDS = 30, 0.25


@dataclass(frozen=True)
class Drain:
    server: str
    routers: Sequence[str]
    api_key: str | None
    admin_key: str | None
    router_key: str | None
    timeout: float
    # It is given a line for each step, and for each change in what is left.
    say: Callable[[str], None]

    async def take_out(self, notice_seconds: float) -> None:
        deadline = time.monotonic() + self.timeout
        async with open_session(self.api_key) as own, open_session(self.router_key) as admin:
            if (await self._order(None)).state == "serving":
                await self._order("leaving")
            self.say("The server now fails its health checks, and still takes requests.")
            for router in self.routers:
                await self._unlist(admin, router, deadline)
            if not self.routers:
                self.say(f"Giving its routers {notice_seconds:g} s to notice.")
                await asyncio.sleep(notice_seconds)
            await self._order("closed")
            await self._await_requests(own, deadline)

    async def put_back(self) -> None:
        deadline = time.monotonic() + self.timeout
        async with open_session(self.api_key) as own, open_session(self.router_key) as admin:
            if (await self._order("serving")).state != "serving":
                raise DisaggError(f"{self.server} has had SIGTERM, and is shutting down.")
            self.say("The server takes requests.")
            for router in self.routers:
                await self._list(own, admin, router, deadline)

    async def _order(self, state: State | None) -> DrainStatus:
        try:
            async with open_session(self.admin_key or self.api_key) as session:
                answer = await fetch_of_server(
                    session, self.server, DRAIN_PATH, _ANSWER_SECONDS, DrainOrder(state)
                )
            return msgspec.json.decode(answer, type=DrainStatus)
        except (RequestFailed, msgspec.DecodeError, UnicodeError) as error:
            fix = f"Give the URL of a running server that uses {BACKEND_NAME}."
            if isinstance(error, HttpError) and error.status in (401, 403):
                fix = "Give the server's own --api-key and --admin-api-key."
            raise DisaggError(f"{self.server}: {error}", fix=fix) from None

    async def _await_requests(self, session: aiohttp.ClientSession, deadline: float) -> None:
        said, was_idle = "", False
        while True:
            requests = (await self._order(None)).requests
            try:
                queues = await read_queues(session, self.server)
            except (RequestFailed, msgspec.DecodeError, UnicodeError) as error:
                raise DisaggError(f"{self.server} does not report its queues: {error}") from None
            is_idle = not (requests or queues.total())
            if is_idle and was_idle:
                self.say("Drained: the server has no request and no transfer, and can be stopped.")
                return
            where = ", ".join(f"{name} {count}" for name, count in queues.items() if count)
            left = f"Requests left: {max(requests, queues.total())}{where and f' ({where})'}"
            if not is_idle and time.monotonic() > deadline:
                fix = "It stays out of service. Stop it, run this again, or pass --undo."
                raise DisaggError(f"{left} after {self.timeout:g} s", fix=fix)
            if not is_idle and left != said:
                self.say(said := left)
            was_idle = is_idle
            await asyncio.sleep(_POLL_SECONDS)

    async def _unlist(self, session: aiohttp.ClientSession, router: str, deadline: float) -> None:
        listed = await self._entries(session, router)
        if not listed:
            self.say(f"{router} does not list it under this address.")
            return
        for worker in listed:
            await self._tell(session, router, "DELETE", f"/workers/{quote(worker.id, safe='')}")
        await self._await_router(session, router, deadline, is_used=False)
        self.say(f"{router} sends it no more requests.")

    async def _list(
        self, own: aiohttp.ClientSession, admin: aiohttp.ClientSession, router: str, deadline: float
    ) -> None:
        # A router goes on listing a server for some seconds after it was told to remove it.
        while any(worker.status == "draining" for worker in await self._entries(admin, router)):
            await self._pause(router, deadline)
        if not await self._entries(admin, router):
            try:
                flags = await fetch(own, f"{self.server}/server_info", _ANSWER_SECONDS)
                info = msgspec.json.decode(flags, type=ServerInfo)
            except (RequestFailed, msgspec.DecodeError, UnicodeError) as error:
                raise DisaggError(f"{self.server}/server_info: {error}") from None
            entry: dict[str, object] = {"url": self.server, "worker_type": info.disaggregation_mode}
            if info.disaggregation_mode == "prefill":
                entry["bootstrap_port"] = info.disaggregation_bootstrap_port
            if self.api_key:
                entry["api_key"] = self.api_key
            await self._tell(admin, router, "POST", "/workers", entry)
        await self._await_router(admin, router, deadline, is_used=True)
        self.say(f"{router} sends it requests.")

    async def _await_router(
        self, session: aiohttp.ClientSession, router: str, deadline: float, is_used: bool
    ) -> None:
        while any(x.is_healthy for x in await self._entries(session, router)) != is_used:
            await self._pause(router, deadline)

    async def _pause(self, router: str, deadline: float) -> None:
        if time.monotonic() > deadline:
            raise DisaggError(f"{router} did not follow within {self.timeout:g} s. Read its log.")
        await asyncio.sleep(_POLL_SECONDS)

    async def _entries(self, session: aiohttp.ClientSession, router: str) -> list[Worker]:
        try:
            workers = await workers_of(session, router)
        except RequestFailed as error:
            raise DisaggError(str(error), fix="Check --router and --router-key.") from None
        own = _addresses(self.server)
        return [worker for worker in workers if own & _addresses(worker.server_url)]

    async def _tell(
        self,
        session: aiohttp.ClientSession,
        router: str,
        method: str,
        path: str,
        body: object = None,
    ) -> None:
        try:
            await fetch(session, router + path, _ANSWER_SECONDS, method, body)
        except RequestFailed as error:
            raise DisaggError(f"{router}{path}: {error}", fix="Check --router-key.") from None


def _addresses(url: str) -> set[object]:
    """A router may know a server by another name than the operator uses."""
    try:
        parts = urlsplit(url)
        found = socket.getaddrinfo(parts.hostname, parts.port or parts.scheme)
    except (OSError, ValueError):
        return {url}
    return {url, *(address[:2] for *_, address in found)}
