"""The split of a TTFT, where the servers' timestamps come late or from clocks that differ."""

import msgspec
import pytest

from sgl_disagg_ext.tools.loadtest.phases import split_ttft
from sgl_disagg_ext.tools.workload.driver import Attempt
from sgl_disagg_ext.tools.workload.reply import MetaInfo, Reply
from sgl_disagg_ext.tools.workload.route import Route


def attempt(prefill_done=1015, decode_clock=0, behind_router=False):
    """Both servers get it at 1000, prefill runs from 1003 to 1010, and the KV arrives at 1014."""
    prefill = MetaInfo(
        request_received_ts=1000,
        queue_time=2,
        forward_entry_time=1003,
        prefill_finished_time=1010,
        request_finished_ts=prefill_done,
    )
    first = MetaInfo(queue_time=5, forward_entry_time=1019 + decode_clock)
    # A later retraction has added to the queue time.
    last = MetaInfo(queue_time=50, request_received_ts=1000 + decode_clock, first_token_latency=20)
    route = Route() if behind_router else Route(prefill_reply=Reply(prefill))
    return Attempt(0, 0, first_token=20, reply=Reply(last), first_reply=Reply(first), route=route)


def test_a_pair_reports_every_phase():
    phases = msgspec.to_builtins(split_ttft(attempt()))
    assert phases == {"queue": 3, "prefill": 7, "transfer": 4, "decode_queue": 5, "first_step": 1}


@pytest.mark.parametrize(
    ("prefill_done", "decode_clock", "transfer"),
    [(1040, 0, 4), (1015, 3600, 5), (1015, -3600, 5), (1040, 3600, 10)],
)
def test_the_transfer_ends_at_the_earliest_sound_sign(prefill_done, decode_clock, transfer):
    assert split_ttft(attempt(prefill_done, decode_clock)).transfer == transfer


def test_decode_alone_reports_its_wait_and_its_queue():
    phases = split_ttft(attempt(decode_clock=3600, behind_router=True))
    assert msgspec.to_builtins(phases) == {"wait_for_kv": 14, "decode_queue": 5, "first_step": 1}


def test_replies_without_timings_give_no_phases():
    assert split_ttft(Attempt(0, 0, first_token=1, reply=Reply(), first_reply=Reply())) is None
