"""A command as it was found, and the limits on all that one run reads."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sgl_disagg_ext.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
LIMITS = {
    "files": 256,
    "YAML values": 100_000,
    "characters of shell": 128 << 10,
    # The shell parser's time grows with the square of their number.
    "pipes and opening brackets": 4000,
    "steps of shell": 200_000,
    "characters once expanded": 8 << 20,
    "characters of SGL_DISAGG_ settings": 128 << 10,
    "servers": 512,
    "flags": 25_000,
    "different flags": 1000,
}

# A shell's or a pod's variable, or a template's field, that nothing given has filled in.
PLACEHOLDER = re.compile(r"\$[\w({@*]|`|\{\{|\{\w+\}")
# What word processors, web pages and Windows put into a pasted line.
_UNTYPED = re.compile(
    "[\r\xa0\xad\u2000-\u200f\u2018\u2019\u201c\u201d\u2028-\u202f\u205f\u2060\u3000\ufeff]"
)


@dataclass(frozen=True)
class Command:
    # A file and a line in it. It is empty for a line on our own command line.
    origin: str
    words: Sequence[str]
    variables: Mapping[str, str]
    # Sources of more flags or variables, which could not be read.
    unread: tuple[str, ...] = ()
    is_dynamo: bool = False
    gpus_per_node: int | None = None


def unreadable(origin: str, problem: str, fix: str = "") -> ConfigError:
    return ConfigError(f"{origin}: {problem}" if origin else problem, fix=fix)


def untyped_character(text: str) -> str | None:
    """The name of a character that looks like a space, a quote or nothing, and is not one."""
    found = _UNTYPED.search(text)
    return found and unicodedata.name(found[0], "carriage return").lower()


class Allowance:
    """Aliases, variants and variables multiply an input, so the limits count what comes of it."""

    def __init__(self) -> None:
        self._spent: Counter[str] = Counter()
        self._flags: set[str] = set()

    def spend(self, what: str, count: int, origin: str) -> None:
        self._spent[what] += count
        if self._spent[what] > LIMITS[what]:
            raise unreadable(origin, f"more than the limit of {LIMITS[what]:,} {what}")

    def spend_flags(self, names: Sequence[str], origin: str) -> None:
        self.spend("flags", len(names), origin)
        self.spend("different flags", len({*names} - self._flags), origin)
        self._flags.update(names)
