"""What a prefill and a decode would refuse each other for, when they first meet."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal, NamedTuple

from sgl_disagg_ext.errors import ConfigError, LayoutError
from sgl_disagg_ext.layout.compatibility import check_depth
from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.plugin.launch_rules import asked_transport
from sgl_disagg_ext.tools.deployments.command import PLACEHOLDER
from sgl_disagg_ext.tools.deployments.flags import flag_of
from sgl_disagg_ext.tools.deployments.line import Line, Untold
from sgl_disagg_ext.tools.planning import wishes
from sgl_disagg_ext.tools.planning.config import ModelError
from sgl_disagg_ext.tools.planning.lines import server_of
from sgl_disagg_ext.tools.planning.routes import check_pairing
from sgl_disagg_ext.tools.planning.sides import work_out
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.splitting import SplitError

MAX_PAIRS = 64

# Servers that agree in these lay their caches out alike, whatever the model.
_OF_LAYOUT = (
    "dtype",
    "kv_cache_dtype",
    "mamba_ssm_dtype",
    "page_size",
    "json_model_override_args",
    "disable_hybrid_swa_memory",
)
_ALIKE = "Give both servers the same."


class Server(NamedTuple):
    line: Line
    # None if the model is out of reach.
    source: Source | None


def among(servers: Sequence[Server]) -> Iterator[tuple[Server, Server]]:
    """Where a file deploys several models, a server pairs with those of its own."""
    prefills, decodes = ([s for s in servers if s.line.role == r] for r in ("prefill", "decode"))
    if len(prefills) * len(decodes) > MAX_PAIRS:
        raise ConfigError(f"The servers make more than the limit of {MAX_PAIRS} pairs.")
    shared = {s.line.flags.model_path for s in prefills} & {
        s.line.flags.model_path for s in decodes
    }
    for pair in product(prefills, decodes):
        paths = {server.line.flags.model_path for server in pair}
        # What could not be read may be what makes the two agree. It is a doubt already.
        is_whole = not any(server.line.command.unread for server in pair)
        if is_whole and (len(paths) == 1 or not paths <= shared):
            yield pair


def _same_transport(prefill: Server, decode: Server) -> None:
    try:
        ours, theirs = (asked_transport(server.line.environ) for server in (prefill, decode))
    except ConfigError:
        return  # That server has been refused by itself.
    _require_equal("The transport", ours, theirs, "Give both servers the same variables for it.")


def _same_token(prefill: Server, decode: Server) -> None:
    ours, theirs = (s.line.command.variables.get("SGL_DISAGG_TOKEN", "") for s in (prefill, decode))
    are_secrets = ours and theirs and PLACEHOLDER.search(ours + theirs)
    if ours.strip() == theirs.strip() or are_secrets:
        return
    if PLACEHOLDER.search(ours + theirs):
        raise Untold("Only one side may be given SGL_DISAGG_TOKEN", fix=_ALIKE)
    raise LayoutError("SGL_DISAGG_TOKEN differs between the sides", fix=_ALIKE)


def _fitting_parallelism(prefill: Server, decode: Server) -> None:
    ours, theirs = prefill.line.flags, decode.line.flags
    if ours.enable_kv_cache_sharding and (theirs.dcp_size or 1) > 1:
        problem = "KV sharding on prefill cannot feed --dcp-size on decode"
        raise LayoutError(problem, fix="Do without one of them.")
    if "pp_size" in decode.line.untold or (theirs.pp_size and "pp_size" in prefill.line.untold):
        raise Untold((prefill.line.untold | decode.line.untold)["pp_size"], fix="Fill it in.")
    check_depth(ours.pp_size or 1, theirs.pp_size or 1)


def _fitting_layouts(prefill: Server, decode: Server) -> None:
    ours, theirs = prefill.line.flags, decode.line.flags
    if ours.kv_cache_dtype and theirs.kv_cache_dtype:
        _require_equal("--kv-cache-dtype", ours.kv_cache_dtype, theirs.kv_cache_dtype, _ALIKE)
    untold = prefill.line.untold | decode.line.untold
    differing = [
        flag_of(name)
        for name in _OF_LAYOUT
        if getattr(ours, name) != getattr(theirs, name) or name in untold
    ]
    try:
        if any(name.endswith("_size") or name in _OF_LAYOUT for name in untold):
            raise Untold("; ".join(untold.values()))
        _compare_layouts(prefill, decode)
    except SplitError as error:
        raise Untold(f"plan expects start-up to fail: {error}") from None
    except (ModelError, Untold) as error:
        if differing:
            raise Untold(
                f"The sides may differ in {', '.join(differing)}, and their caches could not be "
                f"compared: {str(error).split('. ')[0]}",
                fix=_ALIKE,
            ) from None


def _compare_layouts(prefill: Server, decode: Server) -> None:
    if prefill.source is None or decode.source is None:
        raise Untold("the model is out of reach")
    ours, theirs = _planned("prefill", prefill.line), _planned("decode", decode.line)

    def stages(server: Server, source: Source, own: wishes.Server) -> list[Layout]:
        overrides = server.line.flags.json_model_override_args
        # The size of the weights does not change a layout.
        shared = wishes.Wishes(
            prefill=ours, decode=theirs, weights_gib=1, config_overrides=overrides
        )
        return work_out(source, shared, own).stages

    check_pairing(stages(prefill, prefill.source, ours), stages(decode, decode.source, theirs))


def _planned(role: Literal["prefill", "decode"], line: Line) -> wishes.Server:
    """A draft that is a checkpoint of its own is left out, so that no more models are fetched."""
    try:
        server = server_of(wishes.Server(role), line)
    except ConfigError as error:
        raise Untold(str(error)) from None
    return replace(server, speculation=None) if line.flags.speculative_draft_model_path else server


def _require_equal(what: str, prefill: str, decode: str, fix: str) -> None:
    if prefill != decode:
        raise LayoutError(f"{what} differs: prefill has {prefill}, decode has {decode}", fix=fix)


RULES = (_same_transport, _same_token, _fitting_parallelism, _fitting_layouts)
