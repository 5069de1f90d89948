"""Reads flags that are kept as YAML mappings: srt-slurm's recipes and SGLang's --config files."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sgl_disagg_ext.tools.deployments.command import Allowance, Command, unreadable
from sgl_disagg_ext.tools.deployments.yaml_file import as_text, mapping_at

ROLES = ("prefill", "decode")


def flag_words(flags: dict[Any, Any], origin: str) -> list[str]:
    words = []
    for key, value in flags.items():
        flag = f"--{str(key).replace('_', '-').removeprefix('--')}"
        if key in (*ROLES, "backend", "base", "spec") and isinstance(value, dict):
            problem = f"{key} holds more settings, where one server's flags are expected"
            raise unreadable(origin, problem, "Give a recipe or a manifest as a file by itself.")
        if isinstance(value, dict):
            words += [flag, json.dumps(value, default=str, skipkeys=True)]
        elif isinstance(value, list):
            words += [flag, *map(as_text, value)]
        elif value is True:
            words.append(flag)
        elif value is not None and value is not False:
            words.append(f"{flag}={value}")
    return words


def variants(
    document: Any, origin: str, wanted: str | None, allowance: Allowance
) -> Iterator[tuple[str, list[Command]]]:
    """The name and the servers of each deployment. It yields nothing for another kind of file."""
    top = mapping_at(document)
    if not mapping_at(top, "base"):
        if servers := _servers(top, origin):
            yield "", servers
        return
    names = [str(key) for key in top if re.match("(zip_)?override_", str(key))]
    # The base is run only if nothing overrides it, or if it is asked for by name.
    for name in names if names and wanted != "base" else ["base"]:
        changes = mapping_at(top, name)
        count = max(map(len, _lists_in(changes)), default=1) if name.startswith("zip_") else 0
        for index in range(count or 1):
            label = f"{name}[{index}]" if count else name
            where = f"{origin}:{label}"
            allowance.spend("servers", 1, where)
            allowance.spend("characters once expanded", len(str([top["base"], changes])), where)
            own = _picked(changes, index, count, where) if count else changes
            if servers := _servers(_merged(top["base"], own), where):
                yield label, servers


def _servers(recipe: dict[Any, Any], origin: str) -> list[Command]:
    if any(re.fullmatch("model.path|disaggregation.mode", str(key)) for key in recipe):
        return [Command(origin, flag_words(recipe, origin), {})]
    backend = mapping_at(recipe, "backend")
    # Dynamo's --disagg-config file has the two roles at its top.
    sides = mapping_at(backend, "sglang_config") if backend else recipe
    path, gpus = mapping_at(recipe, "model").get("path"), mapping_at(recipe, "resources")
    per_node = re.fullmatch(r"[1-9]\d?", str(gpus.get("gpus_per_node")))
    servers = []
    for role in ROLES:
        own = f"{role}_environment"
        for holder, key in ((sides, role), (backend, own), (recipe, "environment")):
            if backend and not isinstance(holder.get(key) or {}, dict):
                raise unreadable(origin, f"{key} does not map names to values")
        if not (flags := mapping_at(sides, role)):
            continue
        if not backend and not any(re.match("model.path|disagg", str(key)) for key in flags):
            continue
        variables = mapping_at(backend, own) | mapping_at(recipe, "environment")
        model = [f"--model-path={str(path).removeprefix('hf:')}"] if path else []
        servers.append(
            Command(
                origin,
                [*model, f"--disaggregation-mode={role}", *flag_words(flags, origin)],
                {str(name): as_text(value) for name, value in variables.items()},
                is_dynamo="sglang" not in str(mapping_at(recipe, "frontend").get("type")).lower(),
                gpus_per_node=int(per_node[0]) if per_node else None,
            )
        )
    return servers


def _merged(base: Any, changes: Any) -> Any:
    """A null takes its key away."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    both = base | {key: _merged(base.get(key), value) for key, value in changes.items()}
    return {key: value for key, value in both.items() if value is not None}


def _lists_in(value: Any) -> Iterator[list[Any]]:
    if isinstance(value, list):
        yield value
    for inner in mapping_at(value).values():
        yield from _lists_in(inner)


def _picked(value: Any, index: int, count: int, origin: str) -> Any:
    """Each list has an item for each variant, or one for all."""
    if isinstance(value, dict):
        return {key: _picked(inner, index, count, origin) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    if not value or len(value) not in (1, count):
        raise unreadable(origin, f"it zips a list of {len(value)} with one of {count}")
    return value[index % len(value)]
