"""Applies start-up's rules to a launch line, and keeps every refusal rather than the first."""

import argparse
import contextlib
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.settings import BUILT_IN_NAMES, Settings
from sgl_disagg_ext.tools.check import launch_line
from sgl_disagg_ext.tools.planning.source import find_model
from sgl_disagg_ext.wire.mapped.obstacles import export_obstacle
from sgl_disagg_ext.wire.mooncake.transport import TransportRequest


class Refusal(Struct):
    problem: str
    remedy: str


class Verdict(Struct):
    format: int = 1
    refusals: list[Refusal] = []
    notes: list[str] = []


def judge(words: Sequence[str], environ: Mapping[str, str]) -> Verdict:
    """The line is judged as if it chose this backend, whichever it names."""
    flags, assigned = launch_line.read(words)
    if not flags.model_path:
        raise ConfigError(
            "The launch line has no --model-path",
            fix="Run: sgl-disagg check -- --model-path MODEL FLAGS",
        )
    model = find_model(flags.model_path, flags.revision).config.values
    environ, verdict, settings = {**environ, **assigned}, Verdict(), Settings()
    for feature in unsupported.unsupported_features(flags, environ):
        with _noting_refusal(verdict):
            raise unsupported.refusal(feature)
    with _noting_refusal(verdict):
        unsupported.refuse_unsupported_model(model)
    with _noting_refusal(verdict):
        unsupported.refuse_idle_extra_buffer(flags)
    with _noting_refusal(verdict):
        settings = Settings.from_env(environ)
    with _noting_refusal(verdict):
        _check_transport(flags, environ, settings)
    verdict.notes = list(_notes(flags, environ, settings))
    return verdict


def _check_transport(
    flags: argparse.Namespace, environ: Mapping[str, str], settings: Settings
) -> None:
    if not settings.is_mapped:
        TransportRequest.resolve(settings, flags.disaggregation_ib_device, False, environ)
    elif flags.disaggregation_mode == "decode" and (obstacle := export_obstacle(environ)):
        raise obstacle


@contextlib.contextmanager
def _noting_refusal(verdict: Verdict) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        problem = str(error).removesuffix(error.fix).rstrip(". ")
        verdict.refusals.append(Refusal(problem, error.fix or "Correct it, or unset it."))


def _notes(
    flags: argparse.Namespace, environ: Mapping[str, str], settings: Settings
) -> Iterator[str]:
    backend = flags.disaggregation_transfer_backend or "mooncake"
    if backend in BUILT_IN_NAMES and not settings.replace_mooncake:
        yield "This line loads the built-in backend. Set SGL_DISAGG_REPLACE_MOONCAKE=1."
    elif backend not in (*BUILT_IN_NAMES, BACKEND_NAME):
        yield (
            f"This line loads {backend}. Make it --disaggregation-transfer-backend "
            "mooncake, and set SGL_DISAGG_REPLACE_MOONCAKE=1."
        )
    if flags.disaggregation_mode not in ("prefill", "decode"):
        yield "It has no --disaggregation-mode of prefill or decode, so it would transfer nothing."
    if settings.is_mapped and flags.disaggregation_ib_device:
        yield "The mapped wire uses no adapter, so --disaggregation-ib-device has no effect."
    for name in unsupported.IGNORED_VARIABLES:
        if name in environ:
            yield unsupported.IGNORED_NOTE % name
