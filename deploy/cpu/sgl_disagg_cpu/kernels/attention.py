"""Masked, grouped-query softmax attention."""

import torch
from torch import Tensor


def attend(
    q: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Tensors are [batch, token, head, dim]; `visible` is [batch, query, key].

    A sink is one more logit for each head, which takes probability and contributes no value.
    """
    kv_heads = keys.shape[2]
    grouped = q.float().unflatten(2, (kv_heads, -1))
    scores = torch.einsum("bqhgd,bkhd->bhgqk", grouped * scale, keys.float())
    scores.masked_fill_(~visible[:, None, None], -torch.inf)
    if sinks is not None:
        sink_scores = sinks.float().view(1, kv_heads, -1, 1, 1).expand(*scores.shape[:-1], 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    weights = scores.softmax(-1)[..., : keys.shape[1]]
    return torch.einsum("bhgqk,bkhd->bqhgd", weights, values.float()).flatten(2, 3).to(q.dtype)
