"""Attention for a draft model that proposes a chain of tokens."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from sgl_disagg_cpu.attention import CpuAttentionBackend

_NAME = "torch_native"


class _DraftStep(CpuAttentionBackend):
    """While drafting, the batch's lengths stay those of the accepted tokens."""

    def __init__(self, runner: Any, step: int) -> None:
        super().__init__(runner)
        self._step = step

    def _decode_positions(self, batch: Any) -> Tensor:
        return batch.seq_lens + self._step


class _DraftSteps:
    def __init__(self, runner: Any, steps: int) -> None:
        # The last token of the chain is proposed without a forward pass.
        self.attn_backends = [_DraftStep(runner, step) for step in range(steps - 1)]

    def init_forward_metadata(self, forward_batch: Any) -> None:
        for backend in self.attn_backends:
            backend.init_forward_metadata(forward_batch)


def draft_backends(factory: Any, for_steps: bool) -> dict[str, Callable[[], tuple[str, Any]]]:
    """The entry that SGLang's table of draft attention backends lacks."""
    runner = factory.draft_model_runner
    if for_steps:
        return {_NAME: lambda: (_NAME, _DraftSteps(runner, factory.speculative_num_steps))}
    return {_NAME: lambda: (_NAME, CpuAttentionBackend(runner))}
