"""The rows of a trace file: JSON as Mooncake publishes it, or CSV as Azure does."""

import csv
import functools
import itertools
import re
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from sgl_disagg_ext.tools.workload.jsonfile import parse_records, split_records
from sgl_disagg_ext.tools.workload.record_fields import MEDIA, is_blank, warn_of_unsent
from sgl_disagg_ext.tools.workload.synthetic import MAX_LENGTH
from sgl_disagg_ext.tools.workload.textfile import (
    MAX_RECORDS,
    InputError,
    Line,
    TooLong,
    filled_lines,
    peek,
    read_blocks,
)

_AZURE_NAMES = {"contexttokens": "input_length", "generatedtokens": "output_length"}
_NEEDED = {"timestamp", "input_length", "output_length"}
_NOT_REPLAYED = MEDIA | {"numimages", "lora_path"}
_LINES_BEFORE_HEADER = 20

_Length = Annotated[int, msgspec.Meta(ge=0, le=MAX_LENGTH)]


class TraceEntry(msgspec.Struct, frozen=True, gc=False):
    timestamp: Annotated[float, msgspec.Meta(ge=0, le=1e19)]
    input_length: _Length
    output_length: _Length
    hash_ids: list[int] | None = None


class Rows(NamedTuple):
    entries: list[TraceEntry]
    """In the file's order, and with its own timestamps. A date becomes seconds."""
    has_dates: bool
    is_table: bool


def read_rows(path: Path, requests: int | None) -> Rows:
    """Every row, or the first `requests` of a file that is past the limits."""
    head, blocks = peek(read_blocks(path, in_part=True))
    is_table = not head.startswith(("{", "[")) and path.suffix.lower() not in (".json", ".jsonl")
    lines: list[Line] = []
    wanted = None
    try:
        if is_table:
            lines.extend(filled_lines(path, blocks, MAX_RECORDS + 1))
        else:
            lines.extend(split_records(path, head, blocks))
    except TooLong as error:
        if requests is None:
            error.args = (f"{error}. Pass --requests N to replay its first N",)
        if requests is None or len(lines) < requests + is_table:
            raise
        wanted = requests
    records = _table_records(path, lines) if is_table else parse_records(path, lines)
    entries: list[TraceEntry] = []
    dated: set[bool] = set()
    unsent: set[str] = set()
    for line, record in itertools.islice(records, wanted):
        try:
            entries.append(_entry(record, dated, unsent))
        except (ValueError, msgspec.ValidationError) as error:
            raise InputError(path, f"not a trace record: {error}", line) from None
        # Rows of a log are a little out of order, but none lies before the trace's start.
        if wanted and entries[-1].timestamp < entries[0].timestamp:
            raise InputError(path, "is too long to read whole, so sort it by time", line)
    if not entries:
        raise InputError(path, "holds no requests")
    warn_of_unsent(path, unsent - {*TraceEntry.__struct_fields__})
    return Rows(entries, True in dated, is_table)


@functools.lru_cache(maxsize=256)
def _field(name: str) -> str:
    name = re.sub(r"[\s-]+", "_", name.strip().lower())
    return _AZURE_NAMES.get(name.replace("_", ""), name)


def _entry(record: Any, dated: set[bool], names: set[str]) -> TraceEntry:
    """Adds to the file's kinds of timestamp, and to the `names` of its fields."""
    if not isinstance(record, dict):
        raise ValueError("it is not an object")
    fields = {_field(name): value for name, value in record.items() if not is_blank(value)}
    names.update(fields)
    for name in fields.keys() & _NOT_REPLAYED:
        if fields[name] not in (0, "0"):
            raise ValueError(f"{name} cannot be replayed; remove it")
    for name in ("input_length", "output_length"):
        if isinstance(length := fields.get(name), str):
            # Three digits after a point or a comma could be thousands.
            if not (whole := re.fullmatch(r"\s*([0-9]+)([.,]00?)?\s*", length)):
                raise ValueError(f"{name} is {length[:40]!r}; write a whole number in digits alone")
            fields[name] = whole[1]
    if isinstance(ids := fields.get("hash_ids"), str):
        fields["hash_ids"] = ids.strip("[] ").replace(",", " ").split()
    time = fields.get("timestamp")
    is_date = isinstance(time, str) and not re.fullmatch(r"\s*\d+(\.\d+)?\s*", time)
    if isinstance(time, str):
        fields["timestamp"] = _seconds(time.strip()) if is_date else float(time)
    entry = msgspec.convert(fields, TraceEntry, strict=False)
    dated.add(is_date)
    if len(dated) > 1:
        raise ValueError("some timestamps are dates, and some are numbers")
    return entry


def _seconds(date: str) -> float:
    standard = date.replace(" ", "T", 1).replace(",", ".").replace("/", "-")
    try:
        moment = msgspec.convert(standard, datetime)
    except msgspec.ValidationError:
        raise ValueError(
            f"the timestamp {date[:40]!r} is neither a plain number nor a time such as "
            "2024-05-10 18:15:46.68. A spreadsheet rounds and rewrites times; use the original file"
        ) from None
    return (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()


def _table_records(path: Path, lines: list[Line]) -> Iterator[tuple[int, dict[str, str]]]:
    start, delimiter, header = _find_header(path, lines)
    texts = (text for _, text in lines[start:])
    reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            line = lines[start + reader.line_num - 1][0]
            if any(row[len(header) :]):
                raise InputError(path, "has more cells than the header has names", line)
            # Files that were joined repeat their header.
            if "".join(row).strip() and row != header:
                yield line, dict(zip(header, row, strict=False))
    except csv.Error as error:
        line = lines[start + reader.line_num - 1][0]
        raise InputError(path, f"not valid CSV: {error}", line) from None


def _find_header(path: Path, lines: list[Line]) -> tuple[int, str, list[str]]:
    """The index of the header among the lines, its delimiter, and its names."""
    for index, (line, text) in enumerate(lines[:_LINES_BEFORE_HEADER]):
        for delimiter in ",;\t|":
            header = next(csv.reader([text[:4096]], delimiter=delimiter, skipinitialspace=True))
            names = [_field(name) for name in header]
            if _NEEDED.issubset(names):
                if repeated := sorted(name for name in _NEEDED if names.count(name) > 1):
                    raise InputError(path, f"has two columns for {repeated[0]}", line)
                return index, delimiter, header
    raise InputError(
        path,
        "not a trace: neither JSON, nor CSV with the columns TIMESTAMP, ContextTokens and "
        "GeneratedTokens"
        if lines
        else "holds no requests",
    )
