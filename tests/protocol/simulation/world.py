"""Simulated time, and the chance of each fault."""

import heapq
import itertools
import random
from collections import Counter

from tests.protocol.simulation.checks import require

TICK_SECONDS = 1


def of_pulls(event):
    """Faults strike pulls under names of their own, and what happens there is counted apart."""
    return f"pull: {event}"


class World:
    """`faults` maps the name of a fault to its chance at each opportunity."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.transport = self.rng.choice(("tcp",) * 5 + ("rdma",) * 2 + ("mapped",) * 2 + ("efa",))
        self.now = 0.0
        self.faults = {}
        self.seen = Counter()
        self.connections = []
        # The servers by their address, and their ranks by their control address.
        self.listeners = {}
        # It is told of each pull that begins.
        self.on_pull = lambda pulling: None
        # Ranks that the operator restarts once no request is running.
        self.due_for_restart = []
        self._events = []
        self._order = itertools.count()

    def strikes(self, fault):
        if fault in self.faults and self.rng.random() < self.faults[fault]:
            self.seen[fault] += 1
            return True
        return False

    def delay(self):
        return self.rng.random() * (1.5 if self.strikes("stall") else 0.01)

    def at(self, when, action, *args):
        heapq.heappush(self._events, (when, next(self._order), action, args))

    def soon(self, action, *args):
        self.at(self.now + self.delay(), action, *args)

    @property
    def idle(self):
        return not self._events

    def run(self, until):
        while self._events:
            self.now, _, action, args = heapq.heappop(self._events)
            require(self.now < until, "stuck", "the ranks never came to rest")
            action(*args)


class Queue:
    """Delays actions but keeps their order, as a socket or a CUDA stream does."""

    def __init__(self, world):
        self._world = world
        self._busy_until = 0.0

    def put(self, action, *args):
        self._busy_until = max(self._busy_until, self._world.now + self._world.delay())
        self._world.at(self._busy_until, action, *args)
