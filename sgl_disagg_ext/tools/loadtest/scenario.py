"""What a load test sends and when, from a TOML file and flags."""

import difflib
import os
import re
import reprlib
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.routing_key import DEFAULT_HEADER, check_header
from sgl_disagg_ext.tools.workload.synthetic import MAX_LENGTH, SAFE_VOCAB_SIZE
from sgl_disagg_ext.tools.workload.textfile import InputError, read_text
from sgl_disagg_ext.tools.workload.trace_units import TimeUnit
from sgl_disagg_ext.tools.workload.turns import MAX_TURNS

MAX_CONCURRENCY = 16_384
MAX_REQUESTS = 1_000_000
MAX_STEPS = 1000
_MAX_FILE_BYTES = 2**16
# The TOML parser's time and memory grow with the square of a dotted key's length.
_MAX_LINE_CHARACTERS = 1000

_Positive = Annotated[float, Meta(gt=0, le=1e9)]
_Length = Annotated[int, Meta(ge=1, le=MAX_LENGTH)]
_Scale = Annotated[float, Meta(gt=0, le=100)]


class Scenario(msgspec.Struct, frozen=True):
    """Each field is a key of a scenario file, and the flag of the same name."""

    prompts: str | None = None
    prompt_field: str | None = None
    trace: str | None = None
    requests: Annotated[int, Meta(ge=1, le=MAX_REQUESTS)] | None = None
    concurrency: list[Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)]] = []
    rate: list[Annotated[float, Meta(ge=1e-6, le=1e9)]] = []
    input_len: _Length = 512
    output_len: _Length = 128
    length_spread: Annotated[float, Meta(ge=0, le=1)] = 0.0
    shared_prefix: Annotated[int, Meta(ge=0, le=MAX_LENGTH)] = 0
    vocab_size: Annotated[int, Meta(ge=2, le=2**31)] = SAFE_VOCAB_SIZE
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    time_scale: Annotated[float, Meta(ge=0, le=1e6)] = 1.0
    input_scale: _Scale = 1.0
    output_scale: _Scale = 1.0
    max_input_len: _Length | None = None
    ignore_eos: bool = True
    warmup: Annotated[int, Meta(ge=0, le=1000)] | None = None
    flush_cache: bool = False
    slo_ttft_ms: _Positive = 2000.0
    slo_tpot_ms: _Positive = 100.0
    request_timeout: _Positive = 600.0
    stall_timeout: _Positive = 60.0
    time_unit: TimeUnit | None = None
    block_tokens: _Length | None = None
    warm_cache: bool = False
    turns: Annotated[int, Meta(ge=1, le=MAX_TURNS)] = 1
    think_time: Annotated[float, Meta(ge=0, le=86_400)] = 0.0
    message_len: _Length = 32
    chat_api: bool = False
    routing_key: bool = False
    routing_header: str = DEFAULT_HEADER


# The settings that mean something for only some sources of prompts.
_SOURCES_OF = {
    "prompt_field": ("prompts",),
    "input_len": ("synthetic",),
    "output_len": ("synthetic", "prompts"),
    "length_spread": ("synthetic", "prompts"),
    "shared_prefix": ("synthetic",),
    "vocab_size": ("synthetic", "trace"),
    "rate": ("synthetic", "prompts"),
    "turns": ("synthetic", "prompts"),
    "think_time": ("synthetic", "prompts"),
    "message_len": ("synthetic", "prompts"),
    "chat_api": ("synthetic", "prompts"),
    "time_scale": ("trace",),
    "time_unit": ("trace",),
    "block_tokens": ("trace",),
    "input_scale": ("trace",),
    "output_scale": ("trace",),
    "max_input_len": ("trace",),
}


def load_scenario(path: Path | None, flags: dict[str, Any]) -> Scenario:
    """The file's settings, overridden by each flag that is not None."""
    settings = _read_file(path) if path else {}
    given = {name: value for name, value in flags.items() if value is not None}
    for source in (settings, given):
        if "routing_header" in source:
            source.setdefault("routing_key", True)
    if "prompts" in given or "trace" in given:
        settings = {name: settings[name] for name in settings.keys() - {"prompts", "trace"}}
    for name, value in given.items():
        try:
            settings[name] = _checked(name, value, from_flag=True)
        except msgspec.ValidationError as error:
            raise DisaggError(f"{_flag(name)} {value!s:.60}: {_problem(error)}") from None
    scenario = Scenario(**settings)
    _check_combination(scenario, given)
    return scenario


