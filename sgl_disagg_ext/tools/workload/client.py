"""Sends a request to one URL, or to a prefill and a decode server as the router would."""

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload import dynamo_frontend
from sgl_disagg_ext.tools.workload.http import (
    HttpError,
    fetch_of_server,
    open_session,
    post_generate,
)
from sgl_disagg_ext.tools.workload.openai_request import CHAT_PATH, endpoint_of
from sgl_disagg_ext.tools.workload.prompts import Content
from sgl_disagg_ext.tools.workload.reply import Reply, RequestFailed
from sgl_disagg_ext.tools.workload.route import Route
from sgl_disagg_ext.tools.workload.target import Target
from sgl_disagg_ext.tools.workload.workers import ask

_CONNECT_SECONDS = 30
# Hanging up on prefill aborts its request, so its reply gets time to follow decode's.
_PREFILL_REPLY_SECONDS = 5
# When both sides fail, prefill's message is usually the cause and decode's the effect.
_PREFILL_CAUSE_SECONDS = 0.25
# How SGLang refuses a rid that it already holds.
_RID_IN_USE = "Duplicate request ID"


class ServerInfo(msgspec.Struct, omit_defaults=True):
    """The fields of `/server_info` that we use or record, under SGLang's names."""

    url: str = ""
    model_path: str | None = None
    version: str | None = None
    dtype: str | None = None
    tp_size: int | None = None
    skip_tokenizer_init: bool | None = None
    disaggregation_mode: str | None = None
    disaggregation_transfer_backend: str | None = None
    disaggregation_bootstrap_port: int | None = None
    # This one is ours. Such a server takes requests only from Dynamo's frontend.
    is_dynamo_worker: bool = False


class _Model(msgspec.Struct):
    id: str
    owned_by: str | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


def generate_body(content: Content, sampling: dict[str, Any], **fields: Any) -> dict[str, Any]:
    """A greedy request."""
    key = "text" if isinstance(content, str) else "input_ids"
    return {key: content, "sampling_params": {"temperature": 0, **sampling}, **fields}


class Client:
    def __init__(
        self, target: Target, session: aiohttp.ClientSession, servers: list[ServerInfo]
    ) -> None:
        self.target = target
        self.session = session
        self.servers = servers
        self._sent = 0
        # The names that a router lists. It finds no server for any other, though SGLang would.
        self.models: list[str] = []
        # Whether requests go to something other than SGLang's own servers.
        self.has_gateway = self._is_dynamo = False

    async def learn_models(self, url: str) -> None:
        with contextlib.suppress(RequestFailed):
            listed = (await ask(self.session, f"{url}/v1/models", _Models)).data
            self.models = [model.id for model in listed]
            self._is_dynamo = any(model.owned_by == dynamo_frontend.OWNER for model in listed)

    def require_tokenizer(self) -> None:
        for server in self.servers:
            if server.skip_tokenizer_init:
                raise DisaggError(
                    f"{server.url} runs with --skip-tokenizer-init and cannot take text; "
                    "use prompts with input_ids, or synthetic ones"
                )

    def require_output_ids(self) -> None:
        if self._is_dynamo:
            raise DisaggError(
                "Dynamo's frontend answers only with text, so no turn can follow a prompt of "
                "token ids. Pass --chat-api, or use prompts of text"
            )

    async def generate(
        self, body: dict[str, Any], on_reply: Callable[[Reply], None], route: Route | None = None
    ) -> Reply:
        """Of `route`, only the body's own rid is filled in if the request goes to a router."""
        route = route or Route()
        if self.target.url:
            return await self._through_router(self.target.url, body, on_reply, route)
        if route.prefill_url and route.decode_url:
            prefill_url, decode_url = route.prefill_url, route.decode_url
        else:
            prefill_url, decode_url = self._next_pair()
        # Left to themselves, the two servers would each make up a rid of their own.
        body = {"rid": secrets.token_hex(16)} | body | self._bootstrap_fields(prefill_url)
        route.rid, route.room = body["rid"], body["bootstrap_room"]
        route.prefill_url, route.decode_url = prefill_url, decode_url

        def on_prefill_reply(reply: Reply) -> None:
            route.prefill_reply = reply

        post = partial(post_generate, self.session, headers=route.headers)
        prefill = asyncio.create_task(post(prefill_url, _for_prefill(body), on_prefill_reply))
        decode = asyncio.create_task(post(decode_url, body, on_reply))
        try:
            return await _join(prefill, decode)
        finally:
            prefill.cancel()
            decode.cancel()
            await asyncio.gather(prefill, decode, return_exceptions=True)

    async def _through_router(
        self, url: str, body: dict[str, Any], on_reply: Callable[[Reply], None], route: Route
    ) -> Reply:
        if self._is_dynamo:
            body = dynamo_frontend.body_for_dynamo(body, self.models[0])
        body, route.rid = self._under_a_listed_name(body), body.get("rid")
        try:
            return await post_generate(self.session, url, body, on_reply, route.headers)
        except RequestFailed as error:
            if route.rid is None or _RID_IN_USE not in str(error):
                raise
        # The router's own retry came while a server still held the first try. Without a rid of
        # ours, it would have been served.
        route.rid = None
        unnamed = {name: value for name, value in body.items() if name != "rid"}
        return await post_generate(self.session, url, unnamed, on_reply, route.headers)

    def _under_a_listed_name(self, body: dict[str, Any]) -> dict[str, Any]:
        """What follows a colon names a LoRA adapter, and is kept."""
        base, colon, adapter = str(body.get("model", "")).partition(":")
        if "model" not in body or not self.models or {base, body["model"]} & {*self.models}:
            return body
        return body | {"model": self.models[0] + colon + adapter}

    def _next_pair(self) -> tuple[str, str]:
        """Takes every pairing in turn."""
        prefill, decode = self.target.prefill, self.target.decode
        lap, position = divmod(self._sent, len(prefill))
        self._sent += 1
        return prefill[position], decode[(lap + position) % len(decode)]

    def _bootstrap_fields(self, prefill_url: str) -> dict[str, Any]:
        info = next(server for server in self.servers if server.url == prefill_url)
        host = (self.target.bootstrap_host or urlsplit(prefill_url).hostname or "").strip("[]")
        return {
            "bootstrap_host": f"[{host}]" if ":" in host else host,
            "bootstrap_port": info.disaggregation_bootstrap_port,
            "bootstrap_room": 1 + secrets.randbelow(2**63 - 1),
        }


