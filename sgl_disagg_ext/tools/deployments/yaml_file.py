"""Loads YAML within limits. Numbers and dates stay the text that a command line would get."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from sgl_disagg_ext.tools.deployments.command import Allowance, unreadable

MAX_DEPTH = 64


class Located(dict[Any, Any]):
    """A mapping, with the line on which it begins."""

    line = 0


class _Loader(yaml.CSafeLoader):
    def construct_located(self, node: yaml.MappingNode) -> Iterator[Located]:
        yield (mapping := Located())
        mapping.line = node.start_mark.line + 1
        mapping.update(self.construct_mapping(node))


_Loader.add_constructor("tag:yaml.org,2002:map", _Loader.construct_located)
for _tag in ("int", "float", "timestamp", "value"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", _Loader.construct_yaml_str)


def load_documents(text: str, path: Path, allowance: Allowance) -> list[Any]:
    try:
        _measure(text, str(path), allowance)
        return list(yaml.load_all(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        fix = "If it is a template, render it first." if "{{" in text else ""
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
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in sizes:
                raise unreadable(origin, f"the alias *{event.anchor:.60} has no finished anchor")
            size = sizes[event.anchor]
        values, characters = values + size[0], characters + size[1]
        allowance.spend("YAML values", size[0], origin)
        allowance.spend("characters once expanded", size[1], origin)


def mapping_at(value: Any, *keys: str) -> dict[Any, Any]:
    """An empty mapping if there is none under those keys."""
    for key in keys:
        value = value.get(key) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
