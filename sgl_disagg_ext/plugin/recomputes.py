"""Has a retracted request computed again, by its own prefill or else by another linked one.

SGLang sees one receiver. Behind it, each try is a transfer of its own into the same pages. A
server's ranks must all try the same prefill, so they move on together, in `Recomputes.tend`.
"""

import logging
import secrets
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
from sglang.srt.runtime_context import get_serving

from sgl_disagg_ext.addresses import split_address
from sgl_disagg_ext.plugin.caches import callers_key
from sgl_disagg_ext.plugin.handle import from_every_rank, on_any_rank
from sgl_disagg_ext.plugin.recompute_jobs import Job, media_of
from sgl_disagg_ext.plugin.release import release
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.states import Status

if TYPE_CHECKING:
    from sgl_disagg_ext.plugin.receiver import ExtKVReceiver

logger = logging.getLogger(__name__)

_MOST_TRIES = 4
_MOVED = failure("aborted", "the request is being recomputed elsewhere")


def can_recompute(req: Any) -> bool:
    """A job has token ids and the client's media, but no embeddings or attention masks."""
    has_embeddings = req.input_embeds is not None or req.positional_embed_overrides is not None
    lacks_media = req.multimodal_inputs is not None and media_of(req) is None
    return not (has_embeddings or lacks_media or getattr(req, "bidir_prefix_len", -1) >= 0)


class View(NamedTuple):
    """What one rank knows of a try that some rank has lost."""

    has_failed: bool
    # The address and DP rank of each prefill that it could try next.
    choices: frozenset[tuple[str, int]]
    # Whether no write of this try can still land, and whether it has waited too long for that.
    is_settled: bool
    is_overdue: bool


class Recompute:
    def __init__(self, receiver: "ExtKVReceiver", req: Any) -> None:
        self.receiver, self._req = receiver, req
        self._manager = receiver.kv_mgr
        # SGLang's own description of the request. It comes once the request has pages.
        self.payload: dict[str, Any] | None = None
        self.is_last_try = False
        self._tried: list[str] = []
        self._lost_at: float | None = None

    def shown(self, status: int) -> int:
        """What SGLang is told while another try may follow."""
        if self.is_last_try and status == Status.FAILED:
            return status
        if self.payload is not None:
            return status if status == Status.SUCCESS and not self._lost_at else Status.TRANSFERRING
        return Status.BOOTSTRAPPING if status == Status.FAILED else status

    def ask(self) -> None:
        """Call this once the try has its links, and has named its pages."""
        route = self.receiver.route
        if not can_recompute(self._req):
            detail = "it cannot be recomputed, because prefill would lack its embeddings or media"
            self.receiver.give_up(failure("recompute", detail))
        elif self._manager.node.shard.group_rank == 0 and route.topology is not None:
            job = self._job(route.address, route.dp_rank if route.topology.dp_size > 1 else None)
            body = msgspec.json.encode(job)
            self._manager.decode.recompute(route.incoming, body, get_serving().api_key)

    def is_lost(self) -> bool:
        if self.is_last_try:
            return False
        route, linked = self.receiver.route, self._manager.decode.linked
        # It would take 10 s to learn that the prefill's host has gone.
        is_unlinked = route.incoming.status is Status.BOOTSTRAPPING and bool(linked)
        return self._has_failed() or (is_unlinked and route.address not in dict(linked))

    def view(self) -> View:
        route, is_stale = self.receiver.route, self.receiver.stale_weights() is not None
        spent = self._tried if is_stale else [*self._tried, route.address]
        # A pipeline's stages do not move together, so one could keep the KV of an earlier try.
        is_stuck = self.payload is not None and self._manager.node.shard.position.pp_size > 1
        linked = () if is_stuck or len(spent) >= _MOST_TRIES else self._manager.decode.linked
        return View(
            self._has_failed(),
            frozenset(each for each in linked if each[0] not in spent),
            self.payload is None or route.incoming.settled,
            self._lost_at is not None and time.monotonic() > self._lost_at + GRACE_SECONDS,
        )

    def move_on(self, views: list[View]) -> None:
        choices = sorted(frozenset.intersection(*(view.choices for view in views)))
        if not choices or any(view.is_overdue for view in views):
            self.is_last_try = any(view.has_failed for view in views)
            return
        receiver = self.receiver
        self._manager.decode.fail(receiver.route.incoming, _MOVED)
        self._lost_at = self._lost_at or time.monotonic()
        if all(view.is_settled for view in views):
            address, dp_rank = choices[receiver.bootstrap_room % len(choices)]
            logger.info("Room %d is recomputed by %s.", receiver.bootstrap_room, address)
            self._tried.append(receiver.route.address)
            self._lost_at = None
            # A later recompute of this request starts there.
            self._req.bootstrap_host, self._req.bootstrap_port = split_address(address)
            self._req.disagg_prefill_dp_rank = dp_rank
            receiver.start_again(address, dp_rank)

    def _has_failed(self) -> bool:
        has_ended = self.receiver.route.incoming.status is Status.FAILED
        return has_ended or self._lost_at is not None or self.receiver.stale_weights() is not None

    def _job(self, address: str, dp_rank: int | None) -> Job:
        req, payload = self._req, self.payload or {}
        media = None if req.multimodal_inputs is None else media_of(req)
        return Job(
            tokens=list(release().computed_output(req)) if media else payload["input_ids"],
            media=media,
            address=split_address(address),
            # Prefill may still know an earlier try by the request's own id.
            rid=f"{req.rid}-recompute-{secrets.token_hex(4)}",
            bootstrap_room=req.bootstrap_room,
            disagg_prefill_dp_rank=dp_rank,
            lora_path=self._manager.identity.adapter_name(req.lora_id),
            extra_key=callers_key(req, payload["extra_key"]),
            cache_salt=payload.get("cache_salt"),
            routing_key=req.routing_key,
            priority=req.priority,
            return_routed_experts=req.return_routed_experts,
            routed_experts_start_len=getattr(req, "mooncake_ext_experts_start", 0),
        )


class Recomputes(dict[Recompute, None]):
    """Those of one rank. Its siblings have the same ones, in the same order."""

    def tend(self) -> None:
        for recompute in self:
            recompute.receiver.request_if_linked()
        if self and on_any_rank(any(recompute.is_lost() for recompute in self)):
            own = [(recompute.is_lost(), recompute.view()) for recompute in self]
            for recompute, *of_ranks in zip(self, *from_every_rank(own), strict=True):
                if any(is_lost for is_lost, _ in of_ranks):
                    recompute.move_on([view for _, view in of_ranks])
