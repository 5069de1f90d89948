"""What users may rely on: flags, settings, metrics, routes and the names of `api`.

To record a release: python -m tests.compat.surface > tests/compat/released.txt
"""

import typer

from sgl_disagg_ext import api
from sgl_disagg_ext.bootstrap.app import create_app
from sgl_disagg_ext.bootstrap.metrics import render_metrics
from sgl_disagg_ext.bootstrap.registry import Registry
from sgl_disagg_ext.cli.main import app
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.transfer.metrics import Metrics


def interfaces():
    """A line for each."""
    yield from (f"api {name}" for name in api.__all__)
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for option in command.params:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"flag {name} {flag}" + (f" ${option.envvar}" if option.envvar else "")
    for field in Settings.__struct_fields__:
        yield f"setting {field}={getattr(Settings(), field)}"
    for role in ("prefill", "decode"):
        for family in Metrics(role, "TP0", "tcp").registry.collect():
            yield from (f"metric {s.name} {sorted(s.labels.items())}" for s in family.samples)
    for line in render_metrics(Registry(), {"lookup": 0}).decode().splitlines():
        yield f"metric {line}"
    for route in create_app(Registry()).routes:
        yield from (f"route {method} {route.path}" for method in route.methods)


if __name__ == "__main__":
    print("\n".join(sorted(set(interfaces()))))
