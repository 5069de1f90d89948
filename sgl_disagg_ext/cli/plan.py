"""`sgl-disagg plan`: a deployment's transfers, pools and flags, before any GPU is taken."""

import math
import os
import re
from collections.abc import Callable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Annotated

import typer

from sgl_disagg_ext.cli.output import (
    JsonFlag,
    format_bytes,
    print_json,
    print_table,
    printable,
    stderr,
    stdout,
)
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.reuse.rules import is_asked_for
from sgl_disagg_ext.settings import asks_for_mapped_wire, asks_for_nixl, default_staging_mb
from sgl_disagg_ext.tools.planning.wishes import GIB, MAX_TP, Server, Wishes
from sgl_disagg_ext.tools.workload.options import option

if TYPE_CHECKING:
    from sgl_disagg_ext.tools.planning.lines import Lines
    from sgl_disagg_ext.tools.planning.overlap import Overlap
    from sgl_disagg_ext.tools.planning.planner import DeploymentPlan, ServerPlan
    from sgl_disagg_ext.tools.planning.routes import Route, Transfer

_MAX_ROUTES_SHOWN = 32
_HOST = re.compile(r"\w[\w.-]{0,254}|\[?[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*\]?", re.ASCII)
_STREAMS = {
    "kv": "KV",
    "swa": "window KV",
    "dsa": "DSA index",
    "mamba": "Mamba state",
    "block_scale": "KV scales",
    "block_scale_swa": "window KV scales",
    "c128_state": "ratio-128 state",
    "c4_state": "ratio-4 state",
}
# Any other part goes by the name of its stream.
_PARTS = {
    ("kv", "latent"): "MLA latent",
    ("kv", "scale"): "KV scales",
    ("kv", "index"): "sparse index",
    ("kv", "c4"): "ratio-4 KV",
    ("kv", "c4_index"): "ratio-4 index",
    ("kv", "c128"): "ratio-128 KV",
    **{("mamba", f"conv{number or ''}"): "convolution" for number in range(6)},
    ("mamba", "temporal"): "state",
}


