"""What `plugin/reuse/` does in the two schedulers. All ranks of a server act in the same turn."""

from math import lcm
from typing import NamedTuple

from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.pulls import Pull
from sgl_disagg_ext.protocol.source import Held
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.simulation.checks import require
from tests.protocol.simulation.model import WEIGHTS, Request
from tests.protocol.simulation.world import TICK_SECONDS, of_pulls

SALT = {"salt": "own"}
RECALLED = failure("aborted", "decode no longer lends this KV")
ABANDONED = failure("aborted", "the request has ended")
# Only these excuse a pull that ends in `mismatch` or `protocol`.
_DISAGREEMENTS = (
    *map(of_pulls, ("lie", "other weights", "another salt", "misstated loan")),
    "shared room",
)


class Reuse(NamedTuple):
    """A server's settings for pulls."""

    slots: int
    write_timeout: float
    pull_seconds: float


def draw_history(rng, model, request, prefill, decode):
    """The prompt's beginning that decode holds. Prefill's own cache has it up to its `prefix`."""
    unit = lcm(prefill.page, decode.page)
    tokens = rng.randint(1, request.tokens // unit) * unit
    cached = rng.randint(0, tokens // prefill.page) * prefill.page if rng.random() < 0.4 else 0
    return Request.draw(rng, model, request.room, tokens, cached)


def _rounded_up(tokens, page):
    return -(-tokens // page) * page


def _place(rank, owner, start, stop, window):
    """For each stream: the pages and rows of the tokens from `start` to `stop`."""
    spans = {
        "kv": range(start, stop),
        "swa": range(max(start, stop - window), stop),
        "mamba": range(1),
    }
    return {s: rank.memory.allocate(s, owner, spans[s]) for s in rank.server.model.parts()}


class Loan:
    """Decode's cache holds a request's history, or KV that only looks like it."""

    def __init__(self, server, job, their_page):
        world, history, facts, weights = server.world, job.request.history, SALT, WEIGHTS
        if world.strikes(of_pulls("other weights")):
            weights = {"weights": "older"}
        elif world.strikes(of_pulls("another salt")):
            facts = {"salt": "another"}
        if (facts, weights) != (SALT, WEIGHTS):
            history = Request.draw(world.rng, server.model, history.room, history.tokens, 0)
        self._history, self._rooms = history, {}
        window = _rounded_up(_rounded_up(server.model.window, their_page), server.page)
        for rank, incoming in job.rooms.items():
            placed = _place(rank, history, 0, history.tokens, window)
            for stream, (_, rows) in placed.items():
                rank.memory.store(stream, rows, history)
            pages, *states = [pages for pages, _ in placed.values()]
            outgoing = self._rooms[rank] = Outgoing(history.room)
            outgoing.facts, rank.requests[outgoing] = incoming.facts | facts, history
            outgoing.held = Held(pages, history.tokens, states, weights)
            rank.after_event(rank.outbound.sender.open, outgoing)
            incoming.lends = history.tokens
        if world.strikes(of_pulls("misstated loan")):
            error, incomings = world.rng.choice((-1, 1)) * their_page, list(job.rooms.values())
            for incoming in incomings[: world.rng.randint(1, len(incomings))]:
                incoming.lends += error

    def recall(self):
        """The pages get a new owner before the transfer thread has heard of it."""
        rooms, self._rooms = self._rooms, {}
        for rank, outgoing in rooms.items():
            rank.post(rank.outbound.sender.fail, outgoing, RECALLED)
            rank.memory.release(self._history)


class Pulling:
    """One request's pull, from when it is weighed until its pages go to the cache or are freed."""

    def __init__(self, server, job):
        self.job, self.pulls, self.outcome = job, {}, None
        self._server, self._world, self._history = server, server.world, job.request.history
        self._placed, self._is_abandoned = {}, False
        # A busy scheduler comes late to the request, so that even a new link is ready for it.
        self.is_hasty = self._world.strikes(of_pulls("hasty scheduler"))
        self._weigh_by = self._world.now + (0 if self.is_hasty else server.limits.peer_timeout / 3)

    @property
    def is_under_way(self):
        return any(rank.alive and not pull.ended for rank, pull in self.pulls.items())

    def poll(self):
        if not self.pulls:
            self._weigh()
        elif all(pull.settled for pull in self.pulls.values()):
            self._finish()
        elif self.job.given_up and not self._is_abandoned:
            self._is_abandoned = True
            for rank, pull in self.pulls.items():
                rank.post(rank.inbound.receiver.end, pull, ABANDONED)

    def _weigh(self):
        rooms = self.job.rooms
        stop, *others = {outgoing.lent for outgoing in rooms.values()}
        if self.job.given_up:
            self._conclude("not begun")
        elif others or not stop:
            self._conclude("nothing lent")
        elif stop <= self._history.prefix:
            self._conclude("cached")
        elif all(outgoing.lender in rank.pulls.ready for rank, outgoing in rooms.items()):
            self._start(self._history.prefix, stop)
        elif self._world.now >= self._weigh_by:
            self._conclude("no link")

    def _start(self, start, stop):
        server = self._server
        window = _rounded_up(server.model.window, server.page)
        for rank, outgoing in self.job.rooms.items():
            placed = self._placed[rank] = _place(rank, self._history, start, stop, window)
            pages, *states = [pages for pages, _ in placed.values()]
            pull = self.pulls[rank] = Pull(outgoing.room, outgoing.lender, start, stop)
            pull.facts, rank.requests[pull] = outgoing.facts | SALT, self._history
            rank.after_event(rank.pulls.start, pull, pages, states, server.reuse.pull_seconds)
        self._world.seen[of_pulls("begun")] += 1
        self._world.on_pull(self)

    def _finish(self):
        for rank, pull in self.pulls.items():
            self._check(rank, pull)
            rank.memory.release(self._history)
        causes = [pull.failure.cause for pull in self.pulls.values() if pull.failure]
        self._conclude(causes[0] if causes else "success")

    def _check(self, rank, pull):
        """The cache takes every row of a pull's pages for valid."""
        limit = self._server.reuse.pull_seconds + TICK_SECONDS
        require(pull.took <= limit, "stuck", f"a pull took {pull.took} s")
        if pull.status is Status.SUCCESS:
            require(pull.length == self._history.tokens, "wrong bytes", "a pull of another length")
            for stream, (_, rows) in self._placed[rank].items():
                rank.memory.verify(stream, rows, self._history)
        elif pull.failure.cause in ("mismatch", "protocol", "internal"):
            is_excused = any(self._world.seen[fault] for fault in _DISAGREEMENTS)
            require(is_excused, "needless failure", pull.failure)

    def _conclude(self, outcome):
        self.outcome = outcome
        self._world.seen[of_pulls(outcome)] += 1
