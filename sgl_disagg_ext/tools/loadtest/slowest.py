"""Picks the requests of a step that waited longest for a first token."""

import heapq

import msgspec

from sgl_disagg_ext.tools.loadtest.phases import Phases
from sgl_disagg_ext.tools.loadtest.results import RequestRecord, RunHeader
from sgl_disagg_ext.tools.workload.driver import Status
from sgl_disagg_ext.tools.workload.openai_request import CHAT_PATH, GENERATE_PATH

_LISTED = 5
_FIRST_VERSION_WITH_PHASES = 2

_OLD_FILE = (
    "Queue, prefill, transfer and the room are not reported: this results file is of version 1, "
    "which did not record them."
)
_UNFINISHED = "A request that did not finish shows only what the servers had reported by then."
_NO_METRICS = (
    "Queue, prefill and transfer are not reported: SGLang states them only under --enable-metrics."
)
_ONLY_DECODE = (
    "Queue, prefill and transfer are not reported one by one, because a router passes on only "
    "decode's reply. Wait for KV covers all three."
)
_NO_TIMES_IN_STREAM = (
    "Queue, prefill and transfer are not reported: SGLang's chat and completion streams have no "
    "timings."
)
_PLAIN_SERVER = "There is no transfer and no room, because one server did all the work."
_HOW_TO_FIND = (
    "Search both servers' logs for the rid. SGLang logs it beside the room under "
    "--enable-request-time-stats-logging, and mooncake_ext logs it for a slow or failed transfer."
)
_ONLY_DECODES_RID = (
    "The rid is decode's own. Under --enable-request-time-stats-logging, decode logs it beside the "
    "room, and prefill logs that room."
)
_NO_ROOM = (
    "The room is not reported: a router chooses it and does not tell the client. "
    "For the room and the whole split, pass --prefill and --decode without the router's URL."
)


class SlowRequest(msgspec.Struct):
    index: int
    status: Status
    rid: str | None
    room: str | None
    prefill_url: str | None
    decode_url: str | None
    prompt_tokens: int
    ttft_ms: float | None
    waited_ms: float
    """The TTFT, or the time until the request ended without a token."""
    phases_ms: dict[str, float | None]
    """Each field of `Phases`, and `other` for the rest of the TTFT."""
    notes: list[str]
    """Why a phase or an id is missing."""


def slowest_requests(requests: list[RequestRecord], header: RunHeader) -> list[SlowRequest]:
    """The slowest comes first."""
    return [
        SlowRequest(
            index=request.index,
            status=request.status,
            rid=request.rid,
            room=request.room,
            prefill_url=request.prefill_url,
            decode_url=request.decode_url,
            prompt_tokens=request.prompt_tokens,
            ttft_ms=request.ttft_ms,
            waited_ms=_waited_ms(request),
            phases_ms=_phases_ms(request),
            notes=_notes(request, header),
        )
        for request in heapq.nlargest(_LISTED, requests, key=_waited_ms)
    ]


def _waited_ms(request: RequestRecord) -> float:
    return (request.ended - request.sent) * 1000 if request.ttft_ms is None else request.ttft_ms


def _phases_ms(request: RequestRecord) -> dict[str, float | None]:
    seconds = msgspec.structs.asdict(request.phases or Phases())
    phases = {name: None if value is None else value * 1000 for name, value in seconds.items()}
    known = [value for value in phases.values() if value is not None]
    other = max(0.0, request.ttft_ms - sum(known)) if known and request.ttft_ms else None
    return phases | {"other": other}


def _notes(request: RequestRecord, header: RunHeader) -> list[str]:
    if header.version < _FIRST_VERSION_WITH_PHASES:
        return [_OLD_FILE]
    phases = request.phases or Phases()
    # A chat has timings only in prefill's reply, which a router does not pass on.
    timed_endpoints = (GENERATE_PATH, CHAT_PATH) if request.room else (GENERATE_PATH,)
    if request.status != "done":
        notes = [_UNFINISHED]
    elif phases.prefill is not None:
        notes = []
    elif request.endpoint not in timed_endpoints:
        notes = [_NO_TIMES_IN_STREAM]
    elif phases.wait_for_kv is not None and request.room is None:
        notes = [_ONLY_DECODE]
    else:
        notes = [_NO_METRICS]
    # A router may also stand in front of plain servers, whose replies then show it.
    prefilled_itself = phases.prefill is not None and request.room is None
    if prefilled_itself or any(server.disaggregation_mode == "null" for server in header.servers):
        return [*notes, _PLAIN_SERVER]
    if request.room:
        return notes
    if request.rid:
        notes.append(_HOW_TO_FIND if request.own_rid else _ONLY_DECODES_RID)
    return [*notes, _NO_ROOM]
