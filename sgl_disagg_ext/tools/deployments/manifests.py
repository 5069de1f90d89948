"""Finds the servers of Kubernetes, Dynamo and Compose files: any mapping that has a command."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from sgl_disagg_ext.tools.deployments.command import Allowance, Command, unreadable
from sgl_disagg_ext.tools.deployments.recipes import flag_words
from sgl_disagg_ext.tools.deployments.servers import mentions_server, servers_in
from sgl_disagg_ext.tools.deployments.yaml_file import as_text, mapping_at

_POD_REFERENCE = re.compile(r"\$\$|\$\(([\w.-]+)\)")
_COMPOSE_REFERENCE = re.compile(r"\$\$|\$\{(\w+)(?::?-([^${}]*)|:?\?[^${}]*)?\}|\$(\w+)")
# A secret that we cannot read is taken to hold this and no other setting of ours.
_SECRET = {"SGL_DISAGG_TOKEN": "$SGL_DISAGG_TOKEN"}


class Manifests:
    """The documents of all the files, since a pod's ConfigMap is often in another."""

    def __init__(
        self, documents: Sequence[tuple[Path, Any]], shell: Mapping[str, str], allowance: Allowance
    ) -> None:
        self._documents, self._shell, self._allowance = documents, shell, allowance
        self._config_maps = {
            str(mapping_at(each, "metadata").get("name")): _texts(mapping_at(each, "data"))
            for _, document in documents
            for each in (document, *_listed(mapping_at(document).get("items")))
            if mapping_at(each).get("kind") == "ConfigMap"
        }

    def servers(self) -> Iterator[Command]:
        for path, document in self._documents:
            top = mapping_at(document)
            if top.get("kind") == "Kustomization" and any("patch" in str(key) for key in top):
                fix = "Run: kubectl kustomize FOLDER | sgl-disagg check -"
                raise unreadable(str(path), "its patches change the other files", fix)
            is_compose = "services" in top and "kind" not in top
            start = Command(str(path), (), {}, is_dynamo=str(top.get("kind")).startswith("Dynamo"))
            yield from self._under(top["services"] if is_compose else document, start, is_compose)

    def _under(self, node: Any, outer: Command, is_compose: bool) -> Iterator[Command]:
        if not isinstance(node, dict):
            for item in node if isinstance(node, list) else ():
                yield from self._under(item, outer, is_compose)
            return
        own = (self._in_service if is_compose else self._in_pod)(node, outer)
        parts = [node.get(key) for key in ("entrypoint", "command", "args")]
        if is_compose and isinstance(parts[1], str) and parts[0]:
            parts = [" ".join(map(as_text, [*_listed(parts[0]), parts[1]]))]
        if isinstance(parts[-1], dict):
            parts[-1] = flag_words(parts[-1], outer.origin)
        words = [as_text(w) for part in parts if not isinstance(part, dict) for w in _listed(part)]
        if not mentions_server(words) or words[0] in ("pgrep", "pkill"):
            yield from self._under(list(node.values()), own, is_compose)
            return
        origin = f"{outer.origin}:{getattr(node, 'line', 1)}"
        words = [self._filled(word, own, is_compose) for word in words]
        yield from servers_in(replace(own, origin=origin, words=words), self._allowance)

    def _in_pod(self, node: dict[Any, Any], outer: Command) -> Command:
        """Dynamo also sets variables above a container: for its service, and for the graph."""
        entries = [*_entries(node.get("envs")), *_entries(node.get("env"))]
        sources = _listed(node.get("envFrom"))
        if not (entries or sources or "envFromSecret" in node):
            return outer
        variables, unread = dict(outer.variables), list(outer.unread)
        if "envFromSecret" in node or any(mapping_at(each, "secretRef") for each in sources):
            variables = _SECRET | variables
        for source in sources:
            name = mapping_at(source, "configMapRef").get("name")
            if (data := self._config_maps.get(str(name))) is not None:
                self._spend(len(data), outer)
                variables |= {f"{source.get('prefix', '')}{key}": data[key] for key in data}
            elif name is not None:
                unread.append(f"the ConfigMap {name}, whose file is not among those given")
        own = replace(outer, variables=variables, unread=tuple(unread))
        self._spend(len(variables), own)
        for entry in entries:
            name, held = str(entry.get("name")), mapping_at(entry, "valueFrom", "configMapKeyRef")
            data = self._config_maps.get(str(held.get("name")), {})
            if "valueFrom" in entry:
                variables[name] = data.get(str(held.get("key")), f"${name}")
            else:
                value = entry.get("value")
                variables[name] = self._filled("" if value is None else as_text(value), own, False)
        return own

    def _in_service(self, node: dict[Any, Any], outer: Command) -> Command:
        entries = _entries(node.get("environment"))
        given = {str(entry.get("name")): entry.get("value") for entry in entries}
        # A name without a value takes that of the shell.
        variables = {
            name: self._shell[name] if value is None else self._filled(value, outer, True)
            for name, value in given.items()
            if value is not None or name in self._shell
        }
        unread = tuple(f"the variables in {file}" for file in _listed(node.get("env_file")))
        return replace(outer, variables=variables, unread=unread)

    def _filled(self, value: Any, command: Command, is_compose: bool) -> str:
        """Kubernetes fills in a pod's own variables, and Compose those of the shell."""

        def fill(found: re.Match[str]) -> str:
            if found[0] == "$$":
                return "$"
            if is_compose:
                default = found[0] if found[2] is None else found[2]
                text = self._shell.get(found[1] or found[3]) or default
            else:
                text = command.variables.get(found[1], found[0])
            self._spend(len(text), command)
            return text

        return (_COMPOSE_REFERENCE if is_compose else _POD_REFERENCE).sub(fill, as_text(value))

    def _spend(self, characters: int, command: Command) -> None:
        self._allowance.spend("characters once expanded", characters, command.origin)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _entries(variables: Any) -> Iterator[dict[Any, Any]]:
    """Variables in Kubernetes' form, from that, from a mapping, or from a list of NAME=VALUE."""
    if isinstance(variables, dict):
        yield from ({"name": name, "value": value} for name, value in variables.items())
        return
    for entry in _listed(variables):
        name, equals, value = str(entry).partition("=")
        yield (
            entry if isinstance(entry, dict) else {"name": name, "value": value if equals else None}
        )


def _texts(values: dict[Any, Any]) -> dict[str, str]:
    return {str(name): as_text(value) for name, value in values.items()}
