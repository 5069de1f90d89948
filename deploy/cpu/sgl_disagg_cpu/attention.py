"""Softmax attention over SGLang's KV pools.

It differs from SGLang's `torch_native` backend in that window layers are read by the window pool's
own slot numbers, decoding is batched, and attention sinks and draft verification work.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from torch import Tensor

from sgl_disagg_cpu.kernels.attention import attend
from sgl_disagg_cpu.pool_access import pool_access

# Bounds the scores held at once to heads × this × context.
_QUERY_BLOCK = 512


def _window(layer: Any) -> int | None:
    """How many earlier tokens a query sees, besides itself."""
    size = layer.sliding_window_size
    return size if size is not None and size > -1 else None


class CpuAttentionBackend(TorchNativeAttnBackend):
    def forward_extend(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if save_kv_cache:
            self._store(layer, forward_batch, k, v)
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_zeros(len(q), layer.tp_q_head_num * layer.v_head_dim)
        done = 0
        spans = self._query_spans(forward_batch)
        for row, (start, end) in zip(forward_batch.req_pool_indices, spans, strict=False):
            for positions in torch.arange(start, end).split(_QUERY_BLOCK) if end > start else ():
                block = slice(done, done + len(positions))
                out[block] = self._attend(layer, q[None, block], row[None], positions[None], sinks)
                done = block.stop
        return out

    def forward_decode(
        self,
        q: Tensor,
        k: Tensor | None,
        v: Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: Tensor | None = None,
    ) -> Tensor:
        if save_kv_cache:
            self._store(layer, forward_batch, k, v)
        q = q.reshape(-1, 1, layer.tp_q_head_num, layer.qk_head_dim)
        positions = self._decode_positions(forward_batch)[:, None]
        return self._attend(layer, q, forward_batch.req_pool_indices, positions, sinks)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        """The length of the rows with which DP attention pads a batch."""
        return 1

    def _decode_positions(self, batch: Any) -> Tensor:
        return (batch.seq_lens - 1).clamp(min=0)

    def _query_spans(self, batch: Any) -> list[tuple[int, int]]:
        lengths = batch.seq_lens.tolist()
        if batch.forward_mode.is_target_verify():
            return [(length, length + batch.spec_info.draft_token_num) for length in lengths]
        counts = batch.extend_seq_lens.tolist()
        return [(length - count, length) for length, count in zip(lengths, counts, strict=True)]

    def _store(self, layer: Any, batch: Any, k: Tensor | None, v: Tensor | None) -> None:
        if k is not None and v is not None:
            pool_access(self).store(layer, batch.out_cache_loc, k, v)

    def _read(self, buffer: Tensor, slots: Tensor) -> Tensor:
        return buffer[slots]

    def _attend(
        self, layer: Any, q: Tensor, rows: Tensor, positions: Tensor, sinks: Tensor | None
    ) -> Tensor:
        """`q` is [request, query, head, dim] and `positions` is [request, query], ascending."""
        window = _window(layer)
        last = positions[:, -1:]
        first = torch.zeros_like(last) if window is None else (positions[:, :1] - window).clamp(0)
        context = first + torch.arange(int((last - first).max()) + 1)
        distance = positions[:, :, None] - context[:, None, :]
        visible = distance >= 0 if window is None else (distance >= 0) & (distance <= window)

        # Padding repeats the last token, so nothing that the request does not own is ever read.
        slots = self.req_to_token_pool.req_to_token[rows[:, None], context.minimum(last)].long()
        if window is not None and self.use_sliding_window_kv_pool:
            slots = pool_access(self).window_slots(slots.flatten()).view_as(slots).long()
        buffers = pool_access(self).buffers(layer.layer_id)
        keys, values = (self._read(buffer, slots) for buffer in buffers)
        return attend(q, keys, values, visible, layer.scaling, sinks).flatten(2).flatten(0, 1)
