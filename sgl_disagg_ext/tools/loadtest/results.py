"""The results file: a header, then a line as each request ends and a line as each step ends."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from sgl_disagg_ext.tools.loadtest.phases import Phases
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.loadtest.transfer import Transfer
from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.driver import Ending, Status
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH
from sgl_disagg_ext.tools.workload.store import Format, read_records
from sgl_disagg_ext.tools.workload.textfile import InputError

# Version 2 only added fields, so a file of version 1 is read with their defaults.
RESULTS_FORMAT = Format("sgl-disagg-loadtest", 2)


class PlannedStep(msgspec.Struct):
    name: str
    requests: int


class RunHeader(msgspec.Struct):
    label: str
    started: str
    tool_version: str
    target: str
    servers: list[ServerInfo]
    scenario: Scenario
    steps: Annotated[list[PlannedStep], msgspec.Meta(min_length=1)]
    version: int = RESULTS_FORMAT.version


class RequestRecord(msgspec.Struct, tag="request", omit_defaults=True):
    """Times are seconds after the start of the step."""

    step: int
    index: int
    status: Status
    sent: float
    ended: float
    due: float | None = None
    first_token: float | None = None
    last_token: float | None = None
    longest_pause: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    retractions: int = 0
    rid: str | None = None
    cause: str | None = None
    endpoint: str = GENERATE_PATH
    room: str | None = None
    """Text, because many readers of JSON would round a number of 63 bits."""
    prefill_url: str | None = None
    decode_url: str | None = None
    phases: Phases | None = None

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token is None else (self.first_token - self.sent) * 1000

    @property
    def tpot_ms(self) -> float | None:
        if self.first_token is None or self.last_token is None or self.output_tokens < 2:
            return None
        return (self.last_token - self.first_token) * 1000 / (self.output_tokens - 1)


class StepEnd(msgspec.Struct, tag="step_end"):
    step: int
    ending: Ending | Literal["skipped"]
    seconds: float
    unsent: int
    transfer: Transfer | None = None
    diagnosis: Diagnosis | None = None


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
    header, records = read_records(path, RESULTS_FORMAT, RunHeader, RequestRecord | StepEnd)
    seen = set()
    for record in records:
        key = record.step, getattr(record, "index", None)
        if key in seen or not 0 <= record.step < len(header.steps):
            raise InputError(path, "holds a repeated record, or one of another run")
        seen.add(key)
    return assemble_run(header, records)
