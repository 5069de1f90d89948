"""Whom prefill pulls from, and how a pull and a loan end. The simulation moves their bytes."""

import pytest
from msgspec.structs import force_setattr, replace

from sgl_disagg_ext.layout.geometry import Position
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in
from sgl_disagg_ext.protocol.incoming import Incoming
from sgl_disagg_ext.protocol.outgoing import Outgoing
from sgl_disagg_ext.protocol.pulls import RETRY_SECONDS, Pull, Pulls, without_first_token
from sgl_disagg_ext.protocol.source import Held
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import PROMPT, TOKEN_BYTES, Decode, End, Prefill, Wire, rows_of, shard

FACTS, WEIGHTS = PROMPT | {"salt": "own"}, {"weights": "current"}
RECALLED = failure("aborted", "decode no longer lends this KV")
TOKENS, SECONDS = 8, 2.0


def end_for_pulls(kind, own):
    """The wiring calls any sender a `Prefill`, and any receiver a `Decode`."""
    end = kind(without_first_token(own), about=About(weights=WEIGHTS.copy))
    end.local.sender, end.local.receiver = "decode", "prefill"
    return end


def with_draft(own):
    (kv,) = own.layout.streams
    parts = (*kv.parts, replace(kv.parts[0], name="draft_k", draft=True))
    return replace(own, layout=replace(own.layout, streams=(replace(kv, parts=parts),)))


class Lender:
    """A decode server. Each of its `ranks` receives KV, and has one of the `senders` for pulls."""

    def __init__(self, *shards):
        shards = shards or [shard()]
        self.ranks = [Decode(own) for own in shards]
        self.senders = [end_for_pulls(Prefill, own) for own in shards]
        for rank, sender in zip(self.ranks, self.senders, strict=True):
            rank.epoch, rank.server = sender.epoch, self.senders[0].epoch
            rank.lenders = tuple(each.record for each in self.senders)

    def lend(self, room=1, facts=FACTS, weights=WEIGHTS):
        loan = Outgoing(room)
        loan.facts, loan.held = facts, Held(range(100, 100 + TOKENS), TOKENS, [], weights)
        return loan


class Puller:
    """A prefill rank."""

    def __init__(self, own=None):
        self.rank = Prefill(own or shard())
        self.end = end_for_pulls(Decode, self.rank.shard)
        self.pulls = Pulls(self.rank.uplinks, self.end.downlinks, self.end.receiver)

    def serve(self, lender):
        return [Wire(self.rank, rank) for rank in lender.ranks]

    def link(self, lender):
        """The first rank's link that carries KV to decode, and the one that brings it back."""
        forward, back = self.serve(lender), [Wire(each, self.end) for each in lender.senders]
        return forward[0], back[0]

    def pull(self, forward, prefix=0, room=1):
        pull = Pull(room, forward.uplink, prefix, TOKENS)
        pull.facts = FACTS
        self.pulls.start(pull, range(TOKENS - prefix), [], SECONDS)
        return pull

    def tick(self, now):
        self.end.local.now = now
        self.end.downlinks.tick(True)
        self.pulls.follow_uplinks()


def refusal_of(rank, hello):
    rank.links.read(end := End(rank), lone_frame(hello))
    (refusal,) = messages_in(end.frames[0])
    return refusal.failure.detail


@pytest.fixture
def pair():
    puller, lender = Puller(), Lender()
    return puller, lender, *puller.link(lender)


def test_a_pull_brings_only_what_prefill_lacks_and_only_through_staging(pair):
    puller, lender, forward, back = pair
    back.prefill.sender.open(loan := lender.lend())
    pull = puller.pull(forward, prefix=3)

    (write,) = back.write_all()

    assert (pull.status, loan.status) == (Status.SUCCESS, Status.SUCCESS)
    assert (rows_of(write), write.direct) == ([103, 104, 105, 106, 107], False)
    assert (pull.bytes, pull.weights) == (5 * TOKEN_BYTES, WEIGHTS)


def test_a_decode_is_ready_only_once_all_its_ranks_are_linked():
    puller, lender = Puller(), Lender(shard(2, 0), shard(2, 1))
    assert not puller.end.dials
    forward = puller.serve(lender)
    assert puller.end.dials.keys() == {rank.epoch for rank in lender.ranks}

    Wire(lender.senders[0], puller.end)
    assert not puller.pulls.ready
    assert puller.pull(forward[0]).failure.cause == "peer_lost"

    Wire(lender.senders[1], puller.end)
    assert puller.pulls.ready == {wire.uplink for wire in forward}


