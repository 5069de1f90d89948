"""Describes SGLang's Mamba pool: convolution windows and recurrent states."""

import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

from sglang.srt.runtime_context import get_parallel

from sgl_disagg_ext.layout.geometry import Section
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.layout.states import blocked_convolution, mamba2_convolution
from sgl_disagg_ext.layout.survey import Buffer
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.unsupported import refusal


def recurrent_buffers(mamba_pool: Any, facts: ModelFacts) -> Iterator[Buffer]:
    seen: Counter[tuple[str, int]] = Counter()
    for field, tensor, split_axis, layer in mamba_pool._iter_transfer_state_entries():
        slot = tensor[0]
        if tensor.stride(0) != slot.numel():
            raise refusal(f"a {field} state whose slots are not contiguous")
        # The axes as they lie in memory: some kernels keep the state transposed.
        axes = sorted(range(slot.dim()), key=lambda axis: (-slot.stride(axis), axis))
        axes = [axis for axis in axes if slot.shape[axis] > 1 or axis == split_axis]
        sections: tuple[Section, ...] | None = (Section(1, slot.nbytes),)
        repeat = 1
        if field == "conv" and facts.convolution_units:
            units, repeat = facts.convolution_units[seen[field, layer]], slot.shape[0]
            held = max(1, units // get_parallel().attn_tp_size)
            sections = (Section(units, slot.nbytes // repeat // held),)
        elif split_axis is not None:
            outer = (
                axes[: axes.index(split_axis)] if slot.shape[split_axis] > 1 else range(split_axis)
            )
            repeat = math.prod(slot.shape[axis] for axis in outer)
            sections = _sections(field, facts, slot.nbytes // repeat // slot.shape[split_axis])
        yield Buffer(
            part=f"{field}{seen[field, layer] or ''}",
            layer=layer,
            dtype=str(tensor.dtype).removeprefix("torch."),
            region=Region(tensor.data_ptr(), tensor.nbytes),
            row_bytes=slot.nbytes,
            sections=sections,
            repeat=repeat,
            order="axes " + ",".join(str(axis) for axis in axes if axis != split_axis),
        )
        seen[field, layer] += 1


def _sections(field: str, facts: ModelFacts, unit_bytes: int) -> tuple[Section, ...] | None:
    shape = facts.state_shape
    if field == "temporal" and hasattr(shape, "num_heads"):
        return (Section(shape.num_heads, unit_bytes),)
    if field != "conv" or len(shape.conv) != 1:
        return None
    if blocks := getattr(shape, "conv_shard_groups", None):
        return blocked_convolution(blocks, unit_bytes)
    if facts.mamba2_groups:
        groups = facts.mamba2_groups
        return mamba2_convolution(shape.intermediate_size, groups, shape.state_size, unit_bytes)
    return None
