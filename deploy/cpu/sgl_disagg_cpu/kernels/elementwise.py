"""Small fused kernels that models call with no fallback of their own."""

from typing import Any

import torch
from torch import Tensor


def sigmoid_mul(x: Tensor, gate: Tensor, **_: Any) -> Tensor:
    return (x * gate.reshape(x.shape).float().sigmoid()).to(x.dtype)


def track_states(
    conv_pool: Tensor, state_pool: Tensor, slots: Tensor, mask: Tensor, targets: Tensor,
    requests: int, **_: Any,
) -> None:  # fmt: skip
    """Copies the masked requests' states to the prefix cache's slots."""
    chosen = mask[:requests] & (slots[:requests] >= 0) & (targets[:requests] >= 0)
    for pool in (conv_pool, state_pool):
        pool[targets[:requests][chosen].long()] = pool[slots[:requests][chosen].long()]


def split_grouped_projection(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_width: int, value_width: int
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Qwen3-Next groups its projections by key head. Returns [q|k|v], z, b and a."""
    values = value_heads // key_heads * value_width
    *qkv, z = qkvz.unflatten(1, (key_heads, -1)).split([key_width, key_width, values, values], 2)
    b, a = ba.unflatten(1, (key_heads, -1)).chunk(2, dim=2)
    mixed = torch.cat([part.flatten(1) for part in qkv], dim=1)
    return mixed, z.reshape(-1, value_heads, value_width), b.flatten(1), a.flatten(1)


def add_gated(x: Tensor, gate_weight: Tensor, shared: Tensor, out: Tensor, **_: Any) -> None:
    """Adds a shared expert's output to `out`, scaled by a gate that is linear in `x`."""
    out += (x.float() @ gate_weight.float().flatten()).sigmoid()[:, None] * shared


def copy_rows(
    src_layers: list[Tensor],
    dst_layers: list[Tensor],
    src_indices: Tensor,
    dst_indices: Tensor,
    page_size: int,
) -> None:
    for source, target in zip(src_layers, dst_layers, strict=True):
        target[dst_indices] = source[src_indices]
