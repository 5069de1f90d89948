"""A room number is not an identity: the sides compare what the request and the weights are."""

import pytest

from sgl_disagg_ext.protocol.facts import UNCHECKED, About
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import AUX, Decode, Prefill, Wire, shard

PROMPT = {"length": "8", "tokens": "aa", "adapter": "none"}


def meet(wire, prefill_facts, decode_facts):
    rooms = (
        wire.prefill.open(1, prefill_facts),
        wire.decode.open(1, wire, pages=range(8), facts=decode_facts),
    )
    wire.talk()
    return rooms


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"tokens": "bb"}, "the digest of the prompt differs between prefill and decode"),
        ({"length": "7", "tokens": "bb"}, "length differs: prefill has 8, decode has 7"),
        ({"adapter": "'sql'"}, "the LoRA adapter differs: prefill has none, decode has 'sql'"),
    ],
)
def test_another_prompt_fails_on_both_sides_before_anything_is_computed(other, message):
    wire = Wire(Prefill(), Decode())

    outgoing, incoming = meet(wire, PROMPT, PROMPT | other)

    assert (outgoing.failure.stage, incoming.failure.cause) == ("handshake", "mismatch")
    assert message in outgoing.failure.detail
    assert message in incoming.failure.detail


@pytest.mark.parametrize(
    ("prefill", "decode", "message"),
    [
        (PROMPT, {}, "decode has not stated the digest of the prompt"),
        ({}, PROMPT, "prefill has not stated the digest of the prompt"),
        ({}, {}, "has not stated the digest of the prompt"),
        (PROMPT, PROMPT | {"tokens": UNCHECKED}, "the digest of the prompt differs"),
        (PROMPT, {"length": "8", "tokens": "aa"}, "prefill has none, decode has not stated it"),
    ],
)
def test_a_missing_fact_is_not_an_equal_one(prefill, decode, message):
    outgoing, incoming = meet(Wire(Prefill(), Decode()), prefill, decode)

    assert (outgoing.failure.stage, incoming.failure.cause) == ("handshake", "mismatch")
    assert message in incoming.failure.detail


def test_a_wrong_guess_is_not_told_the_digest():
    _, incoming = meet(Wire(Prefill(), Decode()), PROMPT | {"tokens": "5ec2e7"}, PROMPT)

    assert "5ec2e7" not in str(incoming.failure)


@pytest.mark.parametrize("side", [0, 1])
def test_either_side_can_waive_an_optional_fact(side):
    facts = [PROMPT | {"adapter": UNCHECKED}, PROMPT][:: -1 if side else 1]

    outgoing, _ = meet(Wire(Prefill(), Decode()), *facts)

    assert outgoing.status is Status.WAITING_FOR_INPUT


def test_kv_whose_weights_are_not_stated_is_refused():
    wire = Wire(Prefill(), Decode(about=About(weights=lambda: {"weights": "abc"})))
    _, incoming = wire.offered(1, range(8))
    wire.write_all()

    assert "prefill has not stated it, decode has abc" in incoming.failure.detail
    assert "name weights in SGL_DISAGG_UNCHECKED" in incoming.failure.detail


def test_a_shorter_prompt_in_the_same_page_is_noticed_even_without_facts():
    wire = Wire(Prefill(shard(page_size=64)), Decode(shard(page_size=64)))
    outgoing, incoming = wire.requested(1, [3], length=60)

    wire.prefill.sender.offer(outgoing, [5], 40, [], AUX)
    wire.write_all()

    assert "length differs: prefill has 40, decode has 60" in incoming.failure.detail


@pytest.mark.parametrize(("computed_with", "status"), [("1", Status.FAILED), ("2", Status.SUCCESS)])
def test_the_weights_are_compared_as_they_are_when_the_request_arrives(computed_with, status):
    weights = {"weight_version": "1"}
    wire = Wire(Prefill(), Decode(about=About(weights=lambda: weights)))
    outgoing, incoming = wire.requested(1, range(8))
    weights["weight_version"] = "2"

    wire.prefill.sender.offer(outgoing, range(8), 8, [], AUX, {"weight_version": computed_with})
    wire.write_all()

    assert (outgoing.status, incoming.status) == (status, status)
    assert status or "prefill has 1, decode has 2" in incoming.failure.detail
