"""Decode's agents, and the fence that replaces one with the next.

Only destroying an agent stops what is on its way there: NIXL cancels nothing, and memory that is
deregistered still takes writes. But that would break every sender's writes. So decode first starts
a second agent on the same memory, and asks its senders to move. It destroys the first once each
has no write left there, or has lost its link. This holds whichever transport UCX has chosen.
"""

import logging
from collections.abc import Callable

import msgspec

from sgl_disagg_ext.protocol.incoming import Downlink
from sgl_disagg_ext.protocol.withheld import Fence, Hold
from sgl_disagg_ext.wire.base import InBackground, read_from_peer
from sgl_disagg_ext.wire.nixl.agent import Agent, Endpoint
from sgl_disagg_ext.wire.nixl.notes import Move, Position

logger = logging.getLogger(__name__)

Started = tuple[Agent, Endpoint]


class Succession(Fence):
    """`start_agent` blocks, and gives a new agent with all the memory registered."""

    def __init__(
        self, first: Agent, start_agent: Callable[[], Agent], in_background: InBackground
    ) -> None:
        self._start_agent, self._in_background = start_agent, in_background
        self._current, self._endpoint = first, first.endpoint()
        self._old: Agent | None = None
        # The links that may still write through the old agent, and those that know of either.
        self._on_old: set[str] = set()
        self._links: set[str] = set()
        self._admitted: set[str] = set()
        # Each hold waits for the end of the agent that was the newest when its sender had drained.
        self._waits: dict[Hold, Agent] = {}
        self._passed: list[Hold] = []
        self._is_busy = False

    def introduce(self, link: str) -> bytes:
        self._links.add(link)
        return msgspec.msgpack.encode(self._endpoint)

    def admit(self, link: str, position: Position) -> None:
        if position.approaches == self._current.name:
            self._current.ports.admit(link, position.hosts)
            self._admitted.add(link)
        elif self._old is not None and position.approaches == self._old.name:
            self._old.ports.admit(link, position.hosts)

    def dismiss(self, link: str) -> None:
        for links in (self._links, self._on_old, self._admitted):
            links.discard(link)
        for agent in filter(None, (self._current, self._old)):
            agent.ports.dismiss(link)

    def start(self, hold: Hold) -> None:
        self._waits[hold] = self._current
        self._renew()

    def passed(self) -> list[Hold]:
        if self._old is not None and not self._on_old and not self._is_busy:
            self._is_busy = True
            self._in_background(self._old.destroy, self._destroyed)
        passed, self._passed = self._passed, []
        return passed

    def question(self) -> bytes | None:
        """This is asked once a second, which is also the time to try a failed start again."""
        self._renew()
        if not self._on_old:
            return None
        return msgspec.msgpack.encode(Move(self._endpoint, tuple(self._admitted & self._on_old)))

    def hear(self, link: Downlink, note: bytes) -> None:
        position = read_from_peer(note, Position)
        if link.id in self._on_old:
            self.admit(link.id, position)
            if position.uses == (self._current.name,):
                self._on_old.remove(link.id)

    def _renew(self) -> None:
        def start() -> Started:
            return (agent := self._start_agent()), agent.endpoint()

        if self._waits and self._old is None and not self._is_busy:
            self._is_busy = True
            self._in_background(start, self._started)

    def _started(self, started: Started | Exception) -> None:
        self._is_busy = False
        if isinstance(started, Exception):
            logger.warning("Cannot fence off a lost peer yet: %s", started)
            return
        self._old, (self._current, self._endpoint) = self._current, started
        self._on_old, self._admitted = set(self._links), set()

    def _destroyed(self, error: Exception | None) -> None:
        self._is_busy = False
        if error is not None:
            logger.warning("Cannot fence off a lost peer yet: %s", error)
            return
        self._passed += [hold for hold, agent in self._waits.items() if agent is self._old]
        self._waits = {hold: agent for hold, agent in self._waits.items() if agent is not self._old}
        self._old = None
        self._renew()
