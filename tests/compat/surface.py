"""What a release offered: its names, signatures, flags, settings, metrics and routes.

To record a release, run this file in that release's checkout, with SGLang installed:

    PYTHONPATH=. python path/to/surface.py released-VERSION.json
"""

import ast
import importlib
import inspect
import json
import sys
import textwrap
from pathlib import Path

PACKAGE = "sgl_disagg_ext"
RELEASES = sorted(Path(__file__).parent.glob("released-*.json"))
PLAIN = (bool, int, float, str, type(None))
# `plan` must assume the staging that a server takes, which now follows the size of its GPU.
CORRECTED = {("sgl_disagg_ext.cli.plan", "staging_mb=256"): "staging_mb=None"}


def defined_names(body):
    for node in body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        for target in (each for t in targets for each in getattr(t, "elts", [t])):
            name = getattr(target, "id", None) or getattr(target, "name", "_")
            if not name.startswith("_") and not isinstance(node, ast.For) and name != "logger":
                yield name, node


def assigned_attributes(tree):
    """The public attributes that a class's methods set on `self`."""
    stores = (n for n in ast.walk(tree) if isinstance(getattr(n, "ctx", None), ast.Store))
    ours = (n for n in stores if getattr(getattr(n, "value", None), "id", None) == "self")
    return {n.attr for n in ours if isinstance(n, ast.Attribute) and not n.attr.startswith("_")}


def parameters(value):
    """As `name`, `name=default` or `name=?`, with `*` before a keyword-only name."""
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    spelled = []
    for each in found:
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            default = repr(each.default) if type(each.default) in PLAIN else "?"
            star = "*" if each.kind is each.KEYWORD_ONLY else ""
            spelled.append(star + each.name + ("" if each.default is each.empty else f"={default}"))
    return spelled


def names_of(owner, body, prefix=""):
    for name, node in defined_names(body):
        is_call = isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        yield prefix + name, parameters(getattr(owner, name)) if is_call else None
        if isinstance(node, ast.ClassDef):
            yield from ((f"{prefix}{name}.{own}", None) for own in assigned_attributes(node))
            yield from names_of(getattr(owner, name), node.body, f"{prefix}{name}.")


def modules():
    root = Path(importlib.import_module(PACKAGE).__file__).parent
    for file in sorted(root.rglob("*.py")):
        parts = file.relative_to(root.parent).with_suffix("").parts
        module = ".".join(parts).removesuffix(".__init__")
        if "._" not in module:
            body = ast.parse(file.read_text()).body
            yield module, dict(sorted(names_of(importlib.import_module(module), body)))


def interfaces():
    """Lines that each name one flag, setting, metric or route."""
    import typer

    from sgl_disagg_ext.bootstrap.app import create_app
    from sgl_disagg_ext.bootstrap.metrics import render_metrics
    from sgl_disagg_ext.bootstrap.registry import Registry
    from sgl_disagg_ext.cli.main import app
    from sgl_disagg_ext.settings import Settings
    from sgl_disagg_ext.transfer.metrics import Metrics

    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"flag {name} {flag}" + (f" ${option.envvar}" if option.envvar else "")
    for field in Settings.__struct_fields__:
        yield f"setting {field}={getattr(Settings(), field)}"
    for role in ("prefill", "decode"):
        for family in Metrics(role, "TP0").registry.collect():
            yield from (f"metric {s.name} {sorted(s.labels.items())}" for s in family.samples)
    for line in render_metrics(Registry(), {"lookup": 0}).decode().splitlines():
        yield f"metric {line}"
    for route in create_app(Registry()).routes:
        yield from (f"route {method} {route.path}" for method in route.methods)


def has_member(owner, name):
    if hasattr(owner, name) or name in getattr(owner, "__dataclass_fields__", ()):
        return True
    ours = [kind for kind in getattr(owner, "__mro__", ()) if kind.__module__.startswith(PACKAGE)]
    trees = (ast.parse(textwrap.dedent(inspect.getsource(kind))) for kind in ours)
    annotated = any(name in vars(kind).get("__annotations__", ()) for kind in ours)
    return annotated or any(name in assigned_attributes(tree) for tree in trees)


def takes_the_same_calls(released, today):
    """Each released parameter keeps its place and its default, and no new one is required."""
    names = [each.partition("=")[0] for each in today]
    for place, each in enumerate(released):
        name, _, default = each.partition("=")
        if name.startswith("*"):
            spellings = [i for i, own in enumerate(names) if own in (name, name[1:])]
            place = spellings[0] if spellings else len(names)
        elif names[place : place + 1] != [name]:
            return False
        if place == len(names) or default not in ("", today[place].partition("=")[2]):
            return False
    known = {each.partition("=")[0].lstrip("*") for each in released}
    return all("=" in each or each.lstrip("*") in known for each in today)


def broken_names(module, released):
    for path, calls in released.items():
        calls = [CORRECTED.get((module, each), each) for each in calls or ()]
        *outer, name = path.split(".")
        owner = importlib.import_module(module)
        for step in outer:
            owner = getattr(owner, step, None)
        if not has_member(owner, name):
            yield f"{module}.{path} is gone"
        elif calls and not takes_the_same_calls(calls, parameters(getattr(owner, name)) or []):
            yield f"{module}.{path} took {calls}, and takes {parameters(getattr(owner, name))}"


def broken_in(release, plugin):
    """With `plugin`, checks the modules that need SGLang; without, all the others."""
    return [
        broken
        for module, names in json.loads(release.read_text())["modules"].items()
        if module.startswith(f"{PACKAGE}.plugin.") == plugin
        for broken in broken_names(module, names)
    ]


if __name__ == "__main__":
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(names)}" for name, names in modules())
    listed = json.dumps(sorted(set(interfaces())), indent=0)
    Path(sys.argv[1]).write_text(f'{{"interfaces": {listed},\n"modules": {{\n{lines}\n}}}}\n')
