"""Loads YAML within limits. Numbers and dates stay the text that a command line would get."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sgl_disagg_ext.tools.deployments.command import Allowance, unreadable

MAX_DEPTH = 64

_RETYPE = "Type that no-break space again as a plain one."
_LIKELY_CAUSES = {
    "{{": "If it is a template, render it first.",
    "```": "Take away the fence of backquotes.",
    "\t": "Indent with spaces, not tabs.",
    "\xa0": _RETYPE,
}


class Located(dict[Any, Any]):
    """A mapping, with the line on which it begins."""

    line = 0


class _Loader(yaml.CSafeLoader):
    def construct_located(self, node: yaml.MappingNode) -> Iterator[Located]:
        yield (mapping := Located())
        mapping.line = _line_of(node.start_mark)
        mapping.update(self.construct_mapping(node))

    def construct_text(self, node: yaml.ScalarNode) -> str:
        return str(self.construct_scalar(node))


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_located)
for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_text)


def load_documents(text: str, path: Path, allowance: Allowance) -> list[Any]:
    try:
        _measure(text, str(path), allowance)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = _line_of(error.problem_mark)
        shown = "".join(text.split("\n")[max(line - 2, 0) : line])
        fix = next((fix for mark, fix in _LIKELY_CAUSES.items() if mark in shown), "")
        raise unreadable(f"{path}:{line}", f"not valid YAML: {error.problem}", fix) from None
    except (yaml.YAMLError, KeyError) as error:
        raise unreadable(str(path), f"not valid YAML: {error!s:.200}") from None


def _measure(text: str, origin: str, allowance: Allowance) -> None:
    """Counts an alias as all that it stands for, before anything is built."""
    sizes: dict[str | None, tuple[int, int]] = {}
    opened: list[tuple[str | None, int, int]] = []
    values = characters = 0
    for event in yaml.parse(text, _Loader):
        size = 1, 0
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values, characters))
            sizes.pop(event.anchor, None)
            if len(opened) > MAX_DEPTH:
                raise unreadable(origin, f"nested deeper than the limit of {MAX_DEPTH}")
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = opened.pop()
            sizes[anchor] = values - values_before, characters - characters_before
            continue
        elif isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1, len(event.value)
            if not event.style and re.search("^\xa0|^-\xa0|:\xa0", event.value):
                where = f"{origin}:{_line_of(event.start_mark)}"
                raise unreadable(where, "YAML takes a no-break space for a letter", _RETYPE)
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise unreadable(origin, f"the alias *{event.anchor:.60} has no finished anchor")
            size = sizes[event.anchor]
        values, characters = values + size[0], characters + size[1]
        allowance.spend("YAML values", size[0], origin)
        allowance.spend("characters once expanded", size[1], origin)


def _line_of(mark: Any) -> int:
    return mark.line + 1 if mark else 1


def mapping_at(value: Any, *keys: str) -> dict[Any, Any]:
    """An empty mapping if there is none under those keys."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
