"""A model of the wires: connections or queue pairs, and writes that fail and land late."""

from sgl_disagg_ext.wire.descriptors import descriptors_of
from sgl_disagg_ext.wire.guards.sockets import TcpSocket
from tests.protocol.simulation.checks import require


class Lane:
    """One data connection. The receiver's end stays open until its bytes have been read."""

    def __init__(self, sender, receiver):
        self.sender, self.receiver = sender, receiver
        self.address = f"lane{sender.world.rng.getrandbits(48)}"
        self.accepted = self.busy = self.failed = self.hung_up = False
        # On RDMA, the receiver has put its end into the error state, so nothing more lands.
        self.broken = False
        receiver.lanes.append(self)
        sender.lanes.append(self)

    @property
    def open_on_sender(self):
        closed = self.failed or (self.hung_up and not self.busy)
        return self.sender.rank.alive and not closed

    def socket(self):
        """What receiver sees of it: a socket, a listener with a backlog, or nothing any more."""
        if self.busy and not self.accepted:
            return TcpSocket("listener", 1, "", "", 0, listening=True, has_backlog=True)
        if self.busy or self.open_on_sender:
            return TcpSocket(self.address, 1, "", self.address, 0, False, False)
        return None


class Transfer:
    """One write on the wire. It cannot be cancelled, and reads its source as it lands."""

    def __init__(self, sender, receiver, write, digests):
        self.rank, self.write, self._digests = sender.rank, write, digests
        self._world, self._sender, self._receiver = sender.world, sender, receiver
        self._request = self.rank.requests[write.outgoing]
        self._left = list(zip(*descriptors_of(write.copies), strict=True))
        world, idle = self._world, (lane for lane in sender.lanes_to(receiver) if not lane.busy)
        world.rng.shuffle(self._left)
        self._lane = next(idle, None) or Lane(sender, receiver)
        self._lane.busy = True
        self._lane.accepted |= world.rng.random() < 0.5
        slowness = world.rng.choice((2, 6)) * sender.strikes("slow write")
        world.at(world.now + world.delay() + slowness, self.rank.when_awake, self._begin)

    @property
    def _reachable(self):
        # On these, it is the sender's own device that moves the bytes.
        stopped = self._world.transport in ("efa", "mapped") and not self.rank.alive
        return self._receiver.rank.alive and not (self._lane.broken or stopped)

    def _begin(self):
        world, sender = self._world, self._sender
        if not sender.strikes("failed write") and self._reachable:
            self._finish()
            sender.report_done(self.write, self._digests)
            return
        self._lane.failed = True
        self._land(world.rng.randrange(len(self._left)) if self._lane.accepted else 0)
        sender.failed.add(self._receiver)
        if world.transport == "mapped":
            self._left.clear()
        elif world.transport == "efa" and self.rank.alive:
            # Only a restart gives the receiver its memory back. Pulls can wait for that.
            if sender.is_for_pulls:
                world.due_for_restart.append(self.rank)
            else:
                world.at(world.now + 6, self._restart_sender)
        self.rank.step(sender.sender.wrote, self.write, "failed", self._digests)
        world.at(world.now + world.rng.choice((0.05, 4.0)) * world.rng.random(), self._finish)

    def _restart_sender(self):
        if self.rank.alive:
            self.rank.server.restart()

    def _finish(self):
        if not self._lane.open_on_sender and self._reachable:
            self._sender.note("late landing")
        if self.write.link.closed and self._reachable:
            self._sender.note("landing after its link")
        self._land(len(self._left))
        self._lane.accepted, self._lane.busy = True, False

    def _land(self, count):
        grant, rng = self.write.parts[0][0].grant, self._world.rng
        for _ in range(count if self._reachable else 0):
            source, target, size = self._left.pop()
            data = self.rank.memory.read(source, size)
            if grant.checksum and self._sender.strikes("corruption"):
                data[rng.randrange(size)] ^= 1 << rng.randrange(8)
            if grant.slot is not None:
                staging = self._receiver.staging
                first, last = (
                    (at - staging.region.address) // staging.slot_bytes
                    for at in (target, target + size - 1)
                )
                holders = {self._receiver.slot_holders.get(slot) for slot in range(first, last + 1)}
                require(holders == {grant.number}, "late write", "the slot has been granted again")
                is_held = all(self._receiver.local.slots._states[first : last + 1])
                require(is_held, "late write", "the slot is free to be granted again")
            self._receiver.memory.write(target, data, self._request)
