"""The shipped state machines under seeded faults. `run_schedule(seed)` replays a failure."""

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol import states
from sgl_disagg_ext.protocol.doors import DoorLog
from sgl_disagg_ext.protocol.downlinks import Downlinks
from sgl_disagg_ext.protocol.incoming import Download, Incoming
from sgl_disagg_ext.protocol.outgoing import HeldGrant, Uplink
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.source import Source
from sgl_disagg_ext.protocol.withheld import Withheld
from sgl_disagg_ext.protocol.writing import Writing
from sgl_disagg_ext.wire.mooncake.fences import (
    CleanRecordFence,
    ConnectionFence,
    Note,
    QueuePairFence,
)
from tests.protocol.simulation.checks import Violation
from tests.protocol.simulation.pull_faults import HARMLESS_TO_PULLS, IN_MID_PULL, ONLY_PULLS
from tests.protocol.simulation.schedule import (
    BETWEEN_PASSES,
    HARMFUL,
    HARMLESS,
    SEEDS_WITH_REUSE,
    run_schedules,
)
from tests.protocol.simulation.world import of_pulls

MUST_OCCUR = {
    *HARMFUL,
    *HARMLESS,
    *("direct chunk", "packed chunk", "late landing", "withheld pages", "withheld slot"),
    *("retry after checksum", "retry after write_failed", "recurring room", "several prefills"),
    *("larger than the slots", "unequal TP", "unequal pages", "pipeline", "prefix"),
    *("early direct grant", "chunk of several slots", "grant written in parts", "overdue write"),
    *("closed data connections", "unreachable", "mismatch", "tcp", "rdma", "efa", "mapped"),
    *("grants in one write", "gathered direct write", "early window", "window that begins later"),
    *("striped source", "striped target", "DP ranks", "duplicate_room"),
    *("success", "aborted", "rejected", "peer_lost", "timeout", "write_failed", "checksum"),
}
IN_PULLS = (
    *("unequal TP", "unequal pages", "replicated heads", "window", "Mamba state", "prefix"),
    *("prefill DP ranks", "decode DP ranks", "several prefills", "several decodes"),
    *("tcp", "rdma", "efa", "mapped", "chunk of several slots", "grant written in parts"),
    *("late landing", "landing after its link", "withheld slot", "overdue write"),
    *("retry after checksum", "retry after write_failed", "no link", "cached", "nothing lent"),
    *("success", "aborted", "peer_lost", "timeout", "write_failed", "mismatch", "protocol"),
)
MUST_OCCUR |= {*HARMLESS_TO_PULLS, *ONLY_PULLS, *IN_MID_PULL, *map(of_pulls, IN_PULLS)}
# The shortest run need not reach these.
RARE = {"failed disconnect", of_pulls("failed disconnect"), of_pulls("write_failed")}


@pytest.mark.parametrize(
    ("seeds", "excused"),
    [
        pytest.param(range(700), RARE, id="700"),
        pytest.param(range(700, 2000), set(), id="1300", marks=pytest.mark.slow),
        pytest.param(range(2000, 22_000), set(), id="20000", marks=pytest.mark.matrix),
    ],
)
def test_every_room_ends_with_right_bytes_or_an_error_and_frees_what_it_held(seeds, excused):
    missed = MUST_OCCUR - run_schedules(seeds).keys()
    assert missed <= excused


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(400), id="400"),
        pytest.param(range(400, 8000), id="7600", marks=pytest.mark.matrix),
    ],
)
def test_that_holds_with_faults_in_the_middle_of_a_layered_pass(seeds):
    seen = run_schedules(seeds, layerwise=True)
    assert seen.keys() >= {*HARMFUL, *BETWEEN_PASSES, "written during its pass", "second attempt"}
    assert seen.keys() >= {"early grant written during its pass", of_pulls("success")}


