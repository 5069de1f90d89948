"""One request on a decode rank, as SGLang's scheduler drives it."""

from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVReceiver

from sgl_disagg_ext.errors import LayoutError
from sgl_disagg_ext.plugin import reply
from sgl_disagg_ext.plugin.handle import RoomHandle, unusable_room
from sgl_disagg_ext.plugin.identity import prompt_length
from sgl_disagg_ext.plugin.intake import door, note_if_doorless
from sgl_disagg_ext.plugin.pools import plain_indices
from sgl_disagg_ext.plugin.recomputes import Recompute
from sgl_disagg_ext.protocol.facts import require_same
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.routing import ANY_DP_RANK, FIND_DP_RANK, Route
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.protocol.topology import Topology


def is_recomputed(req: Any) -> bool:
    """Decode itself will send it to prefill."""
    return bool(req.output_ids or getattr(req, "pd_rebootstrap_in_progress", False))


def choose_dp_rank(original: Callable[..., Any], queue: Any, req: Any) -> int:
    """On None, SGLang would ask prefill itself, with a call that blocks and sends no token."""
    if req.disagg_prefill_dp_rank is not None:
        return int(req.disagg_prefill_dp_rank)
    return ANY_DP_RANK if is_recomputed(req) else FIND_DP_RANK


class ExtKVReceiver(RoomHandle, BaseKVReceiver):
    # SGLang counts these to know how many acknowledgements to await; we keep our own account.
    bootstrap_infos = ()
    require_staging = False

    def __init__(self, mgr: Any, bootstrap_addr: str, bootstrap_room: int | None = None) -> None:
        self.route = Route(Incoming(bootstrap_room or 0), bootstrap_addr, FIND_DP_RANK)
        super().__init__(mgr, self.route.incoming)
        self.abort_notified = self._has_requested = False
        self.recompute: Recompute | None = None
        # What decode lends to prefill for this request, as a `Loan` of `reuse/lending.py`.
        self.loan: Any = None
        self._is_cleared = False
        # The arguments of `DecodeRank.request`.
        self._pages: tuple[Any, ...] | None = None
        if (req := mgr.next_request) is not None:
            incoming = self.route.incoming
            incoming.length, incoming.facts = prompt_length(req), mgr.identity.request(req)
            if mgr.node.shard.group_rank == 0:
                incoming.wants = reply.wants_of(req, is_recomputed(req))
            if is_recomputed(req):
                self.recompute = Recompute(self, req)
                mgr.recomputes[self.recompute] = None
        if why := unusable_room(self.bootstrap_room):
            self.give_up(why)

    def init(self, prefill_dp_rank: int) -> None:
        self.route.dp_rank = prefill_dp_rank
        note_if_doorless(self.route.address)
        self.kv_mgr.decode.connect(self.route)

    def poll(self) -> int:
        status = Status.FAILED if self.stale_weights() else super().poll()
        return self.recompute.shown(status) if self.recompute and not self._given_up else status

    def own_failure(self) -> Failure | None:
        return self.stale_weights() or super().own_failure()

    def builds_on_own_kv(self) -> bool:
        return self._pages is not None and self._pages[2] > 0

    def first_prefill(self) -> Topology | None:
        """None if the request is getting pages again, after a retraction."""
        return None if self._is_cleared or self.recompute else self.route.topology

    def stale_weights(self) -> Failure | None:
        """The KV may have arrived during a pause, and before this server's weights were updated."""
        if self.route.incoming.status is Status.SUCCESS:
            try:
                require_same(self.route.incoming.weights, self.kv_mgr.identity.weights())
            except LayoutError as error:
                return failure("mismatch", f"the KV arrived before a weight update, so {error}")
        return None

    def send_metadata(
        self,
        kv_indices: Any,
        aux_index: int | None = None,
        state_indices: Any = None,
        decode_prefix_len: int | None = None,
    ) -> None:
        states = plain_indices(self.kv_mgr.kv_args.state_types, state_indices)
        self._pages = kv_indices, states, decode_prefix_len or 0, aux_index
        if self.recompute is None:
            self.kv_mgr.decode.request(self.route.incoming, *self._pages)

    def request_if_linked(self) -> None:
        """A recompute may get its pages before its current try has its links."""
        incoming, recompute = self.route.incoming, self.recompute
        is_due = incoming.status is Status.WAITING_FOR_INPUT and not self._has_requested
        if is_due and recompute and recompute.payload is not None and self._pages:
            self._has_requested = True
            self.kv_mgr.decode.request(incoming, *self._pages)
            recompute.ask()

    def start_again(self, address: str, dp_rank: int) -> None:
        """Call this only once nothing of the last try can land."""
        old, new = self.route.incoming, Incoming(self.bootstrap_room)
        new.length, new.facts, new.wants = old.length, old.facts, old.wants
        new.rid, new.trace = old.rid, old.trace
        self._room, self.route, self._has_requested = new, Route(new, address, dp_rank), False
        self.init(dp_rank)

    def ensure_abort_notified(self, *, force_arm: bool = False) -> None:
        """SGLang now keeps the request's pages until `is_abort_release_safe`."""
        if not self.abort_notified:
            self.abort_notified = True
            self.kv_mgr.failed.setdefault(self.bootstrap_room, []).append(self.route.incoming)
            self.abort()

    def is_abort_release_safe(self) -> bool:
        return self.route.incoming.settled

    def give_up(self, why: Failure) -> None:
        super().give_up(why)
        if self.recompute is not None:
            self.recompute.is_last_try = True

    def failure_exception(self) -> None:
        self._let_go()
        super().failure_exception()

    def clear(self) -> None:
        self._let_go()
        super().clear()
        why = self.own_failure()
        if why is None or why.cause == "unreachable" or self.route.incoming.generation >= 0:
            return
        # No link carried the failure, so prefill would wait for this request in vain.
        if self.kv_mgr.node.shard.group_rank == 0:
            door().reject(self.route.address, self.bootstrap_room, why.detail)

    def _let_go(self) -> None:
        """SGLang calls both callers on all ranks alike, which keeps their lists and locks equal."""
        self.kv_mgr.recomputes.pop(self.recompute, None)
        if self.loan is not None:
            self.kv_mgr.reuse.recall(self.loan)
        self.recompute, self.loan, self._is_cleared = None, None, True
