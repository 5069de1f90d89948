"""Prefill's part: before a request is admitted, it pulls what decode holds and its cache lacks.

SGLang calls `finalize_bootstrap` on all ranks alike, once each of them reports that the request
may go on. The first call starts a pull, and keeps the request in its queue. Each rank then holds
its report back until its own part has ended, and the second call puts the KV into the cache.
Admission finds an ordinary hit there, or else computes the tokens.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sglang.srt.runtime_context import get_schedule

from sgl_disagg_ext.plugin import caches
from sgl_disagg_ext.plugin.handle import ABORTED, least_of_ranks
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.plugin.reuse.tree import (
    STATE,
    TOKENS,
    WINDOW,
    Prefix,
    Span,
    Tree,
    reusable_tokens,
)
from sgl_disagg_ext.plugin.tracing import identify
from sgl_disagg_ext.protocol.pulls import Pull
from sgl_disagg_ext.protocol.speeds import ComputeSpeed, LinkSpeed
from sgl_disagg_ext.protocol.states import Status

Original = Callable[..., Any]

# A pull must leave this share of each pool to the requests that are being computed.
_KEPT_SHARE = 0.25
# A pull is given up after twice the time that it was to save, and this long on top.
_SLACK_SECONDS = 0.25


@dataclass(eq=False)
class Job:
    req: Any
    pull: Pull
    # What this server's own cache has, its lock, and the memory that is being filled.
    prefix: Prefix
    lock: Any
    span: Span
    key: str | None


class Pulling:
    def __init__(self, manager: Any, queue: Any) -> None:
        self._manager, self._scheduler = manager, manager.scheduler
        self._rank, self._node = manager.prefill.pulling, manager.node
        self._tree = Tree(self._scheduler, manager.kv_args.state_types)
        self._jobs: dict[Any, Job] = {}
        self._compute = ComputeSpeed()
        # By decode server.
        self._links: dict[str, LinkSpeed] = {}
        # For each batch in flight, by the id of its result: its tokens, and its launch's two ends.
        self._batches: dict[int, tuple[int, float, float]] = {}
        self._last_result = 0.0
        for owner, name, hook in (
            (queue, "finalize_bootstrap", self._finalize),
            (queue, release().bootstrap_turn, self._drop_abandoned),
            (self._scheduler, "is_fully_idle", self._is_idle),
            (self._scheduler, "run_batch", self._time_launch),
            (self._scheduler, "process_batch_result", self._time_result),
        ):
            setattr(owner, name, partial(hook, getattr(owner, name)))

    def _finalize(self, original: Original, req: Any) -> bool:
        sender = req.mooncake_ext_handle
        if sender in self._jobs:
            self._finish(self._jobs[sender])
        elif sender is not None and not sender.has_weighed_pull:
            sender.has_weighed_pull = True
            if self._start(req, sender):
                return False
        return bool(original(req))

    def _start(self, req: Any, sender: Any) -> bool:
        tree, lender, lent = self._tree, sender.outgoing.lender, sender.outgoing.lent
        stop, negated = least_of_ranks(lent, -lent)
        if not 0 < stop == -negated <= reusable_tokens(req) or stop % tree.page_size:
            return False
        own = tree.match(req, reusable_tokens(req))
        start = len(own.slots)
        if (saved := stop - start - own.on_host) <= 0:
            return False
        worth = self._node.settings.pull_seconds or self._compute.seconds_for(saved)
        expected = self._speed_of(lender).seconds_for(stop - start, time.monotonic())
        is_linked, is_faster = least_of_ranks(lender in self._rank.pulls.ready, expected < worth)
        if not (is_linked and is_faster):
            self._count("not_faster" if is_linked else "no_link")
            return False
        lock = tree.lock(own)
        if (span := self._allocate(stop - start)) is None:
            tree.unlock(lock)
            self._count("no_room")
            return False
        pull = sender.pull = Pull(req.bootstrap_room, lender, start, stop)
        pull.facts = sender.outgoing.facts | caches.salt_of(req)
        identify(pull, req, self._node, "kv_pull")
        self._jobs[sender] = Job(req, pull, own, lock, span, req.extra_key)
        self._report_use()
        pages, states, listed = tree.on_host(span)
        # A pass in flight may still use pages that were freed while it ran.
        events = listed, tree.after_passes()
        self._rank.start(pull, pages, states, self._patience(worth), events)
        return True

    def _patience(self, worth: float) -> float:
        settings = self._node.settings
        return settings.pull_seconds or min(2 * worth + _SLACK_SECONDS, settings.write_timeout)

    def _allocate(self, tokens: int) -> Span | None:
        """The request that is being computed, and the next in line, must still fit."""
        scheduler, tree = self._scheduler, self._tree
        ahead = scheduler.chunked_req, next(iter(scheduler.waiting_queue), None)
        needed = sum(len(req.origin_input_ids) + tree.page_size for req in ahead if req is not None)
        chunk = max(get_schedule().chunked_prefill_size or 0, 0) or needed
        needs = {TOKENS: needed, WINDOW: min(needed, chunk + tree.window), STATE: 0}
        sizes = tree.sizes(tokens)
        for name, room in tree.rooms().items():
            if room.spare - sizes[name] < max(needs[name], _KEPT_SHARE * room.size):
                return None
        return tree.allocate(tokens)

    def _finish(self, job: Job) -> None:
        req, pull = job.req, job.pull
        # The weights may have been updated, or the cache flushed, since the KV was asked for.
        is_valid = req.extra_key == job.key and pull.weights == self._manager.identity.weights()
        (has_arrived,) = least_of_ranks(pull.status is Status.SUCCESS and is_valid)
        if has_arrived:
            self._tree.insert(req, job.prefix, job.span)
            req.mooncake_ext_handle.pulled = range(pull.prefix, pull.length or 0)
        else:
            self._tree.free(job.span)
        self._count("pulled" if has_arrived else "failed")
        if pull.failure is None or pull.failure.cause == "timeout":
            speed = self._speed_of(pull.lender)
            speed.note(len(job.span[TOKENS]), pull.took, time.monotonic())
        self._forget(job)

    def _drop_abandoned(self, original: Original, *args: Any, **kwargs: Any) -> Any:
        """A scatter may still run when its request ends, and its pages must wait for that."""
        result = original(*args, **kwargs)
        if abandoned := [job for job in self._jobs.values() if job.req.finished()]:
            for job in abandoned:
                self._rank.fail(job.pull, ABORTED)
            settled = least_of_ranks(*(job.pull.settled for job in abandoned))
            for job in (job for job, is_so in zip(abandoned, settled, strict=True) if is_so):
                self._tree.free(job.span)
                self._forget(job)
        return result

    def _forget(self, job: Job) -> None:
        self._tree.unlock(job.lock)
        del self._jobs[job.req.mooncake_ext_handle]
        self._report_use()

    def _is_idle(self, original: Original, for_health_check: bool = False, **options: Any) -> bool:
        """An idle scheduler may flush its pools, and takes pages that nobody lists for a leak."""
        return bool(original(for_health_check, **options)) and (for_health_check or not self._jobs)

    def _time_launch(self, original: Original, batch: Any, *args: Any, **kwargs: Any) -> Any:
        tokens = batch.extend_num_tokens if batch.forward_mode.is_extend() else 0
        began, result = time.monotonic(), original(batch, *args, **kwargs)
        self._batches[id(result)] = tokens or 0, began, time.monotonic()
        return result

    def _time_result(self, original: Original, batch: Any, result: Any) -> Any:
        """Under the overlap scheduler, a batch runs from the end of the one before it.

        But if its launch blocks, as on a CPU, it has already run when that one's result is taken.
        """
        tokens, began, launched = self._batches.pop(id(result), (0, 0.0, 0.0))
        outcome, now = original(batch, result), time.monotonic()
        self._compute.note(tokens, max(launched - began, now - max(began, self._last_result)))
        self._last_result = now
        return outcome

    def _speed_of(self, lender: Any) -> LinkSpeed:
        if (server := lender.hello.server) not in self._links:
            linked = {link.hello.server for link in self._rank.pulls.ready}
            self._links = {name: x for name, x in self._links.items() if name in linked}
        return self._links.setdefault(server, LinkSpeed())

    def _count(self, outcome: str) -> None:
        if self._node.shard.group_rank == 0:
            self._node.metrics.count("pulls", outcome)

    def _report_use(self) -> None:
        tokens = sum(len(job.span[TOKENS]) for job in self._jobs.values())
        self._node.metrics.set(pull_tokens_held=tokens)
