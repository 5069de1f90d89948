"""One request on a prefill rank, as SGLang's scheduler drives it."""

import time
import weakref
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVSender, KVTransferMetric

from sgl_disagg_ext.plugin import reply
from sgl_disagg_ext.plugin.handle import RoomHandle, unusable_room
from sgl_disagg_ext.plugin.intake import door
from sgl_disagg_ext.plugin.pools import plain_indices
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.messages import MAX_REPLY_BYTES
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.pulls import Pull
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.transfer.offers import Computed


class ExtKVSender(RoomHandle, BaseKVSender):
    # Without this, SGLang's scheduler waits for the GPU while it copies page indices to the host.
    supports_host_tensor_indices = True
    # SGLang puts an event here when the next send's KV is still being written.
    _next_send_wait_event: Any = None
    # SGLang 0.5 puts it here.
    _early_send_wait_event: Any = None
    # For `forecasts.py`: where its last forecast ends, and how the next pass should begin.
    forecast_until = 0
    next_pass: tuple[int, int] | None = None
    # For `reuse/pulling.py`: whether it has seen this request, its pull, and what that has brought.
    has_weighed_pull = False
    pull: Pull | None = None
    pulled = range(0)

    def __init__(
        self,
        mgr: Any,
        bootstrap_addr: str,
        bootstrap_room: int,
        req_has_disagg_prefill_dp_rank: bool = False,
        **unused: Any,
    ) -> None:
        req, self.outgoing = mgr.next_request, Outgoing(bootstrap_room)
        super().__init__(mgr, self.outgoing)
        mgr.prefill.open(self.outgoing, mgr.identity.request(req) if req else {})
        self._pages_left, self._has_sent_all = 0, False
        self._req = req and weakref.ref(req)
        self._aux_index: int | None = None
        if why := unusable_room(bootstrap_room):
            self.give_up(why)
        elif mgr.node.shard.position.dp_size > 1 and not req_has_disagg_prefill_dp_rank:
            self._make_dp_rank_known()

    def init(self, num_kv_indices: int, aux_index: int | None = None) -> None:
        self._pages_left, self._aux_index = num_kv_indices, aux_index

    def poll(self) -> int:
        status = super().poll()
        is_pulling = self.pull is not None and not self.pull.settled
        return Status.BOOTSTRAPPING if is_pulling and status != Status.FAILED else status

    def pop_decode_prefix_len(self) -> int:
        return int(self.outgoing.prefix)

    def send(
        self,
        kv_indices: Any,
        state_indices: Any = None,
        num_kv_tokens: int | None = None,
        indices_event: Any = None,
    ) -> None:
        event = self._next_send_wait_event or self._early_send_wait_event
        self._next_send_wait_event = self._early_send_wait_event = None
        args = self.kv_mgr.kv_args
        tokens = len(kv_indices) * args.page_size if num_kv_tokens is None else num_kv_tokens
        self._pages_left -= len(kv_indices)
        computed = Computed(kv_indices, tokens, event, indices_event=indices_event)
        if self._pages_left <= 0:
            states = plain_indices(args.state_types, state_indices)
            weights = self.kv_mgr.identity.weights()
            computed = computed._replace(states=states, aux_index=self._aux_index, weights=weights)
            self._has_sent_all = True
            self._hand_over_reply()
            self._count_tokens()
        self.kv_mgr.prefill.send(self.outgoing, computed)

    def builds_on_own_kv(self) -> bool:
        """Once all is sent, decode compares the weights that computed it with its own."""
        return not self._has_sent_all

    def poll_pp_consensus(self) -> int:
        """Stage 0 can answer for all, because decode holds it back until each stage has matched."""
        return self.poll()

    poll_pp_release = poll_pp_consensus

    def get_transfer_metric(self) -> KVTransferMetric:
        outgoing = self.outgoing
        seconds = outgoing.seconds
        if seconds is None and outgoing.started is not None:
            seconds = time.monotonic() - outgoing.started
        return KVTransferMetric(transfer_latency_s=seconds, transfer_total_bytes=outgoing.bytes)

    def _hand_over_reply(self) -> None:
        """The first rank of each server is the one that answers the client."""
        outgoing, manager = self.outgoing, self.kv_mgr
        if outgoing.wants and manager.node.shard.group_rank == 0:
            results = manager.scheduler.batch_result_processor
            outgoing.reply = reply.take(self._req(), outgoing.wants, results)
            if (size := len(outgoing.reply)) > MAX_REPLY_BYTES:
                detail = f"the prompt's part of the reply has {size} bytes, not {MAX_REPLY_BYTES}"
                self.give_up(failure("rejected", f"{detail} or fewer"))

    def _count_tokens(self) -> None:
        """What was pulled may have been evicted again before the request was admitted."""
        if self._req is None or (req := self._req()) is None:
            return
        found, node = req.cached_tokens, self.kv_mgr.node
        pulled = len(range(self.pulled.start, min(self.pulled.stop, found)))
        computed = len(req.origin_input_ids) - found
        self.outgoing.sources = {"computed": computed, "cached": found - pulled, "pulled": pulled}
        for source, tokens in self.outgoing.sources.items() if node.shard.group_rank == 0 else ():
            node.metrics.count("prompt_tokens", source, tokens)

    def _make_dp_rank_known(self) -> None:
        manager, room = self.kv_mgr, self.bootstrap_room
        at, leads = manager.node.shard.position, manager.node.shard.group_rank == 0
        if not manager.serving.follows_room:
            if leads:
                manager.room_claims.claim(
                    room, lambda text: self._fail(failure("unreachable", text))
                )
        elif room % at.dp_size != at.dp_rank:
            detail = (
                f"DP rank {at.dp_rank} got the request, but its room implies {room % at.dp_size}; "
                "set SGLANG_DISAGGREGATION_FORCE_QUERY_PREFILL_DP_RANK=1 to route it freely"
            )
            self.give_up(failure("rejected", detail))
            if leads:
                door().reject(manager.bootstrap_address, room, detail)