def _for_prefill(body: dict[str, Any]) -> dict[str, Any]:
    """The chat endpoint gives its timings only when asked, and not in a stream."""
    if endpoint_of(body) != CHAT_PATH:
        return body
    return body | {"stream": False, "stream_options": None, "return_meta_info": True}


async def _join(prefill: "asyncio.Task[Reply]", decode: "asyncio.Task[Reply]") -> Reply:
    """Decode's reply, unless either side fails. Prefill's failure does not wait for decode."""
    await asyncio.wait((prefill, decode), return_when=asyncio.FIRST_COMPLETED)
    if prefill.done() and not prefill.exception():
        await asyncio.wait((decode,))
    elif decode.done():
        patience = _PREFILL_CAUSE_SECONDS if decode.exception() else _PREFILL_REPLY_SECONDS
        await asyncio.wait((prefill,), timeout=patience)
    errors = {}
    for role, task in (("prefill", prefill), ("decode", decode)):
        if task.done() and (error := task.exception()):
            if not isinstance(error, RequestFailed):
                raise error
            errors[role] = error
    if errors:
        text = "; ".join(f"{role}: {error}" for role, error in errors.items())
        raise RequestFailed(text, next(iter(errors.values())).cause)
    return decode.result()


@contextlib.asynccontextmanager
async def connect(target: Target) -> AsyncIterator[Client]:
    """A client for `target`, once every server has answered in the role it was given."""
    async with open_session(target.api_key) as session:
        servers = [await describe(session, url, role) for role, url in target.sides]
        client = Client(target, session, servers)
        if not target.url and (worker := next((x for x in servers if x.is_dynamo_worker), None)):
            fix = "Give its frontend's URL too; the workers are then watched."
            raise DisaggError(f"{worker.url} is a Dynamo worker, and takes no requests", fix=fix)
        if target.url:
            front = await describe(session, target.url, None)
            client.servers = servers or [front]
            client.has_gateway = front.disaggregation_mode != "null"
            await client.learn_models(target.url)
        yield client


async def describe(session: aiohttp.ClientSession, url: str, role: str | None) -> ServerInfo:
    try:
        payload = await fetch_of_server(session, url, "/server_info", _CONNECT_SECONDS)
        info = msgspec.json.decode(payload, type=ServerInfo)
    except (HttpError, msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        if isinstance(error, HttpError) and error.status in (401, 403):
            raise DisaggError(f"{url} refused the request ({error}); check --api-key") from None
        if role:
            raise DisaggError(f"{url} is not an SGLang server: /server_info: {error}") from None
        info = ServerInfo()  # A router or gateway need not describe itself.
    except RequestFailed as error:
        raise DisaggError(f"{url}: {error}. Is the server up?") from None
    if role and info.disaggregation_mode != role:
        raise DisaggError(
            f"--{role} {url} is not a {role} server: "
            f"its --disaggregation-mode is {info.disaggregation_mode}"
        )
    return msgspec.structs.replace(info, url=url)
