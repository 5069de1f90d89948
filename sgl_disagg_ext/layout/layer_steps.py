"""Groups a forward pass's layers into the steps in which their KV is sent."""

from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.layout.rows import ceil_div

MOST_STEPS = 16
# A request with fewer steps than this is sent in one piece.
FEWEST_STEPS = 4


class LayerSteps:
    """Each step has at least `step_bytes`, which is what makes it worth its messages."""

    def __init__(self, layout: Layout, step_bytes: int) -> None:
        self._step_bytes = step_bytes
        paged = [stream for stream in layout.streams if stream.row_tokens]
        self._token_bytes = sum(s.row_bytes(layout.tp_size) / s.row_tokens for s in paged)
        slotted = (stream for stream in layout.streams if not stream.row_tokens)
        self._state_bytes = sum(stream.row_bytes(layout.tp_size) for stream in slotted)
        parts = (part for stream in layout.streams for part in stream.parts)
        layers = {x for part in parts if not (part.draft or part.opaque) for x in part.layers}
        self.layers = range(min(layers, default=0), max(layers, default=0) + 1)

    @property
    def fewest_tokens(self) -> int:
        """The shortest request that is sent in steps."""
        lacking = FEWEST_STEPS * self._step_bytes - self._state_bytes
        return max(1, int(lacking // max(1, self._token_bytes)))

    def count(self, tokens: int, last: bool) -> int:
        """The steps of a pass over `tokens` of such a request. The `last` one has its state too."""
        size = tokens * self._token_bytes + last * self._state_bytes
        return max(1, min(MOST_STEPS, len(self.layers), int(size // self._step_bytes)))

    def layers_in_a_step(self, tokens: int, last: bool) -> int:
        return ceil_div(len(self.layers), self.count(tokens, last))
