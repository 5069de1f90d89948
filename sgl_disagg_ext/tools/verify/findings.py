"""The result of a verification: a verdict for every prompt, and their totals."""

from collections import Counter
from itertools import zip_longest

import msgspec

from sgl_disagg_ext.tools.verify.answers import Answer
from sgl_disagg_ext.tools.verify.collect import Collected
from sgl_disagg_ext.tools.verify.compare import Divergence, compare
from sgl_disagg_ext.tools.verify.scoring import final_number
from sgl_disagg_ext.tools.workload.causes import count_causes
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.prompts import Prompt

VERDICTS = ("match", "noise", "corrupt", "failed", "timed_out", "unsent")
_CONTEXT_CHARACTERS = 60
_CONTEXT_TOKENS = 6


class Finding(msgspec.Struct):
    """A prompt whose answer is not an exact match."""

    index: int
    origin: str
    verdict: str
    cause: str | None = None
    divergence: Divergence | None = None
    prompt_excerpt: str | None = None
    reference_excerpt: str | None = None
    target_excerpt: str | None = None
    retractions: int = 0


class Score(msgspec.Struct):
    questions: int
    reference_correct: int
    target_correct: int


class Findings(msgspec.Struct):
    ok: bool
    ending: str
    prompts: int
    counts: dict[str, int]
    """By verdict. They sum to `prompts`."""
    tolerance: float
    tokens_compared: int
    largest_difference: float
    retractions: int
    score: Score | None
    causes: dict[str, int]
    first_divergence: Finding | None
    """The first corrupt answer, or else the first near tie."""
    findings: list[Finding]
    diagnosis: Diagnosis | None


def judge(
    prompts: list[Prompt], references: list[Answer], target: Collected, tolerance: float
) -> Findings:
    counts = Counter(dict.fromkeys(VERDICTS, 0))
    findings = []
    tokens, largest = 0, 0.0
    for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
        if index in target.failures:
            status, cause = target.failures[index]
            counts[status] += 1
            findings.append(Finding(index, prompt.origin, status, cause))
            continue
        if (answer := target.answers.get(index)) is None:
            counts["unsent"] += 1
            continue
        comparison = compare(reference, answer, tolerance)
        counts[comparison.verdict] += 1
        tokens += comparison.tokens_compared
        largest = max(largest, comparison.largest_difference)
        if where := comparison.divergence:
            expected, actual = _excerpts(reference, answer, where.position)
            findings.append(
                Finding(
                    index,
                    prompt.origin,
                    comparison.verdict,
                    divergence=where,
                    prompt_excerpt=_shorten(str(prompt.content), 0),
                    reference_excerpt=expected,
                    target_excerpt=actual,
                    retractions=target.retractions[index],
                )
            )
    divergent = [finding for finding in findings if finding.divergence]
    return Findings(
        ok=counts["match"] + counts["noise"] == len(prompts),
        ending=target.ending,
        prompts=len(prompts),
        counts=dict(counts),
        tolerance=tolerance,
        tokens_compared=tokens,
        largest_difference=largest,
        retractions=sum(target.retractions.values()),
        score=_score(prompts, references, target),
        causes=count_causes(finding.cause for finding in findings),
        first_divergence=min(divergent, key=lambda f: f.verdict != "corrupt", default=None),
        findings=findings,
        diagnosis=target.diagnosis,
    )


def _score(prompts: list[Prompt], references: list[Answer], target: Collected) -> Score | None:
    """A question that the target did not answer counts as wrong."""
    score = Score(0, 0, 0)
    for index, (prompt, reference) in enumerate(zip(prompts, references, strict=True)):
        expected = final_number(prompt.answer or "")
        if expected is None or reference.text is None:
            continue
        answer = target.answers.get(index)
        score.questions += 1
        score.reference_correct += final_number(reference.text) == expected
        score.target_correct += answer is not None and final_number(answer.text or "") == expected
    return score if score.questions else None


def _excerpts(reference: Answer, target: Answer, position: int) -> list[str]:
    """Both outputs around the place where they part: as text if that differs, else as ids."""
    if reference.text and target.text and reference.text != target.text:
        pairs = enumerate(zip_longest(reference.text, target.text))
        same = next(at for at, (ours, theirs) in pairs if ours != theirs)
        start = max(0, same - _CONTEXT_CHARACTERS)
        return [_shorten(text, start) for text in (reference.text, target.text)]
    window = slice(max(0, position - _CONTEXT_TOKENS), position + _CONTEXT_TOKENS)
    return [str([choice.token for choice in side.choices[window]]) for side in (reference, target)]


def _shorten(text: str, start: int) -> str:
    end = start + 2 * _CONTEXT_CHARACTERS
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")
