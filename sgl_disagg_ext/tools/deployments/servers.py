"""Finds SGLang's servers in a command, behind `srun`, `env`, `docker run`, `sh -c` and the like."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import takewhile

from sgl_disagg_ext.tools.deployments.command import (
    PLACEHOLDER,
    Allowance,
    Command,
    unreadable,
    untyped_character,
)

_MODULE = r"sglang[./]launch_server(?:\.py)?|dynamo\.sglang(?:\.\w+)?"
_PROGRAM = re.compile(rf"{_MODULE}|sglang\s+serve\b")
_MODE = re.compile(r"disaggregation[-_]mode", re.IGNORECASE)
_ASSIGNMENT = re.compile(r"(?:-e=?|--env=)?([A-Za-z_]\w*)=(.*)", re.DOTALL)
_RUNS_A_SCRIPT = re.compile(r"-[a-z]*c")
# These name a server without starting it.
_MENTIONERS = ("echo", "printf", "pkill", "pgrep", "grep", "killall")
# These start a command without the caller's variables.
_ISOLATORS = ("docker", "podman", "nerdctl", "kubectl", "ssh")


def mentions_server(words: Sequence[str]) -> bool:
    text = " ".join(words)
    return bool(_PROGRAM.search(text) or _MODE.search(text))


def servers_in_script(
    script: str, caller: Command, allowance: Allowance, is_file: bool = False
) -> Iterator[Command]:
    from sgl_disagg_ext.tools.deployments.shell import commands_in

    for command in commands_in(script, caller, allowance, is_file):
        _refuse_untyped(command.words[:1], command.origin)
        is_flags = any(word.startswith("--") for word in command.words[:1])
        is_prose = command.words[:1] == ["<<"] and not _PROGRAM.search(command.words[-1])
        starts_one = mentions_server(command.words) and command.words[0] not in _MENTIONERS
        if is_flags or (starts_one and not is_prose):
            yield from servers_in(command, allowance)


def servers_in(command: Command, allowance: Allowance) -> Iterator[Command]:
    """Each has only the words that SGLang gets, and all the variables that it gets."""
    words = command.words
    allowance.spend("characters once expanded", sum(map(len, words)) + len(words), command.origin)
    if all(re.search(r"\S[ \t\n]+\S", word) for word in words):
        for line in words:
            yield from servers_in_script(line, replace(command, words=()), allowance)
        return
    for at, word in enumerate(words):
        previous = words[at - 1] if at else ""
        is_serve = word == "serve" and os.path.basename(previous) == "sglang"
        if is_serve or re.fullmatch(rf"(?:\S*/|-m)?(?:{_MODULE})", word):
            flags = words[at + 1 :]
            if is_serve and flags and not flags[0].startswith("-"):
                flags = ["--model-path", *flags]
            _refuse_untyped(flags, command.origin)
            is_dynamo = command.is_dynamo or "dynamo.sglang" in word
            yield replace(_behind(words[:at], command), words=flags, is_dynamo=is_dynamo)
            return
        is_script = _RUNS_A_SCRIPT.fullmatch(previous) and mentions_server([word])
        if is_script or (re.search(r"[ \t\n]", word) and _PROGRAM.search(word)):
            yield from _servers_in_word(command, at, bool(is_script), allowance)
            return
    yield _of_unknown_program(command)


def _servers_in_word(
    command: Command, at: int, takes_arguments: bool, allowance: Allowance
) -> Iterator[Command]:
    script, rest = command.words[at], command.words[at + 1 :]
    if not takes_arguments:
        script, rest = " ".join([script.removeprefix("--wrap="), *rest]), ()
    elif (rest[1:] and not re.search(r"\$\{?[1-9@*]", script)) or any(map(_is_flag, rest[:1])):
        raise unreadable(
            command.origin,
            "the shell drops the words that follow its -c script",
            "Put them inside the script's quotes.",
        )
    caller = replace(_behind(command.words[:at], command), words=rest[1:])
    return servers_in_script(script, caller, allowance)


def _is_flag(word: str) -> bool:
    return word.startswith("--") and word != "--"


def _of_unknown_program(command: Command) -> Command:
    """Nothing shows where the launcher's words end, so every word may be a flag or a variable."""
    text = "\0".join(command.words)
    # Docker has a --device too, which names a path.
    flags = re.sub(r"(^|\0)--device[=\0][^\0]*/[^\0]*", "", text).split("\0")
    flags = [word for word in flags if word and not re.match(r"[A-Z][A-Z\d_]*=", word)]
    launcher = takewhile(lambda word: not word.startswith("--"), flags)
    scripts = [f"inside {word}" for word in launcher if word.endswith((".sh", ".yaml", ".yml"))]
    found = _behind(command.words, command)
    return replace(found, words=flags, unread=(*found.unread, *scripts))


def _behind(launcher: Sequence[str], command: Command) -> Command:
    """The command with the variables that the launcher's words give it."""
    _refuse_untyped(launcher, command.origin)
    variables, unread = dict(command.variables), list(command.unread)
    outside: Mapping[str, str] = {}
    for previous, word in zip(["", *launcher], launcher, strict=False):
        option, value = word.split("=", 1) if re.match(r"--[\w-]+=", word) else (previous, word)
        if os.path.basename(word) in _ISOLATORS or (previous, word) == ("env", "-i"):
            outside, variables = variables, {}
        elif option == "--env-file":
            unread.append(f"the variables in {value}")
        elif option in ("-u", "--unset"):
            variables.pop(value, None)
        elif option == "--export":
            variables |= dict(re.findall(r"(?:^|,)(\w+)=(.*?)(?=,\w+=|$)", value))
        elif assigned := _ASSIGNMENT.fullmatch(word):
            variables[assigned[1]] = assigned[2]
        elif option in ("-e", "--env") and value in outside:
            variables[value] = outside[value]
        elif PLACEHOLDER.match(word) and (previous == "env" or re.search("ENV|VARS|ARGS", word)):
            unread.append(f"what {word} stands for")
    return replace(command, variables=variables, unread=tuple(unread))


def _refuse_untyped(words: Sequence[str], origin: str) -> None:
    for word in words:
        shown = word.partition("=")[0]
        if word.isspace() and "\r" not in word:
            raise unreadable(
                origin,
                f"the line has a blank word, {word!r:.20}, as when a space follows a backslash",
                "Put nothing after a backslash that continues a line.",
            )
        name = untyped_character(word)
        if name and not os.path.exists(word.partition("=")[2] or word):
            raise unreadable(
                origin,
                f"{shown!r:.60} holds a {name}, which a shell keeps as part of the word",
                "Type it again in plain characters.",
            )
