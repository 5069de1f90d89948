"""Simulated processes and threads for the shipped `protocol/`, in place of `transfer/`.

Nothing here decides anything about a request, a link or withheld memory. Prefill sends and decode
receives. With reuse, each also has the opposite end, for pulls.
"""

from dataclasses import replace
from math import inf

from sgl_disagg_ext.errors import DisaggError, Unavailable
from sgl_disagg_ext.layout.chunks import PathRule
from sgl_disagg_ext.layout.regions import AddressMap
from sgl_disagg_ext.protocol.doors import LobbyWatch
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.pulls import Pulls, without_first_token
from sgl_disagg_ext.protocol.routing import Routes
from sgl_disagg_ext.protocol.topology import RankRecord
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.ends import Inbound, Outbound
from tests.protocol.simulation.links import WatchedLinks, peer_of
from tests.protocol.simulation.model import WEIGHTS
from tests.protocol.simulation.world import Queue


class Rank:
    def __init__(self, server, shard, memory):
        self.server, self.world, self.limits = server, server.world, server.limits
        self.shard, self.memory, self.alive = shard, memory, True
        self.epoch, port = f"{self.world.rng.getrandbits(64):x}", 1 + len(server.ranks)
        self.record = RankRecord(shard.position, self.epoch, server.address, port)
        self.world.listeners[server.address, port] = self
        self.commands, self.kernels = Queue(self.world), Queue(self.world)
        self.pools, self.links = AddressMap(shard.layout, memory.regions), WatchedLinks(self)
        # The owner of each room's pages.
        self.requests = {}
        self.ends = []
        # What its threads would have done while it is frozen.
        self.is_frozen, self._backlog = False, []

    def step(self, action, *args):
        """One turn of the reactor."""
        if self.is_frozen:
            self._backlog.append((self.step, (action, *args)))
        elif self.alive:
            for end in self.ends:
                end.local.now = self.world.now
            action(*args)
            for end in self.ends:
                end.advance()
            self.links.send_unsent()
            self.server.poll(self)

    def when_awake(self, action, *args):
        if self.is_frozen:
            self._backlog.append((action, args))
        else:
            action(*args)

    def thaw(self):
        backlog, self._backlog, self.is_frozen = self._backlog, [], False
        for action, args in backlog:
            action(*args)

    def post(self, action, *args):
        self.commands.put(self.step, action, *args)

    def after_event(self, action, *args):
        """Its device may still have work to do first."""
        if self.world.rng.random() < 0.5:
            self.kernels.put(self.post, action, *args)
        else:
            self.post(action, *args)

    def in_background(self, work, then):
        def run():
            try:
                result = work()
            except (OSError, DisaggError) as error:
                result = error
            self.world.soon(self.step, then, result)

        self.world.soon(run)

    def ask_doors(self, address, question):
        return self._service(address).doors.judge(question, self.world.now)

    def at_rest(self):
        return not self.alive or (all(end.at_rest() for end in self.ends) and self._is_idle())

    def check_baseline(self):
        for end in self.ends:
            require(not end.local.slots.in_use, "leak", "a slot is held")
            end.check_baseline()
        require(not self.memory.holds_pages(), "leak", "a request's pages never settled")
        for end in self.links.by_connection:
            require(not end.connection.is_cut, "leak", "a dead link is kept")

    def _forward_end(self, kind):
        staging = self.memory.add_staging(self.server.slots, self.server.slot_bytes)
        self.ends.append(end := kind(self, self.shard, staging, self.limits, False))
        return end

    def _end_for_pulls(self, kind):
        if (reuse := self.server.reuse) is None:
            return None
        staging = self.memory.add_staging(reuse.slots, self.server.slot_bytes)
        limits = replace(
            self.limits,
            rule=PathRule(inf),
            least_step_bytes=0,
            write_timeout=reuse.write_timeout,
            about=About(weights=WEIGHTS.copy),
        )
        self.ends.append(end := kind(self, without_first_token(self.shard), staging, limits, True))
        return end

    def _service(self, address):
        if self.world.strikes("failed look-up"):
            raise Unavailable("no answer")
        if not self.world.listeners[address].alive:
            raise Unavailable("connection refused", cause="closed")
        return self.world.listeners[address]


class PrefillRank(Rank):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.outbound, self.inbound = self._forward_end(Outbound), self._end_for_pulls(Inbound)
        self.sender, self.uplinks = self.outbound.sender, self.outbound.uplinks
        self.lobby_watch = LobbyWatch(self.sender, self._ask_own_service)
        if self.inbound is not None:
            self.pulls = Pulls(self.uplinks, self.inbound.downlinks, self.inbound.receiver)

    def tick(self):
        self.uplinks.tick()
        self.lobby_watch.tick()
        self.world.seen["unhealthy"] += bool(self.uplinks.unhealthy_reason())
        if self.inbound is not None:
            self.inbound.downlinks.tick(True)
            self.pulls.follow_uplinks()

    def wind_down(self):
        self.uplinks.wind_down()

    def _is_idle(self):
        """It can pull from each linked decode that lends, and keeps nothing of any other."""
        if self.inbound is None:
            return True
        linked = set(self.uplinks.open.values())
        lending = {link for link in linked if peer_of(link).server.reuse}
        lenders = {each.epoch for link in lending for each in peer_of(link).inbound.lenders}
        dialed = {link.epoch for link in self.inbound.downlinks.all.values()}
        is_tidy = self.pulls._lenders.keys() == linked and not self.pulls._retries
        return self.pulls.ready == lending and dialed <= lenders and is_tidy

    def _ask_own_service(self, question, then):
        self.in_background(lambda: self.ask_doors(self.server.address, question), then)


class DecodeRank(Rank):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.inbound, self.outbound = self._forward_end(Inbound), self._end_for_pulls(Outbound)
        self.receiver, self.downlinks = self.inbound.receiver, self.inbound.downlinks
        self.routes = Routes(self.receiver, self.downlinks, self, self.outbound is not None)

    def tick(self):
        self.downlinks.tick(True)
        self.routes.tick()
        self.world.seen["unhealthy"] += bool(self.downlinks.unhealthy_reason())
        if self.outbound is not None:
            self.outbound.uplinks.tick()

    def wind_down(self):
        self.downlinks.wind_down()
        if self.outbound is not None:
            self.outbound.uplinks.wind_down()

    def topology(self, address):
        return self._service(address).topology()

    def query_dp_ranks(self, address, rooms):
        taken = self._service(address).dp_ranks
        return {room: taken[room] for room in rooms if room in taken}

    def _is_idle(self):
        return not any(prefill.waiting for prefill in self.routes.prefills.values())
