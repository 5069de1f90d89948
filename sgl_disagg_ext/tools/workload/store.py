"""Versioned JSONL files that are written a line at a time and survive being cut off."""

from pathlib import Path
from typing import IO, Any, TypeVar

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.textfile import InputError, read_text

MAX_STORED_BYTES = 2**30

Header = TypeVar("Header")


class Format(msgspec.Struct, frozen=True):
    format: str
    version: int


def check_writable(path: Path, overwrite: bool) -> None:
    """Refuses now what would otherwise be refused at the end of a long run."""
    try:
        if path.is_dir():
            raise DisaggError(f"{path} is a folder; name a file")
        if path.exists() and not overwrite:
            raise DisaggError(f"{path} exists; choose another name, or pass --overwrite")
        if not path.parent.is_dir():
            raise DisaggError(f"cannot write {path}: the folder {path.parent} does not exist")
    except OSError as error:
        raise _write_error(path, error) from None


def check_distinct(outputs: list[Path], inputs: list[Path]) -> None:
    """--overwrite is never a licence to destroy a file that the same command needs."""
    seen = {path.resolve() for path in inputs}
    for path in outputs:
        if path.resolve() in seen:
            raise DisaggError(f"{path} is named twice; each output needs a file of its own")
        seen.add(path.resolve())


def write_text(path: Path, text: str, overwrite: bool) -> None:
    check_writable(path, overwrite)
    try:
        with path.open("w" if overwrite else "x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise _write_error(path, error) from None


def _write_error(path: Path, error: OSError) -> DisaggError:
    return DisaggError(f"cannot write {path}: {error.strerror}")


class RecordWriter:
    """Each record is with the operating system by the time `write` returns."""

    def __init__(self, path: Path, kind: Format, header: object, overwrite: bool) -> None:
        check_writable(path, overwrite)
        self._path = path
        try:
            self._file: IO[bytes] = path.open("wb" if overwrite else "xb", buffering=0)
        except OSError as error:
            raise _write_error(path, error) from None
        self.write(msgspec.to_builtins(kind) | msgspec.to_builtins(header))

    def write(self, record: object) -> None:
        line = msgspec.json.encode(record) + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise _write_error(self._path, error) from None

    def close(self) -> None:
        self._file.close()


def read_records(
    path: Path, kind: Format, header_type: type[Header], record_type: Any
) -> tuple[Header, list[Any]]:
    """The header and the records. A last line that a crash cut short is left out."""
    text = read_text(path, MAX_STORED_BYTES, may_be_cut=True)
    lines = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    _check_format(path, kind, lines[0][1] if lines else "")
    decoded = []
    for position, (number, line) in enumerate(lines):
        try:
            decoded.append(msgspec.json.decode(line, type=record_type if position else header_type))
        except msgspec.DecodeError as error:
            cut_short = not isinstance(error, msgspec.ValidationError) and not text.endswith("\n")
            if not (cut_short and position == len(lines) - 1):
                raise InputError(path, f"damaged record: {error}", number) from None
    return decoded[0], decoded[1:]


def _check_format(path: Path, kind: Format, first_line: str) -> None:
    try:
        found = msgspec.json.decode(first_line, type=Format)
    except (msgspec.DecodeError, RecursionError):
        raise InputError(path, f"not a {kind.format} file: line 1 is not its header") from None
    if found.format != kind.format:
        raise InputError(path, f"is a {found.format} file, not a {kind.format} file")
    if found.version > kind.version:
        raise InputError(
            path,
            f"has format version {found.version}, and this release reads up to {kind.version}; "
            "upgrade sgl-disagg-ext",
        )
