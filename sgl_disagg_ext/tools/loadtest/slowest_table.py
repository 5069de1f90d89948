"""The slowest requests as the text that the terminal and the HTML report both show."""

from dataclasses import dataclass

from sgl_disagg_ext.tools.loadtest.figures import format_number
from sgl_disagg_ext.tools.loadtest.slowest import SlowRequest

_PHASE_LABELS = {
    "queue": "Queue",
    "prefill": "Prefill",
    "transfer": "Transfer",
    "wait_for_kv": "Wait for KV",
    "decode_queue": "Decode queue",
    "first_step": "First step",
    "other": "Other",
}
# A reader looks for these, so they keep their columns when they are not reported.
_ALWAYS_SHOWN = ("queue", "prefill", "transfer")
_NO_FIGURE = "–"
_NO_ID = "not reported"


@dataclass(frozen=True)
class SlowRow:
    index: int
    request: str
    """The index, with the status unless that is done."""
    times: list[str]
    """The TTFT, and then each phase of the table."""
    shares: dict[str, float]
    """Each known phase as a percentage of the longest wait in the table."""
    prompt_tokens: str
    rid: str
    room: str
    pair: str


@dataclass(frozen=True)
class SlowestTable:
    phases: dict[str, str]
    """The label of each phase that has a column."""
    rows: list[SlowRow]
    has_pairs: bool
    notes: list[str]


def slowest_table(requests: list[SlowRequest]) -> SlowestTable:
    phases = {
        name: label
        for name, label in _PHASE_LABELS.items()
        if name in _ALWAYS_SHOWN or any(r.phases_ms[name] is not None for r in requests)
    }
    longest = max((request.waited_ms for request in requests), default=0.0)
    return SlowestTable(
        phases=phases,
        rows=[_row(request, list(phases), longest or 1.0) for request in requests],
        has_pairs=any(request.prefill_url for request in requests),
        notes=_notes(requests),
    )


def _notes(requests: list[SlowRequest]) -> list[str]:
    """Each note once, with the requests that it is about unless those are all of them."""
    about: dict[str, list[str]] = {}
    for request in requests:
        for note in request.notes:
            about.setdefault(note, []).append(str(request.index))
    return [
        note if len(indexes) == len(requests) else f"Request {', '.join(indexes)}: {note}"
        for note, indexes in about.items()
    ]


def _row(request: SlowRequest, phases: list[str], longest_ms: float) -> SlowRow:
    status = "" if request.status == "done" else f" ({request.status.replace('_', ' ')})"
    ttft = ("> " if request.ttft_ms is None else "") + _milliseconds(request.waited_ms)
    known = {name: ms for name, ms in request.phases_ms.items() if ms is not None}
    return SlowRow(
        index=request.index,
        request=f"{request.index}{status}",
        times=[ttft, *(_milliseconds(known[n]) if n in known else _NO_FIGURE for n in phases)],
        shares={name: round(100 * ms / longest_ms, 2) for name, ms in known.items()},
        prompt_tokens=f"{request.prompt_tokens:,}" if request.prompt_tokens else _NO_FIGURE,
        rid=request.rid or _NO_ID,
        room=request.room or _NO_ID,
        pair=f"{request.prefill_url} → {request.decode_url}" if request.prefill_url else "",
    )


def _milliseconds(value: float) -> str:
    return format_number(round(value, 1))
