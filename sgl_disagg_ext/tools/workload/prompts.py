"""Prompt files: JSONL, a JSON array, or plain text with one prompt a line."""

import json
import re
import reprlib
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sgl_disagg_ext.tools.workload.file_kinds import structured_kind
from sgl_disagg_ext.tools.workload.jsonfile import parse_records, split_records
from sgl_disagg_ext.tools.workload.openai_records import (
    chat_request,
    expansion,
    given_fields,
    is_conversation,
)
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompt_records import PROMPT_FIELDS, take_prompts
from sgl_disagg_ext.tools.workload.record_fields import warn_of_unsent
from sgl_disagg_ext.tools.workload.textfile import (
    MAX_INPUT_BYTES,
    MAX_RECORDS,
    InputError,
    Line,
    filled_lines,
    peek,
    read_blocks,
)

Content = str | list[int]

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
# Narrow enough that a plain prompt such as "[INST] Hello" is not taken for JSON.
_STARTS_AS_JSON = re.compile(
    r"""(\[\s*)*\{\s*" | (\[\s*)+" | \[\s*\[\s*\d  # An object, or an array
    | \[[\d, ]+\][ ]*(\n|$)                        # A line of token ids
    | ("(\\.|[^"\\\n])*"(\n+|$)){2}                # Lines of strings
    """,
    re.VERBOSE,
)
_COLUMNS = (*PROMPT_FIELDS, "prompts", "questions", "query", "timestamp")


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    content: Content | OpenAiRequest
    origin: str
    """Where a person finds it again, such as `questions.jsonl:12`."""
    answer: str | None = None

    @property
    def needs_tokenizer(self) -> bool:
        return not isinstance(self.content, list)


def read_prompts(path: Path, field: str | None = None) -> list[Prompt]:
    """Every prompt of the file. One bad record refuses the whole file."""
    suffix = path.suffix.lower()
    field = field.strip().lower() if field else None
    head, blocks = peek(read_blocks(path))
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(head):
        prompts = _from_records(path, list(split_records(path, head, blocks)), field)
    elif kind := structured_kind(suffix, head, _COLUMNS):
        raise InputError(path, f"looks like {kind}, not one prompt a line; save it as JSONL")
    elif field:
        raise InputError(path, "is not JSON, so it has no field for --prompt-field to name")
    else:
        name, lines = path.name, list(filled_lines(path, blocks))
        prompts = [Prompt(text.strip(), f"{name}:{line}") for line, text in lines]
    if not prompts:
        raise InputError(path, "holds no prompts")
    return prompts


def _from_records(path: Path, records: list[Line], field: str | None) -> list[Prompt]:
    prompts: list[Prompt] = []
    unsent: set[str] = set()
    line = count = size = 0
    try:
        # Counting is much quicker than making the requests, so it comes first.
        for line, record in parse_records(path, records):
            requests, repeated = expansion(record)
            count, size = count + requests, size + repeated
            if count > MAX_RECORDS:
                raise InputError(path, f"more than the limit of {MAX_RECORDS:,} prompts", line)
            if size > MAX_INPUT_BYTES:
                limit = f"the limit of {MAX_INPUT_BYTES >> 20} MiB"
                raise InputError(path, f"larger than {limit}, with each prompt's settings", line)
        for line, record in parse_records(path, records):
            prompts += _from_record(record, field, f"{path.name}:{line}", unsent)
    except ValueError as error:
        raise InputError(path, str(error), line) from None
    except RecursionError:
        raise InputError(path, "nested too deeply", line) from None
    warn_of_unsent(path, unsent)
    return prompts


def _from_record(record: Any, field: str | None, origin: str, unsent: set[str]) -> list[Prompt]:
    if not isinstance(record, dict):
        value = chat_request(record, {}) if is_conversation(record) else record
        return [Prompt(_checked(value), origin)]
    fields = given_fields(record)
    answer = _text(str(fields["answer"])) if "answer" in fields else None
    prompts = [Prompt(_checked(value), origin, answer) for value in take_prompts(fields, field)]
    unsent.update(fields)
    return prompts


def _checked(value: Any) -> Content | OpenAiRequest:
    if not isinstance(value, OpenAiRequest):
        return _content(value)
    if not value.is_chat:
        _content(value.body["prompt"])
    _text(json.dumps(value.body, ensure_ascii=False))
    return value


def _content(value: Any) -> Content:
    if isinstance(value, str) and value.strip():
        return _text(value)
    if isinstance(value, str) or value == []:
        raise ValueError("the prompt is empty")
    try:
        return msgspec.convert(value, _TokenIds)
    except msgspec.ValidationError:
        raise ValueError(
            f"a prompt is text or a list of token ids, not {reprlib.repr(value)}"
        ) from None


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a Unicode surrogate pair") from None
    return value
