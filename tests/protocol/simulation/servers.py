"""SGLang's schedulers: each takes a request through all its ranks, and frees pages when it may."""

from dataclasses import dataclass, field

from sgl_disagg_ext.layout.geometry import Position, Shard
from sgl_disagg_ext.protocol.channel import lone_frame
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.messages import Reject
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.routing import FIND_DP_RANK, Route
from sgl_disagg_ext.protocol.states import Status, failure
from sgl_disagg_ext.protocol.topology import Serving, Topology
from tests.protocol.simulation import model as models
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.memory import Memory
from tests.protocol.simulation.passes import LayeredPrefill
from tests.protocol.simulation.ranks import DecodeRank, PrefillRank

ABORTED = failure("aborted", "the request was aborted")


@dataclass(eq=False)
class Job:
    """One request on one server."""

    request: models.Request
    rooms: dict
    begun: bool = False
    given_up: bool = False
    # On decode: for each rank and stream, the row of each position.
    rows: dict = field(default_factory=dict)

    @property
    def over(self):
        return all(room.ended or not rank.alive for rank, room in self.rooms.items())


class Server:
    def __init__(self, world, model, limits, *, tp, pp, page, slots, slot_bytes):
        self.world, self.model, self.limits = world, model, limits
        self.tp, self.pp, self.page = tp, pp, page
        self.slots, self.slot_bytes = slots, slot_bytes
        self.address = f"server{len(world.listeners)}"
        world.listeners[self.address] = self
        self.start()

    def start(self):
        self.ranks, self._unfinished = [], {}
        for pp_rank in range(self.pp):
            layout = models.layout(self.model, self.tp, self.page, self.pp, pp_rank)
            for tp_rank in range(self.tp):
                buffers = models.buffers(self.model, self.tp, tp_rank, self.pp, pp_rank)
                memory = Memory(self.world.rng, buffers, self.page, self.slots, self.slot_bytes)
                position = Position(tp_rank=tp_rank, pp_rank=pp_rank, pp_size=self.pp)
                self.ranks.append(self.rank_type(self, Shard(layout, position), memory))
                self._unfinished[self.ranks[-1]] = []

    @property
    def alive(self):
        return self.ranks[0].alive

    def restart(self):
        if self.alive:
            for rank in self.ranks:
                rank.alive = False
            for connection in self.world.connections:
                if not (connection.prefill.alive and connection.decode.alive):
                    connection.cut()
            self.world.at(
                self.world.now + self.world.rng.choice((0.001, 0.001, 1.5, 6)), self.start
            )

    def admit(self, request):
        job = Job(request, {rank: self.room_type(request.room) for rank in self.ranks})
        request.jobs.append(job)
        for rank, room in job.rooms.items():
            room.facts, rank.requests[room] = request.facts, request
            self._unfinished[rank].append(job)
        return job

    def abort(self, job):
        if not job.given_up:
            job.given_up = True
            for rank, room in job.rooms.items():
                rank.post(rank.machine.fail, room, ABORTED)

    def poll(self, rank):
        for job in self._unfinished[rank][:]:
            room = job.rooms[rank]
            if room.status is Status.FAILED:
                self.abort(job)
            if self.finished(job, rank, room):
                self._unfinished[rank].remove(job)
                rank.memory.release(job.request)
            elif not (job.begun or job.given_up) and self.may_begin(job):
                job.begun = True
                for each in job.rooms:
                    self.begin(job, each)

    def allocate_states(self, rank, request):
        streams = [stream for stream in self.model.parts() if stream != "kv"]
        return {s: rank.memory.allocate(s, request, request.needed(self.model, s)) for s in streams}


class PrefillServer(Server):
    rank_type, room_type = PrefillRank, Outgoing

    def topology(self):
        layouts = tuple(rank.shard.layout for rank in self.ranks[:: self.tp])
        return Topology(
            self.ranks[0].epoch, Serving(), layouts, tuple(rank.record for rank in self.ranks)
        )

    def submit(self, request):
        job = self.admit(request)
        for rank, outgoing in job.rooms.items():
            rank.post(rank.sender.open, outgoing)
        return job

    def reject(self, room, side):
        frame = lone_frame(Reject(room, side, failure("rejected", "the prompt is too long")))
        for rank in self.ranks:
            rank.post(rank.links.read, None, frame)

    def finished(self, job, rank, outgoing):
        return outgoing.ended

    def may_begin(self, job):
        """The first stage answers for the whole pipeline."""
        first_stage = list(job.rooms.values())[: self.tp]
        return all(room.status is Status.WAITING_FOR_INPUT for room in first_stage)

    def begin(self, job, rank):
        if self.world.strikes("never computed"):
            return
        if self.limits.ahead_tokens:
            rank.post(lambda: LayeredPrefill(self, rank, job.rooms[rank], job.request).begin())
        else:
            rank.post(self._compute, rank, job.rooms[rank], job.request, None)

    def aux_of(self, rank, request):
        """Only the last stage samples a token. A pipelined decode has it relayed to each stage."""
        knows = request.relayed or rank.shard.position.pp_rank == self.pp - 1
        return request.aux if knows else {name: bytes(n) for name, n in models.AUX.items()}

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
            for block, buffer in rank.memory.of_stream(stream):
                for position, row in rows.items():
                    at = row * buffer.stride
                    block[at : at + buffer.stride] = buffer.row(request, position)
        pages, *states = [pages for pages, _ in placed.values()]
        if last:
            rank.sender.offer(outgoing, pages, stop - start, states, self.aux_of(rank, request))
        else:
            rank.sender.offer(outgoing, pages, stop - start)
            rank.post(self._compute, rank, outgoing, request, stop)


class DecodeServer(Server):
    rank_type, room_type = DecodeRank, Incoming

    def submit(self, request, prefill):
        job = self.admit(request)
        # Without the length, windows and states wait for their offer.
        length = request.tokens if self.world.rng.random() < 0.8 else None
        for rank, incoming in job.rooms.items():
            incoming.length = length
            rank.post(rank.links.routes.add, Route(incoming, prefill.address, FIND_DP_RANK))
        return job

    def finished(self, job, rank, incoming):
        if incoming.status is Status.SUCCESS:
            self._verify(job, rank, incoming)
        return incoming.settled

    def may_begin(self, job):
        return all(room.status is Status.WAITING_FOR_INPUT for room in job.rooms.values())

    def begin(self, job, rank):
        request = job.request
        placed = {"kv": rank.memory.allocate("kv", request, request.needed(self.model, "kv"))}
        placed |= self.allocate_states(rank, request)
        job.rows[rank] = {stream: rows for stream, (_, rows) in placed.items()}
        pages, *states = [pages for pages, _ in placed.values()]
        rank.post(rank.receiver.request, job.rooms[rank], pages, states, request.prefix)

    def _verify(self, job, rank, incoming):
        request = job.request
        require(rank.aux[incoming] == request.aux, "wrong bytes", "the first token's metadata")
        for stream, rows in job.rows[rank].items():
            for block, buffer in rank.memory.of_stream(stream):
                needed, size = request.needed(self.model, stream), buffer.stride
                held = [block[rows[at] * size : (rows[at] + 1) * size] for at in needed]
                wanted = [buffer.row(request, at) for at in needed]
                require(held == wanted, "wrong bytes", buffer.name)
