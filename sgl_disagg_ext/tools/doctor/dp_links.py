"""Opens the links between all the DP ranks of a pair. A link opens with its first request."""

import asyncio
import secrets
from itertools import product

import aiohttp

from sgl_disagg_ext.tools.doctor.check import Check, failed
from sgl_disagg_ext.tools.doctor.servers import Launched
from sgl_disagg_ext.tools.workload.client import generate_body
from sgl_disagg_ext.tools.workload.http import post_generate
from sgl_disagg_ext.tools.workload.reply import RequestFailed

_PROMPT = [10, 11]


async def open_links(
    session: aiohttp.ClientSession, prefill: Launched, decode: Launched, host: str, seconds: float
) -> Check | None:
    """Sends a tiny request for each pairing of DP ranks. Returns a check only if one fails."""
    for own, theirs in product(range(prefill.dp_ranks), range(decode.dp_ranks)):
        body = generate_body(
            _PROMPT,
            {"max_new_tokens": 2, "ignore_eos": True},
            bootstrap_host=f"[{host}]" if ":" in host else host,
            bootstrap_port=prefill.disaggregation_bootstrap_port,
            bootstrap_room=1 + secrets.randbelow(2**63 - 1),
            disagg_prefill_dp_rank=own,
        )
        halves = [
            asyncio.create_task(
                post_generate(session, url, body | {"routed_dp_rank": rank}, lambda reply: None)
            )
            for url, rank in ((prefill.url, own), (decode.url, theirs))
        ]
        try:
            await asyncio.wait_for(asyncio.gather(*halves), seconds)
        except (RequestFailed, asyncio.TimeoutError) as error:
            name = f"Request {prefill.url} DP{own} → {decode.url} DP{theirs}"
            detail = str(error) or f"no answer in {seconds:g} s"
            return failed(name, detail, "Read the logs of those two DP ranks.")
        finally:
            for half in halves:
                half.cancel()
            await asyncio.gather(*halves, return_exceptions=True)
    return None
