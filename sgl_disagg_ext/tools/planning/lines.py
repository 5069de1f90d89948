"""Turns the servers' launch lines into wishes."""

import argparse
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.plugin.launch_rules import launch_rules
from sgl_disagg_ext.plugin.reuse.rules import is_asked_for
from sgl_disagg_ext.settings import Settings, asks_for_mapped_wire, asks_for_nixl
from sgl_disagg_ext.tools.deployments.command import unreadable
from sgl_disagg_ext.tools.deployments.flags import (
    COUNTED,
    RULED,
    UNCOUNTED,
    UNCOUNTED_VARIABLES,
    flag_of,
)
from sgl_disagg_ext.tools.deployments.inputs import is_deployment_file, read_deployments
from sgl_disagg_ext.tools.deployments.line import Line
from sgl_disagg_ext.tools.deployments.recipes import ROLES
from sgl_disagg_ext.tools.planning.wishes import Server, Speculation, Tuning, Wishes

_NOT_A_MODEL = re.compile(
    r"-.*|\w+=.*|.*\s--\w.*"
    r"|(.*/)?(python[\d.]*|sglang|env|exec|(ba|z)?sh|docker|podman|srun|ssh|kubectl|.*\.py)",
    re.DOTALL,
)
_LIMITS = ("max_running_requests", "max_total_tokens", "max_mamba_cache_size")
_STAGING = "SGL_DISAGG_STAGING_MB"
_REPLAY_LEN, _NGRAM_TOKENS = 16, 12


@dataclass(frozen=True)
class Lines:
    """What follows `plan`, other than its options."""

    model: str
    # By role. It is empty if there is only a model.
    of: Mapping[str, Line]
    # The roles that a line names with --disaggregation-mode.
    named: tuple[str, ...] = ()

    def is_whole(self, role: str) -> bool:
        """Whether the server's line could start it as it stands."""
        return role in self.named and bool(self.of[role].flags.model_path)

    def shared(self, name: str) -> Any:
        """The value of a flag that describes the model, and so cannot differ between the sides."""
        values = {getattr(line.flags, name) for line in self.of.values()} - {None}
        if len(values) > 1:
            first, second = sorted(values)
            raise ConfigError(f"The two lines differ in {flag_of(name)}: {first} and {second}.")
        return values.pop() if values else None


def read_lines(words: Sequence[str], environ: Mapping[str, str]) -> Lines:
    """`words` are a model, a deployment as `check` takes it, or both."""
    has_model = words and not (_NOT_A_MODEL.fullmatch(words[0]) or is_deployment_file(words[0]))
    model, rest = (words[0], words[1:]) if has_model else (None, words)
    lines = _read_servers(rest, environ) if rest else []
    modes = [line.role for line in lines]
    found = Lines("", _by_role(lines), tuple(role for role in ROLES if role in modes))
    in_line = found.shared("model_path")
    # Before a --model-path, a bare word is a launcher such as nohup, unless it looks like a model.
    if model is None or (in_line and "/" not in model and not os.path.exists(model)):
        model = in_line
    if model is None:
        untold = [line.untold["model_path"] for line in lines if "model_path" in line.untold]
        raise ConfigError(
            ": ".join(["There is no model to plan", *untold[:1]]),
            fix="Run: sgl-disagg plan MODEL, or sgl-disagg plan -- --model-path MODEL FLAGS",
        )
    return replace(found, model=model)


def _read_servers(words: Sequence[str], environ: Mapping[str, str]) -> list[Line]:
    if not any("--" in word or "=" in word or is_deployment_file(word) for word in words):
        raise ConfigError(
            f"plan takes one model, and {words[0]!r:.60} is neither an option nor a launch line."
        )
    lines, *others = read_deployments(words, environ)
    if others:
        raise ConfigError(
            f"plan takes one deployment, and these are {len(others) + 1}",
            fix=f"Name one, such as {lines[0].command.origin or others[0][0].command.origin}",
        )
    planned = RULED | COUNTED | UNCOUNTED
    for line in lines:
        for name in planned.keys() & line.untold.keys():
            raise unreadable(line.command.origin, line.untold[name])
        for unread in line.command.unread:
            fix = "Give its file too, write it into the line, or take it out."
            raise unreadable(line.command.origin, f"plan cannot see {unread}", fix)
    # A server's leader and its workers have a line each.
    alike = {tuple(getattr(line.flags, name) for name in planned): line for line in lines}
    return list(alike.values())


def _by_role(lines: Sequence[Line]) -> dict[str, Line]:
    modes = [line.role for line in lines]
    if len(lines) > 1 and sorted(map(str, modes)) != sorted(ROLES):
        raise ConfigError(
            "plan takes one launch line, or two with -- between them",
            fix="Give one --disaggregation-mode prefill, and the other decode.",
        )
    found = {
        role: lines[modes.index(role)] if role in modes else _lent(lines[0], role)
        for role in (ROLES if lines else ())
    }
    for line in found.values():
        for rule in launch_rules(line.flags, line.environ):
            rule()
    return found


def _lent(line: Line, role: str) -> Line:
    """A single line stands for both sides, less the flags and the limits that are for its own."""
    values = vars(line.flags) | {"disaggregation_mode": role}
    values |= {name: None for name, _, _ in unsupported.FLAGS_OF_ONE_SIDE[role]}
    if line.role:
        values |= dict.fromkeys(_LIMITS)
    if role == "decode" and line.role and is_asked_for(line.environ):
        values["disaggregation_decode_enable_radix_cache"] = True
    if role == "decode" and not values["disaggregation_decode_enable_radix_cache"]:
        values["mamba_radix_cache_strategy"] = None
    return replace(line, flags=argparse.Namespace(**values))


