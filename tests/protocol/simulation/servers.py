"""SGLang's schedulers: each takes a request through all its ranks, and frees pages when it may."""

import itertools
from dataclasses import dataclass, field
from functools import partial

from sgl_disagg_ext.errors import Unavailable
from sgl_disagg_ext.layout.geometry import Position, Shard
from sgl_disagg_ext.protocol.doors import DoorLog
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.routing import FIND_DP_RANK, Route
from sgl_disagg_ext.protocol.states import Status
from sgl_disagg_ext.protocol.topology import Serving, Topology
from tests.protocol.simulation import model as models
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.memory import Memory, PageStripes, TokenStripes
from tests.protocol.simulation.passes import LayeredPrefill
from tests.protocol.simulation.ranks import DecodeRank, PrefillRank
from tests.protocol.simulation.reuse import Loan, Pulling, Reuse

ABORTED = failure("aborted", "the request was aborted")
# Doors report at each tick here, so this can be shorter than the schedules' timeouts.
PATIENCE = 1.5


@dataclass(eq=False)
class Job:
    """One request on one server."""

    request: models.Request
    rooms: dict
    sends: bool
    server: "Server"
    begun: bool = False
    given_up: bool = False
    # On the receiver: for each rank and stream, the row of each position.
    rows: dict = field(default_factory=dict)
    # With reuse: decode's route and its loan, and prefill's pull.
    route: Route | None = None
    loan: Loan | None = None
    pulling: Pulling | None = None

    @property
    def over(self):
        return all(room.ended or not rank.alive for rank, room in self.rooms.items())


