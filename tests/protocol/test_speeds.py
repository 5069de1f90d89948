"""The estimates by which prefill decides between pulling and computing."""

from math import inf

import pytest

from sgl_disagg_ext.protocol.speeds import FORGET_SECONDS, ComputeSpeed, LinkSpeed


def computed(*batches):
    speed = ComputeSpeed()
    for tokens, seconds in batches:
        speed.note(tokens, seconds)
    return speed


def pulled(*pulls):
    speed = LinkSpeed()
    for tokens, seconds in pulls:
        speed.note(tokens, seconds, now=0)
    return speed


def test_computing_counts_as_endless_until_a_batch_with_tokens_has_run():
    assert computed((0, 0.1)).seconds_for(100) == inf
    assert computed((1000, 0.1)).seconds_for(100) == pytest.approx(0.01)


def test_one_slow_batch_does_not_decide():
    speed = computed((1000, 30), (1000, 0.1), (1000, 0.1))
    assert speed.seconds_for(1000) == pytest.approx(0.1)


def test_one_batch_that_seemed_to_take_no_time_does_not_decide():
    """Under the overlap scheduler, a result can come right after the one before it."""
    speed = computed(*[(1000, 0.1)] * 3, (40, 1e-6))
    assert speed.seconds_for(1000) == pytest.approx(0.1)


def test_the_fixed_cost_of_small_batches_is_not_taken_for_a_cost_of_each_token():
    speed = computed(*[(4000, 0.4)] * 3, *[(10, 0.02)] * 50)
    assert speed.seconds_for(100) == pytest.approx(0.01)


def test_the_speed_of_computing_follows_a_lasting_change():
    speed = computed(*[(1000, 0.1)] * 50, *[(1000, 0.3)] * 3)
    assert speed.seconds_for(1000) == pytest.approx(0.3)


def test_a_link_gets_its_chance_despite_a_slow_first_pull():
    assert pulled((256, 5), (256, 0.01)).seconds_for(256, now=0) == 0
    assert pulled((256, 5), *[(256, 0.01)] * 2).seconds_for(256, now=0) == pytest.approx(0.01)


def test_a_slow_link_is_declined_and_tried_again_later():
    speed = pulled(*[(256, 2)] * 3)
    assert speed.seconds_for(512, now=FORGET_SECONDS - 1) == pytest.approx(4)
    assert speed.seconds_for(512, now=FORGET_SECONDS) == 0


def test_a_link_is_judged_by_its_latest_pulls():
    speed = pulled(*[(256, 0.01)] * 20, *[(256, 2)] * 3)
    assert speed.seconds_for(256, now=0) == pytest.approx(2)


def test_a_pull_is_judged_by_those_of_its_own_size():
    speed = pulled(*[(16, 0.01)] * 3, *[(8192, 0.05)] * 3)
    assert speed.seconds_for(16, now=0) == pytest.approx(0.01)
    assert speed.seconds_for(8192, now=0) == pytest.approx(0.05)


def test_the_fixed_cost_of_small_pulls_does_not_keep_a_large_one_from_being_tried():
    link, compute = pulled(*[(16, 0.01)] * 5), computed((8192, 0.8))
    assert link.seconds_for(16, now=0) > compute.seconds_for(16)
    assert link.seconds_for(8192, now=0) < compute.seconds_for(8192)

    for _ in range(3):
        link.note(8192, 2, now=0)
    assert link.seconds_for(8192, now=0) > compute.seconds_for(8192)
