"""What differs between SGLang's releases. The rest of this package asks `release()` for it.

This loads in every SGLang process, so each method imports what it needs from SGLang itself.
"""

from collections.abc import Callable
from functools import cache
from importlib import metadata
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from sgl_disagg_ext.errors import ConfigError

# We hook SGLang's internals, which any release may change.
TESTED_SGLANG = SpecifierSet(">=0.5.21,<1.1")

_RETIRER = "managers.scheduler_components.request_retirer.RequestRetirer"


class Release1_0:
    last_resolution_step = "validate_training_free_loop"
    # The targets of hooks, under `sglang.srt`.
    checksum_factory = "disaggregation.checksum.KvChecksumComputer.for_kv_args"
    queued_abort = f"{_RETIRER}.abort"
    rejection = f"{_RETIRER}.retire_unadmitted"
    retraction = "managers.schedule_batch.retract_decode"
    # These say whether a request that a pause retracts can go on.
    retractions_without_backup: tuple[str, ...] = (f"{_RETIRER}.retract",)
    # SGLang puts an event here on a sender while the KV of its next send is still being written.
    send_event = "_next_send_wait_event"
    # Whether `forecasts.py` knows this release's requests and pools.
    forecasts_pages = True
    # Prefill calls this method of its bootstrap queue in each turn of its loop.
    bootstrap_turn = "move_bootstrapped"

    def dp_size(self, parallel: Any) -> int:
        return int(parallel.num_dp_ranks)

    def transfer_of(self, queue: Any, req: Any) -> tuple[int, Any]:
        """The tokens and the state payloads that a transfer of `req` would have now."""
        from sglang.srt.disaggregation.utils import pre_alloc_fill_len

        tokens = pre_alloc_fill_len(req)
        return tokens, queue.state_transfer_payloads(req, total_prefix_len=0, seq_len=tokens)

    def steps_in_flight(self, scheduler: Any) -> Any:
        """The overlap scheduler's deque of steps whose results it has yet to take."""
        return scheduler.inflight_steps

    def batch_and_result(self, step: Any) -> tuple[Any, Any]:
        return step.batch, step.result

    def retract(self, original: Callable[..., Any], batch: Any, retirer: Any) -> Any:
        return original(batch=batch, request_retirer=retirer)

    def state_can_be_copied(self, allocator: Any) -> bool:
        return allocator.state is None or bool(allocator.state.backs_up_state)

    def spreads_the_index_by_token(self) -> bool:
        """Under DCP, Kimi-K3.1 deals out the tokens of its sparse-attention index too."""
        from sglang.srt.layers.dcp.layout import dsa_shards_index_k

        return bool(dsa_shards_index_k())

    def prepare_recompute(self, req: Any) -> None:
        req.time_stats.set_retract_time()

    def computed_output(self, req: Any) -> Any:
        """The output tokens that have KV, which prefill gets as part of a recomputed prompt."""
        return req.output_ids[:-1]

    def is_paused(self, scheduler: Any) -> bool:
        return bool(scheduler.pause_state.paused)

    def is_last_chunk(self, batch: Any, req: Any) -> bool:
        return req is not batch.chunked_req

    def ask_for_admin_key(self, path: str, route: Callable[..., Any]) -> None:
        """The route then needs the server's admin key, or else its API key, if it has either."""
        from sglang.srt.utils import auth

        auth.AUTH_LEVELS[path] = auth.AuthLevel.ADMIN_OPTIONAL

    def hold_for_recompute(self, queue: Any, req: Any) -> None:
        """Takes a retracted request out of its queue until the pause ends."""
        self.prepare_recompute(req)
        queue.hold_rebootstrap(req)

    def discard_backup(self, req: Any, tree_cache: Any) -> None:
        from sglang.srt.mem_cache import common

        common.discard_kv_cache_backup(req, tree_cache)

    def forget_encoded_media(self) -> None:
        from sglang.srt.managers.scheduler import clear_mm_embedding_cache

        clear_mm_embedding_cache()

    def to_host(self, indices: Any) -> Any:
        """The copy is made on the current stream, and nobody waits for it."""
        from sglang.srt.utils.device import async_d2h

        return async_d2h(indices)

    def cache_key(self, req: Any, is_paired: bool) -> Any:
        from sglang.srt.mem_cache.radix_cache import RadixKey

        return RadixKey.from_req(req, req.origin_input_ids, is_bigram=is_paired)

    def evicted_from_window(self, core: Any, key: Any, start: int, stop: int) -> bool:
        from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

        return bool(core.swa_tombstone_ranges(key, start, stop, ComponentType.SWA))

    def evictable_window(self, cache: Any) -> int:
        return int(cache.window_evictable_size(self.window_name(cache)))

    def window_name(self, cache: Any) -> Any:
        return cache.window_sub_pools()[0][0]

    def insertions(self, cache: Any) -> tuple[str, ...]:
        """The methods by which a running or a finished request enters the prefix cache."""
        return ("checkpoint",)

    def window_to_evict(self, cache: Any, tokens: int) -> dict[str, Any]:
        """As a field of `EvictParams`."""
        return {"window_num_tokens": {self.window_name(cache): tokens} if tokens else {}}

    def recomputes_window(self, cache: Any) -> bool:
        return bool(cache.window_reprefill_tail_tokens())


