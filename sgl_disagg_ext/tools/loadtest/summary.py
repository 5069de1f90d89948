"""The figures of a run, computed from its records alone."""

from collections import Counter
from collections.abc import Iterable

import msgspec
import numpy as np

from sgl_disagg_ext.tools.loadtest.prefill_tokens import PrefillTokens
from sgl_disagg_ext.tools.loadtest.results import RequestRecord, Run, RunHeader, StepResults
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.slowest import SlowRequest, slowest_requests
from sgl_disagg_ext.tools.loadtest.transfer import Transfer
from sgl_disagg_ext.tools.workload.causes import count_causes
from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH

# A shorter time is taken as none, since dividing by it could overflow.
_INSTANT = 1e-9


class Counts(msgspec.Struct):
    """`planned` is the sum of the rest."""

    planned: int
    done: int
    failed: int
    timed_out: int
    unsent: int
    unrecorded: int
    """Above zero only for a file whose writer was killed."""


class Spread(msgspec.Struct):
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class TransferSummary(msgspec.Struct):
    metric: str
    bytes: int
    mean_ms: float
    bytes_per_second: float | None
    """Of one rank, while it was transferring."""
    share_of_ttft: float | None


class ChatSummary(msgspec.Struct):
    turns: int
    planned: int
    finished: int
    """Every turn is done."""
    broken: int
    """A turn failed or timed out, so the rest were not sent."""
    first_ttft_ms: Spread | None
    later_ttft_ms: Spread | None
    ttft_ms_by_turn: list[Spread | None]


class StepSummary(msgspec.Struct):
    """Latencies and rates count only the requests that are done."""

    name: str
    ending: str
    seconds: float
    counts: Counts
    causes: dict[str, int]
    ttft_ms: Spread | None
    tpot_ms: Spread | None
    longest_pause_ms: Spread | None
    latency_ms: Spread | None
    send_lag_ms: Spread | None
    requests_per_second: float
    input_tokens_per_second: float
    output_tokens_per_second: float
    goodput_per_second: float
    within_slo: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    retractions: int
    transfer: TransferSummary | None
    diagnosis: Diagnosis | None
    slowest: list[SlowRequest] = []
    unreported: list[str] = []
    """The totals above that leave out some requests, because their replies did not state them."""
    chats: ChatSummary | None = None
    """None for a load of single turns."""
    prefill_tokens: PrefillTokens | None = None


class RunSummary(msgspec.Struct):
    label: str
    ok: bool
    started: str
    target: str
    counts: Counts
    steps: list[StepSummary]
    servers: list[ServerInfo]
    scenario: Scenario
    notes: list[str] = []


def summarize(run: Run) -> RunSummary:
    header = run.header
    steps = [summarize_step(step, header) for step in run.steps]
    columns = zip(*(msgspec.structs.astuple(step.counts) for step in steps), strict=True)
    counts = Counts(*map(sum, columns))
    return RunSummary(
        label=header.label,
        ok=counts.done == counts.planned,
        started=header.started,
        target=header.target,
        counts=counts,
        steps=steps,
        servers=header.servers,
        scenario=header.scenario,
        notes=_notes(header) + _chat_notes(steps),
    )


def _notes(header: RunHeader) -> list[str]:
    if header.scenario.warm_cache:
        note = "It did not start cold, so its figures depend on what the servers had cached."
        return [] if header.scenario.flush_cache else [note]
    return [
        f"The gateway passes on no cache salt at {endpoint}. Prompts that may have been cached "
        "were given a first line of eight digits, so that they start cold."
        for endpoint in header.unlabelled
    ]


def _chat_notes(steps: list[StepSummary]) -> list[str]:
    notes = [
        f"At {step.name}, {step.chats.broken:,} of {step.chats.planned:,} chats ended at a turn "
        "that failed or timed out. Their later turns count as unsent."
        for step in steps
        if step.chats and step.chats.broken
    ]
    if any(step.chats and step.counts.done and not step.prefill_tokens for step in steps):
        notes.append(
            "What prefill computed is not known. It takes --prefill for each prefill server, "
            "and SGLang's --enable-metrics there."
        )
    return notes


