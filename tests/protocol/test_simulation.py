"""The shipped state machines under seeded faults. `run_schedule(seed)` replays a failure."""

from collections import Counter

import pytest

from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.receiver import Receiver
from sgl_disagg_ext.protocol.sender import Sender
from sgl_disagg_ext.protocol.withheld import Withheld
from sgl_disagg_ext.protocol.writing import Writing
from tests.protocol.simulation.checks import Violation
from tests.protocol.simulation.schedule import HARMFUL, HARMLESS, run_schedule

MUST_OCCUR = {
    *HARMFUL,
    *HARMLESS,
    *("direct chunk", "packed chunk", "late landing", "withheld pages", "withheld slot"),
    *("retry after checksum", "retry after write_failed", "recurring room", "several prefills"),
    *("larger than the slots", "unequal TP", "unequal pages", "pipeline", "prefix"),
    *("early grant", "chunk of several slots", "grant written in parts", "overdue write"),
    *("success", "aborted", "rejected", "peer_lost", "timeout", "write_failed", "checksum"),
}


def run_schedules(seeds):
    seen = Counter()
    for seed in seeds:
        try:
            seen += run_schedule(seed)
        except Violation as violation:
            raise Violation(f"{violation} (seed {seed})") from violation
    return seen


@pytest.mark.parametrize(
    "seeds",
    [
        pytest.param(range(300), id="300"),
        pytest.param(range(300, 10_300), id="10000", marks=pytest.mark.slow),
    ],
)
def test_every_room_ends_with_right_bytes_or_an_error_and_frees_what_it_held(seeds):
    seen = run_schedules(seeds)
    assert seen.keys() >= MUST_OCCUR
    assert "internal" not in seen
    assert "mismatch" not in seen


def test_a_seed_always_gives_the_same_schedule():
    assert run_schedules(range(20)) == run_schedules(range(20))


def free_pages_as_soon_as_a_request_ends(monkeypatch):
    monkeypatch.setattr(Incoming, "settled", property(lambda incoming: incoming.ended))


def trust_that_a_failed_write_is_over(monkeypatch):
    def add_drained(withheld, link, arrival):
        withheld.add(link, [arrival])
        withheld.release(list(withheld.holds)[-1])

    monkeypatch.setattr(Withheld, "add_drained", add_drained)


def answer_a_flush_while_writes_still_run(monkeypatch):
    handle = Sender.handle

    def hasty(sender, link, message):
        handle(sender, link, message)
        if isinstance(message, m.Flush):
            sender.send(link, m.Flushed(message.link))

    monkeypatch.setattr(Sender, "handle", hasty)


def ignore_checksums(monkeypatch):
    landed = Receiver.landed
    monkeypatch.setattr(
        Receiver,
        "landed",
        lambda self, arrival, _=b"": landed(self, arrival, arrival.source_digests),
    )


def hide_an_abort_while_writing(monkeypatch):
    send = Sender.send

    def reticent(sender, link, message):
        if not (isinstance(message, m.Fail) and link.writing):
            send(sender, link, message)

    monkeypatch.setattr(Sender, "send", reticent)


def keep_the_slot_of_a_skipped_write(monkeypatch):
    skip = Sender.skip

    def forgetful(sender, write):
        write.slot = None
        skip(sender, write)

    monkeypatch.setattr(Sender, "skip", forgetful)


def leave_early_grants_unanswered(monkeypatch):
    monkeypatch.setattr(Writing, "skip_early_grants", lambda writing, member: None)


def never_time_out(monkeypatch):
    monkeypatch.setattr(Receiver, "tick", lambda receiver: None)


@pytest.mark.parametrize(
    ("plant", "symptom"),
    [
        (free_pages_as_soon_as_a_request_ends, "late write"),
        (trust_that_a_failed_write_is_over, "late write"),
        (answer_a_flush_while_writes_still_run, "late write"),
        (ignore_checksums, "wrong bytes"),
        pytest.param(hide_an_abort_while_writing, "wrong bytes", marks=pytest.mark.slow),
        (keep_the_slot_of_a_skipped_write, "leak"),
        (leave_early_grants_unanswered, "leak"),
        (never_time_out, "stuck"),
    ],
)
def test_a_planted_bug_is_caught(plant, symptom, monkeypatch):
    plant(monkeypatch)
    with pytest.raises(Violation, match=f"^{symptom}"):
        run_schedules(range(2000))
