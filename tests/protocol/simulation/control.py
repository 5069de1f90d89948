"""A control connection, which delivers its frames in order until it is cut."""

from tests.protocol.simulation.world import Queue


class End:
    def __init__(self, connection, rank):
        self.connection, self.rank, self.inbox = connection, rank, Queue(rank.world)
        # It has closed the connection, or has learnt that it is cut. It reads no more.
        self.closed = False

    @property
    def other(self):
        return self.connection.ends[self is self.connection.ends[0]]

    def send(self, frame):
        if not self.connection.is_cut:
            self.other.inbox.put(self.other.rank.step, self.other.read, frame)
        return not self.closed

    def close(self):
        """What it has sent still arrives."""
        self.closed = True
        self.other.inbox.put(self.connection.cut)

    def read(self, frame):
        if not self.closed:
            self.rank.links.read(self, frame)

    def notice(self):
        self.closed = True
        self.rank.links.ended(self)


class Connection:
    def __init__(self, caller, listener):
        self.ends, self.is_cut = (End(self, caller), End(self, listener)), False
        caller.world.connections.append(self)

    def cut(self):
        """Each end finds out in its own time, and may go on reading until then."""
        if not self.is_cut:
            self.is_cut, world = True, self.ends[0].rank.world
            for end in self.ends:
                lag = world.rng.choice((0.01, 0.01, 2.0)) * world.rng.random()
                world.at(world.now + lag, end.rank.step, end.notice)