class Dtype(str, Enum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


class KvDtype(str, Enum):
    BFLOAT16 = "bfloat16"
    FP8_E4M3 = "fp8_e4m3"
    FP8_E5M2 = "fp8_e5m2"
    MXFP8 = "mxfp8"
    NVFP4 = "nvfp4"
    FP4_MX_BLOCK16 = "fp4_mx_block16"


Tp = Annotated[int, option("Servers", "Its GPUs.", min=1, max=MAX_TP)]
AttnDp = Annotated[int, option("Servers", "Its attention DP groups.", min=1, max=MAX_TP)]
Host = Annotated[str, option("Servers", "For the launch commands.", metavar="HOST")]
Length = Annotated[int, option("Workload", "Tokens of a typical request.", min=1, max=1 << 24)]
Limit = Annotated[int | None, option("As in SGLang", "A limit for decode.", min=1)]


def plan(
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face name, a folder or a config.json.")
    ] = None,
    prefill_tp: Tp = 1,
    decode_tp: Tp = 1,
    prefill_attn_dp: AttnDp = 1,
    decode_attn_dp: AttnDp = 1,
    prefill_host: Host = Server.host,
    decode_host: Host = Server.host,
    revision: Annotated[str | None, option("Servers", "A branch or commit on the Hub.")] = None,
    model_path: Annotated[
        str | None, option("Servers", "Where the servers find the model, if not at MODEL.")
    ] = None,
    input_len: Length = Wishes.input_len,
    output_len: Length = Wishes.output_len,
    gpu_memory: Annotated[
        float, option("Memory", "Of each GPU.", metavar="GIB")
    ] = Server.gpu_memory_gib,
    decode_gpu_memory: Annotated[
        float | None, option("Memory", "If decode's GPUs differ.", metavar="GIB")
    ] = None,
    mem_fraction_static: Annotated[
        float, option("Memory", "The share for weights and pools.", metavar="F")
    ] = Wishes.mem_fraction_static,
    weights: Annotated[
        float | None, option("Memory", "The whole model's, once loaded.", metavar="GIB")
    ] = None,
    staging_mb: Annotated[
        int | None,
        option("Memory", "Of each GPU.", min=8, max=16384, envvar="SGL_DISAGG_STAGING_MB"),
    ] = None,
    dtype: Annotated[
        Dtype | None, option("As in SGLang", "bfloat16, float16 or float32.", metavar="T")
    ] = None,
    kv_cache_dtype: Annotated[
        KvDtype | None,
        option(
            "As in SGLang",
            "bfloat16, fp8_e4m3, fp8_e5m2, mxfp8, nvfp4 or fp4_mx_block16.",
            metavar="T",
        ),
    ] = None,
    mamba_ssm_dtype: Annotated[
        Dtype | None, option("As in SGLang", "bfloat16, float16 or float32.", metavar="T")
    ] = None,
    page_size: Annotated[int | None, option("As in SGLang", "Tokens.", min=1)] = None,
    disable_hybrid_swa_memory: Annotated[
        bool, option("As in SGLang", "No window pool.", "--disable-hybrid-swa-memory")
    ] = False,
    max_running_requests: Limit = None,
    max_mamba_cache_size: Limit = None,
    max_total_tokens: Limit = None,
    json: JsonFlag = False,
    line: Annotated[
        list[str] | None,
        typer.Argument(
            help="After --, SGLang's flags for both servers, or each server's launch line with "
            "-- between them. Or the scripts, manifests or recipe that hold them."
        ),
    ] = None,
    link_gbps: Annotated[
        float | None, option("Timing", "Each GPU's link, to time the transfer.", metavar="GBIT/S")
    ] = None,
    prefill_speed: Annotated[
        float | None, option("Timing", "How fast prefill computes.", metavar="TOKENS/S")
    ] = None,
    gpus_per_node: Annotated[
        int | None, option("Servers", "Default: as in the lines, or by the GPU.", min=1, max=MAX_TP)
    ] = None,
    context: typer.Context = None,  # type: ignore[assignment]
) -> None:
    """Show a pair's transfers, pools, concurrency and launch commands. Needs no GPU or weights.

    Example: sgl-disagg plan Qwen/Qwen3-32B --prefill-tp 2 --decode-tp 4 --gpu-memory 80

    Example: sgl-disagg plan -- --model-path Qwen/Qwen3.5-27B --tp 2 --speculative-algorithm NEXTN
    """
    from sgl_disagg_ext.tools.planning.lines import read_lines, with_lines
    from sgl_disagg_ext.tools.planning.planner import plan_deployment
    from sgl_disagg_ext.tools.planning.source import find_model

    _check_sizes(gpu_memory=gpu_memory, decode_gpu_memory=decode_gpu_memory, weights=weights)
    _check_speeds(link_gbps, prefill_speed)
    if not 0 < mem_fraction_static < 1:
        raise ConfigError("--mem-fraction-static must be between 0 and 1, such as 0.85.")
    for host in (prefill_host, decode_host):
        if not _HOST.fullmatch(host):
            raise ConfigError(f"{host!r} is not a host name or an address. Give it without a port.")
    smaller_gpu = min(gpu_memory, decode_gpu_memory or gpu_memory)
    is_mapped = asks_for_mapped_wire()
    wishes = Wishes(
        prefill=Server("prefill", prefill_tp, prefill_attn_dp, gpu_memory, prefill_host),
        decode=Server(
            "decode", decode_tp, decode_attn_dp, decode_gpu_memory or gpu_memory, decode_host
        ),
        input_len=input_len,
        output_len=output_len,
        mem_fraction_static=mem_fraction_static,
        staging_mb=staging_mb or default_staging_mb(0 if is_mapped else int(smaller_gpu * GIB)),
        is_mapped=is_mapped,
        reuse=is_asked_for(os.environ),
        on_nixl=asks_for_nixl(),
        weights_gib=weights,
        model_path=model_path,
        dtype=dtype.value if dtype else None,
        kv_cache_dtype=kv_cache_dtype.value if kv_cache_dtype else None,
        mamba_ssm_dtype=mamba_ssm_dtype.value if mamba_ssm_dtype else None,
        page_size=page_size,
        disable_hybrid_swa_memory=disable_hybrid_swa_memory,
        max_running_requests=max_running_requests,
        max_mamba_cache_size=max_mamba_cache_size,
        max_total_tokens=max_total_tokens,
        link_gbps=link_gbps,
        prefill_speed=prefill_speed,
        gpus_per_node=gpus_per_node,
    )
    lines = read_lines([] if model is None else [model, *(line or ())], os.environ)
    chosen = _chosen_options(context)
    wishes = with_lines(wishes, lines, chosen)
    if not os.path.exists(lines.model):
        revision = revision or lines.shared("revision")
    with stderr.status("Reading the model's config") as progress:
        source = find_model(lines.model, revision)
        progress.update("Planning")
        result = plan_deployment(source, wishes)
    if json:
        print_json(result)
    else:
        _print_plan(result)
        _print_commands(result, lines, {name: context.params[name] for name in chosen})


