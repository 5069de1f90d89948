"""Decode's part: it lends what its cache holds of a prompt, for as long as the request waits.

The scheduler only locks the KV, and unlocks it. Prefill's pull is served without it.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import lcm
from typing import Any

from sgl_disagg_ext.layout.rows import ceil_div
from sgl_disagg_ext.plugin import caches
from sgl_disagg_ext.plugin.reuse.tree import Tree, reusable_tokens
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.source import Held

# A loan that locks more than its request does must leave this share of each pool to the others.
_KEPT_SHARE = 0.1


@dataclass(eq=False)
class Loan:
    outgoing: Outgoing
    tokens: int
    locks: list[Any]


class Lending:
    def __init__(self, manager: Any, queue: Any) -> None:
        self._manager, self._tree = manager, Tree(manager.scheduler, manager.kv_args.state_types)
        self._tokens = 0
        queue._pre_alloc = partial(self._allocate_and_lend, queue._pre_alloc)

    def recall(self, loan: Loan) -> None:
        """All ranks must call this in the same turn."""
        self._manager.decode.recall(loan.outgoing)
        self._unlock(loan.locks)
        self._count(-loan.tokens)

    def _allocate_and_lend(self, original: Callable[..., Any], req: Any, *a: Any, **k: Any) -> Any:
        """The request gets its own memory first, so a loan never keeps it out."""
        result, receiver = original(req, *a, **k), getattr(req, "mooncake_ext_handle", None)
        if receiver is not None and receiver.may_lend() and not self._tree.is_loading:
            page_size = receiver.route.topology.layouts[0].page_size
            if loan := self._lend(req, page_size):
                receiver.loan, receiver.route.incoming.lends = loan, loan.tokens
        return result

    def _lend(self, req: Any, their_page_size: int) -> Loan | None:
        tree = self._tree
        node, tokens = self._longest_prefix(req, lcm(tree.page_size, their_page_size))
        # Prefill's cache takes every row of the window's pages for valid, so all of them are sent.
        window = ceil_div(tree.window_tokens(their_page_size), tree.page_size) * tree.page_size
        window = min(window, tokens)
        nodes = tree.window_nodes(node, window) if window else [node]
        if not (tokens and nodes):
            return None
        before, locks = tree.rooms(), [tree.lock(each) for each in nodes]
        for name, room in tree.rooms().items():
            if room.spare < min(before[name].spare, _KEPT_SHARE * room.size):
                self._unlock(locks)
                return None
        pages, states, event = tree.on_host(tree.span_to(node, window))
        identity, outgoing = self._manager.identity, Outgoing(req.bootstrap_room)
        outgoing.facts = req.mooncake_ext_handle.route.incoming.facts | caches.salt_of(req)
        outgoing.held = Held(pages, tokens, states, identity.weights())
        self._manager.decode.lend(outgoing, [event])
        self._count(tokens)
        return Loan(outgoing, tokens, locks)

    def _longest_prefix(self, req: Any, page_size: int) -> tuple[Any, int]:
        """A shorter key can match a still shorter prefix, such as an earlier checkpoint's."""
        tokens = reusable_tokens(req) if caches.is_current(req) else 0
        while tokens := tokens - tokens % page_size:
            found = self._tree.match(req, tokens)
            tokens = found.device_prefix_len
            if not tokens % page_size:
                return found.last_device_node, tokens
        return None, 0

    def _unlock(self, locks: list[Any]) -> None:
        for lock in locks:
            self._tree.unlock(lock)

    def _count(self, tokens: int) -> None:
        self._tokens += tokens
        self._manager.node.metrics.set(pull_tokens_held=self._tokens)
