"""Attention for ranks that share a request's tokens: zigzag CP on prefill, and DCP on decode."""

from typing import Any

import torch
from sglang.srt.layers.cp.base import get_cp_strategy
from sglang.srt.layers.cp.utils import is_cp_active
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from sgl_disagg_cpu.attention import CpuAttentionBackend
from sgl_disagg_cpu.pool_access import pool_access


class PrefillCpBackend(CpuAttentionBackend):
    """SGLang's own strategy gathers and stores the KV, and picks this rank's queries."""

    def forward_extend(
        self, q: Tensor, k: Any, v: Any, layer: Any, forward_batch: Any, *rest: Any, **named: Any
    ) -> Tensor:
        if not is_cp_active(forward_batch):
            return super().forward_extend(q, k, v, layer, forward_batch, *rest, **named)

        def attend(queries: Tensor, edges: Tensor, ends: Tensor, _: int) -> Tensor:
            by_request = queries.split(edges.diff().tolist())
            outputs = [
                self._attend(
                    layer, own[None], row[None], torch.arange(end - len(own), end)[None], None
                )
                for own, row, end in zip(
                    by_request, forward_batch.req_pool_indices, ends.tolist(), strict=True
                )
            ]
            return torch.cat(outputs)

        strategy = get_cp_strategy()
        strategy.materialize_full_kv(forward_batch, layer, k, v)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out: Tensor = strategy.run_attention(q, forward_batch, q.device, attend)
        return out


class DecodeCpBackend(CpuAttentionBackend):
    """Slot `s` is row `s // size` of rank `s % size`, as on a GPU. Each step gathers the rows."""

    def _store(self, layer: Any, batch: Any, k: Tensor | None, v: Tensor | None) -> None:
        if k is not None and v is not None:
            own, rows = _own_rows(batch.out_cache_loc)
            pool_access(self).store(layer, rows[own], k[own], v[own])

    def _read(self, buffer: Tensor, slots: Tensor) -> Tensor:
        own, rows = _own_rows(slots)
        found = torch.where(own[..., None, None], buffer[rows], 0)
        torch.distributed.all_reduce(found, group=get_parallel().dcp_group.cpu_group)
        return found


def _own_rows(slots: Tensor) -> tuple[Tensor, Tensor]:
    size, rank = get_parallel().attn_dcp_size, get_parallel().attn_dcp_rank
    return slots % size == rank, slots // size
