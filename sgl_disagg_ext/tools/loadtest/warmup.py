"""The unmeasured requests that go before the load."""

import asyncio
import hashlib
from dataclasses import replace

from rich.console import Console

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.labels import Labels
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.steps import Step, rehearsal_step, trial_step
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.driver import Attempt, Driver, Limits, Outcome
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH
from sgl_disagg_ext.tools.workload.progress import show_progress

_REFUSALS = ("HTTP 400", "HTTP 422")


async def choose_labels(client: Client, scenario: Scenario, load: Step, console: Console) -> Labels:
    """A gateway may drop or refuse the fields that OpenAI's API lacks, so each endpoint is tried.

    Labels arrive if the reply has the id that they gave the request.
    """
    cold, dropped_on = not scenario.warm_cache, []
    header = scenario.routing_header if scenario.routing_key else None
    for endpoint in load.openai_endpoints if client.has_gateway else ():
        trial = trial_step(scenario, endpoint)
        labels = Labels(cold, routing_header=header)
        (attempt,), outcome = await _send(client, scenario, labels, trial, console)
        if not (attempt.cause or "").startswith(_REFUSALS):
            _require_success([attempt], outcome)
        if not _has_our_id(attempt):
            dropped_on.append(endpoint)
    return Labels(cold, scenario.flush_cache, tuple(dropped_on), header)


def _has_our_id(attempt: Attempt) -> bool:
    rid, replied = attempt.route.rid, attempt.reply.meta_info.id if attempt.reply else None
    if not rid or not replied:
        return False
    # The id of a chat with Kimi K3 has only a hash of the rid.
    return replied.endswith((rid, hashlib.sha256(rid.encode()).hexdigest()[:16]))


async def warm_up(
    client: Client, scenario: Scenario, labels: Labels, steps: list[Step], console: Console
) -> None:
    """A short request shows that the servers answer, and the rest are copies of the load's.

    Fresh servers are slower until they have met the load's own lengths and batch sizes. The copies
    leave nothing cached that the load can hit, and their failures are left for the load to report.
    """
    if scenario.warmup != 0:
        trial = trial_step(scenario, next(iter(steps[0].openai_endpoints), GENERATE_PATH))
        _require_success(*await _send(client, scenario, labels, trial, console))
    if scenario.warmup not in (0, 1):
        apart = replace(labels, cold=True, flushed=False)
        await _send(client, scenario, apart, rehearsal_step(steps, scenario.warmup), console)


async def _send(
    client: Client, scenario: Scenario, labels: Labels, step: Step, console: Console
) -> tuple[list[Attempt], Outcome]:
    attempts: list[Attempt] = []
    limits = Limits(step.concurrency, scenario.request_timeout, scenario.stall_timeout)
    with show_progress(console, step.name, step.planned) as on_tick:
        driver = Driver(client, labels.requests(step), limits, attempts.append, on_tick, step.turns)
        return attempts, await driver.run(asyncio.Event())


def _require_success(attempts: list[Attempt], outcome: Outcome) -> None:
    if cause := next((attempt.cause for attempt in attempts if attempt.cause), None):
        if found := outcome.diagnosis:
            cause += f". Stuck side: {found.side}: {found.reason}"
        raise DisaggError(f"the warm-up failed, so no load was sent: {cause}")
