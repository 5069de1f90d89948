"""What a server answered, and the file in which reference answers are saved."""

from dataclasses import dataclass
from pathlib import Path

import msgspec

from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.prompts import Prompt
from sgl_disagg_ext.tools.workload.reply import Reply, RequestFailed, Token
from sgl_disagg_ext.tools.workload.store import Format, read_records
from sgl_disagg_ext.tools.workload.textfile import InputError

# Version 2 added OpenAI requests and their tokens, so a file of version 1 is read as it is.
ANSWERS_FORMAT = Format("sgl-disagg-reference", 2)
# The answers of one server are held in memory, and must fit in a file that can be opened again.
MAX_ANSWER_TOKENS = 4_000_000


class Choice(msgspec.Struct, array_like=True, gc=False):
    """One generated token."""

    token: Token
    logprob: float | None
    """None where the server computed NaN or an infinity."""
    top: list[tuple[Token, float]]
    """The likeliest tokens at this position, with their log-probabilities."""


class Answer(msgspec.Struct, omit_defaults=True):
    choices: list[Choice]
    text: str | None = None


class Sampling(msgspec.Struct, frozen=True):
    """The settings that both sides of a comparison must share."""

    max_new_tokens: int = 64
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()


class AnswersHeader(msgspec.Struct):
    created: str
    tool_version: str
    server: ServerInfo
    sampling: Sampling
    prompts: int


class SavedAnswer(msgspec.Struct):
    index: int
    prompt: Prompt
    output: Answer


@dataclass(frozen=True)
class SavedAnswers:
    path: Path
    header: AnswersHeader
    entries: list[SavedAnswer]

    def select(self, prompts: list[Prompt] | None, limit: int | None) -> list[SavedAnswer]:
        """The answers to `prompts`, or to the file's own. None may be missing."""
        if prompts is None:
            wanted = min(self.header.prompts, limit or self.header.prompts)
            if len(self.entries) < wanted:
                raise InputError(
                    self.path,
                    f"holds {len(self.entries)} of its {self.header.prompts} answers; "
                    f"save it again, or pass --limit {len(self.entries)}",
                )
            return self.entries[:wanted]
        outputs = {_identity(entry.prompt): entry.output for entry in self.entries}
        selected = []
        for index, prompt in enumerate(prompts):
            output = outputs.get(_identity(prompt))
            if output is None:
                raise InputError(self.path, f"has no answer to the prompt at {prompt.origin}")
            selected.append(SavedAnswer(index, prompt, output))
        return selected


def _identity(prompt: Prompt) -> bytes:
    return msgspec.json.encode(prompt.content, order="deterministic")


def read_answers(path: Path) -> SavedAnswers:
    header, entries = read_records(path, ANSWERS_FORMAT, AnswersHeader, SavedAnswer)
    if not entries or header.prompts < 1:
        raise InputError(path, "holds no answers")
    seen = set()
    for entry in entries:
        if entry.index in seen:
            raise InputError(path, f"holds answer {entry.index} twice; save it again")
        if not 0 <= entry.index < header.prompts:
            problem = f"holds answer {entry.index}, but was saved with {header.prompts} prompts"
            raise InputError(path, f"{problem}; save it again")
        seen.add(entry.index)
        if not is_usable_reference(entry.output):
            raise InputError(path, f"the answer to {entry.prompt.origin} has no log-probabilities")
    return SavedAnswers(path, header, sorted(entries, key=lambda entry: entry.index))


def is_usable_reference(answer: Answer) -> bool:
    return bool(answer.choices) and all(choice.logprob is not None for choice in answer.choices)


def answer_from(reply: Reply) -> Answer:
    meta = reply.meta_info
    chosen, tops = meta.output_token_logprobs or [], meta.output_top_logprobs or []
    if not chosen or len(chosen) != meta.completion_tokens or len(tops) != len(chosen):
        raise RequestFailed(
            f"the reply has {meta.completion_tokens} tokens, {len(chosen)} log-probabilities "
            f"and {len(tops)} lists of top log-probabilities"
        )
    choices = [
        Choice(token, logprob, [(id_, value) for value, id_, _ in top or () if value is not None])
        for (logprob, token, _), top in zip(chosen, tops, strict=True)
    ]
    return Answer(choices, reply.text)