def _chosen_options(context: typer.Context | None) -> set[str]:
    if context is None:
        return set()
    sources = {name: context.get_parameter_source(name) for name in context.params}
    return {name for name, source in sources.items() if source and source.name == "COMMANDLINE"}


def _check_sizes(**sizes: float | None) -> None:
    for name, gib in sizes.items():
        if gib is not None and not (math.isfinite(gib) and 0 < gib <= 16384):
            raise ConfigError(
                f"--{name.replace('_', '-')} is in GiB, above 0 and up to 16384; not {gib:g}."
            )


def _check_speeds(link_gbps: float | None, prefill_speed: float | None) -> None:
    for flag, speed in (("--link-gbps", link_gbps), ("--prefill-speed", prefill_speed)):
        if speed is not None and not 0.001 <= speed <= 1e9:
            raise ConfigError(f"{flag} must be from 0.001 to a billion, not {speed:g}.")
    if prefill_speed and not link_gbps:
        raise ConfigError("--prefill-speed needs --link-gbps.")


def _print_plan(result: "DeploymentPlan") -> None:
    storage, weights = result.storage, result.weights
    state = f", state in {storage.state_dtype}" if storage.state_dtype else ""
    formats = " + ".join(weights.formats)
    draft = sum(weights.draft_parts.values())
    stdout.print(result.architecture, style="bold")
    for line in (
        *result.description,
        f"KV in {storage.kv_dtype}{state}, page size {storage.page_size}",
        f"~{format_bytes(weights.total_bytes)} of weights in {formats}, from {weights.source}",
        *[f"~{format_bytes(draft)} more for the draft"] * (draft > 0),
    ):
        stdout.print(f"  {printable(line)}")
    stdout.print()
    _print_transfer(result.transfer, result.input_len)
    if result.overlap is not None:
        _print_overlap(result.overlap)
    _print_pools(result)
    for warning in result.warnings:
        stdout.print(f"Warning: {warning}\n", style="yellow")
    for unknown in result.unknowns:
        stdout.print(f"Not known: {printable(unknown)}\n")


def _print_commands(result: "DeploymentPlan", lines: "Lines", chosen: Mapping[str, object]) -> None:
    from sgl_disagg_ext.tools.check.switching import BACKEND_FLAG, switch
    from sgl_disagg_ext.tools.planning.launching import as_typed

    commands = {}
    for role, launch in (("prefill", result.prefill.launch), ("decode", result.decode.launch)):
        if not lines.is_whole(role):
            borrowed = f", from the {lines.named[0]} line" if len(lines.named) == 1 else ""
            commands[role.title() + borrowed * (role not in lines.named)] = launch.command
            continue
        backend, variables = switch(lines.of[role])
        variables = {**launch.environment, **variables}
        assignments = " ".join(f"{name}={value}" for name, value in variables.items())
        setting = f", and set {assignments}" if variables else ""
        backend = backend or lines.of[role].flags.disaggregation_transfer_backend or "mooncake"
        commands[f"{role.title()}: end your line with these{setting}"] = as_typed(
            [BACKEND_FLAG, backend, *_overriding_flags(role, chosen), *launch.pool_flags]
        )
    if not any(map(lines.is_whole, lines.named)):
        commands["Router"] = result.router_command
    for name, command in commands.items():
        stdout.print(f"# {name}", style="bold", soft_wrap=True)
        stdout.print(printable(command), soft_wrap=True)


def _overriding_flags(role: str, chosen: Mapping[str, object]) -> list[str]:
    """The options that prevail over a line, and are not among the flags that pin its pools."""
    flags = {
        f"{role}_tp": "--tp-size",
        f"{role}_attn_dp": "--attn-dp-size",
        "model_path": "--model-path",
        "revision": "--revision",
        "dtype": "--dtype",
        "mamba_ssm_dtype": "--mamba-ssm-dtype",
    }
    values = {flag: chosen[name] for name, flag in flags.items() if name in chosen}
    words = [word for flag, v in values.items() for word in (flag, str(getattr(v, "value", v)))]
    return words + ["--disable-hybrid-swa-memory"] * ("disable_hybrid_swa_memory" in chosen)


