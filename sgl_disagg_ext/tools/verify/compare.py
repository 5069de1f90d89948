"""Tells rounding noise from corruption. No I/O.

Up to and including the first token that differs, both servers saw the same context, so their
log-probabilities must agree. Past it they cannot be compared. Prefill makes the first token, so
only a later one shows whether the KV arrived intact.
"""

from collections.abc import Iterable
from typing import Literal

import msgspec

from sgl_disagg_ext.tools.verify.answers import Answer, Choice
from sgl_disagg_ext.tools.workload.reply import Token

FLOAT32_TOLERANCE = 0.01
HALF_PRECISION_TOLERANCE = 0.3
# Runners-up reveal damage that leaves the winner in place, but far down the list honest
# rounding grows.
_RUNNER_UP_REACH = 3.0

Verdict = Literal["match", "noise", "untested", "corrupt"]


class Divergence(msgspec.Struct):
    position: int
    """Among the output tokens, from 0."""
    reason: str
    reference_token: Token | None
    reference_logprob: float | None
    target_token: Token | None
    target_logprob: float | None


class Comparison(msgspec.Struct):
    verdict: Verdict
    tokens_compared: int
    largest_difference: float
    divergence: Divergence | None


def default_tolerance(dtypes: Iterable[str | None]) -> float:
    """Tight only when every server that states its dtype computes in float32."""
    known = {dtype for dtype in dtypes if dtype}
    exact = known and known <= {"float32", "float"}
    return FLOAT32_TOLERANCE if exact else HALF_PRECISION_TOLERANCE


def compare(reference: Answer, target: Answer, tolerance: float) -> Comparison:
    largest = 0.0

    def diverged(verdict: Verdict, position: int, reason: str) -> Comparison:
        where = Divergence(position, reason, *_at(reference, position), *_at(target, position))
        return Comparison(verdict, min(position + 1, shared), largest, where)

    shared = min(len(reference.choices), len(target.choices))
    for position in range(shared):
        expected, actual = reference.choices[position], target.choices[position]
        if expected.logprob is None or actual.logprob is None:
            return diverged("corrupt", position, "a log-probability is NaN or infinite")
        difference = max(abs(expected.logprob - actual.logprob), _top_difference(expected, actual))
        largest = max(largest, difference)
        if expected.token != actual.token:
            margin = max(_lead(expected, actual.token), _lead(actual, expected.token))
            if margin > tolerance:
                reason = f"another token, and no tie: the two are at least {margin:.3g} apart"
                return diverged("corrupt", position, reason)
            if difference <= tolerance:
                if actual.token not in dict(expected.top) or expected.token not in dict(actual.top):
                    reason = "another token, among too many equally likely ones to judge"
                    return diverged("untested", position, reason)
                reason = f"a near tie: the two are {margin:.3g} apart"
                return diverged("noise" if position else "untested", position, reason)
        if difference > tolerance:
            token = "the same token" if expected.token == actual.token else "another token"
            reason = f"{token}, with log-probabilities off by {difference:.3g}"
            return diverged("corrupt", position, reason)
    if len(reference.choices) != len(target.choices):
        reason = f"{len(target.choices)} tokens where the reference has {len(reference.choices)}"
        return diverged("corrupt", shared, reason)
    return Comparison("match" if shared > 1 else "untested", shared, largest, None)


def _at(answer: Answer, position: int) -> tuple[Token | None, float | None]:
    if position >= len(answer.choices):
        return None, None
    return answer.choices[position].token, answer.choices[position].logprob


def _lead(choice: Choice, rival: Token) -> float:
    """How far the chosen token is from `rival`; a lower bound if `rival` is not listed."""
    top = dict(choice.top)
    if not top or choice.logprob is None:
        return float("inf")
    return abs(choice.logprob - top.get(rival, min(top.values())))


def _top_difference(expected: Choice, actual: Choice) -> float:
    """The largest change to a likely token. One that left a list fell at least to its end."""
    largest = 0.0
    for own, other in (
        (dict(expected.top), dict(actual.top)),
        (dict(actual.top), dict(expected.top)),
    ):
        if not own or not other:
            continue
        floor, last = max(own.values()) - _RUNNER_UP_REACH, min(other.values())
        for token, logprob in own.items():
            if logprob >= floor:
                change = abs(logprob - other[token]) if token in other else logprob - last
                largest = max(largest, change)
    return largest