def _read_file(path: Path) -> dict[str, Any]:
    text = read_text(path, _MAX_FILE_BYTES)
    for number, line in enumerate(text.split("\n"), 1):
        if len(line) > _MAX_LINE_CHARACTERS and not _is_comment(line):
            problem = f"longer than the limit of {_MAX_LINE_CHARACTERS:,} characters a line"
            raise InputError(path, problem, number)
    try:
        document = msgspec.toml.decode(text)
    except (msgspec.DecodeError, RecursionError) as error:
        raise InputError(path, f"not valid TOML: {error}{_faulty_line(text, error)}") from None
    if not document:
        raise InputError(path, "holds no settings")
    settings = {}
    for key, value in document.items():
        name = key.replace("-", "_")
        if name not in Scenario.__struct_fields__:
            close = difflib.get_close_matches(name.lower(), Scenario.__struct_fields__, 1)
            hint = f"; did you mean {close[0]}?" if close else ""
            raise InputError(path, f"unknown setting {key}{hint}")
        try:
            settings[name] = _checked(name, value, from_flag=False)
        except msgspec.ValidationError as error:
            raise InputError(path, f"{key} = {reprlib.repr(value)}: {_problem(error)}") from None
        if name in ("prompts", "trace"):
            if not isinstance(value, str) or not value.strip() or "\0" in value:
                raise InputError(path, f"{key} = {reprlib.repr(value)}: expected a file's name")
            settings[name] = str(path.parent / os.path.expanduser(value))
    return settings


def _is_comment(line: str) -> bool:
    """Three quotes could end a string that began above, and settings could follow them."""
    return line.lstrip().startswith("#") and '"""' not in line and "'''" not in line


def _faulty_line(text: str, error: Exception) -> str:
    """With escapes, which show a no-break space or a curly quote for what it is."""
    found = re.search(r"\(at line (\d+), column \d+\)$", str(error))
    return ": " + ascii(text.split("\n")[int(found[1]) - 1][:100]) if found else ""


def _checked(name: str, value: Any, from_flag: bool) -> Any:
    if isinstance(value, Path):
        value = str(value)
    if name in ("concurrency", "rate") and not isinstance(value, list):
        value = [part.strip() for part in value.split(",")] if from_flag else [value]
    return getattr(msgspec.convert({name: value}, Scenario, strict=False), name)


def _check_combination(scenario: Scenario, given: dict[str, Any]) -> None:
    if scenario.prompts and scenario.trace:
        raise DisaggError("give --prompts or --trace, not both")
    if len(scenario.concurrency) > 1 and len(scenario.rate) > 1:
        raise DisaggError("sweep --concurrency or --rate, not both")
    if (steps := max(len(scenario.concurrency), len(scenario.rate))) > MAX_STEPS:
        raise DisaggError(f"a sweep of {steps:,} steps is more than the limit of {MAX_STEPS:,}")
    source = "trace" if scenario.trace else "prompts" if scenario.prompts else "synthetic"
    for name in given:
        if source not in _SOURCES_OF.get(name, (source,)):
            what = "on synthetic prompts" if source == "synthetic" else f"with --{source}"
            raise DisaggError(f"{_flag(name)} has no effect {what}")
    for name in ("think_time", "message_len"):
        if name in given and scenario.turns == 1:
            raise DisaggError(f"{_flag(name)} has no effect without --turns of 2 or more")
    if "vocab_size" in given and scenario.chat_api and source == "synthetic":
        raise DisaggError("--vocab-size has no effect with --chat-api, which sends words")
    check_header(scenario.routing_header)
    if source == "synthetic" and scenario.shared_prefix > scenario.input_len:
        raise DisaggError("--shared-prefix is part of --input-len, and cannot be longer")


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _problem(error: msgspec.ValidationError) -> str:
    return str(error).partition(" - at ")[0].replace("`", "").replace("Expected", "expected")
