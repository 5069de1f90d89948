"""Applies start-up's rules to each server and each pair, and keeps every finding."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal

from msgspec import Struct

from sgl_disagg_ext.errors import ConfigError, DisaggError, LayoutError
from sgl_disagg_ext.plugin import unsupported
from sgl_disagg_ext.plugin.launch_rules import launch_rules
from sgl_disagg_ext.plugin.reuse.rules import is_asked_for
from sgl_disagg_ext.tools.check import hazards, pairs, switching
from sgl_disagg_ext.tools.deployments.flags import RULED, RULED_WITH_REUSE
from sgl_disagg_ext.tools.deployments.inputs import Deployment, read_deployments
from sgl_disagg_ext.tools.deployments.line import Line, Untold
from sgl_disagg_ext.tools.planning.config import Config
from sgl_disagg_ext.tools.planning.sides import overridden
from sgl_disagg_ext.tools.planning.source import OutOfReach, Source, find_model

MAX_MODELS = 8
_GIVE_MODEL = "To judge the model too, give check a copy of its config.json with --model."


class Finding(Struct):
    problem: str
    remedy: str
    servers: list[str]


class Verdict(Struct):
    format: int = 1
    verdict: Literal["accepted", "refused", "could not tell"] = "accepted"
    servers: list[str] = []
    refusals: list[Finding] = []
    # What could not be judged.
    doubts: list[Finding] = []
    # What keeps the servers from loading this backend.
    changes: list[Finding] = []
    # What start-up accepts, and may cost dearly later.
    hazards: list[Finding] = []
    notes: list[str] = []


def judge(words: Sequence[str], environ: Mapping[str, str], model: str | None = None) -> Verdict:
    """Each server is judged as if it chose this backend, whichever it names.

    `model` takes the place of the model that the servers name.
    """
    judgement = _Judgement(find_model(model) if model else None)
    for deployment in read_deployments(words, environ):
        judgement.add(deployment)
    return judgement.conclude()


def without_verdict(error: DisaggError) -> Verdict:
    """For input that cannot be read at all."""
    return Verdict(verdict="could not tell", doubts=[Finding(*_parts(error), [])])


def _parts(error: DisaggError) -> tuple[str, str]:
    return str(error).removesuffix(error.fix).rstrip(". "), error.fix


def _name(line: Line) -> str:
    role = line.role or "server"
    return f"{role} ({line.command.origin})" if line.command.origin else role


class _Judgement:
    def __init__(self, model: Source | None) -> None:
        self._verdict, self._model = Verdict(), model
        self._found: dict[tuple[str, str, str], Finding] = {}
        self._models: dict[tuple[str, str | None], Source | OutOfReach] = {}

    def add(self, deployment: Deployment) -> None:
        servers = [pairs.Server(line, self._judge_server(line)) for line in deployment]
        for prefill, decode in pairs.among(servers):
            for rule in pairs.RULES:
                with self._noting(prefill.line, decode.line):
                    rule(prefill, decode)
            for problem, remedy in hazards.of_pair(prefill.line, decode.line):
                self._note("hazards", problem, remedy, prefill.line, decode.line)
        if len(roles := {line.role for line in deployment} - {None}) == 1:
            self._verdict.notes.append(
                f"Only {roles.pop()} was given, so the two sides were not compared."
            )

    def conclude(self) -> Verdict:
        verdict = self._verdict
        verdict.notes = list(dict.fromkeys(verdict.notes))
        if verdict.refusals or verdict.doubts:
            verdict.verdict = "refused" if verdict.refusals else "could not tell"
        return verdict

    def _judge_server(self, line: Line) -> Source | None:
        self._verdict.servers.append(_name(line))
        for rule in (*launch_rules(line.flags, line.environ), lambda: switching.check_name(line)):
            with self._noting(line):
                rule()
        ruled = RULED | (RULED_WITH_REUSE if is_asked_for(line.environ) else {})
        for name in line.untold.keys() & ruled.keys():
            self._note("doubts", line.untold[name], "Give it a value that SGLang takes.", line)
        for unread in line.command.unread:
            remedy = "Give its file too, or write its flags and variables into the line."
            self._note("doubts", f"check cannot see {unread}", remedy, line)
        source, config = None, Config("", {})
        with self._noting(line):
            source = self._source(line)
            config = overridden(source.config, line.flags.json_model_override_args)
            unsupported.refuse_unsupported_model(config.values)
        for kind, finders in (("changes", [switching.changes]), ("hazards", hazards.OF_SERVER)):
            for finder in finders:
                with self._noting(line):
                    for problem, remedy in finder(line, config):
                        self._note(kind, problem, remedy, line)
        with self._noting(line):
            self._verdict.notes += switching.notes(line)
        return source

    def _source(self, line: Line) -> Source:
        if self._model is not None:
            return self._model
        if (path := line.flags.model_path) is None:
            problem = line.untold.get("model_path", "The line has no --model-path")
            raise Untold(problem, fix=_GIVE_MODEL)
        key = path, None if os.path.exists(path) else line.flags.revision
        if key not in self._models and len(self._models) < MAX_MODELS:
            try:
                self._models[key] = find_model(*key)
            except OutOfReach as error:
                self._models[key] = error
        found = self._models.get(key, f"check looks up at most {MAX_MODELS} models")
        if not isinstance(found, Source):
            raise Untold(f"The model is out of reach: {str(found).rstrip('.')}", fix=_GIVE_MODEL)
        return found

    @contextlib.contextmanager
    def _noting(self, *lines: Line) -> Iterator[None]:
        try:
            yield
        except (ConfigError, LayoutError) as error:
            problem, remedy = _parts(error)
            self._note("refusals", problem, remedy or "Correct it, or leave it out.", *lines)
        except DisaggError as error:
            self._note("doubts", *_parts(error), *lines)

    def _note(self, kind: str, problem: str, remedy: str, *lines: Line) -> None:
        """What several servers have in common is said once."""
        if (key := (kind, problem, remedy)) not in self._found:
            self._found[key] = Finding(problem, remedy, [])
            getattr(self._verdict, kind).append(self._found[key])
        servers = self._found[key].servers
        servers += [name for name in map(_name, lines) if name not in servers]