def _print_transfer(transfer: "Transfer", tokens: int) -> None:
    rows = [
        (route.prefill_rank, route.decode_rank, _contents(route), format_bytes(route.bytes))
        for route in transfer.routes[:_MAX_ROUTES_SHOWN]
    ]
    columns = ("Prefill rank", "Decode rank", "Sends", "Bytes")
    print_table(f"Transfer of a {tokens:,}-token prompt", columns, rows)
    if hidden := len(transfer.routes) - len(rows):
        stdout.print(f"{hidden} more pairs of ranks are listed by --json.")
    sizes = {name: size for name, size in transfer.bytes_by_stream.items() if size}
    parts = ", ".join(f"{_STREAMS[name]} {format_bytes(size)}" for name, size in sizes.items())
    total = format_bytes(transfer.bytes_per_request)
    stdout.print(f"A request sends {total}{f': {parts}' if len(sizes) > 1 else ''}.\n")


def _print_overlap(found: "Overlap") -> None:
    def ms(seconds: float) -> str:
        return f"~{seconds * 1000:,.1f} ms"

    saved = found.wait_seconds - found.layerwise_wait_seconds
    effect = f"would save {ms(saved)} of that"
    if found.obstacle:
        effect = f"would save nothing, because {found.obstacle}"
    elif found.prefill_seconds is None:
        effect += ", if the prefill takes longer than the transfer; --prefill-speed settles that"
    stdout.print(
        f"At {found.link_gbps:g} Gbit/s a GPU, it takes {ms(found.wire_seconds)}, of which "
        f"{ms(found.wait_seconds)} come after the prefill. SGL_DISAGG_LAYERWISE=1 {effect}.\n"
    )


def _contents(route: "Route") -> str:
    lines = []
    for share in route.shares:
        part = share.part.removeprefix("draft_")
        line = _PARTS.get((share.stream, part)) or _STREAMS[share.stream]
        if share.part.startswith("draft_"):
            line = f"the draft's {line}"
        if share.heads:
            first, last = share.heads
            line += f" head {first}" if first == last else f" heads {first}–{last}"
        if share.layers < share.of_layers:
            line += f", in {share.layers} of {share.of_layers} layers"
        if share.token_ranks > 1:
            line += f", 1 token in {share.token_ranks}"
        lines.append(line)
    # K and V read alike.
    return "\n".join(dict.fromkeys(lines))


def _gpus(server: "ServerPlan") -> str:
    sizes = {
        "in {} DP groups": server.attn_dp * server.dp,
        "PP {}": server.pp,
        "EP {}": server.ep,
        "CP {}": server.attn_cp,
        "DCP {}": server.dcp,
    }
    parts = (text.format(size) for text, size in sizes.items() if size > 1)
    return ", ".join([str(server.tp * server.pp * server.dp), *parts])


def _print_pools(result: "DeploymentPlan") -> None:
    def pool(count: int, unit: str, size: int) -> str:
        return f"~{count:,} {unit}, {format_bytes(size)}" if count else ""

    cells: dict[str, Callable[[ServerPlan], object]] = {
        "GPUs": _gpus,
        "Static memory": lambda s: format_bytes(s.static_bytes),
        "Weights": lambda s: f"~{format_bytes(s.weight_bytes)}",
        "Staging": lambda s: format_bytes(s.staging_bytes),
        "KV pool": lambda s: pool(s.pools.kv_tokens, "tokens", s.pools.kv_bytes),
        "Window pool": lambda s: pool(s.pools.window_tokens, "tokens", s.pools.window_bytes),
        "Mamba pool": lambda s: pool(s.pools.mamba_slots, "slots", s.pools.mamba_bytes),
        "Other state": lambda s: f"~{format_bytes(size)}" if (size := s.pools.other_bytes) else "",
        "Requests at once": lambda s: f"~{s.concurrency:,}",
        "Limited by": lambda s: s.pools.limited_by,
    }
    rows = [(name, cell(result.prefill), cell(result.decode)) for name, cell in cells.items()]
    print_table(
        f"Memory of each GPU, for {result.input_len:,} tokens in and {result.output_len:,} out",
        ("", "Prefill", "Decode"),
        [row for row in rows if any(row[1:])],
    )
    stdout.print(
        "~ marks an estimate: it rests on the weights' size and on the GPU being otherwise empty. "
        "The flags below pin these pools; SGLang keeps fewer KV tokens if memory is short.\n"
    )
