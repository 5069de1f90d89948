"""Finds the commands of a shell script, with their variables. It runs none of them.

What only running the script could tell, such as `$(hostname)` or a variable that one branch of an
`if` sets, stays in the word as a placeholder.
"""

import re
import time
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from sgl_disagg_ext.tools.deployments.command import Allowance, Command, unreadable

# This stands between the words that one piece of a script expands to.
_BREAK = "\0"
_PARSE_SECONDS, _READ_BYTES = 1, 64
_ELSE = ("elif_clause", "else_clause")
_BRANCHES = (*_ELSE, "case_item", "do_group")
_SUBSHELLS = ("subshell", "command_substitution")
_EXPANSION = re.compile(r"\$\{?(\w+|[@*])(?:\[[@*]\])?(?:(:?)([-=?+]).*)?\}?", re.DOTALL)
_SPACE_AFTER_BACKSLASH = re.compile(r"^(?![ \t]*#).*\\[^\S\n]+$", re.MULTILINE)
# People comment a continued line this way, which the grammar does not know.
_BACKQUOTED_COMMENT = re.compile(r"`#[^`\n]*`")
_CONTINUE = "End each line of a command but the last with a backslash, with nothing after it."


def commands_in(
    script: str, caller: Command, allowance: Allowance, is_file: bool = False
) -> list[Command]:
    """`caller` gives the script its variables and, as `words`, its arguments."""
    allowance.spend("characters of shell", len(script), caller.origin)
    allowance.spend("pipes and opening brackets", sum(map(script.count, "|({[")), caller.origin)
    script = _BACKQUOTED_COMMENT.sub("", script.replace("\r\n", "\n"))
    shell = _Shell(script.encode(errors="surrogatepass"), caller, allowance, is_file)
    if found := _SPACE_AFTER_BACKSLASH.search(script):
        origin = shell.origin(script.count("\n", 0, found.start()))
        raise unreadable(origin, "a space after a backslash ends the command there", _CONTINUE)
    node = root = _parsed(shell.source, caller.origin)
    if root.has_error:
        while broken := [child for child in node.children if child.has_error]:
            node = broken[0]
        problem = "this is not valid shell; look for a quote or a bracket that is left open"
        raise unreadable(shell.origin(node.start_point[0]), problem)
    shell.run(root)
    return shell.commands


def _parsed(source: bytes, origin: str) -> Node:
    """The parser can take minutes to recover from errors, so its input ends at a deadline."""
    deadline = time.thread_time() + _PARSE_SECONDS

    def read(offset: int, _point: object) -> bytes:
        return source[offset : offset + _READ_BYTES] if time.thread_time() < deadline else b""

    tree = Parser(Language(tree_sitter_bash.language())).parse(read)
    if time.thread_time() >= deadline:
        problem = f"this is not valid shell, or takes over the limit of {_PARSE_SECONDS} s to parse"
        raise unreadable(origin, problem)
    return tree.root_node


