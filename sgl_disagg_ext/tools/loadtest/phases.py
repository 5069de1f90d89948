"""Splits a request's time to the first token, from the timestamps in the servers' replies."""

import msgspec

from sgl_disagg_ext.tools.workload.bounds import Interval
from sgl_disagg_ext.tools.workload.driver import Attempt
from sgl_disagg_ext.tools.workload.reply import MetaInfo, Reply


class Phases(msgspec.Struct, omit_defaults=True, gc=False):
    """Seconds, in the order in which they pass. A phase that no server reported is None."""

    queue: Interval | None = None
    """From the receipt to the first batch. SGLang's own `queue_time` is only the end of this."""
    prefill: Interval | None = None
    transfer: Interval | None = None
    wait_for_kv: Interval | None = None
    """The three phases above as one, when only decode's reply was seen."""
    decode_queue: Interval | None = None
    first_step: Interval | None = None
    """From decode's first batch with the request until its first output."""


def split_ttft(attempt: Attempt) -> Phases | None:
    """None if no server reported any phase."""
    # A retraction adds to the queue time of later events, and only the last has the receipt.
    first, last = _meta(attempt.first_reply), _meta(attempt.reply)
    if first.prefill_finished_time:
        return _prefill_phases(last)  # Only a plain server both prefills and streams.
    prefill = _meta(attempt.route.prefill_reply)
    kv_arrived = _joined_queue(first)
    if prefill.prefill_finished_time:
        phases = _prefill_phases(prefill)
        phases.transfer = _transfer(attempt, prefill, kv_arrived)
    else:
        phases = Phases(wait_for_kv=_between(last.request_received_ts, kv_arrived))
    if kv_arrived:
        phases.decode_queue = first.queue_time
    if last.request_received_ts and last.first_token_latency:
        first_output = last.request_received_ts + last.first_token_latency
        phases.first_step = _between(first.forward_entry_time, first_output)
    return None if phases == Phases() else phases


def _meta(reply: Reply | None) -> MetaInfo:
    return reply.meta_info if reply else MetaInfo()


def _prefill_phases(meta: MetaInfo) -> Phases:
    return Phases(
        queue=_between(meta.request_received_ts, meta.forward_entry_time),
        prefill=_between(meta.forward_entry_time, meta.prefill_finished_time),
    )


def _transfer(attempt: Attempt, prefill: MetaInfo, kv_arrived: float | None) -> float | None:
    """From the end of prefill until the earliest sign that the cache had arrived.

    Each sign comes late: a server looks at its transfers only between batches, and the client
    sees only the first token. Decode's sign needs the two hosts' clocks to agree, so it can
    shorten prefill's figure but never stands alone.
    """
    computed = prefill.prefill_finished_time
    by_prefill = _between(computed, prefill.request_finished_ts)
    if by_prefill is None:
        return None
    bounds = [by_prefill, _between(computed, kv_arrived)]
    before = _between(prefill.request_received_ts, computed)
    if attempt.first_token is not None and before is not None:
        bounds.append(attempt.first_token - attempt.sent - before)
    return min(bound for bound in bounds if bound is not None and bound >= 0)


def _joined_queue(meta: MetaInfo) -> float | None:
    if not meta.forward_entry_time or meta.queue_time is None:
        return None
    return meta.forward_entry_time - meta.queue_time


def _between(start: float | None, end: float | None) -> float | None:
    return end - start if start and end and end >= start else None
