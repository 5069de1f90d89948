"""Asks one endpoint for its answers to all the turns of all the chats."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rich.console import Console

from sgl_disagg_ext.tools.verify.answers import Answer, Sampling, answer_from
from sgl_disagg_ext.tools.verify.chats import Chat
from sgl_disagg_ext.tools.workload.client import Client, generate_body
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.driver import (
    Attempt,
    Driver,
    Ending,
    Limits,
    Request,
    Status,
    Turns,
)
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.progress import show_progress
from sgl_disagg_ext.tools.workload.prompts import Prompt
from sgl_disagg_ext.tools.workload.reply import Reply, RequestFailed
from sgl_disagg_ext.tools.workload.turns import next_body

TOP_LOGPROBS = 5


@dataclass
class Collected:
    """By a turn's index, chat by chat. A turn with neither an answer nor a failure was not sent."""

    answers: dict[int, Answer] = field(default_factory=dict)
    failures: dict[int, tuple[Status, str]] = field(default_factory=dict)
    retractions: dict[int, int] = field(default_factory=dict)
    pairings: dict[int, tuple[str | None, str | None]] = field(default_factory=dict)
    """The prefill and the decode server, unless a router chose them."""
    ending: Ending = "completed"
    diagnosis: Diagnosis | None = None


async def collect(
    title: str,
    client: Client,
    chats: list[Chat],
    sampling: Sampling,
    limits: Limits,
    interrupt: asyncio.Event,
    console: Console,
    on_answer: Callable[[int, Answer], None] = lambda index, answer: None,
    carried: list[Answer] | None = None,
    routing_header: str | None = None,
) -> Collected:
    """`on_answer` may refuse an answer by raising `RequestFailed`.

    A later turn carries the endpoint's own answers, unless `carried` has those of another. Two
    endpoints thus get the same prompts even where their answers differ.
    """
    collected, turns, run = Collected(), chats[0].turns, secrets.token_hex(8)

    def follow(attempt: Attempt, body: dict[str, Any]) -> dict[str, Any]:
        answer = carried[attempt.index] if carried else answer_from(attempt.reply or Reply())
        return next_body(body, answer.transcript(), chats[attempt.chat].messages[attempt.turn])

    def request(number: int, chat: Chat) -> Request:
        headers = {routing_header: f"verify-{run}-{number}"} if routing_header else {}
        return Request(partial(_body, chat.prompt, sampling), None, follow, headers)

    def on_end(attempt: Attempt) -> None:
        index = attempt.index
        if attempt.status != "done" or attempt.reply is None:
            collected.failures[index] = attempt.status, attempt.cause or "no reply"
            return
        try:
            answer = answer_from(attempt.reply)
            on_answer(index, answer)
        except RequestFailed as error:
            collected.failures[index] = "failed", str(error)
            return
        collected.answers[index] = answer
        collected.retractions[index] = attempt.reply.meta_info.num_retractions or 0
        collected.pairings[index] = attempt.route.prefill_url, attempt.route.decode_url

    requests = [request(number, chat) for number, chat in enumerate(chats)]
    with show_progress(console, title, len(chats) * turns) as on_tick:
        driver = Driver(client, requests, limits, on_end, on_tick, Turns(turns))
        outcome = await driver.run(interrupt)
    collected.ending, collected.diagnosis = outcome.ending, outcome.diagnosis
    return collected


def _body(prompt: Prompt, sampling: Sampling) -> dict[str, Any]:
    if isinstance(prompt.content, OpenAiRequest):
        return _openai_body(prompt.content, sampling)
    params: dict[str, Any] = {
        "max_new_tokens": sampling.max_new_tokens,
        "ignore_eos": sampling.ignore_eos,
    }
    if sampling.stop:
        params["stop"] = sampling.stop
    # Not streamed: each event would repeat all the log-probabilities before it.
    return generate_body(prompt.content, params, return_logprob=True, top_logprobs_num=TOP_LOGPROBS)


def _openai_body(request: OpenAiRequest, sampling: Sampling) -> dict[str, Any]:
    """The request keeps its own settings, except those that would spoil the comparison."""
    stop = {"stop": sampling.stop} if sampling.stop else {}
    body = request.with_defaults(sampling.max_new_tokens, ignore_eos=sampling.ignore_eos, **stop)
    body["temperature"] = 0
    if request.is_chat:
        # Only `meta_info` counts retractions. A router drops the option that asks for it.
        return body | {"logprobs": True, "top_logprobs": TOP_LOGPROBS, "return_meta_info": True}
    return body | {"logprobs": TOP_LOGPROBS, "echo": False}
