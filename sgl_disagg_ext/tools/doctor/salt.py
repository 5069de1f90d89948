"""Checks that a router passes `cache_salt` on, without which tenants share a prefix cache."""

import asyncio
import secrets

from sgl_disagg_ext.tools.doctor.check import Check, failed, passed, skipped
from sgl_disagg_ext.tools.doctor.request import PROMPT_TOKENS, fresh_prompt
from sgl_disagg_ext.tools.workload.client import Client, generate_body
from sgl_disagg_ext.tools.workload.reply import RequestFailed

NAME = "Cache salt"
# A router that takes its servers in turn needs several requests to come back to one.
_TRIES = 8


async def check_salt(client: Client, page_size: int, seconds: float) -> Check:
    prompt = fresh_prompt(max(PROMPT_TOKENS, page_size + 2))
    salts = [secrets.token_hex(8) for _ in range(_TRIES)]

    async def is_cached(salt: str) -> bool:
        body = generate_body(prompt, {"max_new_tokens": 2, "ignore_eos": True}, cache_salt=salt)
        reply = await asyncio.wait_for(client.generate(body, lambda reply: None), seconds)
        return bool(reply.meta_info.cached_tokens)

    try:
        for salt in salts:
            if await is_cached(salt):
                detail = "a prompt was found in the cache under another salt, so tenants share it"
                fix = "The router drops cache_salt, as sglang-router 0.3.2 does. Use `smg launch`."
                return failed(NAME, detail, fix)
        for _ in range(_TRIES):
            if await is_cached(salts[0]):
                return passed(NAME, "a prompt is found in the cache only under its own salt")
    except (RequestFailed, asyncio.TimeoutError) as error:
        return failed(NAME, str(error) or f"no answer in {seconds:g} s", "Read the router's log.")
    return skipped(NAME, f"a prompt of {len(prompt)} tokens is never found in the cache")
