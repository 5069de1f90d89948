"""Keeps later requests from what the prefix cache holds, when SGLang cannot empty it.

SGLang empties its cache only if no request holds pages, and a pair's requests hold theirs through a
pause. So later requests get a new tag in their cache key instead. They cannot match what is there,
and it is evicted in time like anything else that is not used.

A prefill that pulls KV needs the cache as a place to put it. If the operator has turned the cache
off there, it stays on, and each request gets a tag of its own.
"""

import itertools
import os
from typing import Any
from weakref import WeakSet

import xxhash

# The launcher sets this for its ranks, if no two requests are to share KV.
SHARES_NOTHING = "SGLANG_MOONCAKE_EXT_SHARES_NOTHING"

_numbers = itertools.count(1)
_tag = ""
# Every request that has had a sender or a receiver.
requests: WeakSet[Any] = WeakSet()


def tag(req: Any) -> None:
    """Call this only while the request holds no pages."""
    requests.add(req)
    new = f"|request {next(_numbers)}" if SHARES_NOTHING in os.environ else _tag
    if (old := getattr(req, "mooncake_ext_tag", "")) != new:
        req.extra_key = (req.extra_key or "").removesuffix(old) + new or None
        req.mooncake_ext_tag = new


def is_current(req: Any) -> bool:
    """False if the request can still match what has been disowned."""
    return bool(getattr(req, "mooncake_ext_tag", "") == _tag)


def salt_of(req: Any) -> dict[str, str]:
    """A fact: what the client has added to the request's cache key."""
    chosen = req.cache_salt, callers_key(req, req.extra_key)
    return {"salt": xxhash.xxh3_128_hexdigest(ascii(chosen).encode())}


def callers_key(req: Any, key: str | None) -> str | None:
    """A request's `extra_key`, without what this server has added to it."""
    untagged = (key or "").removesuffix(getattr(req, "mooncake_ext_tag", ""))
    return untagged.removesuffix(req.lora_id or "") or None


def disown() -> None:
    global _tag
    _tag = f"|flush {next(_numbers)}"


def disown_for_waiting_too() -> list[Any]:
    """Returns the requests that have not finished. Those that hold pages keep their tags."""
    disown()
    live = [req for req in requests if not req.finished()]
    for req in live:
        if req.kv.req_pool_idx is None:
            tag(req)
    return live


def note_empty() -> None:
    """Keys are then again those that other servers use in a shared store."""
    global _tag
    _tag = ""
