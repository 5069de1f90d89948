"""What a sender and a receiver share: polling, aborting, and the error that the client sees."""

from typing import Any, TypeVar

import torch.distributed
from sglang.srt.disaggregation.common.conn import KVTransferError
from sglang.srt.runtime_context import get_parallel

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.plugin.tracing import identify
from sgl_disagg_ext.protocol.failures import Failure, failure
from sgl_disagg_ext.protocol.states import Room, Status

T = TypeVar("T")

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
            mgr.next_request.mooncake_ext_handle = self

    def poll(self) -> int:
        return Status.FAILED if self._given_up else self._room.status

    def abort(self) -> None:
        self.give_up(ABORTED)

    def clear(self) -> None:
        if not self._room.ended:
            self.give_up(SIBLING_FAILED)

    def failed_by_requested_abort(self) -> bool:
        why = self.own_failure()
        return why is not None and why.cause == "aborted"

    def failure_exception(self) -> None:
        """The ranks exchange their causes here, because the client sees only rank 0's."""
        own = self.own_failure()
        known = [why for why in from_every_rank(own) if why is not None]
        why = min(known, key=lambda why: why.cause == "aborted", default=SIBLING_FAILED)
        self.give_up(why)
        raise KVTransferError(self.bootstrap_room, f"{BACKEND_NAME} {why}", own is None)

    def builds_on_own_kv(self) -> bool:
        """Whether KV that this server computed or cached earlier has yet to join newer KV."""
        raise NotImplementedError

    def own_failure(self) -> Failure | None:
        return self._room.failure or self._given_up

    def give_up(self, why: Failure) -> None:
        if self._given_up is None:
            self._given_up = why
            self._fail(why)

    def _fail(self, why: Failure) -> None:
        manager = self.kv_mgr
        rank = manager.prefill if manager.node.role == "prefill" else manager.decode
        rank.fail(self._room, why)


def _groups() -> list[tuple[int, Any]]:
    """Together, these hold the ranks that run a request in step."""
    parallel = get_parallel()
    sizes = {name: getattr(parallel, f"{name}_size") for name in ("attn_tp", "attn_cp")}
    return [(n, getattr(parallel, f"{name}_group").cpu_group) for name, n in sizes.items() if n > 1]


def from_every_rank(own: T) -> list[T]:
    found = [own]
    for size, group in _groups():
        gathered: list[list[T]] = [[]] * size
        torch.distributed.all_gather_object(gathered, found, group=group)
        found = [each for of_one_rank in gathered for each in of_one_rank]
    return found


def on_any_rank(is_so: bool) -> bool:
    return not least_of_ranks(not is_so)[0]


def least_of_ranks(*own: int) -> list[int]:
    """For each number, the least that any rank has. A flag is true if it is so on all."""
    numbers = torch.tensor([int(each) for each in own], device="cpu")
    for _, group in _groups():
        torch.distributed.all_reduce(numbers, torch.distributed.ReduceOp.MIN, group=group)
    return numbers.tolist()


def unusable_room(room: int) -> Failure | None:
    """SGLang reads room 0 as "no metadata yet" and would wait for ever."""
    if 0 < room < 1 << 63:
        return None
    return failure("rejected", f"bootstrap_room must be from 1 to 2**63 - 1, not {room}")