def test_a_rank_dials_only_the_ranks_that_hold_its_heads():
    puller, lender = Puller(shard(2, 1)), Lender(shard(2, 0), shard(2, 1))
    Wire(puller.rank, lender.ranks[1])
    assert list(puller.end.dials) == [lender.ranks[1].epoch]


def test_the_link_for_pulls_closes_with_the_forward_link_and_spares_other_decodes(pair):
    puller, _, forward, _ = pair
    other_forward, other_back = puller.link(Lender())

    forward.cut()
    puller.tick(1)

    assert list(puller.end.downlinks.all.values()) == [other_back.downlink]
    assert puller.pulls.ready == {other_forward.uplink}
    assert not puller.end.dials


def test_a_decode_that_may_still_write_is_dialed_until_it_has_said_otherwise(pair):
    puller, lender, forward, back = pair
    pull = puller.pull(forward)
    back.talk()

    forward.cut()
    puller.tick(1)
    assert pull.settled and puller.end.slots.withheld
    again = Wire(lender.senders[0], puller.end)
    puller.end.withheld.release(*puller.end.fences)
    puller.tick(2)

    assert again.downlink.closed
    assert not (puller.end.slots.in_use or puller.end.downlinks.all)


def test_a_lost_link_for_pulls_fails_no_request_and_comes_back(pair):
    puller, lender, forward, back = pair
    outgoing, incoming = forward.offered(1, range(4))
    pull = puller.pull(forward)

    back.cut()
    assert (pull.failure.cause, puller.pulls.ready) == ("peer_lost", frozenset())
    forward.write_all()
    assert (outgoing.status, incoming.status) == (Status.SUCCESS, Status.SUCCESS)

    puller.tick(1)
    Wire(lender.senders[0], puller.end)
    assert puller.pulls.ready == {forward.uplink}


def test_a_link_that_fails_to_open_is_tried_again_after_a_while(caplog):
    puller, lender = Puller(), Lender()
    (forward,) = puller.serve(lender)
    puller.end.dials.pop(lender.ranks[0].epoch)(TimeoutError("no route"))
    assert "Cannot pull from decode TP0" in caplog.text

    puller.tick(RETRY_SECONDS - 1)
    assert not puller.end.dials
    puller.tick(RETRY_SECONDS)
    Wire(lender.senders[0], puller.end)
    assert puller.pulls.ready == {forward.uplink}


@pytest.mark.parametrize(("lends", "lent"), [((8, 8), 8), ((8, 4), 0), ((0, 8), 0)])
def test_nothing_is_lent_unless_decodes_ranks_agree(lends, lent):
    puller, lender = Puller(), Lender(shard(2, 0), shard(2, 1))
    outgoing = puller.rank.open(1)
    for wire, tokens in zip(puller.serve(lender), lends, strict=True):
        incoming = Incoming(1)
        incoming.facts, incoming.lends = PROMPT, tokens
        wire.decode.receiver.open(incoming, [wire.downlink])
        wire.decode.receiver.request(incoming, range(16), [], 0)
        wire.talk()
    assert (outgoing.status, outgoing.lent) == (Status.WAITING_FOR_INPUT, lent)


def assert_is_served_but_not_dialed(puller, rank):
    wire = Wire(puller.rank, rank)
    puller.tick(1)
    assert wire.uplink.is_open
    assert not (puller.end.dials or puller.pulls.ready)


def test_a_decode_without_reuse_is_named_once(caplog):
    assert_is_served_but_not_dialed(Puller(), Decode())
    assert caplog.text.count("has no SGL_DISAGG_REUSE") == 1


def test_a_prefill_with_a_draft_pulls_only_from_a_decode_that_has_one(caplog):
    puller = Puller(with_draft(shard()))
    assert_is_served_but_not_dialed(puller, Lender().ranks[0])
    assert "has no draft's KV" in caplog.text

    forward, _ = puller.link(Lender(with_draft(shard())))
    assert puller.pulls.ready == {forward.uplink}


@pytest.mark.parametrize(
    "misstate",
    [
        pytest.param(lambda own, other: [own], id="one is missing"),
        pytest.param(lambda own, other: [own, other, other], id="one is named twice"),
        pytest.param(lambda own, other: [own, replace(other, epoch=own.epoch)], id="one epoch"),
        pytest.param(
            lambda own, other: [replace(own, epoch=other.epoch), replace(other, epoch=own.epoch)],
            id="swapped",
        ),
        pytest.param(
            lambda own, other: [own, replace(other, position=Position(tp_rank=1, dp_size=2))],
            id="another DP size",
        ),
        pytest.param(
            lambda own, other: [own, replace(other, position=Position(tp_rank=1, pp_size=2))],
            id="a pipeline",
        ),
    ],
)
def test_nothing_is_pulled_unless_the_lenders_are_the_decodes_whole_group(misstate, caplog):
    """A pull from only some of them would succeed, and leave the others' heads unwritten."""
    rank = Lender(shard(2, 0), shard(2, 1)).ranks[0]
    rank.lenders = tuple(misstate(*rank.lenders))
    assert_is_served_but_not_dialed(Puller(), rank)
    assert "does not name its ranks rightly" in caplog.text


