"""Every public name of the release still imports from where it was, and takes the same calls."""

import ast
import importlib
import inspect

import pytest

from bench.release import export_release
from sgl_disagg_ext._moved import MOVED

# These need SGLang imported, or run a command when they are imported.
ELSEWHERE = ("sgl_disagg_ext.plugin", "sgl_disagg_ext.cli.__main__")


def public_names(body):
    for node in body:
        targets = getattr(node, "targets", None) or [getattr(node, "target", node)]
        for target in (each for t in targets for each in getattr(t, "elts", [t])):
            name = getattr(target, "id", None) or getattr(target, "name", "_")
            if not name.startswith("_") or name == "__init__":
                yield name, node


def differences(owner, body, where):
    fields = [*getattr(owner, "__dataclass_fields__", ()), *getattr(owner, "__annotations__", ())]
    for name, node in public_names(body):
        if not hasattr(owner, name):
            if name not in fields:
                yield f"{where}.{name} is gone"
        elif isinstance(node, ast.ClassDef):
            yield from differences(getattr(owner, name), node.body, f"{where}.{name}")
        elif isinstance(node, ast.FunctionDef) and not node.decorator_list:
            now = inspect.signature(getattr(owner, name))
            positional = [argument.arg for argument in node.args.posonlyargs + node.args.args]
            required = positional[: len(positional) - len(node.args.defaults)]
            keywords = dict.fromkeys(argument.arg for argument in node.args.kwonlyargs)
            now.bind(*required, **keywords)
            if list(now.parameters)[: len(positional)] != positional:
                yield f"{where}.{name} has other parameters"


@pytest.mark.slow
def test_the_releases_names_and_parameters_remain(tmp_path):
    found = []
    for file in export_release(tmp_path, "sgl_disagg_ext").rglob("*.py"):
        module = ".".join(file.relative_to(tmp_path).with_suffix("").parts)
        module = module.removesuffix(".__init__")
        if not module.startswith(ELSEWHERE):
            tree = ast.parse(file.read_text())
            found += differences(importlib.import_module(module), tree.body, module)

    assert found == []


def test_an_old_path_gives_the_very_module_that_moved():
    old = "sgl_disagg_ext.transfer.engine"

    assert importlib.import_module(old) is importlib.import_module(MOVED[old])
