"""Splits JSONL or a JSON array into records, so that limits apply before any is parsed."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import msgspec

from sgl_disagg_ext.tools.workload.textfile import (
    MAX_RECORD_SIZE,
    MAX_RECORDS,
    InputError,
    Line,
    filled_lines,
    record_too_large,
    too_many_records,
)

# An array is split before its records can be counted, and this bounds the memory for that.
MAX_ARRAY_COMMAS = 16_000_000

# A list of numbers is not an array of records, but one line of token ids.
_SPANS_LINES = re.compile(r"\[(?!\s*\d)|\{([^\n]*[{\[]|[^\n]*[^}\n],)? *\n")
# Python writes a missing value of a table as NaN. An infinity stays, for its field to refuse.
_decoder = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else name)


def split_records(path: Path, head: str, blocks: Iterable[str]) -> Iterator[Line]:
    """The text of each record, with the line on which it starts."""
    if not _SPANS_LINES.match(head):
        return filled_lines(path, blocks)
    return _array_items(path, b"".join(block.encode() for block in blocks), head.startswith("["))


def parse_records(path: Path, records: Iterable[Line]) -> Iterator[tuple[int, Any]]:
    for line, text in records:
        text = text.strip().removesuffix(",")
        try:
            record = _decoder.decode(text)
        except json.JSONDecodeError as error:
            near = text[max(0, error.pos - 20) : error.pos + 20]
            raise InputError(path, f"not valid JSON: {error.msg}, near {near!r}", line) from None
        except (RecursionError, ValueError):
            raise InputError(path, "nested too deeply, or a number is too long", line) from None
        yield line, record


def _array_items(path: Path, data: bytes, has_brackets: bool) -> Iterator[Line]:
    data = data.removeprefix("\ufeff".encode()).rstrip(b"\x1a \t\n")
    if data.count(b",") > MAX_ARRAY_COMMAS:
        raise InputError(
            path, f"more than the limit of {MAX_ARRAY_COMMAS:,} commas in an array; use JSONL"
        )
    if not has_brackets:
        # Indented objects that follow each other, as jq prints them.
        if data.count(b"\n{") > MAX_RECORDS:
            raise too_many_records(path)
        data = data.replace(b"}\n{", b"},\n{").replace(b"}\n\n{", b"},\n\n{").join((b"[", b"]"))
    # msgspec refuses NaN, so it is given a number of the same width in its place.
    strict = data.replace(b"NaN", b"0.0")
    try:
        items = msgspec.json.decode(strict, type=list[msgspec.Raw])
    except msgspec.DecodeError as error:
        raise _invalid_array(path, data, str(error)) from None
    except RecursionError:
        raise InputError(path, "nested too deeply") from None
    if len(items) > MAX_RECORDS:
        raise too_many_records(path)
    line, previous, end = 1, 0, data.index(b"[") + 1
    for item in items:
        start = strict.index(memoryview(item)[:1], end)
        line += data.count(b"\n", previous, start)
        previous, end = start, start + len(item)
        if len(item) > MAX_RECORD_SIZE:
            raise record_too_large(path, line)
        yield line, data[start:end].decode()


def _invalid_array(path: Path, data: bytes, message: str) -> InputError:
    found = re.fullmatch(r"(?:JSON is malformed: )?(.*) \(byte (\d+)\)", message)
    if not found:
        return InputError(path, f"not valid JSON: {message}; is the file cut off?")
    position = int(found[2])
    near = data[max(0, position - 20) : position + 20].decode(errors="ignore")
    line = data.count(b"\n", 0, position) + 1
    return InputError(path, f"not valid JSON: {found[1]}, near {near!r}", line)
