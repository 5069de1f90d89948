"""Small fused kernels that models call with no fallback of their own."""

from typing import Any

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
