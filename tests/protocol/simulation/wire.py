"""Simulated time, control connections and Mooncake writes, each with its faults."""

import heapq
import itertools
import random
from collections import Counter

from tests.protocol.simulation.checks import require


class World:
    """`faults` maps the name of a fault to its chance at each opportunity."""

    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.now = 0.0
        self.faults = {}
        self.seen = Counter()
        self.connections = []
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


class Connection:
    def __init__(self, world, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.is_cut = False
        self._world = world
        self._queues = {prefill: Queue(world), decode: Queue(world)}
        world.connections.append(self)

    def send(self, to, frame):
        world = self._world
        if self.is_cut:
            return
        if world.strikes("lost frame"):
            # The gap shows when the next ping comes.
            sender = self.decode if to is self.prefill else self.prefill
            world.at(world.now + 1, sender.step, sender.ping, self)
            return
        self._queues[to].put(to.step, to.read, self, frame)
        if world.strikes("repeated frame"):
            self._queues[to].put(world.soon, to.step, to.read, self, frame)

    def cut(self):
        """Each end finds out in its own time, and may go on reading until then."""
        if not self.is_cut:
            self.is_cut, world = True, self._world
            for end in (self.prefill, self.decode):
                lag = world.rng.choice((0.01, 0.01, 2.0)) * world.rng.random()
                world.at(world.now + lag, end.step, end.hang_up, self)


class Transfer:
    """One write inside Mooncake. It cannot be cancelled, and reads its source as it lands."""

    def __init__(self, world, prefill, decode, write, digests):
        self.prefill, self.write = prefill, write
        self.failed = False
        self._world, self._decode, self._digests = world, decode, digests
        self._request = prefill.requests[write.outgoing]
        self._left = list(zip(*write.descriptors, strict=True))
        world.rng.shuffle(self._left)
        decode.inbound.append(self)
        world.at(world.now + world.delay() + 2 * world.strikes("slow write"), self._begin)

    @property
    def orphaned(self):
        """No sender is waiting for it, so only a fence can tell when it is over."""
        return self.failed or not self.prefill.alive

    def _begin(self):
        world = self._world
        if not world.strikes("failed write") and self._decode.alive:
            self._finish()
            world.soon(
                self.prefill.step, self.prefill.sender.wrote, self.write, True, self._digests
            )
            return
        self.failed = True
        self._land(world.rng.randrange(len(self._left)))
        self.prefill.step(self.prefill.sender.wrote, self.write, False, self._digests)
        world.at(world.now + world.rng.choice((0.05, 2.0)) * world.rng.random(), self._finish)

    def _finish(self):
        if self.orphaned and self._decode.alive:
            self._world.seen["late landing"] += 1
        self._land(len(self._left))
        self._decode.inbound.remove(self)
        self._decode.step(self._decode.pass_fences)

    def _land(self, count):
        grant, rng = self.write.grant, self._world.rng
        for _ in range(count if self._decode.alive else 0):
            source, target, size = self._left.pop()
            data = self.prefill.memory.read(source, size)
            if grant.checksum and self._world.strikes("corruption"):
                data[rng.randrange(size)] ^= 1 << rng.randrange(8)
            if grant.slot is not None:
                staging = self._decode.memory.staging
                first, last = (
                    (at - staging.region.address) // staging.slot_bytes
                    for at in (target, target + size - 1)
                )
                holders = {self._decode.slot_holders.get(slot) for slot in range(first, last + 1)}
                require(holders == {grant.write}, "late write", "the slot has been granted again")
            self._decode.memory.write(target, data, self._request)