def test_the_schedules_take_every_step_between_states(monkeypatch):
    become, taken = states.Stateful.become, set()

    def noting(record, state):
        old = record.state
        become(record, state)
        taken.add((old, state))

    monkeypatch.setattr(states.Stateful, "become", noting)
    run_schedules(range(600))

    assert taken == {(old, new) for old, allowed in states.NEXT.items() for new in allowed}


def test_a_seed_always_gives_the_same_schedule():
    assert run_schedules(range(20)) == run_schedules(range(20))


def free_pages_as_soon_as_a_request_ends(monkeypatch):
    monkeypatch.setattr(Incoming, "settled", property(lambda incoming: incoming.ended))


def trust_that_a_failed_write_is_over(monkeypatch):
    def start_fence(withheld, hold):
        hold.become(states.GrantState.FENCING)
        withheld.release(hold)

    monkeypatch.setattr(Withheld, "start_fence", start_fence)


def answer_a_flush_while_writes_still_run(monkeypatch):
    hear = Sender.hear

    def hasty(sender, link, message):
        hear(sender, link, message)
        if isinstance(message, m.Flush):
            link.send(m.Flushed(message.link))

    monkeypatch.setattr(Sender, "hear", hasty)


def pass_a_fence_while_its_socket_is_open(monkeypatch):
    show_only(monkeypatch, lambda socket: socket.listening)


def overlook_a_connection_that_is_not_accepted_yet(monkeypatch):
    show_only(monkeypatch, lambda socket: not socket.has_backlog)


def show_only(monkeypatch, wanted):
    start = ConnectionFence.__init__

    def blinkered(own, sockets):
        start(own, lambda: [*filter(wanted, sockets())])

    monkeypatch.setattr(ConnectionFence, "__init__", blinkered)


def mishear(monkeypatch, fence, **changes):
    hear = fence.hear

    def altered(own, link, note):
        hear(own, link, msgpack.encode(replace(msgpack.decode(note, type=Note), **changes)))

    monkeypatch.setattr(fence, "hear", altered)


def believe_a_claim_from_before_the_failure(monkeypatch):
    mishear(monkeypatch, ConnectionFence, census=1 << 60)


def take_a_failed_efa_write_for_a_finished_one(monkeypatch):
    mishear(monkeypatch, CleanRecordFence, has_failed=False)


def take_a_lost_link_for_a_dead_sender(monkeypatch):
    lost = Downlinks.lost
    monkeypatch.setattr(Downlinks, "lost", lambda own, link, why, _: lost(own, link, why, True))


def take_a_failed_rdma_write_for_a_finished_one(monkeypatch):
    monkeypatch.setattr(QueuePairFence, "start", lambda own, hold: own._tried(hold, None))


def never_ask_a_silent_sender(monkeypatch):
    monkeypatch.setattr(Downlinks, "_ask_silent_senders", lambda downlinks: None)


def ignore_checksums(monkeypatch):
    landed = Receiver.landed
    monkeypatch.setattr(
        Receiver,
        "landed",
        lambda self, arrival, _=b"": landed(self, arrival, arrival.source_digests),
    )


def hide_an_abort_while_writing(monkeypatch):
    """Its answer would be "skipped" too, so that is taken away as well."""
    send, give_up = Uplink.send, HeldGrant.give_up

    def finish(held, outcome="skipped"):
        if held.parts or not held.is_all_cut or outcome == "failed":
            give_up(held, outcome)

    def reticent(link, message, *more, **named):
        if not (isinstance(message, m.Fail) and link.writes):
            send(link, message, *more, **named)

    monkeypatch.setattr(Uplink, "send", reticent)
    monkeypatch.setattr(HeldGrant, "give_up", finish)


def keep_the_slot_of_a_skipped_write(monkeypatch):
    wrote = Sender.wrote

    def forgetful(sender, write, outcome, *digests):
        write.run = None if outcome == "skipped" else write.run
        wrote(sender, write, outcome, *digests)

    monkeypatch.setattr(Sender, "wrote", forgetful)


