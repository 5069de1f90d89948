"""What a server's line needs in order to load this backend."""

from collections.abc import Iterator

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.settings import (
    BUILT_IN_NAMES,
    NIXL,
    NIXL_EXT,
    asks_for_mapped_wire,
    replaces,
    replacing_variable,
)
from sgl_disagg_ext.tools.deployments.line import Line
from sgl_disagg_ext.tools.planning.config import Config

BACKEND_FLAG = "--disaggregation-transfer-backend"
# Dynamo knows only the built-in name that stands for each of ours.
_BUILT_IN_FOR = {BACKEND_NAME: "mooncake", NIXL_EXT: NIXL}


def switch(line: Line) -> tuple[str | None, dict[str, str]]:
    """The backend to name, unless the line's will do, and the variables to set."""
    named = line.flags.disaggregation_transfer_backend or "mooncake"
    is_known = "disaggregation_transfer_backend" not in line.untold
    is_replaceable = replacing_variable(named) is not None
    if not is_replaceable and not line.command.is_dynamo:
        return None if named in _BUILT_IN_FOR else BACKEND_NAME, {}
    backend = None if is_replaceable and is_known else _BUILT_IN_FOR.get(named, "mooncake")
    written = backend or named
    return backend, {} if replaces(written, line.environ) else {
        str(replacing_variable(written)): "1"
    }


def changes(line: Line, _model: Config) -> Iterator[tuple[str, str]]:
    backend, variables = switch(line)
    named = line.flags.disaggregation_transfer_backend or "mooncake"
    steps = [f"write {BACKEND_FLAG} {backend}"] if backend else []
    steps += [f"set {name}={value}" for name, value in variables.items()]
    if steps and named not in _BUILT_IN_FOR:
        loaded = "the built-in backend" if named in BUILT_IN_NAMES else named
        yield f"This loads {loaded}", f"To switch, {' and '.join(steps)}."


def check_name(line: Line) -> None:
    named = line.flags.disaggregation_transfer_backend
    if line.command.is_dynamo and (built_in := _BUILT_IN_FOR.get(named)):
        raise ConfigError(
            f"Dynamo rejects the name {named}",
            fix=f"Write {BACKEND_FLAG} {built_in}, and set {replacing_variable(built_in)}=1.",
        )


def notes(line: Line) -> Iterator[str]:
    if line.role is None and "disaggregation_mode" not in line.untold:
        yield "A server without a --disaggregation-mode of prefill or decode transfers nothing."
    for name in unsupported.IGNORED_VARIABLES:
        if name in line.environ:
            yield unsupported.IGNORED_NOTE % name
    if line.flags.disaggregation_ib_device and asks_for_mapped_wire(line.environ):
        yield "The mapped wire uses no adapter, so --disaggregation-ib-device has no effect."
