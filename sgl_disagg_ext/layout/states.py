"""The sections of the recurrent states that we know, from the model's totals."""

from collections.abc import Sequence

from sgl_disagg_ext.layout.geometry import Section


def blocked_convolution(blocks: Sequence[int], channel_bytes: int) -> tuple[Section, ...]:
    """`[q|k|v]` of gated DeltaNet and KDA: each block of channels is split on its own."""
    return tuple(Section(channels, channel_bytes) for channels in blocks)


def mamba2_convolution(
    channels: int, groups: int, state_size: int, channel_bytes: int
) -> tuple[Section, ...]:
    """`[x|B|C]`. B and C are split by group, so a single group is whole on every rank."""
    by_group = Section(groups, state_size * channel_bytes)
    return Section(channels, channel_bytes), by_group, by_group
