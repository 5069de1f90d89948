"""The agents that a prefill rank writes through. NIXL knows each by name, so links share them."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from sgl_disagg_ext.wire.nixl.agent import Agent, Endpoint


@dataclass
class Remote:
    endpoint: Endpoint
    # The links that may write there, and the writes that are under way.
    links: int = 0
    writes: int = 0
    is_added: bool = False
    # After an error UCX's connection is dead, and only adding the agent anew makes another.
    is_broken: bool = False


class Remotes:
    """Only `hold` may be called on the transfer thread."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._by_name: dict[str, Remote] = {}
        self._counting, self._changing = threading.Lock(), threading.Lock()

    def hold(self, endpoint: Endpoint) -> Remote:
        with self._counting:
            remote = self._by_name.setdefault(endpoint.name, Remote(endpoint))
            remote.links += 1
        return remote

    def let_go(self, remote: Remote) -> None:
        """The link has no write left there."""
        with self._changing:
            with self._counting:
                remote.links -= 1
                if remote.links:
                    return
                del self._by_name[remote.endpoint.name]
            self._remove(remote)

    @contextlib.contextmanager
    def writing(self, remote: Remote) -> Iterator[None]:
        with self._changing:
            if remote.is_broken:
                if remote.writes:
                    raise ConnectionError("the writes on a broken connection have yet to end")
                self._remove(remote)
            if not remote.is_added:
                self._agent.add(remote.endpoint)
                remote.is_added = True
            remote.writes += 1
        try:
            yield
        finally:
            with self._changing:
                remote.writes -= 1

    def _remove(self, remote: Remote) -> None:
        if remote.is_added:
            self._agent.remove(remote.endpoint)
        remote.is_added = remote.is_broken = False
