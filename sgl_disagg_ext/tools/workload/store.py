"""Versioned JSONL files that are written a line at a time and survive being cut off."""

import contextlib
import itertools
import logging
import os
import secrets
import shutil
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.json_text import encode_json
from sgl_disagg_ext.tools.workload.textfile import (
    MAX_LINES,
    InputError,
    filled_lines,
    line_batches,
    read_blocks,
)

logger = logging.getLogger(__name__)

MAX_STORED_BYTES = 2**30
MAX_STORED_RECORD_SIZE = 64 * 2**20

# No text that is read holds this character.
_END = "\0"

Header = TypeVar("Header")
_Self = TypeVar("_Self", bound="_Draft")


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
        # A rename would replace even a file that is protected, and needs a writable folder.
        needed = [path] if path.exists() else []
        if path.is_file() or not path.exists():
            needed.append(path.resolve().parent)
        if denied := [place for place in needed if not os.access(place, os.W_OK)]:
            raise DisaggError(f"cannot write {path}: {denied[0]} is read-only")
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
    with _Draft(path, overwrite) as draft:
        try:
            draft.append(text.encode(errors="backslashreplace"))
            draft.finish()
        except BaseException:
            draft.discard()
            raise


def _write_error(path: Path, error: OSError) -> DisaggError:
    return DisaggError(f"cannot write {path}: {error.strerror}")


class _Draft:
    """A file that is being written. An older one of its name is untouched until `finish`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        check_writable(path, overwrite)
        self.path = path
        """Where the bytes are now."""
        self._destination = path
        try:
            if path.is_file():
                # Beside the file that a link points to, as a rename cannot cross file systems.
                old = path.resolve()
                name = f"{old.stem[:40]}.partial-{secrets.token_hex(4)}{old.suffix[:10]}"
                self.path = old.with_name(name)
            # A device or a pipe is written to, never replaced.
            self._file = self.path.open("wb" if overwrite else "xb", buffering=0)
            if self.path != path:
                with contextlib.suppress(OSError):  # Some file systems have no modes.
                    shutil.copymode(path, self.path)
        except OSError as error:
            raise _write_error(path, error) from None

    def append(self, data: bytes) -> None:
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise _write_error(self.path, error) from None

    def finish(self) -> None:
        """Declares the file whole, which puts it in the older one's place."""
        if self.path == self._destination:
            return
        try:
            os.fsync(self._file.fileno())
            self.path.replace(self._destination.resolve())
        except OSError as error:
            raise _write_error(self._destination, error) from None
        self.path = self._destination

    def discard(self) -> None:
        """Removes what was written, where part of a file is of no use."""
        if self.path.is_file():
            self.path.resolve().unlink()

    def close(self) -> None:
        self._file.close()
        if self.path != self._destination and self.path.exists():
            logger.warning(
                "%s is unchanged, because the new file is not whole. That one is %s.",
                self._destination,
                self.path,
            )

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class RecordWriter(_Draft):
    """Each record is with the operating system by the time `write` returns."""

    def __init__(self, path: Path, kind: Format, header: object, overwrite: bool) -> None:
        super().__init__(path, overwrite)
        self.write(msgspec.to_builtins(kind) | msgspec.to_builtins(header))

    def write(self, record: object) -> None:
        self.append(encode_json(record) + b"\n")


def read_records(
    path: Path,
    kind: Format,
    header_type: type[Header],
    record_type: Any,
    longest: int = MAX_STORED_RECORD_SIZE,
) -> tuple[Header, list[Any]]:
    """The header and the records. A last line that a crash cut short is left out."""
    blocks = partial(read_blocks, path, MAX_STORED_BYTES, may_be_cut=True)
    if os.path.isfile(path):
        # Meets any limit before time and memory go into records. A pipe can be read only once.
        for _ in line_batches(path, blocks(), longest):
            pass
    # The mark after the text shows whether the last line has its newline.
    marked = itertools.chain(blocks(), [_END])
    decoder = msgspec.json.Decoder(header_type)
    decoded: list[Any] = []
    for number, line in filled_lines(path, marked, MAX_LINES + 1, longest):
        text = line.removesuffix(_END).rstrip("\x1a")
        if not decoded:
            _check_format(path, kind, text)
        try:
            decoded.append(decoder.decode(text))
        except msgspec.DecodeError as error:
            is_cut = line.endswith(_END) and not isinstance(error, msgspec.ValidationError)
            if not (is_cut and decoded):
                raise InputError(path, f"damaged record: {error}", number) from None
        except RecursionError:
            raise InputError(path, "damaged record: nested too deeply", number) from None
        if len(decoded) == 1:
            decoder = msgspec.json.Decoder(record_type)
    return decoded[0], decoded[1:]


def _check_format(path: Path, kind: Format, first_line: str) -> None:
    try:
        found = msgspec.json.decode(first_line, type=Format)
    except (msgspec.DecodeError, RecursionError) as error:
        problem = f"not a {kind.format} file: line 1 is not its header ({error})"
        raise InputError(path, problem) from None
    if found.format != kind.format:
        raise InputError(path, f"is a {found.format} file, not a {kind.format} file")
    if found.version < 1:
        raise InputError(path, f"has format version {found.version}, which no release writes")
    if found.version > kind.version:
        raise InputError(
            path,
            f"has format version {found.version}, and this release reads up to {kind.version}; "
            "upgrade sgl-disagg-ext",
        )
