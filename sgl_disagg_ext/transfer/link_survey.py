"""Answers `doctor`, which asks a prefill rank for its links and has it time them one by one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.outgoing import Uplink

# Each keeps a thread until the wire has finished with it.
MAX_SPEED_TESTS = 4

Reply = Callable[[m.Message], object]


@dataclass(eq=False)
class LinkSurvey:
    links: Mapping[str, Uplink]
    time_link: Callable[[Uplink, Callable[[m.Speed | Exception], None]], None]
    # A rank that pulls adds to each entry of the list.
    describe: Callable[[Uplink, m.Linked], m.Linked] = lambda link, listed: listed
    _running: set[Uplink] = field(default_factory=set)

    def answer(self, asked: m.Measure, reply: Reply) -> None:
        links = {link.hello.epoch: link for link in self.links.values()}
        if not asked.epoch:
            reply(m.Links(tuple(map(self._listed, links.values()))))
        elif (link := links.get(asked.epoch)) is None:
            reply(m.Refuse(failure("peer_lost", "the link has closed")))
        elif link in self._running or len(self._running) >= MAX_SPEED_TESTS:
            reply(m.Refuse(failure("rejected", "an earlier measurement has not ended")))
        else:
            self._running.add(link)
            self.time_link(link, partial(self._timed, link, reply))

    def _listed(self, link: Uplink) -> m.Linked:
        return self.describe(link, m.Linked(link.hello.epoch, link.hello.name, link.hello.address))

    def _timed(self, link: Uplink, reply: Reply, result: m.Speed | Exception) -> None:
        self._running.remove(link)
        reply(result if isinstance(result, m.Speed) else m.Refuse(failure("write_failed", result)))
