"""The shipped routing of a hand-wired decode rank."""

from sgl_disagg_ext.protocol.doors import DoorLog
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.routing import Route, Routes
from sgl_disagg_ext.protocol.topology import Serving, Topology
from tests.protocol.wiring import Decode, Prefill, Wire, shard


class Fleet:
    """One decode rank, and a prefill server of two DP ranks."""

    def __init__(self):
        shards = [shard(dp_rank=rank, dp_size=2) for rank in range(2)]
        self.prefills = [Prefill(each, about=About(server="instance")) for each in shards]
        self.decode, self.doors, self.wires = Decode(), DoorLog(), {}
        self.taken = {}
        self.routes = Routes(self.decode.receiver, self.decode.downlinks, self)
        self.live, self.fetches, self._lookups = {0, 1}, 0, []

    def request(self, dp_rank, room=1):
        self.routes.add(Route(incoming := Incoming(room), "prefill:8998", dp_rank))
        return incoming

    def wait(self, seconds, report=None):
        for _ in range(int(seconds * 4)):
            # A few answers come within each tick.
            for _ in range(3):
                lookups, self._lookups = self._lookups, []
                for work, then in lookups:
                    then(work())
            for rank in self.live:
                if self.prefills[rank].epoch in self.decode.dials:
                    self.wires[rank] = Wire(self.prefills[rank], self.decode)
            self.decode.tick(self.decode.local.now + 0.25)
            self.routes.tick()
            if report is not None:
                self.doors.note(report, self.decode.local.now)

    def in_background(self, work, then):
        self._lookups.append((work, then))

    def topology(self, address):
        self.fetches += 1
        ranks = tuple(self.prefills[rank].record for rank in sorted(self.live))
        return Topology("instance", Serving(), (shard().layout,), ranks)

    def query_dp_ranks(self, address, rooms):
        return {room: self.taken[room] for room in rooms if room in self.taken}

    def ask_doors(self, address, question):
        return self.doors.judge(question, self.decode.local.now)
