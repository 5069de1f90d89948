"""With the overlap scheduler, an answer is cached while its last token's KV is still being written.

A pull must not read that too soon. But if every pull waited for the step in flight, each would lose
much of what it gains. So only a prompt that may continue such an answer waits.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from sgl_disagg_ext.kernels.copier import Pollable


class LastSteps:
    """`mark` gives an event that fires when all the steps that have been launched have ended."""

    def __init__(self, mark: Callable[[], Pollable]) -> None:
        self._mark = mark
        # With each event: the position and the id of each answer's last token.
        self._running: list[tuple[Pollable, list[tuple[int, int]]]] = []

    def note(self, reqs: Iterable[Any]) -> None:
        """Call this once a step's result has been taken."""
        self._running = [each for each in self._running if not each[0].query()]
        ends = [
            (len(req.origin_input_ids) + len(req.output_ids) - 1, req.output_ids[-1])
            for req in reqs
            if req.finished() and req.output_ids
        ]
        if ends:
            self._running.append((self._mark(), ends))

    def awaited_by(self, prompt: Sequence[int]) -> list[Pollable]:
        return [
            event
            for event, ends in self._running
            if any(at < len(prompt) and prompt[at] == token for at, token in ends)
        ]
