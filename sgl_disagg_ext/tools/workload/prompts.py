"""Prompt files: JSONL, a JSON array, or plain text with one prompt a line."""

import json
import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sgl_disagg_ext.tools.workload.openai_records import (
    batch_requests,
    chat_request,
    given_fields,
    is_conversation,
)
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.textfile import MAX_RECORDS, InputError, json_records, read_text

PROMPT_FIELDS = ("prompt", "question", "text", "instruction", "input", "input_ids", "messages")

Content = str | list[int]

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
# Narrow enough that a plain prompt such as "[INST] Hello" is not taken for JSON.
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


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
    if suffix in (".csv", ".tsv"):
        raise InputError(path, "tables are not read; save it as JSONL, or as one prompt a line")
    text = read_text(path)
    if suffix in (".json", ".jsonl", ".ndjson") or _STARTS_AS_JSON.match(text):
        prompts = []
        for line, record in json_records(path, text):
            try:
                prompts += _from_record(record, field, f"{path.name}:{line}")
            except ValueError as error:
                raise InputError(path, str(error), line) from None
    else:
        prompts = _from_lines(path, text)
    if not prompts:
        raise InputError(path, "holds no prompts")
    return prompts


def _from_lines(path: Path, text: str) -> list[Prompt]:
    if text.count("\n") > MAX_RECORDS:
        raise InputError(path, f"more than the limit of {MAX_RECORDS:,} lines")
    # Not splitlines(): a form feed or U+2028 inside a prompt does not end its line.
    lines = (line.strip("\ufeff\x1a").strip() for line in text.split("\n"))
    return [Prompt(line, f"{path.name}:{number}") for number, line in enumerate(lines, 1) if line]


def _from_record(record: Any, field: str | None, origin: str) -> list[Prompt]:
    if not isinstance(record, dict):
        value = chat_request(record, {}) if is_conversation(record) else record
        return [Prompt(_checked(value), origin)]
    present = given_fields(record)
    answer = _text(str(present["answer"])) if "answer" in present else None
    return [Prompt(_checked(value), origin, answer) for value in _prompts_of(present, field)]


def _prompts_of(record: dict[str, Any], field: str | None) -> list[Any]:
    wanted = (field.strip().lower(),) if field else PROMPT_FIELDS
    name = next((name for name in wanted if name in record), None)
    if name in (None, "body") and isinstance(record.get("body"), dict):
        return batch_requests(record)
    if name is None and "role" in record and "content" in record:
        raise ValueError('this is a single message; write each chat as {"messages": [...]}')
    if name is None:
        raise ValueError(
            f"no prompt under {', '.join(wanted)}; this record has "
            f"{', '.join(list(record)[:10]) or 'no values'}. Name the field with --prompt-field"
        )
    if name == "instruction":
        return [_alpaca_prompt(record, named=bool(field))]
    value = record[name]
    # Text under `messages` is a plain prompt only if the user has named that field.
    if is_conversation(value) or (name == "messages" and not field):
        return [chat_request(value, record)]
    return [value]


def _alpaca_prompt(record: dict[str, Any], named: bool) -> Any:
    """The instruction, then the input that it is about. Either may be blank.

    A record with `input_ids` in place of `input` has been tokenized, so the ids are its whole
    prompt, unless the user has `named` the instruction as the field to read.
    """
    if not named and "input" not in record and "input_ids" in record:
        return record["input_ids"]
    parts = (record["instruction"], record.get("input", ""))
    for part in parts:
        if not isinstance(part, str):
            return part  # Token ids are a whole prompt, and the caller refuses anything else.
    return "\n\n".join(part for part in parts if part.strip())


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
            f"a prompt is text or a list of token ids, not {str(value)[:60]}"
        ) from None


def _text(value: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError:
        raise ValueError("holds half of a Unicode surrogate pair") from None
    return value
