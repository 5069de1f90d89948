"""A control connection, which can lose and repeat frames, and be cut."""

from tests.protocol.simulation.world import Queue


class Connection:
    """Each end is told when it has ended, in its own time."""

    def __init__(self, world, prefill, decode, on_frame, on_end):
        self.prefill, self.decode = prefill, decode
        self.is_cut = False
        # The ends that have closed it, or have learnt that it is cut. They read no more.
        self.closed_at = set()
        self._world, self._on_frame, self._on_end = world, on_frame, on_end
        self._queues = {prefill: Queue(world), decode: Queue(world)}
        world.connections.append(self)

    def send(self, sender, frame):
        world, to = self._world, self.decode if sender is self.prefill else self.prefill
        if self.is_cut:
            return sender not in self.closed_at
        if world.strikes("lost frame"):
            world.at(world.now + 1, self._show_gap, sender)
            return True
        self._queues[to].put(to.step, self._read, to, frame)
        if world.strikes("repeated frame"):
            self._queues[to].put(world.soon, to.step, self._read_again, to, frame)
        return True

    def cut(self):
        """Each end finds out in its own time, and may go on reading until then."""
        if not self.is_cut:
            self.is_cut, world = True, self._world
            for end in (self.prefill, self.decode):
                lag = world.rng.choice((0.01, 0.01, 2.0)) * world.rng.random()
                world.at(world.now + lag, end.step, self._notice, end)

    def _notice(self, end):
        known = end in self.closed_at
        self.closed_at.add(end)
        if end is self.decode and not known:
            self._on_end()
        elif not known:
            end.links.ended(self)

    def _read(self, end, frame):
        if end in self.closed_at:
            return
        if end is self.decode:
            self._on_frame(frame)
        else:
            end.links.read(self, frame)

    def _read_again(self, end, frame):
        """Once prefill has dropped a link, it has no record of the frames that it has seen."""
        if end is self.decode or self in end.links.links:
            self._read(end, frame)

    def _show_gap(self, sender):
        """The next ping does that. A link that is not open has none, and its handshake expires."""
        if self in self.prefill.links.links and self.decode.has_open(self):
            sender.step(sender.links.tick, True)
        else:
            self.cut()
