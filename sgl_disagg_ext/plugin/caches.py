"""Keeps later requests from what the prefix cache holds, when SGLang cannot empty it.

SGLang empties its cache only if no request holds pages, and a pair's requests hold theirs through a
pause. So later requests get a new tag in their cache key instead. They cannot match what is there,
and it is evicted in time like anything else that is not used.
"""

import itertools
from typing import Any
from weakref import WeakSet

_numbers = itertools.count(1)
_tag = ""
# Every request that has had a sender or a receiver.
requests: WeakSet[Any] = WeakSet()


def tag(req: Any) -> None:
    """Call this only while the request holds no pages."""
    requests.add(req)
    if (old := getattr(req, "mooncake_ext_tag", "")) != _tag:
        req.extra_key = (req.extra_key or "").removesuffix(old) + _tag or None
        req.mooncake_ext_tag = _tag


def callers_key(req: Any, key: str | None) -> str | None:
    """A request's `extra_key`, without what this server has added to it."""
    untagged = (key or "").removesuffix(getattr(req, "mooncake_ext_tag", ""))
    return untagged.removesuffix(req.lora_id or "") or None


def disown() -> None:
    global _tag
    _tag = f"|flush {next(_numbers)}"


def note_empty() -> None:
    """Keys are then again those that other servers use in a shared store."""
    global _tag
    _tag = ""
