"""What a server's line needs in order to load this backend."""

from collections.abc import Iterator

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.settings import BUILT_IN_NAMES, asks_for_mapped_wire, replaces_mooncake
from sgl_disagg_ext.tools.deployments.line import Line
from sgl_disagg_ext.tools.planning.config import Config

BACKEND_FLAG = "--disaggregation-transfer-backend"
_REPLACE = {"SGL_DISAGG_REPLACE_MOONCAKE": "1"}


def switch(line: Line) -> tuple[str | None, dict[str, str]]:
    """The backend to name, unless the line's will do, and the variables to set."""
    named = line.flags.disaggregation_transfer_backend or "mooncake"
    is_known = "disaggregation_transfer_backend" not in line.untold
    if named not in BUILT_IN_NAMES and not line.command.is_dynamo:
        return None if named == BACKEND_NAME else BACKEND_NAME, {}
    backend = None if named in BUILT_IN_NAMES and is_known else "mooncake"
    return backend, {} if replaces_mooncake(line.environ) else _REPLACE


def changes(line: Line, _model: Config) -> Iterator[tuple[str, str]]:
    backend, variables = switch(line)
    named = line.flags.disaggregation_transfer_backend or "mooncake"
    steps = [f"write {BACKEND_FLAG} {backend}"] if backend else []
    steps += [f"set {name}={value}" for name, value in variables.items()]
    if steps and named != BACKEND_NAME:
        loaded = "the built-in backend" if named in BUILT_IN_NAMES else named
        yield f"This loads {loaded}", f"To switch, {' and '.join(steps)}."


def check_name(line: Line) -> None:
    if line.command.is_dynamo and line.flags.disaggregation_transfer_backend == BACKEND_NAME:
        raise ConfigError(
            f"Dynamo rejects the name {BACKEND_NAME}",
            fix=f"Write {BACKEND_FLAG} mooncake, and set SGL_DISAGG_REPLACE_MOONCAKE=1.",
        )


def notes(line: Line) -> Iterator[str]:
    if line.role is None and "disaggregation_mode" not in line.untold:
        yield "A server without a --disaggregation-mode of prefill or decode transfers nothing."
    for name in unsupported.IGNORED_VARIABLES:
        if name in line.environ:
            yield unsupported.IGNORED_NOTE % name
    if line.flags.disaggregation_ib_device and asks_for_mapped_wire(line.environ):
        yield "The mapped wire uses no adapter, so --disaggregation-ib-device has no effect."
