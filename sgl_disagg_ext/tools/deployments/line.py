"""Reads the flags that concern us from one server's command. The others pass, unless misspelled."""

import argparse
import difflib
import functools
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.settings import NIXL_NAMES, PREFIX, stand_in_for
from sgl_disagg_ext.tools.deployments.command import (
    MAX_FILE_BYTES,
    PLACEHOLDER,
    Allowance,
    Command,
    unreadable,
    untyped_character,
)
from sgl_disagg_ext.tools.deployments.flags import FLAGS, NEIGHBOURS, flag_of
from sgl_disagg_ext.tools.deployments.recipes import ROLES, flag_words
from sgl_disagg_ext.tools.deployments.yaml_file import load_documents, mapping_at
from sgl_disagg_ext.tools.workload.textfile import read_text
from sgl_disagg_ext.wire.mooncake.library import force_tcp

MAX_FLAGS, MAX_WORDS = 500, 5000

# A cluster fills in these secrets and addresses, and no verdict waits for them.
_OF_THE_SITE = re.compile(r"SGL_DISAGG_(TOKEN|API_KEY|BOOTSTRAP_URL|\w+_HOSTS)")
_SPELLINGS = {
    spelling[2:]
    for name, flag in FLAGS.items()
    for spelling in (flag_of(name), *flag.other_spellings)
}
_DASH = "[-\u2010-\u2015\u2212]"
# Anything that may have been meant as a flag, also inside a word.
_LIKE_A_FLAG = re.compile(
    rf"(?:(?<![\w-]){_DASH}{{1,4}}|--(?=[a-z]+-[a-z]))([A-Za-z](?:\w|{_DASH}(?=\w)){{0,80}})"
)
# A placeholder that follows such a flag, or has such a name, may hold flags rather than a value.
_SWITCH = re.compile(r"--(enable|disable|trust|skip|use|no|allow)-.*")
_MANY = re.compile(r"ARGS|FLAGS|OPTS|OPTIONS|EXTRA|PARAMS|[@*]", re.IGNORECASE)


class Untold(DisaggError):
    """Something that an answer depends on is not known from what was given."""


class Variables(Mapping[str, str]):
    """A server's variables. Reading one whose value is not known raises `Untold`."""

    def __init__(self, values: Mapping[str, str]) -> None:
        self._values = values

    def __getitem__(self, name: str) -> str:
        value = self._values[name]
        if character := untyped_character(value):
            raise Untold(f"The value of {name} holds a {character}", fix="Type it again.")
        if PLACEHOLDER.search(value):
            raise Untold(f"The value of {name} is not known", fix="Fill it in.")
        return value

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class Line:
    command: Command
    flags: argparse.Namespace
    # Why the value of a flag is not known, by its name. In `flags`, it is None.
    untold: dict[str, str]

    @functools.cached_property
    def environ(self) -> Variables:
        values = {
            name: value
            for name, value in self.command.variables.items()
            if not (_OF_THE_SITE.fullmatch(name) and PLACEHOLDER.search(value))
        }
        if "SGL_DISAGG_TOKEN" in self.command.variables:
            values.setdefault("SGL_DISAGG_TOKEN", "filled-in-later")
        if self.flags.disaggregation_transfer_backend == "mooncake_tcp":
            force_tcp(values)
        elif self.flags.disaggregation_transfer_backend in NIXL_NAMES:
            stand_in_for(self.flags.disaggregation_transfer_backend, values)
        return Variables(values)

    @property
    def role(self) -> str | None:
        mode = self.flags.disaggregation_mode
        return mode if mode in ROLES else None


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise argparse.ArgumentError(None, message)


@functools.cache
def parser() -> argparse.ArgumentParser:
    """Like SGLang's own, it takes the beginning of a flag for the flag. Values stay text."""
    built = _Parser(add_help=False)
    for name, flag in FLAGS.items():
        action = "store" if flag.type else "store_true"
        built.add_argument(flag_of(name), *flag.other_spellings, action=action)
    return built


