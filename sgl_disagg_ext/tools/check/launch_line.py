"""Reads the flags that concern us from one server's command, and passes over all the others."""

import argparse
import re
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import msgspec

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.unsupported import FLAGS, FLAGS_OF_ONE_SIDE
from sgl_disagg_ext.tools.workload.textfile import read_text

_MAX_CONFIG_BYTES = 1 << 20
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)

# The type of each flag that takes a value. The other flags of the rules are switches.
_VALUES = {
    "attn_cp_size": int,
    "config": str,
    "cp_kv_layout": str,
    "dcp_size": int,
    "device": str,
    "disaggregation_decode_allocation_policy": str,
    "disaggregation_decode_host_receive_threshold": float,
    "disaggregation_ib_device": str,
    "disaggregation_mode": str,
    "disaggregation_transfer_backend": str,
    "dllm_algorithm": str,
    "mamba_radix_cache_strategy": str,
    "model_path": str,
    "revision": str,
    "speculative_algorithm": str,
}
_SWITCHES = ("disaggregation_decode_enable_radix_cache",)

# SGLang's aliases, and the spellings of its earlier releases.
_OTHER_SPELLINGS = {
    "attn_cp_size": ("--attention-context-parallel-size",),
    "dcp_size": ("--decode-context-parallel-size",),
    "enable_prefill_cp": (
        "--enable-prefill-context-parallel",
        "--enable-dsa-prefill-context-parallel",
        "--enable-nsa-prefill-context-parallel",
    ),
    "mamba_radix_cache_strategy": ("--mamba-scheduler-strategy",),
    "model_path": ("--model",),
}


class Flag(NamedTuple):
    """A flag that a caller reads beside those of the rules. One with no type is a switch."""

    type: Callable[[str], Any] | None = None
    other_spellings: tuple[str, ...] = ()


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"The launch line cannot be read: {message}")


def parser(more: Mapping[str, Flag] | None = None) -> argparse.ArgumentParser:
    """Like SGLang's own, it takes the beginning of a flag for the flag."""
    built = _Parser(add_help=False)
    rules = chain(FLAGS, *FLAGS_OF_ONE_SIDE.values())
    names = sorted({*_VALUES, *_SWITCHES, *(name for name, _, _ in rules)})
    flags = {name: Flag(_VALUES.get(name), _OTHER_SPELLINGS.get(name, ())) for name in names}
    for name, flag in {**flags, **(more or {})}.items():
        spellings = f"--{name.replace('_', '-')}", *flag.other_spellings
        if flag.type:
            built.add_argument(*spellings, type=flag.type)
        else:
            built.add_argument(*spellings, action="store_true")
    return built


def read(
    words: Sequence[str], more: Mapping[str, Flag] | None = None
) -> tuple[argparse.Namespace, dict[str, str]]:
    """The flags, and the variables that are assigned before the first flag."""
    first_flag = next((i for i, word in enumerate(words) if word.startswith("--")), len(words))
    assignments = filter(None, map(_ASSIGNMENT.fullmatch, words[:first_flag]))
    given = list(words[first_flag:])
    flags, _ = parser(more).parse_known_args(given)
    if flags.config:
        flags, _ = parser(more).parse_known_args([*_words_in(Path(flags.config)), *given])
    return flags, {match[1]: match[2] for match in assignments}


def _words_in(path: Path) -> list[str]:
    """The flags of the YAML file that SGLang's --config takes."""
    try:
        values = msgspec.yaml.decode(read_text(path, _MAX_CONFIG_BYTES), type=dict[str, Any])
    except (msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} does not map flags to values in YAML: {error}") from None
    flags = {f"--{name.replace('_', '-')}": value for name, value in values.items()}
    # No flag of ours takes a list or a mapping.
    return [
        flag if value is True else f"{flag}={value}"
        for flag, value in flags.items()
        if value is not False and isinstance(value, str | int | float)
    ]
