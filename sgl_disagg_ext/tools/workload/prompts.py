"""Prompt files: JSONL, a JSON array, or plain text with one prompt a line."""

import re
from pathlib import Path
from typing import Annotated, Any

import msgspec

from sgl_disagg_ext.tools.workload.textfile import MAX_RECORDS, InputError, json_records, read_text

PROMPT_FIELDS = ("prompt", "question", "text", "instruction", "input", "input_ids")

Content = str | list[int]

_TokenIds = list[Annotated[int, msgspec.Meta(ge=0, lt=2**31)]]
# Narrow enough that a plain prompt such as "[INST] Hello" is not taken for JSON.
_STARTS_AS_JSON = re.compile(r'\s*(\{\s*"|\[\s*["{\[])')


class Prompt(msgspec.Struct, frozen=True, omit_defaults=True):
    content: Content
    origin: str
    """Where a person finds it again, such as `questions.jsonl:12`."""
    answer: str | None = None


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
                prompts.append(_from_record(record, field, f"{path.name}:{line}"))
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


def _from_record(record: Any, field: str | None, origin: str) -> Prompt:
    if not isinstance(record, dict):
        return Prompt(_content(record), origin)
    present = {key.strip().lower(): value for key, value in record.items() if value is not None}
    wanted = (field.strip().lower(),) if field else PROMPT_FIELDS
    name = next((name for name in wanted if name in present), None)
    if name is None:
        raise ValueError(
            f"no prompt under {', '.join(wanted)}; this record has "
            f"{', '.join(list(present)[:10]) or 'no values'}. Name the field with --prompt-field"
        )
    value = _alpaca_prompt(present, bool(field)) if name == "instruction" else present[name]
    answer = present.get("answer")
    return Prompt(_content(value), origin, None if answer is None else _text(str(answer)))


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
