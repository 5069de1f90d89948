"""What a sender and a receiver share: polling, aborting, and the error that the client sees."""

from typing import Any

import torch.distributed
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_parallel

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.plugin.tracing import identify
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.states import Room, Status

ABORTED = failure("aborted", "the request was aborted")
SIBLING_FAILED = failure("aborted", "another rank of this server gave the request up")


class RoomHandle:
    """The scheduler's side of a room. After an abort it polls as failed at once."""

    def __init__(self, mgr: Any, room: Room) -> None:
        self.kv_mgr = mgr
        self.bootstrap_room = room.room
        self._room = room
        self._given_up: Failure | None = None
        if mgr.next_request is not None:
            identify(room, mgr.next_request, mgr.node)

    def poll(self) -> int:
        return Status.FAILED if self._given_up else self._room.status

    def abort(self) -> None:
        self._give_up(ABORTED)

    def clear(self) -> None:
        if not self._room.ended:
            self._give_up(SIBLING_FAILED)

    def failed_by_requested_abort(self) -> bool:
        why = self.own_failure()
        return why is not None and why.cause == "aborted"

    def failure_exception(self) -> None:
        """The ranks exchange their causes here, because the client sees only rank 0's."""
        own = self.own_failure()
        known = [why for why in _from_every_rank(own) if why is not None]
        why = min(known, key=lambda why: why.cause == "aborted", default=SIBLING_FAILED)
        self._give_up(why)
        raise KVTransferError(self.bootstrap_room, f"{BACKEND_NAME} {why}", own is None)

    def own_failure(self) -> Failure | None:
        return self._room.failure or self._given_up

    def _give_up(self, why: Failure) -> None:
        if self._given_up is None:
            self._given_up = why
            self._fail(why)

    def _fail(self, why: Failure) -> None:
        manager = self.kv_mgr
        rank = manager.prefill if manager.node.role == "prefill" else manager.decode
        rank.fail(self._room, why)


def _from_every_rank(own: Failure | None) -> list[Failure | None]:
    parallel, found = get_parallel(), [own]
    for name in ("attn_tp", "attn_cp"):
        if (size := getattr(parallel, f"{name}_size")) > 1:
            gathered: list[list[Failure | None]] = [[]] * size
            group = getattr(parallel, f"{name}_group").cpu_group
            torch.distributed.all_gather_object(gathered, found, group=group)
            found = [each for of_one_rank in gathered for each in of_one_rank]
    return found


def unusable_room(room: int) -> Failure | None:
    """SGLang reads room 0 as "no metadata yet" and would wait for ever."""
    if 0 < room < 1 << 63:
        return None
    return failure("rejected", f"bootstrap_room must be from 1 to 2**63 - 1, not {room}")