class _Shell:
    def __init__(self, source: bytes, caller: Command, allowance: Allowance, is_file: bool) -> None:
        self.source, self._allowance, self._is_file = source, allowance, is_file
        self.commands: list[Command] = []
        self._caller = caller
        self._values = dict(caller.variables)
        # A script that is given no arguments here may be given some when it runs.
        self._arguments = _numbered(caller.words) if caller.words else {}
        # The variables that are assigned before the call of a function, for that call alone.
        self._lent: dict[str, str] = {}
        self._exported = set(caller.variables)
        self._exports_all = False
        self._functions: dict[str, Node] = {}

    def origin(self, row: int) -> str:
        return f"{self._caller.origin}:{row + 1}" if self._is_file else self._caller.origin

    def run(self, node: Node) -> None:
        self._spend("steps of shell", 1)
        if node.type == "command":
            self._command(node)
        elif node.type == "variable_assignment":
            self._assign(node)
        elif node.type in ("declaration_command", "unset_command"):
            self._declare(node)
        elif node.type == "function_definition":
            self._functions[self._text(node.named_children[0])] = node.named_children[-1]
        elif node.type == "heredoc_body":
            self._add(node, ["<<", self._text(node)], {})
        elif node.type == "file_redirect" and re.search(r"\s--\w", self._text(node)):
            problem = "flags follow a < or a >. Fill in any <placeholder>, and redirect last."
            raise unreadable(self.origin(node.start_point[0]), problem)
        elif node.type == "list" and (
            node.children[1].type == "||" or node.children[0].type == "test_command"
        ):
            self.run(node.children[0])
            with self._scope(may_be_skipped=True):
                self.run(node.children[-1])
        elif node.type == "if_statement":
            with self._scope(may_be_skipped=True):
                self._run_all(each for each in node.named_children if each.type not in _ELSE)
            self._run_all(each for each in node.named_children if each.type in _ELSE)
        elif node.type == "for_statement":
            self._values.pop(self._text(node.named_children[0]), None)
            self.run(node.named_children[-1])
        elif node.type in _BRANCHES + _SUBSHELLS:
            with self._scope(may_be_skipped=node.type in _BRANCHES):
                self._run_all(node.named_children)
        else:
            self._run_all(node.named_children)

    def _run_all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.run(node)

    @contextmanager
    def _scope(self, may_be_skipped: bool) -> Iterator[None]:
        """A subshell's changes are lost afterwards, and a branch's are not known."""
        self._spend("characters once expanded", len(self._values))
        values, exported, arguments = dict(self._values), set(self._exported), self._arguments
        yield
        if arguments is not self._arguments:
            self._arguments = {} if may_be_skipped else arguments
        if may_be_skipped:
            changed = {name for name, _ in values.items() ^ self._values.items()}
            values |= {name: f"${name}" for name in changed | (self._exported - exported)}
            exported |= self._exported
        self._values, self._exported = values, exported

    def _command(self, node: Node) -> None:
        assignments = [each for each in node.children if each.type == "variable_assignment"]
        own = dict(map(self._assignment, assignments))
        words = self._words(node.children[len(assignments) :])
        name, *arguments = words or [""]
        if name.startswith("--") and self.commands:
            problem = f"{name.partition('=')[0]!r:.60} begins a command of its own"
            raise unreadable(self.origin(node.start_point[0]), problem, _CONTINUE)
        if name == "-" and arguments:
            problem = "this is a YAML list inside a script"
            raise unreadable(self.origin(node.start_point[0]), problem, "Give the YAML by itself.")
        if name in self._functions:
            self._call(self._functions[name], arguments, own)
        elif name == "shift":
            words = self._arguments.get("@", "").split(_BREAK)
            is_known = self._arguments and re.fullmatch(r"\d{0,3}", "".join(arguments))
            self._arguments = _numbered(words[int("".join(arguments) or 1) :]) if is_known else {}
        elif name == "set" and arguments and re.fullmatch(r"[-+][a-z]*a[a-z]*", arguments[0]):
            self._exports_all = arguments[0][0] == "-"
        elif name in ("source", ".") and arguments and not arguments[0].endswith("/activate"):
            unread = (*self._caller.unread, f"the script {arguments[0]}")
            self._caller = replace(self._caller, unread=unread)
        else:
            self._add(node, words, own)

    def _call(self, body: Node, arguments: list[str], own: dict[str, str]) -> None:
        self._spend("characters once expanded", len(self._lent))
        outer = self._arguments, self._lent
        self._arguments, self._lent = _numbered(arguments), self._lent | own
        self.run(body)
        self._arguments, self._lent = outer

    def _add(self, node: Node, words: list[str], own: dict[str, str]) -> None:
        self._spend("characters once expanded", len(self._exported) + len(self._lent))
        variables = {name: self._values[name] for name in self._exported if name in self._values}
        origin = self.origin(node.start_point[0])
        self.commands.append(
            replace(
                self._caller, origin=origin, words=words, variables=variables | self._lent | own
            )
        )

    def _assignment(self, node: Node) -> tuple[str, str]:
        target, operator, *value = node.children
        name = self._text(target)
        before = self._values.get(name, "") if operator.type == "+=" else ""
        self._spend("characters once expanded", len(before))
        if value and value[0].type == "array":
            return name, _BREAK.join(filter(None, [before, *self._words(value[0].named_children)]))
        return name, before + "".join(self._expand(each, quoted=True) for each in value)

    def _assign(self, node: Node) -> str:
        name, self._values[name] = self._assignment(node)
        if self._exports_all:
            self._exported.add(name)
        return name

    def _declare(self, node: Node) -> None:
        keyword = node.children[0].type
        for child in node.named_children:
            if child.type == "variable_assignment":
                names = [self._assign(child)]
            else:
                parts = [word.partition("=") for word in self._words([child])]
                self._values |= {name: value for name, equals, value in parts if equals}
                names = [name for name, _, _ in parts]
            if keyword == "unset":
                for name in names:
                    self._values.pop(name, None)
            elif keyword == "export" or " -x " in self._text(node):
                self._exported.update(names)

    def _words(self, nodes: Sequence[Node]) -> list[str]:
        text, end = [], 0
        for node in nodes:
            if node.type == "comment" or node.type.endswith("_redirect"):
                continue
            # The grammar sometimes makes two nodes of one word.
            is_joined = self.source[end : node.start_byte] in (b"", b"\\\n")
            text.append(("" if is_joined else _BREAK) + self._expand(node, quoted=False))
            end = node.end_byte
        return [word for word in "".join(text).split(_BREAK) if word]

    def _expand(self, node: Node, quoted: bool) -> str:
        self._spend("steps of shell", 1)
        text = self._text(node)
        if node.type in ("simple_expansion", "expansion"):
            # The grammar may count the space before an expansion as part of it.
            space, value = text[: text.index("$")], self._variable(node, text[text.index("$") :])
            self._spend("characters once expanded", len(value))
            value = value.replace(_BREAK, " ") if "*" in text else value
            return space + (value if quoted else re.sub(r"[ \t\n]+", _BREAK, value))
        if node.type == "raw_string":
            return text[1:-1]
        if node.type == "string":
            return self._expand_between(node, node.start_byte + 1, node.end_byte - 1)
        if node.type in ("concatenation", "command_name"):
            return "".join(self._expand(child, quoted) for child in node.children)
        if node.type == "command_substitution":
            self.run(node)
            return "$(:)"
        return re.sub(r"\\(.)", r"\1", text) if node.type == "word" else text

    def _expand_between(self, node: Node, start: int, end: int) -> str:
        """The text of a string in double quotes."""
        pieces = []
        for child in [*(c for c in node.named_children if c.type != "string_content"), None]:
            plain = self.source[start : child.start_byte if child else end]
            pieces.append(re.sub(r'\\\n|\\([$`"\\])', r"\1", _decoded(plain)))
            if child:
                pieces.append(self._expand(child, quoted=True))
                start = child.end_byte
        return "".join(pieces)

    def _variable(self, node: Node, text: str) -> str:
        found = _EXPANSION.fullmatch(text)
        if not found:
            return re.sub(r"\s", "", text)
        name, colon, operator = found.groups()
        value = ChainMap(self._arguments, self._lent, self._values).get(name)
        if operator in ("-", "=", "+"):
            is_set = bool(value) if colon else value is not None
            if is_set == (operator == "+"):
                value = "".join(self._expand(c, quoted=True) for c in node.named_children[1:])
            if operator == "=":
                self._values[name] = value or ""
            return value or ""
        return f"${name}" if value is None else value

    def _text(self, node: Node) -> str:
        self._spend("characters once expanded", node.end_byte - node.start_byte)
        return _decoded(self.source[node.start_byte : node.end_byte])

    def _spend(self, what: str, count: int) -> None:
        self._allowance.spend(what, count, self._caller.origin)


def _decoded(source: bytes) -> str:
    return source.decode(errors="surrogatepass")


def _numbered(arguments: Sequence[str]) -> dict[str, str]:
    every = dict.fromkeys("@*", _BREAK.join(arguments))
    return every | {str(number): word for number, word in enumerate(arguments, 1)}
