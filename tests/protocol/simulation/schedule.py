"""One seeded schedule: a small fleet serves some requests under faults, then one without."""

from collections import Counter
from functools import partial

from sgl_disagg_ext.layout.chunks import ChunkLimits, PathRule
from sgl_disagg_ext.protocol.doors import DoorReport, Rejection
from sgl_disagg_ext.protocol.limits import Limits
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.simulation.checks import Violation, require
from tests.protocol.simulation.model import Model, Request
from tests.protocol.simulation.pull_faults import HARMLESS_TO_PULLS, IN_MID_PULL, ONLY_PULLS, aim_at
from tests.protocol.simulation.reuse import Reuse, draw_history
from tests.protocol.simulation.servers import Server
from tests.protocol.simulation.world import TICK_SECONDS, World, of_pulls

# With only these, every request must succeed; otherwise a timeout could hide a wedge.
HARMLESS = {"stall": 0.02, "slow scheduler": 0.04}
HARMFUL = {
    "failed approach": 0.05,
    "failed look-up": 0.1,
    "slow write": 0.15,
    "failed write": 0.15,
    "failed probe": 0.15,
    "misplaced probe": 0.1,
    "failed disconnect": 0.3,
    "corruption": 0.1,
    "lie": 0.04,
    "bad pages": 0.1,
    "cut": 0.6,
    "prefill abort": 0.5,
    "decode abort": 0.5,
    "prefill restart": 0.3,
    "decode restart": 0.3,
    "prefill shutdown": 0.2,
    "decode shutdown": 0.2,
    "dead DP rank": 0.3,
    "shared room": 0.2,
    "one side only": 0.3,
    "never computed": 0.1,
    "another prompt": 0.1,
}
# These are harmless too. Only a prefill that sends layer by layer meets them.
BETWEEN_PASSES = {"swapped pages": 0.2, "started over": 0.05}
SLOTS = (1, 2, 4, 8, 16, 40)
TP_PAIRS = ((1, 1), (1, 1), (1, 1), (1, 2), (1, 2), (2, 1), (2, 1), (3, 1), (2, 2), (3, 2))
# The fleets of these seeds have reuse.
SEEDS_WITH_REUSE = range(2, 1 << 62, 3)


def run_schedule(seed, layerwise=False):
    """Raises Violation if an invariant breaks. Returns a count of what happened."""
    return Schedule(seed, layerwise).run()


def run_schedules(seeds, layerwise=False):
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_schedule(seed, layerwise)
        except Violation as violation:
            raise Violation(f"{violation} (seed {seed})") from violation
    return seen


