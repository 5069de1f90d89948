"""One request on a decode rank, as SGLang's scheduler drives it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver

from sgl_disagg_ext.plugin.handle import RoomHandle, unusable_room
from sgl_disagg_ext.plugin.identity import prompt_length
from sgl_disagg_ext.plugin.intake import door, note_if_doorless
from sgl_disagg_ext.plugin.pools import plain_indices
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.routing import ANY_DP_RANK, FIND_DP_RANK, Route


def choose_dp_rank(original: Callable[..., Any], queue: Any, req: Any) -> int:
    """On None, SGLang would ask prefill itself, with a call that blocks and sends no token."""
    if req.disagg_prefill_dp_rank is not None:
        return int(req.disagg_prefill_dp_rank)
    # A request with output is being recomputed, and decode itself will send it to prefill.
    recomputed = req.output_ids or getattr(req, "pd_rebootstrap_in_progress", False)
    return ANY_DP_RANK if recomputed else FIND_DP_RANK


class ExtKVReceiver(RoomHandle, BaseKVReceiver):
    # SGLang counts these to know how many acknowledgements to await; we keep our own account.
    bootstrap_infos = ()
    require_staging = False

    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int | None = None) -> None:
        self._incoming = Incoming(bootstrap_room or 0)
        super().__init__(mgr, self._incoming)
        self.route = Route(self._incoming, bootstrap_addr, FIND_DP_RANK)
        self.abort_notified = False
        if (req := mgr.next_request) is not None:
            self._incoming.length = prompt_length(req)
            self._incoming.facts = mgr.identity.request(req)
        if why := unusable_room(self.bootstrap_room):
            self._give_up(why)

    def init(self, prefill_dp_rank: int) -> None:
        self.route.dp_rank = prefill_dp_rank
        note_if_doorless(self.route.address)
        self.kv_mgr.decode.connect(self.route)

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        states = plain_indices(self.kv_mgr.kv_args.state_types, state_indices)
        self.kv_mgr.decode.request(
            self._incoming, kv_indices, states, decode_prefix_len or 0, aux_index
        )

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """SGLang now keeps the request's pages until `is_abort_release_safe`."""
        if not self.abort_notified:
            self.abort_notified = True
            self.kv_mgr.failed.setdefault(self.bootstrap_room, []).append(self._incoming)
            self.abort()

    def is_abort_release_safe(self) -> bool:
        return self._incoming.settled

    def clear(self) -> None:
        super().clear()
        why = self.own_failure()
        if why is None or why.cause == "unreachable" or self._incoming.generation >= 0:
            return
        # No link carried the failure, so prefill would wait for this request in vain.
        if self.kv_mgr.node.shard.group_rank == 0:
            door().reject(self.route.address, self.bootstrap_room, why.detail)