def test_a_hello_that_names_a_lender_beyond_its_tp_size_is_refused(pair):
    puller, _, forward, _ = pair
    hello = replace(forward.uplink.hello, link="new")
    force_setattr(hello, "lenders", (replace(hello.lenders[0], position=Position(tp_rank=1)),))
    assert "not below its size" in refusal_of(puller.rank, hello)


@pytest.mark.parametrize(
    ("theirs", "detail"),
    [
        ({"weights": {"weights": "older"}}, "prefill has current, decode has older"),
        ({"facts": FACTS | {"salt": "another"}}, "prefill has own, decode has another"),
        ({"facts": FACTS | {"salt": "unchecked"}}, "prefill has own, decode has unchecked"),
    ],
)
def test_kv_of_other_weights_or_another_salt_is_refused(pair, theirs, detail):
    puller, lender, forward, back = pair
    back.prefill.sender.open(lender.lend(**theirs))
    pull = puller.pull(forward)
    back.write_all()
    assert pull.failure.cause == "mismatch" and detail in pull.failure.detail
    assert not (puller.end.landings or puller.end.slots.in_use)


@pytest.mark.parametrize(
    ("changes", "detail"),
    [
        ({"transport": "rdma"}, "prefill has rdma, decode has tcp"),
        ({"facts": {"rope": "yarn"}}, "prefill has yarn, decode has not stated it"),
    ],
)
def test_decode_says_whose_is_which_when_it_refuses_a_link(pair, changes, detail):
    *_, back = pair
    assert detail in refusal_of(back.prefill, replace(back.uplink.hello, link="new", **changes))


def test_a_loan_that_is_too_short_is_named_as_decodes(pair):
    puller, lender, forward, back = pair
    loan = lender.lend()
    loan.held = Held(range(100, 107), 7, [], WEIGHTS)
    back.prefill.sender.open(loan)
    pull = puller.pull(forward)
    back.write_all()
    assert "prefill has 8, decode has 7" in pull.failure.detail


def test_a_pull_ends_at_its_deadline_if_its_loan_was_recalled_before_it_opened(pair):
    puller, lender, forward, back = pair
    sender, loan = back.prefill.sender, lender.lend()
    sender.fail(loan, RECALLED)
    sender.open(loan)
    pull = puller.pull(forward)

    assert not back.write_all()
    puller.tick(SECONDS - 0.1)
    assert not pull.ended
    puller.tick(SECONDS)
    back.talk()

    assert (pull.failure.cause, pull.took, pull.settled) == ("timeout", SECONDS, True)
    assert not (sender.rooms or sender.lobby.waiting or puller.end.slots.in_use)


def test_what_was_read_after_a_recall_is_never_scattered(pair):
    puller, lender, forward, back = pair
    back.prefill.sender.open(loan := lender.lend())
    pull = puller.pull(forward)
    back.talk()
    (write,) = back.prefill.start_writes()

    back.prefill.sender.fail(loan, RECALLED)
    back.prefill.sender.wrote(write, "done")
    back.talk()

    assert pull.failure.cause == "aborted"
    assert not (puller.end.landings or puller.end.slots.in_use)


def test_a_loan_that_nobody_asked_for_leaves_nothing_behind(pair):
    """Most loans end so. If it were remembered, it would also refuse the room's next pull."""
    puller, lender, forward, back = pair
    sender = back.prefill.sender
    sender.open(unused := lender.lend())
    sender.fail(unused, RECALLED)
    assert not len(sender.lobby)

    pull = puller.pull(forward)
    back.talk()
    sender.open(lender.lend())
    back.write_all()
    assert pull.status is Status.SUCCESS


def test_a_pull_that_has_ended_before_its_start_says_nothing(pair):
    puller, _, forward, back = pair
    puller.end.receiver.end(pull := Pull(1, forward.uplink, 0, TOKENS), RECALLED)
    puller.pulls.start(pull, range(TOKENS), [], SECONDS)
    back.talk()
    assert not (back.heard or puller.end.receiver.rooms)
