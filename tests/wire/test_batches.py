"""A batch on real Mooncake ends only when each of its descriptors has."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.wire.descriptors import Descriptors
from sgl_disagg_ext.wire.mooncake import batches, sessions
from tests.transfer.ranks import spec
from tests.waiting import wait_for

UNREGISTERED = 8


class Frozen:
    """A batch to a peer that is frozen, after a descriptor that has failed at once."""

    def __init__(self, ranks, remotes):
        (prefill,), self.peer = ranks.prefills(), remotes.decode(spec())
        self.engine, source = prefill.node.wire.engine, prefill.node.staging.spare
        self.session, target = self.peer.probe_address()
        self.peer.admit_everybody()
        assert not self.engine.probe(self.session, Descriptors([source], [target], [8]), 10).failed
        # Reading from nowhere fails on this side, without the peer's help.
        self.batch = Descriptors([UNREGISTERED, source], [target, target], [8, 8])
        self.peer.process.suspend()
        wait_for(lambda: self.peer.process.status() == "stopped")


@pytest.mark.slow
def test_a_failed_batch_ends_only_with_its_last_descriptor(ranks, remotes):
    frozen = Frozen(ranks, remotes)
    failing_first, failing_last = frozen.batch, Descriptors(*(c[::-1] for c in frozen.batch))

    # Mooncake's own call gives up while the other descriptor is still on its way.
    assert frozen.engine._engine.batch_transfer_sync_write(frozen.session, *failing_first) == -1
    with ThreadPoolExecutor() as pool:
        ours = [
            pool.submit(frozen.engine.deliver, frozen.session, batch)
            for batch in (failing_first, failing_last)
        ]
        time.sleep(2)
        ended_early = [each.done() for each in ours]
        frozen.peer.resume()

        assert ended_early == [False, False]
        assert [each.result() for each in ours] == [False, False]


@pytest.mark.slow
def test_closing_ends_a_wait_without_calling_the_write_finished(ranks, remotes):
    frozen = Frozen(ranks, remotes)

    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(frozen.engine.deliver, frozen.session, frozen.batch)
        frozen.engine.close()

        with pytest.raises(InterruptedError):
            waiting.result(timeout=10)


@pytest.mark.parametrize(
    ("module", "name", "missing"),
    [(batches, "_METHODS", ("no_such_symbol",)), (sessions, "_REMOVE", "no_such_symbol")],
)
def test_a_mooncake_that_lacks_a_method_stops_start_up(ranks, monkeypatch, module, name, missing):
    monkeypatch.setattr(module, name, missing)

    with pytest.raises(ConfigError, match=r"lacks a C\+\+ method.*no_such_symbol"):
        ranks.decodes()