def read_line(command: Command, allowance: Allowance) -> Line:
    allowance.spend("servers", 1, command.origin)
    for name, value in command.variables.items():
        what = f"of {PREFIX} settings" if name.startswith(PREFIX) else "once expanded"
        allowance.spend(f"characters {what}", len(name) + len(value), command.origin)
    flags = _parse(command.words, command.origin, allowance)
    for file, key in ((flags.config, None), (flags.disagg_config, flags.disagg_config_key)):
        if file and not os.path.exists(file):
            unread = (*command.unread, f"the flags in {file}, which is not on this machine")
            command = replace(command, unread=unread)
        elif file:
            words = [*_words_in(Path(file), key, allowance), *command.words]
            command = replace(command, words=words)
            flags = _parse(words, file, allowance)
    untold = {}
    for name, flag in FLAGS.items():
        if flag.type and (text := getattr(flags, name)) is not None:
            try:
                setattr(flags, name, flag.type(_filled_in(text)))
            except ValueError as error:
                setattr(flags, name, None)
                untold[name] = f"{flag_of(name)}: {error!s:.200}"
    unread = (*command.unread, *_hidden_flags(command.words))
    return Line(replace(command, unread=unread), flags, untold)


def _filled_in(text: str) -> str:
    if PLACEHOLDER.search(text) and not os.path.exists(text):
        raise ValueError(f"{text!r:.60} is not filled in")
    return text


def _words_in(path: Path, key: str | None, allowance: Allowance) -> list[str]:
    allowance.spend("files", 1, str(path))
    text = read_text(path, MAX_FILE_BYTES)
    allowance.spend("characters once expanded", len(text), str(path))
    documents: list[Any] = load_documents(text, path, allowance) or [{}]
    flags = mapping_at(documents[0]).get(key) if key else documents[0]
    if len(documents) > 1 or not isinstance(flags, dict):
        raise unreadable(str(path), f"{key or 'it'} does not map flags to values")
    return flag_words(flags, str(path))


def _parse(words: Sequence[str], origin: str, allowance: Allowance) -> argparse.Namespace:
    names = [name for word in words for name in _LIKE_A_FLAG.findall(word)]
    dashed = sum(word.startswith("-") for word in words)
    if max(len(names), dashed) > MAX_FLAGS or len(words) > MAX_WORDS:
        limits = f"{MAX_FLAGS} flags or {MAX_WORDS:,} words"
        raise unreadable(origin, f"a server has more than the limit of {limits}")
    allowance.spend("flags", max(dashed - len(names), 0), origin)
    allowance.spend_flags(names, origin)
    try:
        flags, others = parser().parse_known_args([word for word in words if word != "--"])
    except argparse.ArgumentError as error:
        raise unreadable(origin, f"the launch line cannot be read: {error!s:.300}") from None
    values = [value for value in vars(flags).values() if isinstance(value, str)]
    for word in (*others, *(value for value in values if not os.path.exists(value))):
        _refuse_near_miss(word, origin)
    return flags


def _refuse_near_miss(word: str, origin: str) -> None:
    """`word` was not read as a flag of ours."""
    if re.match(r"(SGL|SGLANG|MC)_\w+=", word):
        problem = f"{word.partition('=')[0]} stands among the flags, where it sets nothing"
        raise unreadable(origin, problem, "Put it before the program.")
    meant_as_flag = f"--{word}" if "-" in word and word in _SPELLINGS else word
    for found in _LIKE_A_FLAG.finditer(meant_as_flag):
        if (meant := _nearest(found[1])) is None:
            continue
        if found[0] == f"--{meant}" and meant_as_flag == word:
            raise unreadable(
                origin,
                f"--{meant} is inside a longer word, where SGLang would not see it",
                "Look for quotes around it, a backslash before its space, or a missing space.",
            )
        written = found[0] if meant_as_flag == word else word
        cause = "" if written.isascii() else ", but has a typographic dash"
        raise unreadable(origin, f"{written} is nearly --{meant}{cause}", f"Write --{meant}.")


@functools.lru_cache(maxsize=4096)
def _nearest(written: str) -> str | None:
    if written in NEIGHBOURS:
        return None
    name = re.sub(f"_|{_DASH}", "-", written.lower())
    if f"enable-{name}" in _SPELLINGS:
        return f"enable-{name}"
    close = difflib.get_close_matches(name, _SPELLINGS, n=1, cutoff=0.85)
    begun = sorted(each for each in _SPELLINGS if "-" in name and each.startswith(name))
    return next(iter(close + begun), None)


def _hidden_flags(words: Sequence[str]) -> Iterator[str]:
    for previous, word in zip(["", *words], words, strict=False):
        name = word.partition("=")[0] if word.startswith("--") else word
        is_value = previous.startswith("-") and "=" not in previous and not word.startswith("--")
        may_be_flags = not is_value or _SWITCH.fullmatch(previous) or _MANY.search(word)
        is_open = PLACEHOLDER.search(name) if word.startswith("--") else PLACEHOLDER.match(word)
        if is_open and may_be_flags and not os.path.exists(word):
            yield f"what {name:.60} stands for"
