"""Reads text and JSON files as editors, shells and spreadsheets save them."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from sgl_disagg_ext.errors import DisaggError

MAX_INPUT_BYTES = 256 * 2**20
MAX_RECORDS = 1_000_000

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
# Joined files have a mark in the middle, and DOS tools end a file with Ctrl-Z.
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff\x1a]*")


class InputError(DisaggError):
    """A file that cannot be used. The message names the file and, if known, the line."""

    def __init__(self, path: Path, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}: {problem}" if line is None else f"{path}:{line}: {problem}")


def read_bytes(path: Path, limit: int) -> bytes:
    too_large = InputError(path, f"larger than the limit of {limit / 2**20:g} MiB")
    try:
        if path.stat().st_size > limit:
            raise too_large
        with path.open("rb") as file:
            data = file.read(limit + 1)  # A pipe has no size to check beforehand.
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None
    if len(data) > limit:
        raise too_large
    return data


def read_text(path: Path, limit: int = MAX_INPUT_BYTES, may_be_cut: bool = False) -> str:
    """The file's text, without its byte order mark and with every line ended by a newline."""
    data = read_bytes(path, limit)
    if data.startswith((b"\x1f\x8b", b"PK\x03\x04", b"PAR1")):
        raise InputError(path, "is compressed or binary; unpack it, or export it as JSONL")
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), None)
    if encoding is None and data[:2].count(0) == 1:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        # A file that was cut off may end in the middle of a character.
        decoder = codecs.getincrementaldecoder(encoding or "utf-8-sig")()
        text = decoder.decode(data, final=not may_be_cut)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(path, "not valid UTF-8 or UTF-16; save it as UTF-8", line) from None
    if "\0" in text:
        raise InputError(path, "is not a text file")
    return re.sub(r"\r+\n?", "\n", text)


def json_records(path: Path, text: str) -> Iterator[tuple[int, Any]]:
    """Each record of a JSONL file or a JSON array, with the line on which it starts."""
    decoder = json.JSONDecoder()
    position, line, count = 0, 1, 0
    open_array_line = None
    counted_to = 0
    while True:
        gap = _BETWEEN_VALUES.match(text, position)
        position = gap.end() if gap else position
        if position == len(text):
            break
        line += text.count("\n", counted_to, position)
        counted_to = position
        if text[position] == ("[" if open_array_line is None else "]"):
            open_array_line = line if open_array_line is None else None
            position += 1
            continue
        try:
            record, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            near = text[max(position, error.pos - 20) : error.pos + 20]
            where = f"line {error.lineno}, column {error.colno}, near {near!r}"
            raise InputError(path, f"not valid JSON: {error.msg} ({where})", line) from None
        except (RecursionError, ValueError):
            raise InputError(path, "nested too deeply, or a number is too long", line) from None
        count += 1
        if count > MAX_RECORDS:
            raise InputError(path, f"more than the limit of {MAX_RECORDS:,} records", line)
        yield line, record
    if open_array_line is not None:
        raise InputError(path, "this array is never closed; is the file cut off?", open_array_line)
