"""Labels each request with an id for the servers' logs, and with a prefix cache to start cold in.

SGLang shares cached prefixes only among requests with the same `cache_salt` and `extra_key`, so new
values give a cold start without a flush, and the prompts stay as they are. Both are sent: `smg`
routes by the first, and `sglang-router` passes on only the second.
"""

import secrets
import zlib
from dataclasses import dataclass
from typing import Any

from sgl_disagg_ext.tools.loadtest.steps import Requests, Step
from sgl_disagg_ext.tools.workload.driver import Request
from sgl_disagg_ext.tools.workload.openai_request import endpoint_of
from sgl_disagg_ext.tools.workload.synthetic import SAFE_VOCAB_SIZE, random_tokens

_MARK_LENGTH = 8


@dataclass(frozen=True)
class Labels:
    cold: bool
    flushed: bool = False
    dropped_on: tuple[str, ...] = ()
    """The endpoints on which labels do not reach the servers. A mark in the prompt stands in."""
    routing_header: str | None = None
    """The header that gives each chat a key of its own."""

    def requests(self, step: Step) -> Requests:
        """Each call starts cold again."""
        start = secrets.token_hex(8)

        def labelled(index: int) -> Request:
            request, group = step.requests[index], index // step.sharing
            header, follow = self.routing_header, request.follow
            return Request(
                lambda: self._label(request.body(), start, group),
                request.due,
                follow and (lambda attempt, body: _with_new_rid(follow(attempt, body))),
                {header: f"loadtest-{start}-{index}"} if header else {},
            )

        return Requests(len(step.requests), labelled)

    def _label(self, body: dict[str, Any], start: str, group: int) -> dict[str, Any]:
        salt = f"loadtest-{start}-{group}-"
        if endpoint_of(body) in self.dropped_on:
            needs_mark = self.cold and (group > 0 or not self.flushed)
            return _marked(body, zlib.crc32(salt.encode())) if needs_mark else body
        body = body | {"rid": secrets.token_hex(16)}
        if self.cold:
            # Records that have salts of their own stay apart from each other.
            body |= {name: f"{salt}{body.get(name) or ''}" for name in ("cache_salt", "extra_key")}
        return body


def _with_new_rid(body: dict[str, Any]) -> dict[str, Any]:
    """A later turn keeps the salt or the mark of the first, and so can hit what that cached."""
    return body | {"rid": secrets.token_hex(16)} if "rid" in body else body


def _marked(body: dict[str, Any], number: int) -> dict[str, Any]:
    """Digits, because any of them make the same number of tokens."""
    mark = f"{number % 10**_MARK_LENGTH:0{_MARK_LENGTH}d}\n"
    if "messages" not in body:
        prompt = body["prompt"]
        if isinstance(prompt, str):
            return body | {"prompt": mark + prompt}
        return body | {"prompt": random_tokens(_MARK_LENGTH, SAFE_VOCAB_SIZE, number) + prompt}
    first, *rest = body["messages"]
    content = first.get("content") or ""
    content = mark + content if isinstance(content, str) else [_text_part(mark), *content]
    body = body | {"messages": [first | {"content": content}, *rest]}
    # Some chat templates put the tools before the first message.
    match body.get("tools"):
        case [{"function": dict(function)} as tool, *others]:
            function = function | {"description": f"{mark}{function.get('description') or ''}"}
            body["tools"] = [tool | {"function": function}, *others]
    return body


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}
