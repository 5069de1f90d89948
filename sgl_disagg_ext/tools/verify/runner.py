"""Gets reference answers from a server or a file, and checks the target against them."""

import contextlib
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path

from rich.console import Console

from sgl_disagg_ext import __version__
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.verify.answers import (
    ANSWERS_FORMAT,
    MAX_ANSWER_TOKENS,
    Answer,
    AnswersHeader,
    LaterTurn,
    Sampling,
    SavedAnswer,
    is_usable_reference,
)
from sgl_disagg_ext.tools.verify.chats import Chat, name_turn
from sgl_disagg_ext.tools.verify.collect import collect
from sgl_disagg_ext.tools.verify.compare import default_tolerance
from sgl_disagg_ext.tools.verify.findings import Findings, judge
from sgl_disagg_ext.tools.workload.causes import count_causes
from sgl_disagg_ext.tools.workload.client import Client, ServerInfo, connect
from sgl_disagg_ext.tools.workload.driver import Limits, interrupt_event
from sgl_disagg_ext.tools.workload.reply import RequestFailed
from sgl_disagg_ext.tools.workload.store import RecordWriter
from sgl_disagg_ext.tools.workload.target import Target


class Interrupted(DisaggError):
    """Ctrl-C came before the reference had answered every prompt."""


@dataclass(frozen=True)
class Reference:
    server: ServerInfo
    answers: list[Answer]
    """To every turn, chat by chat."""


@dataclass(frozen=True)
class LiveReference:
    target: Target
    concurrency: int
    save: Path | None
    overwrite: bool


@dataclass(frozen=True)
class Verification:
    chats: list[Chat]
    sampling: Sampling
    limits: Limits
    console: Console
    routing_header: str | None = None

    async def check(
        self, target: Target, source: Reference | LiveReference, tolerance: float | None
    ) -> Findings:
        # The target is reached first, so a mistyped URL does not cost a whole reference run.
        async with connect(target) as client:
            self._check_tokenizer(client)
            if isinstance(source, LiveReference):
                _check_independent(client, source.target)
            reference = source if isinstance(source, Reference) else await self.ask(source)
            with interrupt_event() as interrupt:
                answers = await collect(
                    "target",
                    client,
                    self.chats,
                    self.sampling,
                    self.limits,
                    interrupt,
                    self.console,
                    carried=reference.answers,
                    routing_header=self.routing_header,
                )
        servers = [reference.server, *client.servers]
        models = sorted({Path(server.model_path).name for server in servers if server.model_path})
        if len(models) > 1:
            self.console.print(f"Note: the servers name different models: {models}", soft_wrap=True)
        if tolerance is None:
            tolerance = default_tolerance(server.dtype for server in servers)
        return judge(self.chats, reference.answers, answers, client, tolerance)

    async def ask(self, source: LiveReference) -> Reference:
        """The reference server's answer to every turn. If so asked, a chat is saved as it ends."""
        writer, tokens, turns = None, 0, self.chats[0].turns
        answers: list[list[Answer]] = [[] for _ in self.chats]

        def on_answer(index: int, answer: Answer) -> None:
            nonlocal tokens
            if (tokens := tokens + len(answer.choices)) > MAX_ANSWER_TOKENS:
                raise DisaggError(
                    f"the reference's answers have more than the limit of {MAX_ANSWER_TOKENS:,} "
                    "tokens; lower --limit, --turns or --max-new-tokens"
                )
            if not is_usable_reference(answer):
                raise RequestFailed("a log-probability is NaN or infinite")
            number = index // turns
            answers[number].append(answer)
            if writer and len(answers[number]) == turns:
                chat, (first, *later) = self.chats[number], answers[number]
                rest = list(map(LaterTurn, chat.messages, later))
                writer.write(SavedAnswer(number, chat.prompt, first, rest))

        limits = replace(self.limits, concurrency=source.concurrency)
        async with connect(source.target) as client, contextlib.AsyncExitStack() as stack:
            self._check_tokenizer(client)
            server = client.servers[0]
            if source.save:
                now = datetime.now(timezone.utc).isoformat(timespec="seconds")
                header = AnswersHeader(
                    now, __version__, server, self.sampling, len(self.chats), turns
                )
                writer = RecordWriter(source.save, ANSWERS_FORMAT, header, source.overwrite)
                stack.callback(writer.close)
            interrupt = stack.enter_context(interrupt_event())
            got = await collect(
                "reference",
                client,
                self.chats,
                self.sampling,
                limits,
                interrupt,
                self.console,
                on_answer,
            )
            whole = sum(len(own) == turns for own in answers)
            if writer and whole == len(self.chats):
                writer.finish()
        if whole < len(self.chats):
            causes = count_causes(cause for _, cause in got.failures.values())
            lines = [f"{count} × {cause}" for cause, count in list(causes.items())[:5]]
            if got.failures:
                number, turn = divmod(min(got.failures), turns)
                first = name_turn(self.chats[number].prompt.origin, turn, turns)
                lines.append(f"The first is {first}.")
                if turn:
                    lines.append("If the chat outgrew the model's context, lower --turns.")
            raise (Interrupted if got.ending == "interrupted" else DisaggError)(
                f"the reference answered {whole} of {len(self.chats)} prompts, "
                "so nothing was compared:\n" + "\n".join(lines)
            )
        return Reference(server, [answer for own in answers for answer in own])

    def _check_tokenizer(self, client: Client) -> None:
        if self.sampling.stop or any(chat.prompt.needs_tokenizer for chat in self.chats):
            client.require_tokenizer()


def _check_independent(target: Client, reference: Target) -> None:
    """A plain server may be compared with itself, to measure its rounding."""
    is_same_router = target.has_gateway and reference.url == target.target.url
    if is_same_router or reference.url in (*target.target.prefill, *target.target.decode):
        raise DisaggError(
            f"--reference {reference.url} is part of the target, so a fault would be in both "
            "answers; name a plain server"
        )
