"""The result of a verification: a verdict for every prompt, and their totals."""

from collections import Counter
from itertools import product, zip_longest

import msgspec

from sgl_disagg_ext.tools.verify.answers import Answer
from sgl_disagg_ext.tools.verify.collect import Collected
from sgl_disagg_ext.tools.verify.compare import Divergence, compare
from sgl_disagg_ext.tools.verify.scoring import final_number
from sgl_disagg_ext.tools.workload.causes import count_causes
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.prompts import Prompt
from sgl_disagg_ext.tools.workload.target import Target

VERDICTS = ("match", "noise", "untested", "corrupt", "failed", "timed_out", "unsent")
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
    untested: str | None
    """Why too little was tested for a pass."""
    plain_target: bool
    """Whether the target is a plain server, which transfers nothing."""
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
    """The first corrupt answer, or else the first other that parts from the reference."""
    findings: list[Finding]
    diagnosis: Diagnosis | None


def judge(
    prompts: list[Prompt],
    references: list[Answer],
    target: Collected,
    client: Client,
    tolerance: float,
) -> Findings:
    counts = Counter(dict.fromkeys(VERDICTS, 0))
    findings, tested = [], []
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
        if comparison.verdict != "untested":
            tested.append(target.pairings[index])
        elif not comparison.divergence:
            findings.append(Finding(index, prompt.origin, "untested"))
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
    is_faultless = counts["match"] + counts["noise"] + counts["untested"] == len(prompts)
    untested = _what_is_untested(tested, len(prompts), client.target) if is_faultless else None
    return Findings(
        ok=is_faultless and not untested,
        untested=untested,
        plain_target=bool(client.target.url) and not client.has_gateway,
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


def _what_is_untested(
    tested: list[tuple[str | None, str | None]], prompts: int, target: Target
) -> str | None:
    """`tested` has the pairing of each prompt that was. Sound servers leave a few untested."""
    if 2 * len(tested) <= prompts:
        return (
            f"only {len(tested)} of {prompts} answers could be judged past the first token, which "
            "prefill makes. Ask for longer answers, as with --ignore-eos, or lower --tolerance"
        )
    if not target.url and (missed := {*product(target.prefill, target.decode)} - {*tested}):
        return f"no transfer was judged from {' to '.join(min(missed))}. Use more prompts"
    return None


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
