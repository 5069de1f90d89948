"""The depthwise causal convolution of Mamba2 and the delta rules. Its state is its last inputs."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from sgl_disagg_cpu.kernels.slots import read_slots, write_slots


def _convolve(inputs: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Tensor:
    """`inputs` is [..., channel, time] and starts with the width - 1 inputs that came before."""
    width = weight.shape[1]
    length = inputs.shape[-1] - width + 1
    out = inputs[..., :length] * weight[:, :1]
    for tap in range(1, width):
        out.addcmul_(inputs[..., tap : tap + length], weight[:, tap, None])
    if bias is not None:
        out += bias[:, None]
    return silu(out) if activation else out


def convolve_prompts(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    conv_states: Tensor,
    query_start_loc: Tensor,
    cache_indices: Tensor,
    has_initial_state: Tensor | None = None,
    activation: str | None = "silu",
    **_: Any,
) -> Tensor:
    """`x` is [channel, token], with the requests' tokens end to end."""
    kept = conv_states.shape[-1]
    out = x.new_zeros(x.shape[::-1]).T
    states = read_slots(conv_states, cache_indices)
    for row, (start, end) in enumerate(pairwise(query_start_loc.tolist())):
        if has_initial_state is None or not has_initial_state[row]:
            states[row] = 0
        inputs = torch.cat([states[row], x[:, start:end].float()], dim=-1)
        out[:, start:end] = _convolve(inputs, weight, bias, activation)
        states[row] = inputs[:, -kept:]
    write_slots(conv_states, cache_indices, states)
    return out


def convolve_step(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: Any = None,
    *,
    conv_state_indices: Tensor,
    intermediate_conv_window: Tensor | None = None,
    intermediate_state_indices: Tensor | None = None,
    retrieve_parent_token: Tensor | None = None,
    **_: Any,
) -> Tensor:
    """`x` is [request, channel], or [request, channel, token] for a chain of draft tokens."""
    if retrieve_parent_token is not None:
        raise NotImplementedError("the CPU platform needs --speculative-eagle-topk 1")
    kept = conv_state.shape[-1]
    steps = x if x.dim() == 3 else x[..., None]
    inputs = torch.cat([read_slots(conv_state, conv_state_indices), steps.float()], dim=-1)
    write_slots(conv_state, conv_state_indices, inputs[..., -kept:])
    if intermediate_conv_window is not None and intermediate_state_indices is not None:
        for step in range(steps.shape[-1]):
            window = inputs[..., step + 1 : step + 1 + kept]
            write_slots(intermediate_conv_window[:, step], intermediate_state_indices, window)
    out = _convolve(inputs, weight, bias, activation).view_as(x)
    return torch.empty_like(x).copy_(out)
