"""SGLang's view of one rank's backend."""

import atexit
import logging
import math
from collections.abc import Callable
from typing import Any

from sglang.srt.disaggregation.base.conn import BaseKVManager
from sglang.srt.runtime_context import get_disagg, get_parallel, get_serving
from sglang.srt.utils.network import get_local_ip_auto

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.addresses import bare_host
from sgl_disagg_ext.bootstrap.client import BootstrapClient
from sgl_disagg_ext.bootstrap.lease import Lease, RoomClaims
from sgl_disagg_ext.decode.store import RetractionStore
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import budget, layerwise, placement
from sgl_disagg_ext.plugin.followers import health_reporter
from sgl_disagg_ext.plugin.handle import from_every_rank
from sgl_disagg_ext.plugin.identity import Identity
from sgl_disagg_ext.plugin.intake import note_if_doorless
from sgl_disagg_ext.plugin.memory import can_offload, is_cuda, memory_of, wire_for
from sgl_disagg_ext.plugin.recomputes import Recomputes
from sgl_disagg_ext.plugin.windows import WrittenWindows
from sgl_disagg_ext.protocol.frames import PROTOCOL_VERSION
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.topology import Registration
from sgl_disagg_ext.settings import MIB
from sgl_disagg_ext.transfer.decode import DecodeRank
from sgl_disagg_ext.transfer.node import Node
from sgl_disagg_ext.transfer.prefill import PrefillRank
from sgl_disagg_ext.transfer.recompute import OwnServer

# A process has one scheduler, and SGLang hands it to neither the manager nor most hooks.
_schedulers: list[Any] = []
_closers: list[Callable[[], None]] = []
# A step's bytes are spread over several bands and links.
_SMALLEST_SHARE_OF_A_STEP = 8


def current_scheduler() -> Any:
    if not _schedulers:
        raise ConfigError(f"{BACKEND_NAME}'s hooks did not run in this scheduler process.")
    return _schedulers[0]


def adopt_scheduler(scheduler: Any) -> None:
    _schedulers[:] = [scheduler]


def init_disaggregation(original: Callable[..., None], scheduler: Any) -> None:
    adopt_scheduler(scheduler)
    _log_where_sglang_does()
    original(scheduler)
    # Our own checksum takes the place of SGLang's.
    scheduler.kv_checksum_computer = None
    if get_disagg().disaggregation_mode == "decode":
        # SGLang would free a failed request's pages after this time, while a write may still land.
        scheduler.disagg_decode_transfer_queue.deferred_kv_release_timeout = math.inf
        budget.confirm_mamba_pool(scheduler.req_to_token_pool)
        caches = get_disagg().disaggregation_decode_enable_radix_cache
        if caches and not scheduler.tree_cache.disable and scheduler.tree_cache.supports_swa():
            WrittenWindows(scheduler, scheduler.disagg_decode_prealloc_queue)
    if placement.own_settings().reuse:
        _start_reuse(scheduler)


def _start_reuse(scheduler: Any) -> None:
    """These modules import SGLang's prefix cache, on which a server without reuse need not rely."""
    from sgl_disagg_ext.plugin.reuse.lending import Lending
    from sgl_disagg_ext.plugin.reuse.pulling import Pulling

    decodes = get_disagg().disaggregation_mode == "decode"
    queue = (
        scheduler.disagg_decode_prealloc_queue
        if decodes
        else scheduler.disagg_prefill_bootstrap_queue
    )
    queue.kv_manager.reuse = (Lending if decodes else Pulling)(queue.kv_manager, queue)


def _log_where_sglang_does() -> None:
    """Dynamo sets up SGLang's logger alone, so our lines would be dropped."""
    ours, theirs = logging.getLogger("sgl_disagg_ext"), logging.getLogger("sglang")
    if theirs.handlers and not ours.handlers:
        ours.handlers, ours.propagate = list(theirs.handlers), theirs.propagate
        ours.setLevel(ours.level or theirs.level)


def close_first(original: Callable[..., None], scheduler: Any) -> None:
    """A scheduler that stops in good order ends its transfers before it frees any memory."""
    while _closers:
        close = _closers.pop()
        atexit.unregister(close)
        close()
    original(scheduler)


def tend_recomputes(original: Callable[..., None], queue: Any) -> None:
    """SGLang calls `original` in each turn of decode's loop, on all its ranks."""
    current_scheduler().disagg_decode_prealloc_queue.kv_manager.recomputes.tend()
    original(queue)


