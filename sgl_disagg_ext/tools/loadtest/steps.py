"""Turns a scenario into steps: lists of requests, each at one level of load."""

import itertools
import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sgl_disagg_ext.tools.loadtest.scenario import MAX_CONCURRENCY, Scenario
from sgl_disagg_ext.tools.workload.client import generate_body
from sgl_disagg_ext.tools.workload.driver import Request
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompts import Content, Prompt, read_prompts
from sgl_disagg_ext.tools.workload.synthetic import random_tokens, spread_lengths
from sgl_disagg_ext.tools.workload.trace import read_trace, scaled_length, trace_tokens
from sgl_disagg_ext.tools.workload.trace_units import trace_units

logger = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 16
DEFAULT_REQUESTS = 200

# Each use of the seed draws from a stream of its own.
_PREFIX, _PROMPT, _INPUT_LENGTH, _OUTPUT_LENGTH, _ARRIVAL, _WARMUP = range(2, 8)


@dataclass(frozen=True)
class Step:
    name: str
    concurrency: int
    requests: list[Request]
    has_text: bool
    has_chat: bool = False


def plan_steps(scenario: Scenario) -> list[Step]:
    """Reads every input file, so a bad line is found before anything is sent."""
    replayed = _trace_requests(scenario, Path(scenario.trace)) if scenario.trace else []
    prompts = (
        read_prompts(Path(scenario.prompts), scenario.prompt_field) if scenario.prompts else []
    )
    has_text = any(prompt.needs_tokenizer for prompt in prompts)
    openai = [prompt.content for prompt in prompts if isinstance(prompt.content, OpenAiRequest)]
    has_chat = any(request.is_chat for request in openai)
    if limited := sum(request.limits_output for request in openai):
        logger.warning(
            "%d of %d prompts set their own max_tokens, which --output-len does not change.",
            limited,
            len(prompts),
        )
    rates = [] if replayed else scenario.rate
    steps = []
    levels = itertools.product(rates or [0.0], scenario.concurrency or [0])
    for number, (rate, concurrency) in enumerate(levels):
        if replayed:
            name, requests = "trace", replayed
        else:
            name = f"{rate:g} req/s" if rate else ""
            requests = _paced_requests(scenario, prompts, rate, number)
        if concurrency or not name:
            concurrency = concurrency or DEFAULT_CONCURRENCY
            name = f"{name}, at most {concurrency}" if name else f"concurrency {concurrency}"
        steps.append(Step(name, concurrency or MAX_CONCURRENCY, requests, has_text, has_chat))
    return steps


def warmup_requests(scenario: Scenario, chat: bool = False) -> list[Request]:
    """Short prompts that share nothing with the measured ones, except a chat's template."""

    def content(number: int) -> Content | OpenAiRequest:
        tokens = random_tokens(16, scenario.vocab_size, scenario.seed, _WARMUP, number)
        if chat:
            return OpenAiRequest({"messages": [{"role": "user", "content": str(tokens[:4])}]})
        return tokens

    return [_request(scenario, partial(content, n), 4, None) for n in range(scenario.warmup)]


def _trace_requests(scenario: Scenario, path: Path) -> list[Request]:
    trace = read_trace(path)
    requests = []
    scale, vocab_size, seed = scenario.input_scale, scenario.vocab_size, scenario.seed
    block_tokens, ticks_per_second = trace_units(
        path, trace, scenario.block_tokens, scenario.time_unit
    )
    for number, entry in enumerate(trace[: scenario.requests]):
        length = scaled_length(entry.input_length, scale)
        length = min(length, scenario.max_input_len or length)
        tokens = partial(trace_tokens, entry, number, length, scale, vocab_size, seed, block_tokens)
        output_length = scaled_length(entry.output_length, scenario.output_scale)
        due = (entry.timestamp - trace[0].timestamp) / ticks_per_second * scenario.time_scale
        requests.append(_request(scenario, tokens, output_length, due))
    return requests


def _paced_requests(
    scenario: Scenario, prompts: list[Prompt], rate: float, step: int
) -> list[Request]:
    count = scenario.requests or len(prompts) or DEFAULT_REQUESTS
    seed, spread = scenario.seed, scenario.length_spread
    input_lengths = spread_lengths(scenario.input_len, spread, count, seed, _INPUT_LENGTH)
    output_lengths = spread_lengths(scenario.output_len, spread, count, seed, _OUTPUT_LENGTH)
    gaps = np.random.default_rng([seed, _ARRIVAL]).exponential(size=count)
    arrivals = (np.cumsum(gaps) - gaps[0]).tolist()

    def content(index: int) -> Content | OpenAiRequest:
        if prompts:
            return prompts[index % len(prompts)].content
        length, vocab_size = input_lengths[index], scenario.vocab_size
        # New tokens in each step, or the later steps of a sweep would measure the prefix cache.
        prefix = random_tokens(min(length, scenario.shared_prefix), vocab_size, seed, _PREFIX, step)
        return prefix + random_tokens(length - len(prefix), vocab_size, seed, _PROMPT, step, index)

    return [
        _request(
            scenario, partial(content, index), length, arrivals[index] / rate if rate else None
        )
        for index, length in enumerate(output_lengths)
    ]


def _request(
    scenario: Scenario,
    content: Callable[[], Content | OpenAiRequest],
    output_length: int,
    due: float | None,
) -> Request:
    def body() -> dict[str, Any]:
        prompt = content()
        if isinstance(prompt, OpenAiRequest):
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            return prompt.with_defaults(output_length, ignore_eos=scenario.ignore_eos) | streamed
        sampling = {"max_new_tokens": output_length, "ignore_eos": scenario.ignore_eos}
        return generate_body(prompt, sampling, stream=True)

    return Request(body, due)
