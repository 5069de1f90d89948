"""The parts of SGLang's `/generate` reply that we read, and the ways it reports a failure."""

import re

import msgspec

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.tools.workload.bounds import Count, Interval, Seconds

# A token's id, or its text where it came from an OpenAI endpoint, which gives no ids.
Token = int | str
# Log-probability, token, token text. The server writes NaN and infinities as null.
Logprob = tuple[float | None, Token, str | None]

_MAX_CAUSE_CHARACTERS = 400
# SGLang passes a failed transfer on as text, in which the backend's name is followed by the cause.
_TRANSFER_CAUSE = re.compile(rf"\b{BACKEND_NAME} ([a-z_]+)(?: \(|:)")


class RequestFailed(Exception):
    """One request failed. For programs, `cause` is the transfer's cause if there is one.

    Otherwise it is the `kind`: an HTTP status, "no_connection", or nothing.
    """

    def __init__(self, cause: str, kind: int | str = "") -> None:
        super().__init__(" ".join(cause.split())[:_MAX_CAUSE_CHARACTERS])
        # If both sides failed, one of them may only have been told so by the other.
        named = _TRANSFER_CAUSE.findall(cause)
        self.cause = min(named, key=lambda name: name in ("rejected", "aborted"), default=kind)


class FinishReason(msgspec.Struct):
    type: str
    message: str | None = None
    status_code: int | str | None = None


class MetaInfo(msgspec.Struct):
    id: str | None = None
    finish_reason: FinishReason | None = None
    prompt_tokens: Count = 0
    completion_tokens: Count = 0
    """The running total, whether or not the server streams increments."""
    cached_tokens: Count | None = None
    num_retractions: Count | None = None
    output_token_logprobs: list[Logprob] | None = None
    output_top_logprobs: list[list[Logprob] | None] | None = None
    # The rest come only under --enable-metrics. `queue_time` and `first_token_latency` are seconds,
    # and the others are wall-clock times. The last three are only in a request's final reply.
    queue_time: Interval | None = None
    forward_entry_time: Seconds | None = None
    prefill_finished_time: Seconds | None = None
    request_received_ts: Seconds | None = None
    request_finished_ts: Seconds | None = None
    first_token_latency: Interval | None = None


class FunctionCall(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class ToolCall(msgspec.Struct):
    index: int | None = None
    id: str | None = None
    function: FunctionCall | None = None


class Piece(msgspec.Struct):
    """The assistant's message on an OpenAI endpoint, or the part that one event adds to it."""

    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] | None = None


class Reply(msgspec.Struct):
    meta_info: MetaInfo = msgspec.field(default_factory=MetaInfo)
    text: str | None = None
    """Absent when the server has no tokenizer."""
    error: object = None
    output_ids: msgspec.Raw = msgspec.field(default_factory=msgspec.Raw)
    """Left as JSON until a later turn needs them, since each event may repeat them all."""
    piece: Piece | None = None
    """Only a reply of an OpenAI endpoint has one."""


_decoder = msgspec.json.Decoder(Reply)


def parse_reply(payload: bytes) -> Reply:
    """One stream event or one whole reply. Errors and aborts both arrive under HTTP 200."""
    try:
        reply = _decoder.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestFailed(f"not an SGLang reply ({error}): {payload[:200]!r}") from None
    if reply.error is not None:
        raise RequestFailed(f"server error: {error_message(payload)}")
    return checked_reply(reply)


def checked_reply(reply: Reply) -> Reply:
    """`reply`, unless it says that the request was aborted."""
    reason = reply.meta_info.finish_reason
    if reason and reason.type == "abort":
        raise RequestFailed(
            f"aborted: {reason.message or 'no reason given'}", reason.status_code or ""
        )
    return reply


def error_message(payload: bytes) -> str:
    """SGLang, its router and FastAPI each wrap an error's text in their own way."""
    try:
        found = msgspec.json.decode(payload)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return payload.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(found, dict) and key in found:
            found = found[key]
    return str(found)