class ExtKVManager(BaseKVManager):
    supports_deferred_decode_kv_release = True
    enable_deferred_decode_kv_release = True
    deferred_bootstrap = None
    # While SGLang makes a sender or a receiver, this is the request that it is for.
    next_request: Any = None
    # SGLang reads these two before it hands page indices to a sender without waiting for the GPU.
    kv_shard_size = 1
    enable_all_cp_ranks_for_transfer = False

    def __init__(
        self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: Any = False
    ) -> None:
        self.kv_args, self.scheduler = args, current_scheduler()
        scheduler, settings = self.scheduler, placement.own_settings()
        host, role = bare_host(get_local_ip_auto()), disaggregation_mode.value
        memory = memory_of(scheduler, args)
        cuda = is_cuda(scheduler.token_to_kv_pool_allocator.get_kvcache())
        wire = wire_for(host, args, settings, memory.copier, cuda)
        pull_wire = wire_for(host, args, settings, memory.copier, cuda) if settings.reuse else None
        self.identity = Identity(scheduler, args, settings.unchecked_facts())
        requests = scheduler.req_to_token_pool
        limits = placement.own_limits() | {
            "about": self.identity.about,
            "most_requests": requests.size + getattr(requests, "pre_alloc_size", 0),
        }
        steps = None
        if settings.layerwise and role == "prefill":
            step_bytes = wire.costs.layer_step_bytes(settings.layer_step_kb)
            steps = layerwise.steps_for(scheduler, memory.shard.layout, step_bytes)
            limits["least_step_bytes"] = step_bytes // _SMALLEST_SHARE_OF_A_STEP
        self.node = Node(role, host, memory, wire, settings, pull_wire, **limits)
        if role == "prefill":
            self._start_prefill()
            if steps is not None:
                layerwise.Layerwise(scheduler, self.prefill, steps)
        else:
            self._start_decode()

    def _start_prefill(self) -> None:
        self.prefill = PrefillRank(self.node, health_reporter())
        _closers.append(atexit.register(self.prefill.close))
        self.serving = placement.own_serving()
        self.bootstrap_address = placement.agreed_bootstrap_address()
        self._client = BootstrapClient(
            self.node.settings, self.node.limits.peer_timeout, key=placement.agreed_server_key()
        )
        self.prefill.join(OwnServer(self._client, self.bootstrap_address, get_serving().api_key))
        note_if_doorless(self.bootstrap_address)
        position = self.node.shard.position
        if position.dp_size > 1:
            self.room_claims = RoomClaims(self._client, self.bootstrap_address, position.dp_rank)
        self.register_to_bootstrap()

    def _start_decode(self) -> None:
        self.decode = DecodeRank(self.node, health_reporter())
        _closers.append(atexit.register(self.decode.close))
        if (lending := self.decode.lending) is not None:
            self.decode.inbound.lenders = tuple(from_every_rank(lending.record))
        self.recomputes = Recomputes()
        # Failed requests that SGLang has not released yet, by room.
        self.failed: dict[int, list[Incoming]] = {}
        if get_disagg().disaggregation_decode_retraction_backup == BACKEND_NAME:
            self.store = self._build_store()

    def register_to_bootstrap(self) -> None:
        layout = self.node.shard.layout
        registration = Registration(PROTOCOL_VERSION, self.prefill.record, layout, self.serving)
        self._lease = Lease(self._client, self.bootstrap_address, registration)

    def should_verify_kv_checksum(self, bootstrap_addr: str) -> bool:
        """SGLang need not, because the backend has compared its own checksums."""
        return False

    def is_abort_release_safe(self, room: int, required_acks: int) -> bool:
        return all(incoming.settled for incoming in self.failed.get(room, ()))

    def clear_deferred_abort_state(self, room: int) -> None:
        if unsettled := [each for each in self.failed.pop(room, ()) if not each.settled]:
            self.failed[room] = unsettled

    def submit_prefill_recompute(self, kv_receiver: Any, payload: dict[str, Any]) -> None:
        kv_receiver.recompute.payload = payload
        kv_receiver.request_if_linked()

    def _build_store(self) -> RetractionStore:
        node = self.node
        costs = RetractionStore.row_costs(node.shard)
        if node.shard.position.pp_size > 1:
            stages = get_parallel().pp_group.all_gather_object(costs)
            costs = {name: max(stage.get(name, 0) for stage in stages) for name in costs}
        usable = can_offload(current_scheduler().token_to_kv_pool_allocator)
        capacity = int(node.settings.retraction_store_mb * MIB) if usable else 0
        node.metrics.set(retraction_store_capacity_bytes=capacity)
        return RetractionStore(node.shard, node.addresses, node.copier, capacity, costs)
