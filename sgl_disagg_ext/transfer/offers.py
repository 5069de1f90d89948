"""Offers a request's KV to decode in the order that it was sent, once the GPU has finished it."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from numpy.typing import ArrayLike

from sgl_disagg_ext.kernels.copier import Pollable, block_until
from sgl_disagg_ext.protocol.facts import Facts
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.transfer.aux_rows import AuxRows
from sgl_disagg_ext.transfer.reactor import Reactor


class Computed(NamedTuple):
    """KV that may be read once `event` has fired. The last of a request has `states`."""

    pages: ArrayLike
    tokens: int
    event: Pollable | None = None
    states: Sequence[ArrayLike | None] | None = None
    aux_index: int | None = None
    # Until this has fired, `pages` and `states` themselves are still being copied to the host.
    indices_event: Pollable | None = None
    # With the last of a request: facts of the weights that computed it.
    weights: Facts | None = None


@dataclass(eq=False)
class Offers:
    reactor: Reactor
    sender: Sender
    aux: AuxRows
    on_error: Callable[[Outgoing, Exception], None]
    _queues: dict[Outgoing, deque[Computed]] = field(default_factory=dict)

    def add(self, outgoing: Outgoing, computed: Computed) -> None:
        queue = self._queues.setdefault(outgoing, deque())
        queue.append(computed)
        if len(queue) == 1:
            self._prepare_next(outgoing)

    def _prepare_next(self, outgoing: Outgoing) -> None:
        computed, offer = self._queues[outgoing][0], partial(self._offer, outgoing)
        try:
            events = (computed.indices_event, computed.event)
            pending = [event for event in events if event is not None and not event.query()]
            if pending or (self.aux.blocks and computed.aux_index is not None):
                self.reactor.waiters.run(partial(self._await_aux, pending, computed), offer)
            else:
                # If an abort freed the aux row during this read, the abort is queued first.
                self.reactor.post(offer, self._await_aux([], computed))
        except Exception as error:
            offer(error)

    def _await_aux(self, events: list[Pollable], computed: Computed) -> dict[str, bytes] | None:
        for event in events:
            block_until(event)
        return None if computed.aux_index is None else self.aux.read(computed.aux_index)

    def _offer(self, outgoing: Outgoing, aux: dict[str, bytes] | Exception | None) -> None:
        queue = self._queues[outgoing]
        computed = queue.popleft()
        try:
            if isinstance(aux, Exception):
                raise aux
            self.sender.offer(
                outgoing, computed.pages, computed.tokens, computed.states, aux, computed.weights
            )
        except Exception as error:
            self.on_error(outgoing, error)
        if queue and not outgoing.ended:
            self._prepare_next(outgoing)
        else:
            del self._queues[outgoing]
