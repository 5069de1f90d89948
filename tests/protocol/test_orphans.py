"""Around a restart, a request that reached only one side does not wait out its timeout."""

import pytest

from sgl_disagg_ext.protocol.limits import GRACE_SECONDS
from sgl_disagg_ext.protocol.orphans import Orphans
from tests.protocol.wiring import Decode, Prefill, Wire


class Restart:
    def __init__(self):
        self.wire = Wire(Prefill(), Decode())
        self.orphans = Orphans(self.wire.prefill.sender)
        self.pass_time(0)

    def pass_time(self, seconds):
        self.wire.prefill.sender.now += seconds
        self.orphans.tick()
        self.wire.talk()

    def on_decode(self, room):
        incoming = self.wire.decode.open(room, self.wire)
        self.wire.talk()
        self.orphans.opened(self.wire.to_decode.members[incoming.generation])
        return incoming


@pytest.mark.parametrize(("uptime", "ends"), [(1, True), (60, False)])
def test_a_request_that_a_new_prefill_never_got(uptime, ends):
    restart = Restart()
    restart.pass_time(uptime)
    orphan, late = restart.on_decode(1), restart.on_decode(2)

    restart.pass_time(GRACE_SECONDS - 1)
    restart.wire.prefill.open(2)
    assert not orphan.ended
    restart.pass_time(1)

    assert (orphan.ended, late.ended) == (ends, False)
    assert not ends or "sent while prefill was down" in orphan.failure.detail


@pytest.mark.parametrize(("since_loss", "ends"), [(None, False), (5, True), (400, False)])
def test_a_request_that_went_to_a_dead_decode(since_loss, ends):
    restart = Restart()
    if since_loss is not None:
        restart.orphans.lost("decode TP0")
    restart.pass_time(since_loss or 0)
    orphan, queued_on_decode = restart.wire.prefill.open(1), restart.wire.prefill.open(2)
    restart.on_decode(2)

    restart.pass_time(GRACE_SECONDS)

    assert (orphan.ended, queued_on_decode.ended) == (ends, False)
    assert not ends or (orphan.failure.cause, orphan.failure.peer) == ("peer_lost", "decode TP0")
