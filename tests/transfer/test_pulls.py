"""Pulls between real ranks, on each wire."""

import pytest

from sgl_disagg_ext.wire.guards.gates import kept_out_as
from tests.transfer.ranks import NIXL_PATHS, ROOMS, spec
from tests.transfer.remote import freeze_in_mid_pull, move, pull
from tests.waiting import wait_for

pytestmark = pytest.mark.slow

PAGES = list(range(1, 2049))


def start(remotes, path):
    each = spec(path, reuse=True, limits={"peer_timeout": 2})
    return remotes.prefill(each), remotes.decode(each)


@pytest.mark.parametrize("path", ["direct", "mapped", NIXL_PATHS[1]])
def test_a_late_write_cannot_reach_pages_that_a_pull_has_given_up(remotes, path):
    prefill, decode = start(remotes, path)
    room = freeze_in_mid_pull(prefill, decode, PAGES)

    assert prefill.outcome(room).cause in ("timeout", "peer_lost")
    assert prefill.settled(room)
    prefill.fill(999, PAGES)
    wait_for(lambda: not prefill.metric("pull_peers"))
    assert prefill.pull_slots_in_use()
    decode.resume()

    wait_for(lambda: not prefill.pull_slots_in_use())
    assert prefill.holds(999, PAGES)
    move(next(ROOMS), [prefill], [decode], PAGES, PAGES)
    pull(prefill, decode, PAGES, PAGES[::-1])


def test_prefills_data_port_is_open_only_while_a_decode_is_linked(remotes):
    prefill, decode = start(remotes, "direct")
    address = "127.0.0.1", prefill.pull_port()

    assert kept_out_as(*address)
    freeze_in_mid_pull(prefill, decode, PAGES)
    assert not kept_out_as(*address)
    decode.kill()

    wait_for(lambda: kept_out_as(*address) and not prefill.pull_slots_in_use())
