"""SGLang's draft tree kernels, for the tree that is one chain. Results go into the arguments."""

from typing import Any

import torch
from torch import Tensor


def build_chain(
    parents: Tensor,
    ranking: Tensor,
    seq_lens: Tensor,
    mask: Tensor,
    positions: Tensor,
    index: Tensor,
    next_token: Tensor,
    *_: Any,
) -> None:
    """The mask is left alone: a chain's is causal, which attention applies by position."""
    steps = torch.arange(index.shape[1])
    positions.copy_((seq_lens[:, None] + steps).flatten())
    index.copy_(torch.arange(index.numel()).view_as(index))
    next_token[:, :-1] = steps[1:]


def chain_from_mask(
    mask: Tensor, seq_lens: Tensor, positions: Tensor, index: Tensor, next_token: Tensor, *_: Any
) -> None:
    """For n-gram drafts. The nodes of any tree are taken in order, as one chain."""
    build_chain(mask, mask, seq_lens, mask, positions, index, next_token)


def slots_of_chain(
    req_pool_indices: Tensor,
    req_to_token: Tensor,
    start_offset: Tensor,
    draft_token_num: int,
    **_: Any,
) -> Tensor:
    positions = start_offset[:, None] + torch.arange(draft_token_num)
    return req_to_token[req_pool_indices[:, None], positions].flatten().long()


def verify_chain(
    predicts: Tensor,
    accept_index: Tensor,
    accept_token_num: Tensor,
    candidates: Tensor,
    retrieve_index: Tensor,
    target_predict: Tensor,
    **_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Accepts draft tokens up to the first that the target would not have chosen."""
    accepted = (candidates[:, 1:] == target_predict[:, :-1]).cumprod(1).sum(1)
    kept = torch.arange(candidates.shape[1]) <= accepted[:, None]
    accept_token_num.copy_(accepted)
    accept_index.copy_(torch.where(kept, retrieve_index, -1))
    predicts[retrieve_index[kept]] = target_predict[kept].to(predicts.dtype)
    return predicts, accept_index, accept_token_num


def commit_state(
    pool: Tensor, saved: Tensor, slots: Tensor, steps: Tensor, rows: Tensor | None = None
) -> None:
    """Of the states `saved` as [layer, row, step, ...], keeps each request's accepted one."""
    slots = slots[: len(steps)]
    rows = torch.arange(len(steps)) if rows is None else rows[: len(steps)]
    real = (steps >= 0) & (slots >= 0)
    pool[:, slots[real].long()] = saved[:, rows[real].long(), steps[real].long()].to(pool.dtype)


def commit_all_states(
    caches: Any,
    state_indices_tensor: Tensor,
    last_correct_step_indices: Tensor,
    mamba_track_indices: Tensor | None,
    mamba_steps_to_track: Tensor | None,
    src_indices_raw: Tensor | None = None,
    skip_ssm: bool = False,
) -> None:
    """Commits convolution and recurrent state, to the requests' slots and the prefix cache's."""
    pools = list(zip(caches.conv, caches.intermediate_conv_window, strict=True))
    if not skip_ssm:
        pools.append((caches.temporal, caches.intermediate_ssm))
    for pool, saved in pools:
        commit_state(pool, saved, state_indices_tensor, last_correct_step_indices, src_indices_raw)
        if mamba_track_indices is not None and mamba_steps_to_track is not None:
            commit_state(pool, saved, mamba_track_indices, mamba_steps_to_track, src_indices_raw)
