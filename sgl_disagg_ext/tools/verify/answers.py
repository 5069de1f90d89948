"""What a server answered, and the file in which reference answers are saved."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from sgl_disagg_ext.tools.workload.client import ServerInfo
from sgl_disagg_ext.tools.workload.prompts import Content, Prompt
from sgl_disagg_ext.tools.workload.reply import Piece, Reply, RequestFailed, Token, ToolCall
from sgl_disagg_ext.tools.workload.store import Format, read_records
from sgl_disagg_ext.tools.workload.textfile import InputError
from sgl_disagg_ext.tools.workload.transcript import Transcript
from sgl_disagg_ext.tools.workload.turns import MAX_TURNS, is_token_ids

# Version 2 added OpenAI requests and version 3 later turns, so an older file is read as it is.
ANSWERS_FORMAT = Format("sgl-disagg-reference", 3)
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
    reasoning: str = ""
    tool_calls: list[ToolCall] = []

    def transcript(self) -> Transcript:
        """What the next turn's prompt carries."""
        ids = [choice.token for choice in self.choices if isinstance(choice.token, int)]
        return Transcript(ids, self.text or "", self.reasoning, self.tool_calls)


class Sampling(msgspec.Struct, frozen=True):
    """The settings that both sides of a comparison must share."""

    max_new_tokens: int = 64
    ignore_eos: bool = False
    stop: tuple[str, ...] = ()


class AnswersHeader(msgspec.Struct, omit_defaults=True):
    created: str
    tool_version: str
    server: ServerInfo
    sampling: Sampling
    prompts: int
    turns: Annotated[int, msgspec.Meta(ge=1, le=MAX_TURNS)] = 1


class LaterTurn(msgspec.Struct):
    """Its prompt is the previous turn's prompt, that turn's output, and `message`."""

    message: Content
    output: Answer


class SavedAnswer(msgspec.Struct, omit_defaults=True):
    index: int
    prompt: Prompt
    output: Answer
    later: list[LaterTurn] = []

    @property
    def outputs(self) -> list[Answer]:
        return [self.output, *(turn.output for turn in self.later)]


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
        entries = {_identity(entry.prompt): entry for entry in self.entries}
        selected = []
        for index, prompt in enumerate(prompts):
            entry = entries.get(_identity(prompt))
            if entry is None:
                raise InputError(self.path, f"has no answer to the prompt at {prompt.origin}")
            selected.append(SavedAnswer(index, prompt, entry.output, entry.later))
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
        if not all(map(is_usable_reference, entry.outputs)):
            raise InputError(path, f"the answer to {entry.prompt.origin} has no log-probabilities")
        if fault := _fault_of_later_turns(entry, header.turns):
            raise InputError(path, f"the chat of {entry.prompt.origin} {fault}; save it again")
    return SavedAnswers(path, header, sorted(entries, key=lambda entry: entry.index))


def _fault_of_later_turns(entry: SavedAnswer, turns: int) -> str | None:
    if 1 + len(entry.later) != turns:
        return f"holds {1 + len(entry.later)} of its {turns} turns"
    has_ids = is_token_ids(entry.prompt.content)
    if any(isinstance(turn.message, list) != has_ids for turn in entry.later):
        return "mixes text and token ids"
    return None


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
    piece = reply.piece or Piece()
    return Answer(choices, reply.text, piece.reasoning_content or "", piece.tool_calls or [])
