"""The gated delta rule of Qwen3.5, Qwen3-Next and Kimi Linear. A state is [head, value, key]."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import softplus

from sgl_disagg_cpu.kernels.slots import read_slots, write_slots

# SGLang's prefix cache takes its snapshots at multiples of this many tokens.
CHUNK = 64


def gates(A_log: Tensor, a: Tensor, b: Tensor, dt_bias: Tensor) -> tuple[Tensor, Tensor]:
    """The logarithm of the decay, and the strength of the write. Both are [1, token, head]."""
    log_decay = -A_log.float().exp() * softplus(a.float() + dt_bias.float())
    return log_decay[None], b.float().sigmoid()[None]


def _normalised(q: Tensor, k: Tensor, value_heads: int) -> tuple[Tensor, Tensor]:
    def unit(x: Tensor) -> Tensor:
        x = x.float()
        x = x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
        return x.repeat_interleave(value_heads // x.shape[-2], dim=-2)

    return unit(q) * q.shape[-1] ** -0.5, unit(k)


def _advance(state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
    """Moves `state` on by one token, in place, and returns that token's output."""
    state *= decay[..., None, :]
    error = v - (state @ k[..., None])[..., 0]
    state.addcmul_((error * beta[..., None])[..., None], k[..., None, :])
    return (state @ q[..., None])[..., 0]


def _token_inputs(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> list[Tensor]:
    """`_advance`'s arguments for every token. The decay is one a head, or one a key channel."""
    tokens, heads = v.shape[1:3]
    decay = g[0, :tokens].float().exp().reshape(tokens, heads, -1)
    return [*_normalised(q[0], k[0], heads), v[0].float(), decay, beta[0, :tokens].float()]


def scan_prompts(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, pool: Tensor, slots: Tensor,
    boundaries: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Returns the outputs, and the state at the start of every chunk of every request."""
    tokens = list(zip(*_token_inputs(q, k, v, g, beta), strict=True))
    out = v.new_zeros(v.shape)
    states = read_slots(pool, slots)
    snapshots = []
    for state, (start, end) in zip(states, pairwise(boundaries.tolist()), strict=False):
        for index in range(start, end):
            if (index - start) % CHUNK == 0:
                snapshots.append(state.clone())
            out[0, index] = _advance(state, *tokens[index])
    write_slots(pool, slots, states)
    return out, (torch.stack(snapshots) if snapshots else states[:0])[None]


def step(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, pool: Tensor, slots: Tensor
) -> Tensor:
    """One token for each request."""
    states = read_slots(pool, slots)
    out = _advance(states, *_token_inputs(q, k, v, g, beta))
    write_slots(pool, slots, states)
    return out[None].to(v.dtype)


class DeltaRuleKernel:
    """Has the methods that SGLang's gated DeltaNet backend calls on its Triton kernel class."""

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        g, beta = gates(named["A_log"], a, b, named["dt_bias"])
        return step(q, k, v, g, beta, named["ssm_states"], named["cache_indices"])

    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **named: Any
    ) -> tuple[Tensor, None, Tensor]:
        out, snapshots = scan_prompts(
            q, k, v, g, beta, named["ssm_states"], named["cache_indices"], named["query_start_loc"]
        )
        return out, None, snapshots

    def target_verify(
        self, A_log: Tensor, dt_bias: Tensor, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor,
        **named: Any,
    ) -> Tensor:  # fmt: skip
        """Leaves the pool alone and saves the state after each draft token, for SGLang to pick."""
        steps = named["cache_steps"]
        inputs = _token_inputs(q, k, v, *gates(A_log, a, b, dt_bias))
        requests = v.shape[1] // steps
        states = read_slots(named["ssm_states"], named["cache_indices"][:requests])
        rows = named["intermediate_state_indices"][:requests]
        out = v.new_empty(v.shape)
        for index in range(steps):
            out[0, index::steps] = _advance(states, *(x[index::steps] for x in inputs))
            write_slots(named["intermediate_states_buffer"][:, index], rows, states)
        return out


def _channel_gates(a: Tensor, b: Tensor, k: Tensor, named: Any) -> tuple[Tensor, Tensor]:
    if named.get("lower_bound") is not None:
        raise NotImplementedError("the CPU platform has no KDA gate with a lower bound")
    heads, width = k.shape[2:]
    return gates(
        named["A_log"].reshape(heads, 1),
        a.reshape(-1, heads, width),
        b.reshape(-1, heads),
        named["dt_bias"].reshape(heads, width),
    )


class KdaKernel:
    """The same for Kimi Linear's backend, whose decay differs from key channel to key channel."""

    def decode(self, q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, **named: Any) -> Tensor:
        g, beta = _channel_gates(a, b, k, named)
        return step(q, k, v, g, beta, named["ssm_states"], named["cache_indices"])

    def extend(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, **named: Any
    ) -> Tensor | tuple[Tensor, Tensor]:
        g, beta = _channel_gates(g, beta, k, named)
        boundaries = named["query_start_loc"]
        out, snapshots = scan_prompts(
            q, k, v, g, beta, named["ssm_states"], named["cache_indices"], boundaries
        )
        if named.get("track_state") is not None:
            chunks = (boundaries.diff() + CHUNK - 1) // CHUNK
            wanted = chunks.cumsum(0) - chunks + named["track_chunk_idx"]
            tracked = named["track_chunk_idx"] >= 0
            named["track_state"][tracked] = snapshots[0, wanted[tracked]]
        return (out, snapshots) if named.get("return_intermediate_states") else out
