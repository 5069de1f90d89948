"""Sends one real request, and says which side is at fault if it does not come back."""

import asyncio
import random
import time

from sgl_disagg_ext.tools.doctor.check import Check, failed, passed
from sgl_disagg_ext.tools.workload.client import Client, generate_body
from sgl_disagg_ext.tools.workload.diagnosis import Tally, diagnose_stall
from sgl_disagg_ext.tools.workload.probe import probe_servers
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.wire.mooncake.library import PORT_RANGE

PROMPT_TOKENS = 96
# Prefill makes the first token; decode makes the others from what was transferred.
_NEW_TOKENS = 4
_TOKEN_IDS = range(10, 250)

_OPEN_PORTS = (
    "Decode must reach prefill's bootstrap and control ports, and prefill must reach decode's "
    f"{PORT_RANGE}. Check the firewall, and SGLANG_HOST_IP on both."
)
_READ_LOGS = "Read both servers' logs from the time of this request."
_ASK_THE_ROUTER = (
    "Give the URL of SGLang's router, or name the servers with --prefill and --decode."
)
# By the `cause` of a `RequestFailed`.
_FIXES: dict[int | str, str] = {
    400: _ASK_THE_ROUTER,
    401: "Pass the servers' key with --api-key.",
    404: _ASK_THE_ROUTER,
    "no_connection": "Check the URL, and that the server or router is running.",
    "mismatch": "Restart one server so that both have the same model and the value named.",
    "unreachable": _OPEN_PORTS,
    "write_failed": f"Set up what the error names. {_OPEN_PORTS}",
    "peer_lost": "Read the log of the rank named, and check the link between the two hosts.",
    "checksum": "Test the memory and the link of the two ranks named.",
}


def fresh_prompt(tokens: int) -> list[int]:
    """No prefix cache has it."""
    return random.choices(_TOKEN_IDS, k=tokens)


async def check_request(name: str, client: Client, seconds: float) -> Check:
    prompt = fresh_prompt(PROMPT_TOKENS)
    body = generate_body(prompt, {"max_new_tokens": _NEW_TOKENS, "ignore_eos": True})
    started = time.monotonic()
    request = asyncio.create_task(client.generate(body, lambda reply: None))
    try:
        await asyncio.wait([request], timeout=seconds)
        if not request.done():
            # While the request still sits in a queue, the queues show where.
            return await _explain_silence(name, client, seconds)
        tokens = request.result().meta_info.completion_tokens
    except RequestFailed as error:
        return failed(name, str(error), _FIXES.get(error.cause, _READ_LOGS))
    finally:
        request.cancel()
        await asyncio.gather(request, return_exceptions=True)
    if tokens != _NEW_TOKENS:
        return failed(name, f"{tokens} tokens came back instead of {_NEW_TOKENS}", _READ_LOGS)
    elapsed = time.monotonic() - started
    return passed(name, f"{PROMPT_TOKENS} tokens in, {tokens} out, in {elapsed:.2f} s")


async def _explain_silence(name: str, client: Client, seconds: float) -> Check:
    waiting = Tally(finished=0, streaming=0, waiting=1, unsent=0)
    found = diagnose_stall(waiting, await probe_servers(client))
    where = "" if found.side == "unknown" else f", stuck at {found.side}"
    fix = f"If the servers are only busy, raise --timeout. {_OPEN_PORTS}"
    return failed(name, f"no answer in {seconds:g} s{where}: {found.reason}", fix)
