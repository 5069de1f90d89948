"""The result of a verification: a verdict for every prompt, and their totals."""

from itertools import product, zip_longest

import msgspec

from sgl_disagg_ext.tools.verify.answers import Answer
from sgl_disagg_ext.tools.verify.chats import Chat
from sgl_disagg_ext.tools.verify.collect import Collected
from sgl_disagg_ext.tools.verify.compare import Divergence, compare
from sgl_disagg_ext.tools.verify.scoring import final_number
from sgl_disagg_ext.tools.workload.causes import count_causes
from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.reply import Token
from sgl_disagg_ext.tools.workload.target import Target

_FAULTS = ("corrupt", "failed", "timed_out", "unsent")
VERDICTS = ("match", "noise", "untested", *_FAULTS)
_CONTEXT_CHARACTERS = 60
_CONTEXT_TOKENS = 6


class Finding(msgspec.Struct):
    """A turn whose answer is not an exact match."""

    index: int
    origin: str
    verdict: str
    cause: str | None = None
    divergence: Divergence | None = None
    prompt_excerpt: str | None = None
    reference_excerpt: str | None = None
    target_excerpt: str | None = None
    retractions: int = 0
    turn: int = 0
    """From 0."""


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
    """By verdict. They sum to `prompts`, since a prompt gets one verdict for all its turns."""
    turns: int
    counts_by_turn: list[dict[str, int]]
    after_own_answers: int
    """The later turns that followed an answer in which the target had the reference's tokens.

    Only those can reuse all the KV that the target generated.
    """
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
    chats: list[Chat],
    references: list[Answer],
    target: Collected,
    client: Client,
    tolerance: float,
) -> Findings:
    turns = chats[0].turns
    comparisons = {
        index: compare(references[index], answer, tolerance)
        for index, answer in target.answers.items()
    }
    verdicts = ["unsent"] * len(references)
    findings = []
    for index in sorted({*comparisons, *target.failures}):
        number, turn = divmod(index, turns)
        prompt = chats[number].prompt
        if index in target.failures:
            finding = Finding(number, prompt.origin, *target.failures[index], turn=turn)
        else:
            finding = Finding(number, prompt.origin, comparisons[index].verdict, turn=turn)
            if where := comparisons[index].divergence:
                excerpts = _excerpts(references[index], target.answers[index], where.position)
                finding.reference_excerpt, finding.target_excerpt = excerpts
                finding.prompt_excerpt = _shorten(str(prompt.content), 0)
                finding.divergence, finding.retractions = where, target.retractions[index]
        verdicts[index] = finding.verdict
        if finding.verdict != "match":
            findings.append(finding)
    by_chat = [verdicts[start : start + turns] for start in range(0, len(verdicts), turns)]
    overall = list(map(_verdict_of_chat, by_chat))
    is_faultless = not {*overall} & {*_FAULTS}
    untested = None
    if is_faultless:
        tested = [target.pairings[n * turns] for n, own in enumerate(overall) if own != "untested"]
        untested = _what_is_untested(tested, len(chats), client.target) or _untested_turn(by_chat)
    divergent = [finding for finding in findings if finding.divergence]
    return Findings(
        ok=is_faultless and not untested,
        untested=untested,
        plain_target=bool(client.target.url) and not client.has_gateway,
        ending=target.ending,
        prompts=len(chats),
        counts=_count(overall),
        turns=turns,
        counts_by_turn=[_count(verdicts[turn::turns]) for turn in range(turns)],
        after_own_answers=_after_own_answers(references, target, turns),
        tolerance=tolerance,
        tokens_compared=sum(each.tokens_compared for each in comparisons.values()),
        largest_difference=max((c.largest_difference for c in comparisons.values()), default=0.0),
        retractions=sum(target.retractions.values()),
        score=_score(chats, references, target),
        causes=count_causes(finding.cause for finding in findings),
        first_divergence=min(divergent, key=lambda f: f.verdict != "corrupt", default=None),
        findings=findings,
        diagnosis=target.diagnosis,
    )


def _count(verdicts: list[str]) -> dict[str, int]:
    return {verdict: verdicts.count(verdict) for verdict in VERDICTS}


def _verdict_of_chat(verdicts: list[str]) -> str:
    """The worst of its turns', except that only the first turn can leave it untested."""
    if fault := next((fault for fault in _FAULTS if fault in verdicts), None):
        return fault
    return "noise" if verdicts[0] == "match" and "noise" in verdicts else verdicts[0]


def _after_own_answers(references: list[Answer], target: Collected, turns: int) -> int:
    def is_same(index: int) -> bool:
        answer = target.answers.get(index)
        return answer is not None and _tokens(answer) == _tokens(references[index])

    return sum(is_same(index - 1) for index in target.answers if index % turns)


def _tokens(answer: Answer) -> list[Token]:
    return [choice.token for choice in answer.choices]


def _untested_turn(by_chat: list[list[str]]) -> str | None:
    later = {verdict for verdicts in by_chat for verdict in verdicts[1:]}
    if later != {"untested"}:
        return None
    return (
        "no later turn could be judged past its first token. Ask for longer answers, as with "
        "--ignore-eos, or pass --turns 1"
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


def _score(chats: list[Chat], references: list[Answer], target: Collected) -> Score | None:
    """Of the first turns. A question that the target did not answer counts as wrong."""
    score = Score(0, 0, 0)
    for number, chat in enumerate(chats):
        index = number * chat.turns
        expected, reference = final_number(chat.prompt.answer or ""), references[index]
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
