"""What start-up accepts, and an operator should know before switching."""

import math
from collections.abc import Callable, Iterator
from typing import TypeVar

from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.launch_rules import asked_transport, peer_timeout
from sgl_disagg_ext.plugin.reuse.rules import is_asked_for
from sgl_disagg_ext.tools.deployments.line import Line
from sgl_disagg_ext.tools.planning.architectures import read_model
from sgl_disagg_ext.tools.planning.config import Config, ModelError

# Each is a problem and its remedy.
Hazards = Iterator[tuple[str, str]]
Number = TypeVar("Number", int, float)

_PREFIX = "SGLANG_DISAGGREGATION_"
_LONGEST_SILENCE, _LONGEST_WAIT = 300, 3600
# The timeout that each side applies, and what it waits for.
_WAITS = {
    "prefill": ("BOOTSTRAP_TIMEOUT", "decode to ask for a request"),
    "decode": ("WAITING_TIMEOUT", "prefill to send a request"),
}
# docs/support.md lists these as never run on a server, by the start of the architecture's name.
_UNRUN_MODELS = {
    "DeepseekV4": "DeepSeek-V4",
    "Inkling": "Inkling",
    "KimiK3": "Kimi-K3",
    "MiniMaxM3": "MiniMax-M3",
}
_VERIFY = "Compare the pair's answers with a plain server's first: sgl-disagg verify."


def _timeouts(line: Line, _model: Config) -> Hazards:
    interval = _number(line, "HEARTBEAT_INTERVAL", float, 5.0)
    silence = peer_timeout(interval, _number(line, "HEARTBEAT_MAX_FAILURE", int, 2))
    if silence > _LONGEST_SILENCE:
        names = [f"{_PREFIX}HEARTBEAT_{name}" for name in ("MAX_FAILURE", "INTERVAL")]
        given = " and ".join(name for name in names if name in line.environ)
        yield (
            f"The heartbeat limit makes requests wait {_duration(silence)} for a frozen peer",
            f"Unset {given}, and they fail after 10 s.",
        )
    if line.role:
        name, what = _WAITS[line.role]
        if (wait := _number(line, name, int, 300)) > _LONGEST_WAIT:
            yield (
                f"{line.role.title()} waits up to {_duration(wait)} for a live {what}",
                f"Lower {_PREFIX}{name} to the longest queue that you expect. Its default is 300.",
            )


def _number(line: Line, name: str, kind: Callable[[str], Number], default: Number) -> Number:
    if (text := line.environ.get(_PREFIX + name)) is None:
        return default
    try:
        if not math.isfinite(number := kind(text)):
            raise ValueError
    except (ValueError, OverflowError):
        expected = "a whole number" if kind is int else "a number"
        raise ConfigError(f"{_PREFIX}{name}={text!r:.40} is not {expected}") from None
    return number


def _duration(seconds: float) -> str:
    units = (("days", 86400), ("hours", 3600), ("minutes", 60))
    unit, size = next(each for each in units if seconds >= 2 * each[1])
    return f"{seconds / size:,.1f} {unit}"


def _mamba_cap(line: Line, model: Config) -> Hazards:
    cap, running = line.flags.max_mamba_cache_size, line.flags.max_running_requests
    if line.role != "decode" or cap is None or not _may_have_state(model):
        return
    # With a radix cache, a request takes at least this many slots.
    most = cap // (3 if line.flags.disaggregation_decode_enable_radix_cache else 1)
    asked = f", not the {running:,} of --max-running-requests" if (running or 0) > most else ""
    yield (
        f"--max-mamba-cache-size {cap} is a cap here, where the built-in backend takes it as a "
        f"floor, so decode holds at most {most:,} requests at once{asked}",
        "Raise it to cover the running requests and those in transfer, or leave it out.",
    )


def _may_have_state(model: Config) -> bool:
    try:
        return read_model(model).has_state
    except ModelError:
        return True


def _unrun(line: Line, model: Config) -> Hazards:
    flags, text = line.flags, model.section("text_config")
    architecture = str(model.values.get("architectures"))
    named = [name for start, name in _UNRUN_MODELS.items() if f"'{start}" in architecture]
    is_sparse, is_latent = (model.has(f) or text.has(f) for f in ("index_topk", "kv_lora_rank"))
    dtype = str(flags.kv_cache_dtype)
    features = {
        "sparse attention (DSA)": is_sparse and not named,
        f"--kv-cache-dtype {dtype}": "fp4" in dtype or "mxfp8" in dtype,
        "--enable-kv-cache-sharding": flags.enable_kv_cache_sharding,
        "--enable-dsa-cache-layer-split": flags.enable_dsa_cache_layer_split,
        "--dcp-size beside MLA": is_latent and (flags.dcp_size or 1) > 1,
    }
    for feature in (*named, *(name for name, is_on in features.items() if is_on)):
        yield f"No server has run this backend with {feature}", _VERIFY


def _unrun_hardware(line: Line, _model: Config) -> Hazards:
    if not str(line.flags.device).startswith("cpu"):
        transport = asked_transport(line.environ)
        yield f"No server has run this backend on GPUs (transport: {transport})", _VERIFY


def _dynamo(line: Line, _model: Config) -> Hazards:
    is_checked = line.command.variables.get("DYN_HEALTH_CHECK_ENABLED", "").lower() in ("1", "true")
    if line.command.is_dynamo and line.role == "decode" and not is_checked:
        yield (
            "Without its health check, Dynamo never restarts a decode whose memory is withheld",
            "Set DYN_HEALTH_CHECK_ENABLED=true on decode.",
        )


OF_SERVER = [_timeouts, _mamba_cap, _unrun, _unrun_hardware, _dynamo]


def of_pair(prefill: Line, decode: Line) -> Hazards:
    paths = prefill.flags.model_path, decode.flags.model_path
    if all(paths) and paths[0] != paths[1]:
        yield (
            f"Prefill loads {paths[0]}, and decode {paths[1]}",
            "Make sure that they hold the same weights, or every request will be refused.",
        )
    if is_asked_for(prefill.environ) != is_asked_for(decode.environ):
        yield (
            "Only one side has SGL_DISAGG_REUSE, so nothing is pulled",
            "Set it on both, or on neither.",
        )
    has_draft = str(decode.flags.speculative_algorithm).upper() not in ("NONE", "NGRAM")
    if has_draft and prefill.flags.speculative_algorithm is None:
        yield (
            "Only decode has a draft, so it lacks the prompt's KV and fewer tokens are accepted",
            "Give prefill the same --speculative flags.",
        )