def leave_early_grants_unanswered(monkeypatch):
    advance = Writing.advance
    monkeypatch.setattr(Writing, "advance", lambda own, x: x.outgoing and advance(own, x))


def look_only_at_the_scheduler(monkeypatch):
    monkeypatch.setattr(DoorLog, "note", lambda *_: None)


def take_the_room_for_the_request(monkeypatch):
    monkeypatch.setattr("sgl_disagg_ext.protocol.sender.require_same_prompt", lambda *_: None)


def never_time_out(monkeypatch):
    monkeypatch.setattr(Receiver, "tick", lambda receiver: None)


# Few schedules show these, so the search begins at a seed that does. If the schedules change, it
# goes on from there.
FIRST_SEEDS = {
    "take_a_failed_efa_write_for_a_finished_one": 2353,
    "keep_what_the_first_attempt_wrote": 124,
    "grant_again_while_the_first_attempt_can_land": 67,
    "overlook_a_connection_that_is_not_accepted_yet": 4395,
    "hide_an_abort_while_writing": 147,
    "take_the_room_for_the_request": 1003,
}


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_pages_as_soon_as_a_request_ends, "late write"),
        (trust_that_a_failed_write_is_over, "late write"),
        (answer_a_flush_while_writes_still_run, "late write"),
        (pass_a_fence_while_its_socket_is_open, "late write"),
        (overlook_a_connection_that_is_not_accepted_yet, "late write"),
        (believe_a_claim_from_before_the_failure, "late write"),
        (take_a_lost_link_for_a_dead_sender, "late write"),
        (take_a_failed_rdma_write_for_a_finished_one, "late write"),
        (take_a_failed_efa_write_for_a_finished_one, "late write"),
        (never_ask_a_silent_sender, "stuck"),
        (ignore_checksums, "wrong bytes"),
        (hide_an_abort_while_writing, "wrong bytes"),
        (keep_the_slot_of_a_skipped_write, "leak"),
        (leave_early_grants_unanswered, "leak"),
        (take_the_room_for_the_request, "(wrong bytes|late write)"),
        (never_time_out, "stuck"),
        (look_only_at_the_scheduler, "needless failure"),
    ],
)
def test_a_planted_bug_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    seeds = range(FIRST_SEEDS.get(plant.__name__, 0), 12_000)
    with pytest.raises(Violation, match=f"^{symptom}"):
        run_schedules(seed for seed in seeds if seed not in SEEDS_WITH_REUSE)


def offer_a_layer_one_step_too_soon(monkeypatch):
    offer = Sender.offer_layers
    monkeypatch.setattr(Sender, "offer_layers", lambda *given: offer(*given[:-1], given[-1] + 1))


def trust_the_forecast(monkeypatch):
    monkeypatch.setattr(Source, "_foresaw", lambda source, true: True)


def overlook_that_a_request_started_over(monkeypatch):
    monkeypatch.setattr(Sender, "distrust_forecasts", lambda sender, outgoing: None)


def grant_again_while_the_first_attempt_can_land(monkeypatch):
    monkeypatch.setattr(Download, "awaits_earlier_attempt", False)


def keep_what_the_first_attempt_wrote(monkeypatch):
    def begin_attempt(download, number):
        if number:
            download.attempt.number = number
        else:
            begin(download, number)

    begin = Download.begin_attempt
    monkeypatch.setattr(Download, "begin_attempt", begin_attempt)


@pytest.mark.parametrize(
    "plant",
    [
        offer_a_layer_one_step_too_soon,
        trust_the_forecast,
        keep_what_the_first_attempt_wrote,
        grant_again_while_the_first_attempt_can_land,
        pytest.param(overlook_that_a_request_started_over, marks=pytest.mark.slow),
    ],
)
def test_a_planted_bug_in_sending_ahead_is_caught(plant, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=r"^wrong bytes"):
        run_schedules(range(FIRST_SEEDS.get(plant.__name__, 0), 12_000), layerwise=True)
