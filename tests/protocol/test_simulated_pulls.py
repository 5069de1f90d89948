"""Bugs planted in pulls, to show that the simulation's checks of them can fail."""

from math import inf

import pytest

from sgl_disagg_ext.protocol import facts
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.lobby import Lobby
from sgl_disagg_ext.protocol.pulls import Pull, Pulls
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.states import GrantState
from sgl_disagg_ext.protocol.withheld import Withheld
from tests.protocol.simulation.checks import Violation
from tests.protocol.simulation.schedule import SEEDS_WITH_REUSE, run_schedules


def serve_a_loan_after_its_recall(monkeypatch):
    fail = Sender.fail

    def late(sender, outgoing, why):
        if not (outgoing.held and outgoing.met_peer):
            fail(sender, outgoing, why)

    monkeypatch.setattr(Sender, "fail", late)


def pull_from_any_weights(monkeypatch):
    monkeypatch.setattr("sgl_disagg_ext.protocol.receiver.require_same", lambda *_: None)


def pull_with_any_salt(monkeypatch):
    def unsalted(*sides):
        facts.require_same_prompt(*({**side, "salt": ""} for side in sides))

    monkeypatch.setattr("sgl_disagg_ext.protocol.sender.require_same_prompt", unsalted)


def pull_from_only_one_rank(monkeypatch):
    behind = Pulls._lenders_behind
    monkeypatch.setattr(Pulls, "_lenders_behind", lambda *given: behind(*given)[:1])


def free_a_pulls_pages_while_they_are_scattered_to(monkeypatch):
    monkeypatch.setattr(Pull, "settled", property(lambda pull: pull.ended))


def trust_that_a_lenders_failed_write_is_over(monkeypatch):
    start_fence = Withheld.start_fence

    def hasty(withheld, hold):
        if withheld.local.sender == "decode":
            hold.become(GrantState.FENCING)
            withheld.release(hold)
        else:
            start_fence(withheld, hold)

    monkeypatch.setattr(Withheld, "start_fence", hasty)


def take_a_silent_lender_for_a_dead_one(monkeypatch):
    lost = Downlinks.lost

    def hasty(downlinks, link, why, replaced):
        lost(downlinks, link, why, replaced or downlinks._local.sender == "decode")

    monkeypatch.setattr(Downlinks, "lost", hasty)


def give_a_pull_no_deadline(monkeypatch):
    monkeypatch.setattr(Pull, "set_deadline", lambda *_: None)


def never_dial_a_lender_again(monkeypatch):
    monkeypatch.setattr("sgl_disagg_ext.protocol.pulls.RETRY_SECONDS", inf)


def keep_links_to_a_decode_that_has_gone(monkeypatch):
    monkeypatch.setattr(Downlinks, "close", lambda *_: None)


def lose_the_forward_links_with_one_for_pulls(monkeypatch):
    changed = Pulls._link_changed

    def entangled(pulls, link, why):
        changed(pulls, link, why)
        for uplink in list(pulls._uplinks.open.values()) if why else ():
            pulls._uplinks._links.drop(uplink.control)

    monkeypatch.setattr(Pulls, "_link_changed", entangled)


def let_an_unused_loan_refuse_the_rooms_next_pull(monkeypatch):
    monkeypatch.setattr(Lobby, "stop_awaiting", lambda *_, **__: None)


# The search begins at a seed that shows the bug. In the first, a frozen decode resumes and writes.
FIRST_SEEDS = {
    take_a_silent_lender_for_a_dead_one: 197,
    let_an_unused_loan_refuse_the_rooms_next_pull: 7175,
}


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (serve_a_loan_after_its_recall, "wrong bytes"),
        (pull_from_any_weights, "wrong bytes"),
        (pull_with_any_salt, "wrong bytes"),
        (pull_from_only_one_rank, "wrong bytes"),
        (free_a_pulls_pages_while_they_are_scattered_to, "late write"),
        (trust_that_a_lenders_failed_write_is_over, "late write"),
        (take_a_silent_lender_for_a_dead_one, "late write"),
        (give_a_pull_no_deadline, "stuck"),
        (never_dial_a_lender_again, "stuck"),
        (keep_links_to_a_decode_that_has_gone, "stuck"),
        (lose_the_forward_links_with_one_for_pulls, "needless failure"),
        (let_an_unused_loan_refuse_the_rooms_next_pull, "needless failure: pull"),
    ],
)
def test_a_planted_bug_in_pulling_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    seeds = range(FIRST_SEEDS.get(plant, 0), 20_000)
    with pytest.raises(Violation, match=f"^{symptom}"):
        run_schedules(seed for seed in seeds if seed in SEEDS_WITH_REUSE)
