"""The results file: a header, then a line as each request ends and a line as each step ends."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from sgl_disagg_ext.tools.loadtest.phases import Phases
from sgl_disagg_ext.tools.loadtest.prefill_tokens import PrefillTokens
from sgl_disagg_ext.tools.loadtest.scenario import MAX_STEPS, Scenario
from sgl_disagg_ext.tools.loadtest.transfer import Transfer
from sgl_disagg_ext.tools.workload.bounds import Count, Seconds
from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.driver import Ending, Status
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH
from sgl_disagg_ext.tools.workload.store import Format, read_records
from sgl_disagg_ext.tools.workload.textfile import InputError
from sgl_disagg_ext.tools.workload.turns import MAX_TURNS

# Versions 2 to 4 only added fields, so an older file is read with their defaults.
RESULTS_FORMAT = Format("sgl-disagg-loadtest", 4)
_LONGEST_LINE = 4 * 2**20
_FIRST_VERSION_TO_START_COLD = 3


class PlannedStep(msgspec.Struct):
    name: str
    requests: Count
    """Each turn of each chat is one."""
    turns: Annotated[int, msgspec.Meta(ge=1, le=MAX_TURNS)] = 1


class RunHeader(msgspec.Struct):
    label: str
    started: str
    tool_version: str
    target: str
    servers: list[ServerInfo]
    scenario: Scenario
    steps: Annotated[list[PlannedStep], msgspec.Meta(min_length=1, max_length=MAX_STEPS)]
    version: int = RESULTS_FORMAT.version
    unlabelled: list[str] = []
    """The endpoints on which a gateway passed on neither the requests' ids nor their salts."""


class RequestRecord(msgspec.Struct, tag="request", omit_defaults=True, gc=False):
    """Times are seconds after the start of the step."""

    step: Count
    index: Count
    status: Status
    sent: Seconds
    ended: Seconds
    due: Seconds | None = None
    first_token: Seconds | None = None
    last_token: Seconds | None = None
    longest_pause: Seconds = 0.0
    prompt_tokens: Count = 0
    cached_tokens: Count = 0
    cache_reported: bool = False
    """Whether the reply stated its cached tokens, even if there were none."""
    output_tokens: Count = 0
    retractions: Count = 0
    rid: str | None = None
    own_rid: bool = False
    """Whether the client chose the rid, so that both servers have it."""
    cause: str | None = None
    endpoint: str = GENERATE_PATH
    room: str | None = None
    """Text, because many readers of JSON would round a number of 63 bits."""
    prefill_url: str | None = None
    decode_url: str | None = None
    phases: Phases | None = None
    turn: Count = 0
    """From 0. The turns of a chat have consecutive indexes."""

    def __post_init__(self) -> None:
        events = (self.sent, self.first_token, self.last_token, self.ended)
        times = [time for time in events if time is not None]
        if times != sorted(times):
            raise ValueError("sent, first_token, last_token and ended are out of order")

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token is None else (self.first_token - self.sent) * 1000

    @property
    def tpot_ms(self) -> float | None:
        if self.first_token is None or self.last_token is None or self.output_tokens < 2:
            return None
        return (self.last_token - self.first_token) * 1000 / (self.output_tokens - 1)


class StepEnd(msgspec.Struct, tag="step_end"):
    step: Count
    ending: Ending | Literal["skipped"]
    seconds: Seconds
    unsent: Count
    transfer: Transfer | None = None
    diagnosis: Diagnosis | None = None
    prefill_tokens: PrefillTokens | None = None


@dataclass
class StepResults:
    plan: PlannedStep
    requests: list[RequestRecord] = field(default_factory=list)
    end: StepEnd | None = None
    """None if the process was killed, or is still running."""


@dataclass
class Run:
    header: RunHeader
    steps: list[StepResults]


def assemble_run(header: RunHeader, records: list[RequestRecord | StepEnd]) -> Run:
    steps = [StepResults(plan) for plan in header.steps]
    for record in records:
        if isinstance(record, StepEnd):
            steps[record.step].end = record
        else:
            steps[record.step].requests.append(record)
    return Run(header, steps)


def read_run(path: Path) -> Run:
    kinds = RequestRecord | StepEnd
    header, records = read_records(path, RESULTS_FORMAT, RunHeader, kinds, _LONGEST_LINE)
    if header.version < _FIRST_VERSION_TO_START_COLD:
        header.scenario = msgspec.structs.replace(header.scenario, warm_cache=True)
    seen = set()
    for record in records:
        key = record.step, getattr(record, "index", None)
        if key in seen or record.step >= len(header.steps):
            raise InputError(path, "holds a repeated record, or one of another run")
        seen.add(key)
    run = assemble_run(header, records)
    for step in run.steps:
        if len(step.requests) + (step.end.unsent if step.end else 0) > step.plan.requests:
            raise InputError(path, "a step holds more requests than the first line plans for it")
        if any(request.turn != request.index % step.plan.turns for request in step.requests):
            raise InputError(path, "a request's turn does not fit the turns that its step plans")
    return run