def summarize_step(step: StepResults, header: RunHeader) -> StepSummary:
    requests, end = step.requests, step.end
    done = [request for request in requests if request.status == "done"]
    seconds = end.seconds if end else max((request.ended for request in requests), default=0.0)
    per_second = 1 / seconds if seconds > _INSTANT else 0.0
    within_slo = sum(_meets_slo(request, header.scenario) for request in done)
    input_tokens = sum(request.prompt_tokens for request in done)
    output_tokens = sum(request.output_tokens for request in done)
    ttft = _spread(request.ttft_ms for request in done)
    return StepSummary(
        name=step.plan.name,
        ending=end.ending if end else "cut_off",
        seconds=seconds,
        counts=_count(step),
        causes=count_causes(request.cause for request in requests),
        ttft_ms=ttft,
        tpot_ms=_spread(request.tpot_ms for request in done),
        longest_pause_ms=_spread(r.longest_pause * 1000 for r in done if r.output_tokens > 1),
        latency_ms=_spread(((r.last_token or r.ended) - r.sent) * 1000 for r in done),
        send_lag_ms=_spread(max(0, r.sent - r.due) * 1000 for r in requests if r.due is not None),
        requests_per_second=len(done) * per_second,
        input_tokens_per_second=input_tokens * per_second,
        output_tokens_per_second=output_tokens * per_second,
        goodput_per_second=within_slo * per_second,
        within_slo=within_slo,
        input_tokens=input_tokens,
        cached_tokens=sum(request.cached_tokens for request in done),
        output_tokens=output_tokens,
        retractions=sum(request.retractions for request in requests),
        transfer=_summarize_transfer(end.transfer, ttft) if end and end.transfer else None,
        diagnosis=end.diagnosis if end else None,
        slowest=slowest_requests(requests, header),
        unreported=_unreported(requests),
        chats=_summarize_chats(step, done) if step.plan.turns > 1 else None,
        prefill_tokens=end.prefill_tokens if end else None,
    )


def _summarize_chats(step: StepResults, done: list[RequestRecord]) -> ChatSummary:
    turns = step.plan.turns
    by_turn: list[list[float | None]] = [[] for _ in range(turns)]
    for request in done:
        by_turn[request.turn].append(request.ttft_ms)
    return ChatSummary(
        turns=turns,
        planned=step.plan.requests // turns,
        finished=len(by_turn[-1]),
        broken=len(step.requests) - len(done),
        first_ttft_ms=_spread(by_turn[0]),
        later_ttft_ms=_spread(request.ttft_ms for request in done if request.turn),
        ttft_ms_by_turn=list(map(_spread, by_turn)),
    )


def _unreported(requests: list[RequestRecord]) -> list[str]:
    """OpenAI streams state no retractions, and cached tokens only under --enable-cache-report."""
    streams = [request for request in requests if request.endpoint != GENERATE_PATH]
    if not streams:
        return []
    stated = any(request.cache_reported or request.cached_tokens for request in streams)
    return ["retractions"] if stated else ["retractions", "cached_tokens"]


def _count(step: StepResults) -> Counts:
    statuses = Counter(request.status for request in step.requests)
    unsent = step.end.unsent if step.end else 0
    return Counts(
        planned=step.plan.requests,
        done=statuses["done"],
        failed=statuses["failed"],
        timed_out=statuses["timed_out"],
        unsent=unsent,
        unrecorded=step.plan.requests - len(step.requests) - unsent,
    )


def _meets_slo(request: RequestRecord, scenario: Scenario) -> bool:
    return (
        request.ttft_ms is not None
        and request.ttft_ms <= scenario.slo_ttft_ms
        and (request.tpot_ms or 0.0) <= scenario.slo_tpot_ms
    )


def _spread(values: Iterable[float | None]) -> Spread | None:
    known = [value for value in values if value is not None]
    if not known:
        return None
    return Spread(float(np.mean(known)), *np.percentile(known, (50, 90, 99, 100)).tolist())


def _summarize_transfer(transfer: Transfer, ttft: Spread | None) -> TransferSummary:
    mean_ms = transfer.seconds * 1000 / max(1, transfer.count)
    return TransferSummary(
        metric=transfer.metric,
        bytes=transfer.bytes,
        mean_ms=mean_ms,
        bytes_per_second=transfer.bytes / transfer.seconds if transfer.seconds > _INSTANT else None,
        share_of_ttft=mean_ms / ttft.mean if ttft and ttft.mean > _INSTANT else None,
    )
