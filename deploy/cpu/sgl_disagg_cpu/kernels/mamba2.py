"""The Mamba2 recurrence. A state is [head, channel, state]. Argument names are SGLang's."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from sgl_disagg_cpu.kernels.slots import read_slots, write_slots


def _token_inputs(
    x: Tensor, dt: Tensor, dt_bias: Tensor, A: Tensor, B: Tensor, C: Tensor
) -> list[Tensor]:
    """`_advance`'s arguments for every token. `dt` is [token, head]."""
    dt = softplus(dt.float() + dt_bias.float())
    B, C = (m.float().repeat_interleave(x.shape[1] // m.shape[1], dim=1) for m in (B, C))
    decay = (dt * A.float()).exp()
    return [decay[..., None, None], (x * dt[..., None])[..., None], B[..., None, :], C[..., None]]


def _advance(state: Tensor, decay: Tensor, x: Tensor, B: Tensor, C: Tensor) -> Tensor:
    """Moves `state` on by one token, in place, and returns that token's output."""
    return (state.mul_(decay).addcmul_(x, B) @ C)[..., 0]


def scan_prompts(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    chunk_size: int,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    track_end_locs: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the states before every chunk of the batch, at each request's end, and before each
    token of `track_end_locs`. The prefix cache takes its snapshots from the first and the last.
    """
    tokens = list(zip(*_token_inputs(x[0], dt[0], dt_bias, A, B[0], C[0]), strict=True))
    states = torch.zeros(len(cu_seqlens) - 1, *x.shape[2:], B.shape[-1], dtype=torch.float32)
    if initial_states is not None:
        states.copy_(initial_states)
    on_grid = list(range(0, len(tokens), chunk_size))
    tracked = [] if track_end_locs is None else track_end_locs.tolist()
    before = {index: torch.zeros_like(states[0]) for index in (*on_grid, *tracked)}

    y = x[0] * D.float()[:, None]
    for state, (start, end) in zip(states, pairwise(cu_seqlens.tolist()), strict=True):
        for index in range(start, end):
            if index in before:
                before[index].copy_(state)
            y[index] += _advance(state, *tokens[index])
    out[0] = y

    def stacked(indices: list[int]) -> Tensor:
        return (torch.stack([before[i] for i in indices]) if indices else states[:0])[None]

    return stacked(on_grid), states.to(state_dtype), stacked(tracked)


def step(
    pool: Tensor,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    *,
    dt_bias: Tensor,
    state_batch_indices: Tensor,
    out: Tensor,
    **_: Any,
) -> None:
    """One token for each request. SGLang passes the per-head values expanded over channels."""
    if x.dim() != 3:
        raise NotImplementedError("the CPU platform has no speculative decoding for Mamba2")
    states = read_slots(pool, state_batch_indices)
    y = _advance(states, *_token_inputs(x, dt[..., 0], dt_bias[:, 0], A[:, 0, 0], B, C))
    write_slots(pool, state_batch_indices, states)
    out.copy_(y + x * D.float())
