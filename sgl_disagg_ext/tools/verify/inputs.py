"""The prompts and sampling settings that a verification's flags describe."""

from pathlib import Path
from typing import Any

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.json_text import as_unicode
from sgl_disagg_ext.tools.verify.answers import (
    MAX_ANSWER_TOKENS,
    Answer,
    Sampling,
    SavedAnswer,
    SavedAnswers,
    read_answers,
)
from sgl_disagg_ext.tools.verify.chats import Chat
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompts import Prompt, read_prompts
from sgl_disagg_ext.tools.workload.synthetic import SAFE_VOCAB_SIZE, random_tokens
from sgl_disagg_ext.tools.workload.target import Target
from sgl_disagg_ext.tools.workload.textfile import MAX_INPUT_BYTES, MAX_RECORDS, InputError

MAX_SYNTHETIC_TOKENS = 25_000_000

_DEFAULT_PROMPTS, _PROMPTS_PER_PAIRING = 32, 4
_MADE_UP_TURNS = 2


def saved_reference(reference: str) -> SavedAnswers | None:
    """The answers in the file that `--reference` names, or None if it names a server."""
    is_host_and_port = ":" in reference and reference.rpartition(":")[2].isdigit()
    return None if "://" in reference or is_host_and_port else read_answers(Path(reference))


def file_prompts(
    path: Path, field: str | None, template: str | None, limit: int | None
) -> list[Prompt]:
    prompts = read_prompts(path, field)[:limit]
    if template is None:
        return prompts
    if "{prompt}" not in template:
        raise DisaggError("--template must hold {prompt}, where each prompt goes")
    pieces, wrapped, size = unescape(template).split("{prompt}"), [], 0
    for prompt in prompts:
        if isinstance(prompt.content, OpenAiRequest):
            raise DisaggError(
                f"--template needs text, and {prompt.origin} is a chat or a batch line"
            )
        if not isinstance(prompt.content, str):
            raise DisaggError(f"--template needs text, and {prompt.origin} has token ids")
        size += len(template) + len(prompt.content) * (len(pieces) - 1)
        if size > MAX_INPUT_BYTES:
            raise DisaggError(
                f"with --template, the prompts are larger than the limit of "
                f"{MAX_INPUT_BYTES >> 20} MiB; use fewer, with --limit"
            )
        wrapped.append(msgspec.structs.replace(prompt, content=prompt.content.join(pieces)))
    return wrapped


def default_count(target: Target | None) -> int:
    """Enough made-up prompts to test each pairing of servers."""
    pairings = len(target.prefill) * len(target.decode) if target and not target.url else 0
    return max(_DEFAULT_PROMPTS, _PROMPTS_PER_PAIRING * pairings)


def synthetic_prompts(
    count: int, input_len: int = 256, vocab_size: int = SAFE_VOCAB_SIZE, seed: int = 0
) -> list[Prompt]:
    """Lengths run evenly up to `input_len`, so that prompts end at many offsets within a page."""
    if (tokens := input_len * (count + 1) // 2) > MAX_SYNTHETIC_TOKENS:
        raise DisaggError(
            f"{count:,} made-up prompts have {tokens:,} tokens, more than the limit of "
            f"{MAX_SYNTHETIC_TOKENS:,}; lower --limit or --input-len"
        )
    lengths = [max(1, input_len * number // count) for number in range(1, count + 1)]
    return [
        Prompt(random_tokens(length, vocab_size, seed, index), f"synthetic:{index + 1}")
        for index, length in enumerate(lengths)
    ]


def check_synthetic(path: Path, entries: list[SavedAnswer], prompts: list[Prompt]) -> None:
    """Flags that describe made-up prompts cannot change those that were saved."""
    if any(entry.prompt != prompts[entry.index] for entry in entries):
        raise InputError(
            path,
            "was saved with other prompts than --input-len, --vocab-size and --seed describe; "
            "leave those out, or save it again",
        )


def default_turns(made_up: int, sampling: Sampling) -> int:
    """`made_up` is 0 for a file, whose prompts are sent as they are unless --turns is given."""
    answers = made_up * _MADE_UP_TURNS
    fits = answers <= MAX_RECORDS and answers * sampling.max_new_tokens <= MAX_ANSWER_TOKENS
    return _MADE_UP_TURNS if made_up and fits else 1


def saved_chats(
    saved: SavedAnswers, entries: list[SavedAnswer], turns: int | None
) -> tuple[list[Chat], list[Answer]]:
    """The first `turns` of each chat, or all that were saved, and the answers to them."""
    turns = turns or saved.header.turns
    if turns > saved.header.turns:
        raise InputError(
            saved.path,
            f"was saved with --turns {saved.header.turns}, and has no answers to later turns; "
            f"save it again with --turns {turns}",
        )
    chats = [Chat(e.prompt, [turn.message for turn in e.later[: turns - 1]]) for e in entries]
    return chats, [answer for entry in entries for answer in entry.outputs[:turns]]


def check_answer_tokens(answers: int, sampling: Sampling) -> None:
    if (tokens := answers * sampling.max_new_tokens) > MAX_ANSWER_TOKENS:
        raise DisaggError(
            f"{answers:,} answers would have {tokens:,} tokens, more than the limit of "
            f"{MAX_ANSWER_TOKENS:,}; lower --limit, --turns or --max-new-tokens"
        )


def check_requests(prompts: int, turns: int) -> None:
    if prompts * turns > MAX_RECORDS:
        raise DisaggError(
            f"{prompts:,} chats of {turns:,} turns are more than the limit of {MAX_RECORDS:,} "
            "requests; lower --limit or --turns"
        )


def choose_sampling(saved: SavedAnswers | None, **flags: Any) -> Sampling:
    """Saved answers fix the settings: under others, the outputs would rightly differ."""
    given = {name: value for name, value in flags.items() if value}
    if given.get("max_new_tokens") == 1:
        raise DisaggError(
            "--max-new-tokens 1 tests no transfer, since prefill makes the first token; "
            "ask for 2 or more"
        )
    if saved is None:
        return Sampling(**given)
    for name, value in given.items():
        if value != (fixed := getattr(saved.header.sampling, name)):
            flag = "--" + name.replace("_", "-")
            raise DisaggError(f"{saved.path} was saved with {name} = {fixed}; leave {flag} out")
    return saved.header.sampling


def unescape(text: str) -> str:
    """Shells pass `\\n` as two characters."""
    return as_unicode(text).replace("\\n", "\n")