def with_lines(wishes: Wishes, lines: Lines, chosen: Collection[str]) -> Wishes:
    """`chosen` names the options of `plan` that were given, which prevail over the lines."""
    if not lines.of:
        return wishes
    prefill, decode = (
        server_of(server, lines.of[server.role], chosen)
        for server in (wishes.prefill, wishes.decode)
    )
    uncounted = {
        name: None
        for line in lines.of.values()
        for name in (
            *(flag_of(name) for name in UNCOUNTED if getattr(line.flags, name)),
            *(name for name in UNCOUNTED_VARIABLES if name in line.environ),
        )
    }
    return replace(
        wishes,
        prefill=prefill,
        decode=decode,
        model_path=wishes.model_path or lines.shared("model_path"),
        config_overrides=lines.shared("json_model_override_args"),
        uncounted=tuple(uncounted),
        on_nixl=wishes.on_nixl or any(asks_for_nixl(line.environ) for line in lines.of.values()),
        is_placed=all(map(lines.is_whole, ROLES)),
        gpus_per_node=wishes.gpus_per_node or _gpus_per_node(lines),
    )


def _gpus_per_node(lines: Lines) -> int | None:
    """A recipe states it, and a server that spans nodes shows it."""
    sizes = [line.command.gpus_per_node or 0 for line in lines.of.values()]
    for line in lines.of.values():
        if (nodes := line.flags.nnodes or 1) > 1:
            sizes.append(server_of(Server("prefill"), line).gpus // nodes)
    return max(sizes) or None


def server_of(server: Server, line: Line, chosen: Collection[str] = ()) -> Server:
    flags, role = line.flags, server.role
    # Before SGLang 1.0, attention DP was --dp-size with --enable-dp-attention.
    attn_dp = flags.attn_dp_size or (flags.dp_size if flags.enable_dp_attention else None)
    return replace(
        server,
        tp=server.tp if f"{role}_tp" in chosen else flags.tp_size or server.tp,
        attn_dp=server.attn_dp if f"{role}_attn_dp" in chosen else attn_dp or server.attn_dp,
        pp=flags.pp_size or 1,
        dp=1 if flags.enable_dp_attention else flags.dp_size or 1,
        ep=flags.ep_size or 1,
        redundant_experts=flags.ep_num_redundant_experts or 0,
        moe_a2a_backend=None if flags.moe_a2a_backend == "none" else flags.moe_a2a_backend,
        whole_dense_mlps=flags.moe_dense_tp_size == 1,
        dp_lm_head=flags.enable_dp_lm_head,
        prefill_cp=bool(flags.enable_prefill_cp),
        cp_strategy=flags.cp_strategy if role == "prefill" else None,
        attn_cp=flags.attn_cp_size or 1,
        kv_sharding=bool(flags.enable_kv_cache_sharding),
        layer_split=bool(flags.enable_dsa_cache_layer_split),
        dcp=flags.dcp_size or 1,
        speculation=_speculation(flags),
        tuning=_tuning(line, role, chosen),
    )


def _speculation(flags: argparse.Namespace) -> Speculation | None:
    if flags.speculative_algorithm is None:
        return None
    wanted = Speculation(
        algorithm=flags.speculative_algorithm.upper(),
        num_steps=flags.speculative_num_steps or Speculation.num_steps,
        eagle_topk=flags.speculative_eagle_topk or Speculation.eagle_topk,
        draft_model_path=flags.speculative_draft_model_path,
        draft_model_revision=flags.speculative_draft_model_revision,
        replay_len=flags.enable_linear_replayssm_spec
        * (flags.linear_replayssm_cache_len or _REPLAY_LEN),
    )
    tokens = flags.speculative_num_draft_tokens
    if not wanted.has_draft:
        return replace(wanted, num_draft_tokens=tokens or _NGRAM_TOKENS)
    # A draft without branches has one token for each step, whatever the flag says.
    is_tree = wanted.eagle_topk > 1 and tokens
    return replace(wanted, num_draft_tokens=tokens if is_tree else wanted.num_steps + 1)


def _tuning(line: Line, role: str, chosen: Collection[str]) -> Tuning:
    flags = line.flags
    values: dict[str, Any] = {
        field.name: getattr(flags, field.name, None) for field in fields(Tuning)
    }
    values |= {
        "attention_backend": flags.attention_backend or flags.decode_attention_backend,
        "dsa_backend": getattr(flags, f"dsa_{role}_backend"),
        "disable_hybrid_swa_memory": flags.disable_hybrid_swa_memory or None,
        "radix_cache": flags.disaggregation_decode_enable_radix_cache
        if role == "decode"
        else not flags.disable_radix_cache,
        "is_mapped": asks_for_mapped_wire(line.environ) or None,
        "reuse": is_asked_for(line.environ),
    }
    # On the mapped wire, the default does not follow the GPU.
    if _STAGING in line.environ or values["is_mapped"]:
        given = {_STAGING: line.environ.get(_STAGING, "")}
        values["staging_mb"] = Settings.from_env(given).staging_mb
    # The options that set a limit are for decode alone.
    prevailing = {name for name in chosen if role == "decode" or name not in _LIMITS}
    values = {name: value for name, value in values.items() if name not in prevailing}
    return Tuning(**values)
