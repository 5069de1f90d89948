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
from sgl_disagg_ext.plugin.reuse.last_steps import LastSteps
from sgl_disagg_ext.plugin.reuse.tree import Prefix, Tree, reusable_tokens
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
        self._tokens, self._last_steps = 0, LastSteps(self._tree.after_passes)
        scheduler = manager.scheduler
        scheduler.process_batch_result = partial(self._note_ends, scheduler.process_batch_result)
        queue._pre_alloc = partial(self._allocate_and_lend, queue._pre_alloc)

    def recall(self, loan: Loan) -> None:
        """All ranks must call this in the same turn."""
        self._manager.decode.recall(loan.outgoing)
        self._unlock(loan.locks)
        self._count(-loan.tokens)

    def _note_ends(self, original: Callable[..., Any], batch: Any, result: Any) -> Any:
        outcome = original(batch, result)
        self._last_steps.note(batch.reqs)
        return outcome

    def _allocate_and_lend(self, original: Callable[..., Any], req: Any, *a: Any, **k: Any) -> Any:
        """The request gets its own memory first, so a loan never keeps it out."""
        result, receiver = original(req, *a, **k), getattr(req, "mooncake_ext_handle", None)
        if receiver is None or (prefill := receiver.first_prefill()) is None:
            return result
        may_lend = prefill.serving.pulls and not self._tree.is_loading
        if may_lend and (loan := self._lend(req, prefill.layouts[0].page_size)):
            receiver.loan, receiver.route.incoming.lends = loan, loan.tokens
        return result

    def _lend(self, req: Any, their_page_size: int) -> Loan | None:
        tree = self._tree
        if (prefix := self._longest_prefix(req, lcm(tree.page_size, their_page_size))) is None:
            return None
        # Prefill's cache takes every row of the window's pages for valid, so all of them are sent.
        window = ceil_div(tree.window_tokens(their_page_size), tree.page_size) * tree.page_size
        tokens = len(prefix.slots)
        span = tree.span_of(req, prefix, min(window, tokens))
        if span is None or (locks := self._lock(req, prefix, min(window, tokens))) is None:
            return None
        pages, states, event = tree.on_host(span)
        outgoing = Outgoing(req.bootstrap_room)
        outgoing.facts = req.mooncake_ext_handle.route.incoming.facts | caches.salt_of(req)
        outgoing.held = Held(pages, tokens, states, self._manager.identity.weights())
        steps = self._last_steps.awaited_by(req.origin_input_ids)
        self._manager.decode.lend(outgoing, [event, *steps])
        self._count(tokens)
        return Loan(outgoing, tokens, locks)

    def _longest_prefix(self, req: Any, page_size: int) -> Prefix | None:
        """A shorter key can match a still shorter prefix, such as an earlier checkpoint's."""
        tokens = reusable_tokens(req) if caches.is_current(req) else 0
        while tokens := tokens - tokens % page_size:
            prefix = self._tree.match(req, tokens)
            if (tokens := len(prefix.slots)) and not tokens % page_size:
                return prefix
        return None

    def _lock(self, req: Any, prefix: Prefix, window: int) -> list[Any] | None:
        """One lock covers a window in this server's pages. Prefill's may reach further back."""
        tree, stop, before = self._tree, len(prefix.slots), self._tree.rooms()
        step = tree.window_tokens(tree.page_size) or stop
        ends = range(stop - step, stop - window, -step)
        prefixes = [prefix, *(tree.match(req, end) for end in ends)]
        locks = [tree.lock(each) for each in prefixes]
        is_whole = [len(each.slots) for each in prefixes[1:]] == list(ends)
        if is_whole and all(
            room.spare >= min(before[name].spare, _KEPT_SHARE * room.size)
            for name, room in tree.rooms().items()
        ):
            return locks
        self._unlock(locks)
        return None

    def _unlock(self, locks: list[Any]) -> None:
        for lock in locks:
            self._tree.unlock(lock)

    def _count(self, tokens: int) -> None:
        self._tokens += tokens
        self._manager.node.metrics.set(pull_tokens_held=self._tokens)