@dataclass(eq=False, kw_only=True)
class Server:
    world: object
    model: models.Model
    limits: object
    role: str
    tp: int
    pp: int
    dp: int
    page: int
    slots: int
    slot_bytes: int
    is_striped: bool
    is_layerwise: bool
    follows_room: bool
    reuse: Reuse | None

    def __post_init__(self):
        self.address = f"server{len(self.world.listeners)}"
        self.world.listeners[self.address] = self
        self.start()

    def start(self):
        self.ranks, self._unfinished, self.dp_ranks, self.alive = [], {}, {}, True
        self._pullings = []
        self.doors = DoorLog(PATIENCE) if self.role == "prefill" else None
        for dp_rank, pp_rank, tp_rank in itertools.product(
            *map(range, (self.dp, self.pp, self.tp))
        ):
            kind, stripe_rows = Memory, 0
            if self.is_striped:
                kind, stripe_rows = (PageStripes, self.page) if self.doors else (TokenStripes, 1)
                kind = partial(kind, self.tp, tp_rank)
            layout = models.layout(self.model, self.tp, self.page, self.pp, pp_rank, stripe_rows)
            buffers = models.buffers(self.model, self.tp, tp_rank, self.pp, pp_rank)
            memory = kind(self.world.rng, buffers, self.page)
            sizes = {"dp_size": self.dp, "pp_size": self.pp}
            position = Position(dp_rank=dp_rank, pp_rank=pp_rank, tp_rank=tp_rank, **sizes)
            rank = (PrefillRank if self.doors else DecodeRank)(
                self, Shard(layout, position), memory
            )
            self.ranks.append(rank)
            self._unfinished[rank] = []
        for rank in self.ranks if self.reuse and self.role == "decode" else ():
            rank.inbound.lenders = tuple(x.record for x in self.group(rank.shard.position.dp_rank))

    def group(self, dp_rank):
        return [rank for rank in self.ranks if rank.shard.position.dp_rank == dp_rank]

    def restart(self):
        if self.alive:
            self.alive = False
            self._kill(self.ranks)
            self.world.at(
                self.world.now + self.world.rng.choice((0.001, 0.001, 1.5, 6)), self.start
            )

    def shut_down(self):
        for rank in self.ranks:
            rank.post(rank.wind_down)
        self.world.at(self.world.now + 0.03, self.restart)

    def freeze(self, dies):
        """Its peers drop their links once it has been silent for too long."""

        def end():
            if dies and any(rank.alive for rank in ranks):
                self.restart()
            for rank in ranks:
                rank.thaw()

        world, ranks, patience = self.world, self.ranks, self.limits.peer_timeout
        if self.alive and not any(rank.is_frozen for rank in ranks):
            for rank in ranks:
                rank.is_frozen = rank.alive
            seconds = patience * world.rng.choice((0.1, 0.7, 1.3, 2.5))
            world.at(world.now + seconds, end)
            if seconds > patience:
                world.at(world.now + patience, self._cut_off, ranks)

    def lose_a_dp_rank(self):
        """Its siblings serve on, until the whole server is restarted."""
        self._kill(self.group(0))
        self.world.at(self.world.now + 6, self.restart)

    def topology(self):
        if not (live := tuple(rank.record for rank in self.ranks if rank.alive)):
            raise Unavailable("the topology is not whole")
        layouts = tuple(rank.shard.layout for rank in self.group(0)[:: self.tp])
        serving = Serving(follows_room=self.follows_room, pulls=self.reuse is not None)
        return Topology(self.ranks[0].epoch, serving, layouts, live)

    def send(self, request, dp_rank, delay=0):
        def schedule():
            self.dp_ranks[request.room] = dp_rank
            for rank, outgoing in job.rooms.items():
                rank.post(rank.sender.open, outgoing)

        job = self._admit(request, dp_rank, Outgoing)
        self.world.at(self.world.now + delay, schedule) if delay else schedule()
        return job

    def receive(self, request, dp_rank, prefill, delay=0):
        def schedule():
            for rank, incoming in job.rooms.items():
                job.route = Route(incoming, prefill.address, FIND_DP_RANK)
                rank.post(rank.routes.add, job.route)

        job = self._admit(request, dp_rank, Incoming)
        self.world.at(self.world.now + delay, schedule) if delay else schedule()
        return job

    def abort(self, job):
        if not job.given_up:
            job.given_up = True
            for rank, room in job.rooms.items():
                rank.post(rank.sender.fail if job.sends else rank.receiver.end, room, ABORTED)

    def poll(self, rank):
        self._pullings = [each for each in self._pullings if each.outcome is None]
        for pulling in self._pullings:
            if rank in pulling.job.rooms:
                pulling.poll()
        for job in self._unfinished[rank][:]:
            room = job.rooms[rank]
            if room.status is Status.FAILED:
                self.abort(job)
            if job.loan is not None and (job.given_up or job.over):
                job.loan.recall()
            if room.status is Status.SUCCESS and not job.sends:
                self._verify(job, rank, room)
            if room.ended if job.sends else room.settled:
                self._unfinished[rank].remove(job)
                rank.memory.release(job.request)
            elif not (job.begun or job.given_up) and self._may_begin(job):
                self._begin(job)

    def allocate_states(self, rank, request):
        streams = [stream for stream in self.model.parts() if stream != "kv"]
        return {s: rank.memory.allocate(s, request, request.needed(self.model, s)) for s in streams}

    def aux_of(self, rank, request):
        """Only the last stage samples a token. A pipelined decode has it relayed to each stage."""
        knows = request.relayed or rank.shard.position.pp_rank == self.pp - 1
        return request.aux if knows else {name: bytes(n) for name, n in models.AUX.items()}

    def _maybe_bad(self, pages):
        return [*pages, 0] if self.world.strikes("bad pages") else pages

    def _kill(self, ranks):
        for rank in ranks:
            rank.alive = False
            rank.thaw()
        for connection in self.world.connections:
            if not all(end.rank.alive for end in connection.ends):
                connection.cut()

    def _cut_off(self, ranks):
        for connection in self.world.connections:
            if any(end.rank in ranks for end in connection.ends):
                connection.cut()

    def _admit(self, request, dp_rank, kind):
        rooms = {rank: kind(request.room) for rank in self.group(dp_rank)}
        job = Job(request, rooms, kind is Outgoing, self)
        request.jobs.append(job)
        for rank, room in job.rooms.items():
            room.facts, room.length, rank.requests[room] = request.facts, request.tokens, request
            self._unfinished[rank].append(job)
        return job

    def _may_begin(self, job):
        """A sender's first stage answers for the whole pipeline."""
        rooms = list(job.rooms.values())[: self.tp if job.sends else None]
        return all(room.status is Status.WAITING_FOR_INPUT for room in rooms)

    def _begin(self, job):
        """Prefill computes once its pull has ended, whatever the outcome."""
        if job.sends and job.request.history is not None:
            if job.pulling is None:
                job.pulling = Pulling(self, job)
                self._pullings.append(job.pulling)
                job.pulling.poll()
            if job.pulling.outcome is None:
                return
        elif job.request.history is not None and (topology := job.route.topology).serving.pulls:
            job.loan = Loan(self, job, topology.layouts[0].page_size)
        job.begun = True
        for rank in job.rooms:
            (self._begin_computing if job.sends else self._name_pages)(job, rank)

    def _begin_computing(self, job, rank):
        if self.world.strikes("never computed"):
            return
        if self.is_layerwise and not self.is_striped:
            rank.post(lambda: LayeredPrefill(self, rank, job.rooms[rank], job.request).begin())
        else:
            rank.post(self._compute, rank, job.rooms[rank], job.request, None)

    def _compute(self, rank, outgoing, request, start):
        if outgoing.ended:
            return
        start = outgoing.prefix if start is None else start
        stop = min(request.tokens, start + self.page * self.world.rng.choice((2, 5, 24, 24)))
        placed = {"kv": rank.memory.allocate("kv", request, range(start, stop))}
        last = stop == request.tokens
        if last:
            placed |= self.allocate_states(rank, request)
        for stream, (_, rows) in placed.items():
            rank.memory.store(stream, rows, request)
        pages, *states = [pages for pages, _ in placed.values()]
        pages = self._maybe_bad(pages)
        if last:
            rank.sender.offer(outgoing, pages, stop - start, states, self.aux_of(rank, request))
        else:
            rank.sender.offer(outgoing, pages, stop - start)
            rank.post(self._compute, rank, outgoing, request, stop)

    def _name_pages(self, job, rank):
        request = job.request
        placed = {"kv": rank.memory.allocate("kv", request, request.needed(self.model, "kv"))}
        placed |= self.allocate_states(rank, request)
        job.rows[rank] = {stream: rows for stream, (_, rows) in placed.items()}
        pages, *states = [pages for pages, _ in placed.values()]
        rank.post(
            rank.receiver.request, job.rooms[rank], self._maybe_bad(pages), states, request.prefix
        )

    def _verify(self, job, rank, incoming):
        request = job.request
        require(
            rank.inbound.aux[incoming] == request.aux, "wrong bytes", "the first token's metadata"
        )
        for stream, rows in job.rows[rank].items():
            needed = request.needed(self.model, stream)
            own = {at: rows[at] for at in needed if at in rows or not self.is_striped}
            rank.memory.verify(stream, own, request)