class Schedule:
    def __init__(self, seed, layerwise):
        self.world = world = World(seed)
        rng = world.rng
        self.reuses, self.layerwise = seed in SEEDS_WITH_REUSE, layerwise
        harmful = self._some_of(HARMFUL, 0.1 if self.reuses else 0.22)
        harmful, to_pulls = harmful if rng.random() < (0.6 if self.reuses else 0.9) else {}, {}
        if self.reuses and (harmful or rng.random() < 0.75):
            to_pulls = self._some_of(ONLY_PULLS | (IN_MID_PULL if harmful else {}), 0.22)
        # In a calm schedule every request must succeed, and in some of those every pull.
        self.calm, self.spares_pulls = not harmful, not (harmful or to_pulls)
        world.faults = HARMLESS | HARMLESS_TO_PULLS | harmful | to_pulls
        world.faults |= BETWEEN_PASSES if layerwise else {}
        world.on_pull = self._aim_at
        self.timeout = 60 if self.calm else 4
        self.requests = []
        # For each request behind a door: the job, its server's role, and its prefill.
        self._inside = []
        self.began = 0.0
        self._build_fleet()

    def run(self):
        world, rng = self.world, self.world.rng
        for room in range(1, rng.choice((1, 2, 2, 3)) + 1):
            self._plan(rng.random() * 0.05, room, again=rng.random() < 0.3)
        self._settle()
        if self.calm:
            self._require_success(self.requests)
        if self.spares_pulls:
            self._require_pulls(self.requests)
        world.faults, earlier = {}, len(self.requests)
        self._plan(0, 100, again=False)
        self._settle()
        self._require_success(self.requests[earlier:])
        self._require_pulls(self.requests[earlier:])
        for request in self.requests:
            for job in request.jobs:
                require(job.over, "stuck", f"room {request.room} never ended")
                ended = [room for room in job.rooms.values() if room.ended]
                causes = [room.failure.cause if room.failure else "success" for room in ended]
                shared = sum(other.room == request.room for other in self.requests) > 1
                require(
                    shared or world.seen["lie"] or "mismatch" not in causes,
                    "needless failure",
                    "a mismatch",
                )
                is_own_fault = "internal" in causes and not world.seen["bad pages"]
                require(not is_own_fault, "needless failure", "an internal error")
                world.seen.update(causes)
        return world.seen

    def _some_of(self, faults, share):
        return {name: chance for name, chance in faults.items() if self.world.rng.random() < share}

    def _build_fleet(self):
        world, rng = self.world, self.world.rng
        prefill_tp, decode_tp = rng.choice(TP_PAIRS)
        heads = rng.choice((1, 6) if prefill_tp == 3 else (1, 2, 6))
        self.model = Model(
            heads, rng.choice((2, 2, 2, 4)), rng.choice((0, 0, 0, 5)), rng.random() < 0.25
        )
        striped = (
            rng.choice(("prefill", "decode")) if not self.reuses and rng.random() < 0.15 else None
        )
        if striped:
            self.model = Model(1, self.model.value_bytes, 0, False)
            prefill_tp, decode_tp = rng.choice(((2, 1), (2, 2)))[
                :: 1 if striped == "prefill" else -1
            ]
        prefill_pp, decode_pp = (1, 1)
        if prefill_tp * decode_tp < 3 and not (striped or self.reuses):
            prefill_pp, decode_pp = rng.choice(((1, 1),) * 6 + ((2, 1), (2, 1), (2, 2)))
        mapped = world.transport == "mapped"
        path = PathRule(0 if mapped else rng.choice((0, 0, 12, 12, float("inf"), float("inf"))))
        sizes = [(0, 4096, 256), (4096, 200, 16), (4096, 4096, 256)]
        chunks = [ChunkLimits(packed, direct, None if mapped else n) for packed, direct, n in sizes]

        is_corrupt = world.faults.keys() & {"corruption", of_pulls("corruption")}

        def build(role, tp, pp, is_extra=False):
            limits = Limits(
                peer_timeout=self.timeout,
                bootstrap_timeout=self.timeout,
                waiting_timeout=self.timeout,
                withhold_limit=rng.choice((0.0, 0.25)),
                checksum=rng.random() < (0.7 if is_corrupt else 0.1),
                rule=path,
                chunks=rng.choice(chunks),
                early_requests=rng.choice((0, 0, 1, 4, 4)),
                write_timeout=self.timeout if self.calm else rng.choice((1, self.timeout)),
                least_step_bytes=rng.choice((0, 0, 0, 16)),
                most_requests=rng.choice((2, 64, 64)),
            )
            is_striped = striped == role and tp > 1
            return Server(
                world=world,
                model=self.model,
                limits=limits,
                role=role,
                tp=tp,
                pp=pp,
                dp=2 if tp * pp < 3 and rng.random() < 0.2 else 1,
                page=rng.choice((2, 4) if is_striped else (1, 2, 4)),
                slots=0 if mapped else rng.choice(SLOTS),
                slot_bytes=rng.choice((48, 96, 256, 1024)),
                is_striped=is_striped,
                is_layerwise=self.layerwise and rng.random() < 0.9,
                follows_room=rng.random() < 0.5,
                reuse=self._draw_reuse(is_extra),
            )

        self.prefills = [build("prefill", prefill_tp, prefill_pp)]
        self.decodes = [build("decode", decode_tp, decode_pp)]
        if rng.random() < 0.25:
            self.prefills += [build("prefill", 1, decode_pp, True) for _ in range(2)]
        if rng.random() < (0.3 if self.reuses else 0.15):
            self.decodes.append(build("decode", 1, 1, True))

    def _draw_reuse(self, is_extra):
        """A fleet's first prefill and first decode have reuse, and the others may lack it."""
        rng = self.world.rng
        if not self.reuses or (is_extra and rng.random() < 0.2):
            return None
        if self.spares_pulls:
            return Reuse(rng.choice(SLOTS), self.timeout, self.timeout / 2)
        return Reuse(rng.choice(SLOTS), rng.choice((1, self.timeout)), rng.choice((1, 3, 8)))

    def _plan(self, after, room, again):
        self.world.at(self.world.now + after, self._issue, room, again)

    def _issue(self, room, again):
        world, rng = self.world, self.world.rng
        prefill, decode = rng.choice(self.prefills), rng.choice(self.decodes)
        request = on_prefill = self._draw(room, decode)
        if prefill.reuse and decode.reuse:
            request.history = draw_history(rng, self.model, request, prefill, decode)
        if world.strikes("another prompt"):
            on_prefill = self._draw(room, decode)
            on_prefill.jobs = request.jobs
        self._note_shape(request, prefill, decode)
        sides = {
            prefill: partial(prefill.send, on_prefill, room % prefill.dp),
            decode: partial(decode.receive, request, rng.randrange(decode.dp), prefill),
        }
        if world.strikes("one side only"):
            del sides[absent := rng.choice(list(sides))]
            if rng.random() < 0.5:
                prefill.doors.note(
                    DoorReport(absent.role, rejected=[Rejection(room, "too long")]), world.now
                )
        for server, submit in sides.items():
            is_slow = self.calm and world.strikes("slow scheduler")
            self._inside.append((job := submit(6 * is_slow), server.role, prefill))
            if world.strikes(f"{server.role} abort"):
                self._midway(server.abort, job)
            if world.strikes(f"{server.role} restart"):
                self._midway(server.restart)
            if world.strikes(f"{server.role} shutdown"):
                self._midway(server.shut_down)
            if server.dp > 1 and world.strikes("dead DP rank"):
                self._midway(server.lose_a_dp_rank)
        if world.strikes("cut"):
            self._midway(self._cut)
        if world.strikes("shared room"):
            self._plan(rng.random() * 0.03, room, again=False)
        elif again:
            self._reuse_room(request)

    def _aim_at(self, pulling):
        jobs = pulling.job.request.jobs
        (decode_job,) = (job for job in jobs if not job.sends)
        prefill, decode, model = pulling.job.server, decode_job.server, self.model
        facts = {
            "unequal TP": prefill.tp != decode.tp,
            "unequal pages": prefill.page != decode.page,
            self.world.transport: True,
            "replicated heads": model.heads < max(prefill.tp, decode.tp),
            "window": model.window,
            "Mamba state": model.recurrent,
            "prefix": pulling.job.request.history.prefix,
            "prefill DP ranks": prefill.dp > 1,
            "decode DP ranks": decode.dp > 1,
            "several prefills": len(self.prefills) > 1,
            "several decodes": len(self.decodes) > 1,
        }
        self.world.seen.update(of_pulls(fact) for fact, holds in facts.items() if holds)
        aim_at(pulling, prefill, decode, decode_job)

    def _draw(self, room, receiver):
        rng = self.world.rng
        tokens, page = rng.randint(4 if self.reuses else 1, 16), receiver.page
        prefix = rng.randint(0, tokens // page) * page if rng.random() < 0.3 else 0
        request = Request.draw(rng, self.model, room, tokens, prefix)
        request.relayed = receiver.pp > 1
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
        self.world.at(self.world.now + 0.03 + self.world.rng.random() * 0.12, action, *args)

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
            "DP ranks": prefill.dp > 1,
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
        world.at(world.now + TICK_SECONDS, self._tick)
        world.run(until=world.now + 10 * self.timeout + 60)
        for rank in self._ranks():
            rank.check_baseline()

    def _tick(self):
        self._inside = [each for each in self._inside if not each[0].over]
        if self.world.idle and not self._inside:
            self._restart_what_is_due()
        for job, role, prefill in self._inside:
            prefill.doors.note(DoorReport(role, [job.request.room]), self.world.now)
        for rank in self._ranks():
            if not (rank.is_frozen or rank.at_rest()):
                rank.step(rank.tick)
        is_over = self.world.idle and not self.world.due_for_restart
        if not (is_over and all(rank.at_rest() for rank in self._ranks())):
            self.world.at(self.world.now + TICK_SECONDS, self._tick)

    def _restart_what_is_due(self):
        while self.world.due_for_restart:
            if (rank := self.world.due_for_restart.pop()).alive:
                rank.server.restart()

    def _require_pulls(self, requests):
        for job in (job for request in requests if request.history for job in request.jobs):
            if pulling := job.pulling:
                allowed = "success", "cached", *(["no link"] if pulling.is_hasty else [])
                require(pulling.outcome in allowed, "needless failure", of_pulls(pulling.outcome))

    def _require_success(self, requests):
        for request in requests:
            for job in request.jobs:
                for room in job.rooms.values():
                    require(room.status is Status.SUCCESS, "needless failure", room.failure)
