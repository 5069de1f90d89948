"""A model of the wires: connections or queue pairs, and writes that fail and land late."""

from sgl_disagg_ext.wire.mooncake.descriptors import descriptors_of
from sgl_disagg_ext.wire.mooncake.fences import TcpSocket
from tests.protocol.simulation.checks import require


class Lane:
    """One data connection. Decode's end outlives the sender's until its bytes have been read."""

    def __init__(self, prefill, decode):
        self.prefill, self.decode = prefill, decode
        self.address = f"lane{prefill.world.rng.getrandbits(48)}"
        self.accepted = self.busy = self.failed = self.hung_up = False
        # On RDMA, decode has put its end into the error state, so nothing more lands.
        self.broken = False
        decode.lanes.append(self)
        prefill.lanes.append(self)

    @property
    def open_on_prefill(self):
        closed = self.failed or (self.hung_up and not self.busy)
        return self.prefill.alive and not closed

    def socket(self):
        """What decode sees of it: a socket, a listener with a backlog, or nothing any more."""
        if self.busy and not self.accepted:
            return TcpSocket("listener", 1, "", "", 0, listening=True, has_backlog=True)
        if self.busy or self.open_on_prefill:
            return TcpSocket(self.address, 1, "", self.address, 0, False, False)
        return None


class Transfer:
    """One write on the wire. It cannot be cancelled, and reads its source as it lands."""

    def __init__(self, prefill, decode, write, digests):
        self.prefill, self.write = prefill, write
        self._world, self._decode, self._digests = prefill.world, decode, digests
        self._request = prefill.requests[write.outgoing]
        self._left = list(zip(*descriptors_of(write.copies), strict=True))
        world, idle = self._world, (lane for lane in prefill.lanes_to(decode) if not lane.busy)
        world.rng.shuffle(self._left)
        self._lane = next(idle, None) or Lane(prefill, decode)
        self._lane.busy = True
        self._lane.accepted |= world.rng.random() < 0.5
        slowness = world.rng.choice((2, 6)) * world.strikes("slow write")
        world.at(world.now + world.delay() + slowness, self._begin)

    @property
    def _reachable(self):
        # On these, it is the sender's own device that moves the bytes.
        stopped = self._world.transport in ("efa", "mapped") and not self.prefill.alive
        return self._decode.alive and not (self._lane.broken or stopped)

    def _begin(self):
        world = self._world
        if not world.strikes("failed write") and self._reachable:
            self._finish()
            world.soon(
                self.prefill.step, self.prefill.sender.wrote, self.write, True, self._digests
            )
            return
        self._lane.failed = True
        self._land(world.rng.randrange(len(self._left)) if self._lane.accepted else 0)
        self.prefill.failed.add(self._decode)
        if world.transport == "mapped":
            self._left.clear()
        elif world.transport == "efa" and self.prefill.alive:
            # Only this gives decode its memory back.
            world.at(world.now + 6, self._restart_prefill)
        self.prefill.step(self.prefill.sender.wrote, self.write, False, self._digests)
        world.at(world.now + world.rng.choice((0.05, 4.0)) * world.rng.random(), self._finish)

    def _restart_prefill(self):
        if self.prefill.alive:
            self.prefill.server.restart()

    def _finish(self):
        if not self._lane.open_on_prefill and self._reachable:
            self._world.seen["late landing"] += 1
        self._land(len(self._left))
        self._lane.accepted, self._lane.busy = True, False

    def _land(self, count):
        grant, rng = self.write.parts[0][0].grant, self._world.rng
        for _ in range(count if self._reachable else 0):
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
