"""Asks one endpoint for its answers to all the prompts."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from rich.console import Console

from sgl_disagg_ext.tools.verify.answers import Answer, Sampling, answer_from
from sgl_disagg_ext.tools.workload.client import Client, generate_body
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis
from sgl_disagg_ext.tools.workload.driver import Attempt, Driver, Ending, Limits, Request, Status
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.progress import show_progress
from sgl_disagg_ext.tools.workload.prompts import Prompt
from sgl_disagg_ext.tools.workload.reply import RequestFailed

TOP_LOGPROBS = 5


@dataclass
class Collected:
    """By prompt index. A prompt with neither an answer nor a failure was not sent."""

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
    prompts: list[Prompt],
    sampling: Sampling,
    limits: Limits,
    interrupt: asyncio.Event,
    console: Console,
    on_answer: Callable[[int, Answer], None] = lambda index, answer: None,
) -> Collected:
    """`on_answer` may refuse an answer by raising `RequestFailed`."""
    collected = Collected()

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

    requests = [Request(partial(_body, prompt, sampling)) for prompt in prompts]
    with show_progress(console, title, len(prompts)) as on_tick:
        outcome = await Driver(client, requests, limits, on_end, on_tick).run(interrupt)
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
