"""One seeded schedule: a small fleet serves some requests under faults, then one without."""

from sgl_disagg_ext.layout.chunks import ChunkLimits, PathRule
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.model import Model, Request
from tests.protocol.simulation.servers import DecodeServer, PrefillServer
from tests.protocol.simulation.world import World

# With only these, every request must succeed; otherwise a timeout could hide a wedge.
HARMLESS = {"stall": 0.02, "repeated frame": 0.1}
HARMFUL = {
    "lost frame": 0.02,
    "slow write": 0.15,
    "failed write": 0.15,
    "failed probe": 0.15,
    "misplaced probe": 0.1,
    "failed disconnect": 0.3,
    "corruption": 0.1,
    "cut": 0.6,
    "prefill abort": 0.5,
    "decode abort": 0.5,
    "prefill restart": 0.3,
    "decode restart": 0.3,
    "one side only": 0.3,
    "never computed": 0.1,
    "another prompt": 0.1,
}
# These are harmless too. Only a prefill that sends layer by layer meets them.
BETWEEN_PASSES = {"swapped pages": 0.2, "started over": 0.05}
SLOTS = (1, 2, 4, 8, 16, 40)
TP_PAIRS = ((1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (2, 1), (2, 1), (3, 1), (2, 2), (3, 2))


def run_schedule(seed, layerwise=False):
    """Raises Violation if an invariant breaks. Returns a count of what happened."""
    return Schedule(seed, layerwise).run()


class Schedule:
    def __init__(self, seed, layerwise):
        self.world = world = World(seed)
        rng = world.rng
        harmful = {name: chance for name, chance in HARMFUL.items() if rng.random() < 0.3}
        world.faults = HARMLESS | (harmful if rng.random() < 0.9 else {})
        self.calm = world.faults == HARMLESS
        self.layerwise = layerwise
        world.faults |= BETWEEN_PASSES if layerwise else {}
        self.timeout = 60 if self.calm else 4
        self.requests = []
        self.began = 0.0
        self._build_fleet()

    def run(self):
        world, rng = self.world, self.world.rng
        for room in range(1, rng.choice((1, 2, 2, 3)) + 1):
            self._plan(rng.random() * 0.05, room, again=rng.random() < 0.3)
        self._settle()
        if self.calm:
            self._require_success(self.requests)
        else:
            world.faults = {}
            self._plan(0, 100, again=False)
            self._settle()
            self._require_success(self.requests[-1:])
        for request in self.requests:
            for job in request.jobs:
                require(job.over, "stuck", f"room {request.room} never ended")
                ended = [room for room in job.rooms.values() if room.ended]
                causes = [room.failure.cause if room.failure else "success" for room in ended]
                shared = sum(other.room == request.room for other in self.requests) > 1
                require(shared or "mismatch" not in causes, "needless failure", "a mismatch")
                world.seen.update(causes)
        return world.seen

    def _build_fleet(self):
        world, rng = self.world, self.world.rng
        prefill_tp, decode_tp = rng.choice(TP_PAIRS)
        heads = rng.choice((1, 6) if prefill_tp == 3 else (1, 2, 6))
        self.model = Model(
            heads, rng.choice((2, 2, 2, 4)), rng.choice((0, 0, 0, 5)), rng.random() < 0.25
        )
        prefill_pp, decode_pp = (1, 1)
        if prefill_tp * decode_tp < 3:
            prefill_pp, decode_pp = rng.choice(((1, 1),) * 6 + ((2, 1), (2, 1), (2, 2)))
        mapped = world.transport == "mapped"
        path = PathRule(0 if mapped else rng.choice((0, 0, 12, 12, float("inf"), float("inf"))))
        sizes = [(0, 4096, 256), (4096, 200, 16), (4096, 4096, 256)]
        chunks = [ChunkLimits(packed, direct, None if mapped else n) for packed, direct, n in sizes]

        def build(kind, tp, pp):
            limits = Limits(
                peer_timeout=self.timeout,
                bootstrap_timeout=self.timeout,
                waiting_timeout=self.timeout,
                withhold_limit=rng.choice((0.0, 0.25)),
                checksum=rng.random() < (0.7 if "corruption" in world.faults else 0.1),
                rule=path,
                chunks=rng.choice(chunks),
                early_requests=rng.choice((0, 0, 1, 4, 4)),
                write_timeout=self.timeout if self.calm else rng.choice((1, self.timeout)),
                ahead_tokens=rng.choice((0, 1, 1, 1, 1, 1, 8)) if self.layerwise else 0,
            )
            sizes = {"page": rng.choice((1, 2, 4)), "slots": 0 if mapped else rng.choice(SLOTS)}
            slot_bytes = rng.choice((48, 96, 256, 1024))
            return kind(world, self.model, limits, tp=tp, pp=pp, slot_bytes=slot_bytes, **sizes)

        self.prefills = [build(PrefillServer, prefill_tp, prefill_pp)]
        self.decodes = [build(DecodeServer, decode_tp, decode_pp)]
        if rng.random() < 0.25:
            self.prefills += [build(PrefillServer, 1, decode_pp) for _ in range(2)]
        if rng.random() < 0.15:
            self.decodes.append(build(DecodeServer, 1, 1))

    def _plan(self, after, room, again):
        self.world.at(self.world.now + after, self._issue, room, again)

    def _issue(self, room, again):
        world, rng = self.world, self.world.rng
        prefill, decode = rng.choice(self.prefills), rng.choice(self.decodes)
        tokens = rng.randint(1, 16)
        prefix = rng.randint(0, tokens // decode.page) * decode.page if rng.random() < 0.3 else 0
        request = on_prefill = self._draw(room, tokens, prefix, decode)
        if world.strikes("another prompt"):
            on_prefill = self._draw(room, tokens, prefix, decode)
            on_prefill.jobs = request.jobs
        self._note_shape(request, prefill, decode)
        sides = {"prefill": (prefill, (on_prefill,)), "decode": (decode, (request, prefill))}
        if world.strikes("one side only"):
            absent = rng.choice(list(sides))
            del sides[absent]
            if rng.random() < 0.5:
                prefill.reject(room, absent)
        for side, (server, args) in sides.items():
            job = server.submit(*args)
            if world.strikes(f"{side} abort"):
                self._midway(server.abort, job)
            if world.strikes(f"{side} restart"):
                self._midway(server.restart)
        if world.strikes("cut"):
            self._midway(self._cut)
        if again:
            self._reuse_room(request)

    def _draw(self, room, tokens, prefix, decode):
        request = Request.draw(self.world.rng, self.model, room, tokens, prefix)
        request.relayed = decode.pp > 1
        self.requests.append(request)
        return request

    def _reuse_room(self, request):
        """As soon as every rank has ended it, whatever is still on the wire."""
        world = self.world
        if all(job.over for job in request.jobs):
            world.seen["recurring room"] += 1
            self._plan(0, request.room, again=False)
        else:
            waited = world.now - self.began
            world.at(world.now + max(0.01, waited / 4), self._reuse_room, request)

    def _midway(self, action, *args):
        self.world.at(self.world.now + 0.02 + self.world.rng.random() * 0.07, action, *args)

    def _cut(self):
        if live := [c for c in self.world.connections if not c.is_cut]:
            self.world.rng.choice(live).cut()

    def _note_shape(self, request, prefill, decode):
        size = sum(b.stride for b in decode.ranks[0].memory.buffers if b.stream == "kv")
        facts = {
            "unequal TP": prefill.tp != decode.tp,
            "unequal pages": prefill.page != decode.page,
            self.world.transport: True,
            "pipeline": prefill.pp > 1,
            "prefix": request.prefix > 0,
            "several prefills": len(self.prefills) > 1,
            "larger than the slots": size * (request.tokens - request.prefix)
            > decode.slots * decode.slot_bytes,
        }
        self.world.seen.update(fact for fact, holds in facts.items() if holds)

    def _ranks(self):
        return [rank for server in self.prefills + self.decodes for rank in server.ranks]

    def _settle(self):
        """Run until nothing is left to happen, then check that nothing is held."""
        world = self.world
        self.began = world.now
        world.at(world.now + 1, self._tick)
        world.run(until=world.now + 10 * self.timeout + 60)
        for rank in self._ranks():
            rank.check_baseline()

    def _tick(self):
        for rank in self._ranks():
            if not rank.at_rest():
                rank.step(rank.links.tick, True)
        if not (self.world.idle and all(rank.at_rest() for rank in self._ranks())):
            self.world.at(self.world.now + 1, self._tick)

    def _require_success(self, requests):
        for request in requests:
            for job in request.jobs:
                for room in job.rooms.values():
                    require(room.status is Status.SUCCESS, "needless failure", room.failure)
