"""As much of a scheduler as SGLang's own code needs to build a manager and index lists."""

from array import array
from functools import partial
from types import SimpleNamespace as Namespace
from typing import Any

import torch
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.disaggregation.prefill import (
    PrefillBootstrapQueue,
    SchedulerDisaggregationPrefillMixin,
)
from sglang.srt.disaggregation.utils import MetadataBuffers, TransferBackend, is_mla_backend
from sglang.srt.environ import envs
from sglang.srt.mem_cache.common import kv_to_page_indices
from sglang.srt.observability.trace import TraceNullContext
from sglang.srt.runtime_context import get_server_args

from bench.rig.oracle import Placement
from bench.rig.pools import STATE_SLOTS, Pools
from bench.rig.shapes import Request
from sgl_disagg_ext.plugin.fingerprint import Fingerprint

# Decode's row. Prefill has the one before it, so that a mix-up shows.
REQUEST_ROW = 2
AUX_ROW = 2

Call = tuple[tuple[Any, ...], dict[str, Any]]


class _Req(Namespace):
    """Unlike its base, it allows the weak reference that a sender keeps."""


class StandIn:
    """Plays the scheduler and, being handed to their methods, both of its queues."""

    rust_server = draft_kv_ring = corrector_context = kv_checksum_computer = None
    batch_result_processor = None
    enable_hisparse = enable_staging = corrector_on_wire = False
    pp_rank = 0

    def __init__(self, role: str, pools: Pools, tp_rank: int, kv_dtype: str) -> None:
        self.role, self.pools, self.tp_rank = role, pools, tp_rank
        self._row = REQUEST_ROW - (role == "prefill")
        self.scheduler = self.disagg_prefill_bootstrap_queue = self
        self.server_args = get_server_args()
        self.model_config, self.is_mla_backend = pools.model, is_mla_backend(pools.kv)
        self.req_to_token_pool, self.token_to_kv_pool_allocator = pools.requests, pools.allocator
        self.token_to_kv_pool, self.draft_token_to_kv_pool = pools.kv, pools.draft
        runner = Namespace(kv_cache_dtype_str=kv_dtype, kv_cache_dtype=pools.kv.dtype)
        runner.model = torch.nn.Module()
        runner.model.mooncake_ext_fingerprint = Fingerprint()
        self.tp_worker = Namespace(model_runner=runner)
        self.spec_algorithm = Namespace(is_dflash_family=lambda: False)
        self.draft_worker = Namespace(
            primary_draft_kv_pool=pools.draft,
            _draft_model_runners=lambda: [Namespace(model_config=pools.draft_model)],
        )
        self.kv_manager: Any = None
        self._of_manager: dict[int, tuple[Any, bool]] = {}

    def build_manager(self, backend: str) -> Any:
        """The environment decides where its metadata buffers are, and whether it stages."""
        self.transfer_backend = TransferBackend(backend)
        # A server without a draft model has the same placeholder for hidden states.
        self.metadata_buffers = MetadataBuffers(AUX_ROW + 1, 16, torch.float32, 0)
        self.disagg_metadata_buffers = self.metadata_buffers
        self.enable_staging = envs.SGLANG_DISAGG_STAGING_BUFFER.get()
        queue = PrefillBootstrapQueue if self.role == "prefill" else DecodePreallocQueue
        self.kv_manager = queue._init_kv_manager(self)
        self._of_manager[id(self.kv_manager)] = self.metadata_buffers, self.enable_staging
        return self.kv_manager

    def switch_to(self, manager: Any) -> None:
        self.kv_manager = manager
        self.metadata_buffers, self.enable_staging = self._of_manager[id(manager)]
        self.disagg_metadata_buffers = self.metadata_buffers

    def place(self, request: Request) -> Placement:
        """Each side shuffles differently; the ranks of one side agree."""
        pools, seed = self.pools, 2 * request.seed + (self.role == "decode")
        generator = torch.Generator().manual_seed(seed)
        page_size, ranks = pools.allocator_page, pools.shard_size
        count = -(-request.tokens // page_size)

        def slots() -> Any:
            order = torch.randperm(count, generator=generator) if request.shuffled else None
            pages = 1 + (torch.arange(count) if order is None else order)
            # A sharded cache deals a request's pages round its ranks, and may begin with any.
            pages = pages * ranks + (request.seed + torch.arange(count)) % ranks
            spread = pages[:, None] * page_size + torch.arange(page_size)
            return spread.flatten().to(pools.device)

        at = Placement(slots(), slots(), 1 + seed % STATE_SLOTS, self._row)
        pools.requests.req_to_token[self._row, : len(at.slots)] = at.slots
        if pools.model.is_hybrid_swa:
            pools.allocator.full_to_swa_index_mapping[at.slots] = at.window_slots
        if pools.state is not None:
            pools.requests.req_index_to_mamba_index_mapping[self._row] = at.state_slot
        return at

    def sends(self, request: Request, prefix: int) -> list[Call]:
        """The arguments of the scheduler's calls to `send`."""
        calls: list[Call] = []
        sender = Namespace(send=lambda *a, **k: calls.append((a, k)), kv_mgr=None)
        req = self._req(request, sender, prefix)
        scheduler = Namespace(**vars(self), disaggregation_mode=None)
        scheduler.kv_checksum_computer = None
        scheduler.tree_cache = Namespace(supports_prefix_sharing=lambda: False)
        scheduler.disagg_metadata_buffers = Namespace(set_buf=lambda req: None)
        for end in (*request.chunk_ends, request.tokens):
            SchedulerDisaggregationPrefillMixin._send_kv(scheduler, req, end)
        return calls

    def metadata(self, request: Request) -> Call:
        """The arguments of the scheduler's call to `send_metadata`."""
        pools = self.pools
        slots = pools.requests.req_to_token[self._row, request.prefix : request.tokens]
        states = DecodePreallocQueue.state_transfer_payloads(
            self, self._req(request), total_prefix_len=request.prefix, seq_len=request.tokens
        )
        pages = kv_to_page_indices(slots, pools.allocator_page)
        return (pages, AUX_ROW, states), {"decode_prefix_len": request.prefix}

    def rows_to_offload(self, request: Request) -> Any:
        """What our retraction hook would save or restore of the request."""
        from sgl_disagg_ext.plugin.retraction import _rows_of

        self.disagg_decode_prealloc_queue = self
        self.state_transfer_payloads = partial(DecodePreallocQueue.state_transfer_payloads, self)
        return _rows_of(self._req(request))

    def name_request(self, request: Request) -> None:
        """What our hook does before SGLang makes a sender or a receiver."""
        self.kv_manager.next_request = self._req(request)

    def batch_of(self, request: Request, sender: Any) -> Any:
        """A batch that computes the whole request in one forward pass."""
        req = self._req(request, sender)
        req.pending_bootstrap, req.prefix_len, req.retraction_count = False, 0, 0
        return Namespace(reqs=[req], forward_mode=Namespace(is_extend=lambda: True))

    def _req(self, request: Request, sender: Any = None, prefix: int = 0) -> Any:
        return _Req(
            rid="rig",
            return_logprob=False,
            return_hidden_states=False,
            return_routed_experts=False,
            time_stats=Namespace(trace_ctx=TraceNullContext()),
            bootstrap_host="rig",
            bootstrap_room=1,
            origin_input_ids=array("q", range(request.tokens)),
            output_ids=array("q"),
            lora_id=None,
            cached_tokens=0,
            multimodal_inputs=None,
            input_embeds=None,
            positional_embed_overrides=None,
            bidir_prefix_len=-1,
            extend_end=request.tokens,
            start_send_idx=prefix,
            disagg_decode_prefix_len=prefix,
            disagg_kv_sender=sender,
            kv=Namespace(req_pool_idx=self._row),
        )
