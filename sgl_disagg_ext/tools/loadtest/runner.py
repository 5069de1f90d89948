"""Runs a scenario's steps and writes each result as it comes."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timezone
from pathlib import Path

from rich.console import Console

from sgl_disagg_ext import __version__
from sgl_disagg_ext.tools.loadtest.flush import choose_flushed, flush_caches
from sgl_disagg_ext.tools.loadtest.metrics import scrape
from sgl_disagg_ext.tools.loadtest.phases import split_ttft
from sgl_disagg_ext.tools.loadtest.prefill_tokens import prefill_tokens_between
from sgl_disagg_ext.tools.loadtest.results import (
    RESULTS_FORMAT,
    PlannedStep,
    RequestRecord,
    Run,
    RunHeader,
    StepEnd,
    assemble_run,
)
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.steps import Step, plan_steps
from sgl_disagg_ext.tools.loadtest.transfer import transfer_between
from sgl_disagg_ext.tools.loadtest.warmup import choose_labels, warm_up
from sgl_disagg_ext.tools.workload.client import Client, connect
from sgl_disagg_ext.tools.workload.driver import Attempt, Driver, Limits, interrupt_event
from sgl_disagg_ext.tools.workload.progress import show_progress
from sgl_disagg_ext.tools.workload.reply import MetaInfo
from sgl_disagg_ext.tools.workload.store import RecordWriter
from sgl_disagg_ext.tools.workload.target import Target


async def run_loadtest(
    target: Target, scenario: Scenario, label: str, path: Path, overwrite: bool, console: Console
) -> tuple[Run, Path]:
    """The run and its file. A run that ends early does not replace an older file at `path`."""
    steps = plan_steps(scenario)
    records: list[RequestRecord | StepEnd] = []
    async with connect(target) as client:
        if steps[0].has_text:
            client.require_tokenizer()
        if steps[0].turns.count > 1 and steps[0].has_token_ids:
            client.require_output_ids()
        flushed = []
        if scenario.flush_cache:
            flushed = await choose_flushed(client, console)
        labels = await choose_labels(client, scenario, steps[0], console)
        await warm_up(client, scenario, labels, steps, console)
        header = RunHeader(
            label=label,
            started=datetime.now(timezone.utc).isoformat(timespec="seconds"),
            tool_version=__version__,
            target=str(target),
            servers=client.servers,
            scenario=scenario,
            steps=[PlannedStep(step.name, step.planned, step.turns.count) for step in steps],
            unlabelled=list(labels.dropped_on),
        )
        writer = RecordWriter(path, RESULTS_FORMAT, header, overwrite)

        def keep(record: RequestRecord | StepEnd) -> None:
            writer.write(record)
            records.append(record)

        with writer, interrupt_event() as interrupt:
            going = True
            for number, step in enumerate(steps):
                end = StepEnd(number, "skipped", 0.0, step.planned)
                if going and await flush_caches(client, flushed, console):
                    labelled = replace(step, requests=labels.requests(step))
                    end = await _run_step(
                        client, scenario, number, labelled, keep, interrupt, console
                    )
                keep(end)
                going = end.ending == "completed" and end.diagnosis is None
            if going:
                writer.finish()
    return assemble_run(header, records), writer.path


async def _run_step(
    client: Client,
    scenario: Scenario,
    number: int,
    step: Step,
    keep: Callable[[RequestRecord], None],
    interrupt: asyncio.Event,
    console: Console,
) -> StepEnd:
    def on_end(attempt: Attempt) -> None:
        keep(_record(number, attempt))

    before = await scrape(client)
    limits = Limits(step.concurrency, scenario.request_timeout, scenario.stall_timeout)
    with show_progress(console, step.name, step.planned) as on_tick:
        driver = Driver(client, step.requests, limits, on_end, on_tick, step.turns)
        outcome = await driver.run(interrupt)
    after = await scrape(client)
    return StepEnd(
        number,
        outcome.ending,
        outcome.seconds,
        outcome.unsent,
        transfer_between(before, after),
        outcome.diagnosis,
        prefill_tokens_between(client.target.prefill, before, after),
    )


def _record(step: int, attempt: Attempt) -> RequestRecord:
    meta = attempt.reply.meta_info if attempt.reply else MetaInfo()
    route = attempt.route
    return RequestRecord(
        step=step,
        index=attempt.index,
        status=attempt.status,
        sent=attempt.sent,
        ended=attempt.ended,
        due=attempt.due,
        first_token=attempt.first_token,
        last_token=attempt.last_token,
        longest_pause=attempt.longest_pause,
        prompt_tokens=meta.prompt_tokens,
        cached_tokens=meta.cached_tokens or 0,
        cache_reported=meta.cached_tokens is not None,
        output_tokens=meta.completion_tokens if attempt.status == "done" else attempt.tokens,
        retractions=meta.num_retractions or 0,
        rid=route.rid or meta.id,
        own_rid=route.rid is not None,
        cause=attempt.cause,
        endpoint=attempt.endpoint,
        room=None if route.room is None else str(route.room),
        prefill_url=route.prefill_url,
        decode_url=route.decode_url,
        phases=split_ttft(attempt),
        turn=attempt.turn,
    )
