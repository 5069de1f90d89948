"""Reads text files within limits, a block or a line at a time."""

import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import webencodings

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.file_kinds import foreign_kind

MAX_INPUT_BYTES = 256 * 2**20
MAX_RECORD_SIZE = 32 * 2**20
MAX_RECORDS = 1_000_000
MAX_LINES = 5_000_000

_BLOCK_BYTES = 2**20
# Joined files have a byte order mark in the middle, and DOS tools end a file with Ctrl-Z.
_STRAY_MARKS = "\ufeff\x1a"

Line = tuple[int, str]


class InputError(DisaggError):
    """A file that cannot be used. The message names the file and, if known, the line."""

    def __init__(self, path: Path, problem: str, line: int | None = None) -> None:
        super().__init__(f"{path}: {problem}" if line is None else f"{path}:{line}: {problem}")


class TooLong(InputError):
    """The file goes on past a limit. What came before the limit is sound."""


def read_text(path: Path, limit: int = MAX_INPUT_BYTES) -> str:
    """The text of a UTF-8 file, or of a UTF-16 one with a byte order mark. Lines end in \\n."""
    return "".join(read_blocks(path, limit))


def read_blocks(
    path: Path, limit: int = MAX_INPUT_BYTES, *, may_be_cut: bool = False, in_part: bool = False
) -> Iterator[str]:
    """The text of `read_text`, in pieces.

    A file that `may_be_cut` can end in the middle of a character. One that is of use `in_part`
    is refused only when the reader reaches the limit.
    """
    decoder = webencodings.IncrementalDecoder("utf-8", errors="strict")
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    for data in itertools.chain(_read_bytes(path, limit, in_part), [b""]):
        try:
            text = newlines.decode(decoder.decode(data, not data and not may_be_cut), not data)
        except UnicodeDecodeError as error:
            line += error.object.count(b"\n", 0, error.start)
            raise InputError(path, "not valid UTF-8; save it as UTF-8", line) from None
        if "\0" in text:
            raise InputError(path, "holds a NUL character; if it is text, save it as UTF-8")
        line += text.count("\n")
        yield text


def _read_bytes(path: Path, limit: int, in_part: bool) -> Iterator[bytes]:
    size = f"{limit >> 20} MiB" if limit >> 20 else f"{limit >> 10} KiB"
    too_long = TooLong(path, f"larger than the limit of {size}")
    try:
        if not in_part and path.stat().st_size > limit:
            raise too_long
        with path.open("rb") as file:
            if kind := foreign_kind(file.peek()):
                raise InputError(path, f"is {kind}")
            while data := file.read(_BLOCK_BYTES):
                limit -= len(data)  # A pipe has no size to check beforehand.
                if limit < 0:
                    raise too_long
                yield data
    except OSError as error:
        raise InputError(path, f"cannot be read: {error.strerror}") from None


def peek(blocks: Iterator[str]) -> tuple[str, Iterator[str]]:
    """The start of the text, by which to tell its format, and then all the blocks again."""
    first = next(blocks)
    return first.lstrip(_STRAY_MARKS).lstrip()[: 2**16], itertools.chain([first], blocks)


def line_batches(path: Path, blocks: Iterable[str], longest: int) -> Iterator[list[str]]:
    """The lines that end in each block, and lastly what follows the last newline."""
    unended: list[str] = []
    count = 0
    for block in blocks:
        # Not splitlines(): a form feed or U+2028 inside a prompt does not end its line.
        lines = block.split("\n")
        unended.append(lines[0])
        if sum(map(len, unended)) > longest:
            raise record_too_large(path, count + 1, longest)
        if len(lines) > 1:
            lines[0], unended = "".join(unended), [lines.pop()]
            count += len(lines)
            if count > MAX_LINES:
                raise TooLong(path, f"more than the limit of {MAX_LINES:,} lines")
            yield lines
    yield ["".join(unended)]


def filled_lines(
    path: Path, blocks: Iterable[str], most: int = MAX_RECORDS, longest: int = MAX_RECORD_SIZE
) -> Iterator[Line]:
    """Each line that is not blank, with its number."""
    lines = itertools.chain.from_iterable(line_batches(path, blocks, longest))
    for number, line in enumerate(lines, 1):
        if line and (line := line.strip(_STRAY_MARKS)) and not line.isspace():
            most -= 1
            if most < 0:
                raise too_many_records(path)
            yield number, line


def record_too_large(path: Path, line: int, limit: int = MAX_RECORD_SIZE) -> InputError:
    return InputError(path, f"this record is larger than the limit of {limit >> 20} MiB", line)


def too_many_records(path: Path) -> TooLong:
    return TooLong(path, f"more than the limit of {MAX_RECORDS:,} records")