class Release0_5(Release1_0):
    last_resolution_step = "validate_deepep_v2_dispatch_token_budget"
    checksum_factory = "disaggregation.checksum.KvChecksumComputer.__init__"
    queued_abort = rejection = "managers.scheduler.Scheduler._release_aborted_request"
    retraction = "managers.schedule_batch.ScheduleBatch.retract_decode"
    retractions_without_backup = ()
    send_event = "_early_send_wait_event"
    forecasts_pages = False
    bootstrap_turn = "pop_bootstrapped"

    def dp_size(self, parallel: Any) -> int:
        """In 0.5.21, `dp_size` counts the groups of DP attention too."""
        return int(max(parallel.dp_size, parallel.attn_dp_size))

    def spreads_the_index_by_token(self) -> bool:
        return False

    def transfer_of(self, queue: Any, req: Any) -> tuple[int, Any]:
        """These releases have no function for the payloads. Every other state is in KV pages."""
        tokens, requests = queue._pre_alloc_fill_len(req), queue.req_to_token_pool
        allocator, row = queue.token_to_kv_pool_allocator, req.kv.req_pool_idx
        page_size, payloads = allocator.page_size, []
        first_slots = requests.req_to_token[row, :tokens:page_size]
        for kind in queue.kv_manager.kv_args.state_types:
            if kind == "mamba":
                slot = requests.req_index_to_mamba_index_mapping[row : row + 1]
                indices = requests.translate_mamba_indices(slot)
            elif kind in ("swa", "block_scale_swa"):
                first_page = max(0, tokens - queue.scheduler.sliding_window_size) // page_size
                slots = allocator.translate_swa_indices_for_transfer(first_slots[first_page:])
                indices = slots // page_size
            elif kind == "dsa_tail":
                indices = first_slots.new_tensor([row])
            else:
                indices = first_slots // page_size
            payloads.append(indices.cpu().numpy())
        return tokens, payloads

    def steps_in_flight(self, scheduler: Any) -> Any:
        return getattr(scheduler, "result_queue", None)

    def batch_and_result(self, step: Any) -> tuple[Any, Any]:
        return step[0], step[1]

    def retract(self, original: Callable[..., Any], batch: Any, retirer: Any) -> Any:
        return original(batch)

    def state_can_be_copied(self, allocator: Any) -> bool:
        return True

    def prepare_recompute(self, req: Any) -> None:
        """Here the last token leaves the output until the recomputed KV has arrived."""
        super().prepare_recompute(req)
        if req.output_ids:
            req.pd_rebootstrap_forced_output_id = req.output_ids.pop()
        req.pd_rebootstrap_in_progress = True

    def computed_output(self, req: Any) -> Any:
        return req.output_ids

    def is_paused(self, scheduler: Any) -> bool:
        return bool(scheduler._engine_paused)

    def is_last_chunk(self, batch: Any, req: Any) -> bool:
        return bool(req.inflight_middle_chunks <= 0)

    def ask_for_admin_key(self, path: str, route: Callable[..., Any]) -> None:
        from sglang.srt.utils import auth

        auth.auth_level(auth.AuthLevel.ADMIN_OPTIONAL)(route)

    def hold_for_recompute(self, queue: Any, req: Any) -> None:
        queue.retracted_queue.remove(req)
        super().hold_for_recompute(queue, req)

    def discard_backup(self, req: Any, tree_cache: Any) -> None:
        from sglang.srt.mem_cache import common
        from sglang.srt.runtime_context import get_disagg

        backend = get_disagg().disaggregation_decode_retraction_backup
        common.discard_kv_cache_backup(req, tree_cache, backend)

    def forget_encoded_media(self) -> None:
        """These releases keep the encoder's results through a flush too."""

    def to_host(self, indices: Any) -> Any:
        from sglang.srt.utils.common import async_d2h

        return async_d2h(indices)

    def cache_key(self, req: Any, is_paired: bool) -> Any:
        from sglang.srt.mem_cache.radix_cache import RadixKey

        return RadixKey(req.origin_input_ids, req.extra_key, is_paired, cache_salt=req.cache_salt)

    def evicted_from_window(self, core: Any, key: Any, start: int, stop: int) -> bool:
        return bool(core.swa_tombstone_ranges(key, start, stop))

    def evictable_window(self, cache: Any) -> int:
        return int(cache.swa_evictable_size())

    def window_name(self, cache: Any) -> Any:
        from sglang.srt.mem_cache.unified_cache.component_type import ComponentType

        return ComponentType.SWA

    def insertions(self, cache: Any) -> tuple[str, ...]:
        """0.5.21 has one for each."""
        has_one = hasattr(cache, "checkpoint")
        return ("checkpoint",) if has_one else ("cache_unfinished_req", "insert_req")

    def window_to_evict(self, cache: Any, tokens: int) -> dict[str, Any]:
        return {"swa_num_tokens": tokens}

    def recomputes_window(self, cache: Any) -> bool:
        return bool(cache.swa_reprefill_tail_tokens())


# Each adapter serves from its release on.
ADAPTERS = {Version("0"): Release0_5, Version("1.0.dev0"): Release1_0}


def installed_version(*distributions: str) -> str | None:
    for name in distributions:
        try:
            return metadata.version(name)
        except metadata.PackageNotFoundError:
            continue
    return None


def check_sglang(version: str | None) -> None:
    if version is None or not TESTED_SGLANG.contains(version, prereleases=True):
        found = "is not installed" if version is None else f"{version} is not a tested release"
        raise ConfigError(f"SGLang {found}", fix=f"Run: pip install 'sglang{TESTED_SGLANG}'")


def sglang_version() -> str | None:
    return installed_version("sglang", "sglang-cpu")


@cache
def release() -> Release1_0:
    """An unknown release gets the nearest adapter, and start-up then checks that it fits."""
    version = Version(sglang_version() or "0")
    return ADAPTERS[max(first for first in ADAPTERS if first <= version)]()
