"""Turns a scenario into steps: lists of requests, each at one level of load."""

import itertools
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.chats import Script, as_chat, made_up_chat, script_of
from sgl_disagg_ext.tools.loadtest.scenario import MAX_CONCURRENCY, MAX_REQUESTS, Scenario
from sgl_disagg_ext.tools.workload.client import generate_body
from sgl_disagg_ext.tools.workload.driver import ONE_TURN, Request, Turns
from sgl_disagg_ext.tools.workload.openai_request import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    GENERATE_PATH,
    OpenAiRequest,
    endpoint_of,
)
from sgl_disagg_ext.tools.workload.prompts import Content, Prompt, read_prompts
from sgl_disagg_ext.tools.workload.synthetic import (
    MAX_LENGTH,
    random_tokens,
    random_words,
    spread_lengths,
)
from sgl_disagg_ext.tools.workload.trace import read_trace, scaled_length, trace_tokens
from sgl_disagg_ext.tools.workload.turns import check_continuable, is_token_ids

logger = logging.getLogger(__name__)

DEFAULT_CONCURRENCY = 16
DEFAULT_REQUESTS = 200
# The client holds the prompt of every request that is in flight.
MAX_TOKENS_IN_FLIGHT = 2**27
_CHARACTERS_PER_TOKEN = 4
# Fresh servers were measured to reach their pace in about this many waves of requests.
_WARMUP_WAVES = 3

# Each use of the seed draws from a stream of its own.
_PREFIX, _PROMPT, _INPUT_LENGTH, _OUTPUT_LENGTH, _ARRIVAL, _WARMUP, _MESSAGE = range(2, 9)


@dataclass(frozen=True)
class Requests:
    """Each is made when it is asked for, so that a long run starts at once."""

    count: int
    make: Callable[[int], Request]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> Request:
        return self.make(index)

    def __iter__(self) -> Iterator[Request]:
        return map(self.make, range(self.count))


@dataclass(frozen=True)
class Step:
    name: str
    requests: Requests
    """The first turn of each chat."""
    sharing: int = 1
    """This many requests in a row may share prefixes. The next ones start cold again."""
    mean_tokens: float = 1.0
    concurrency: int = MAX_CONCURRENCY
    has_text: bool = False
    openai_endpoints: tuple[str, ...] = ()
    has_token_ids: bool = True
    turns: Turns = ONE_TURN

    @property
    def planned(self) -> int:
        return len(self.requests) * self.turns.count


def plan_steps(scenario: Scenario) -> list[Step]:
    """Reads every input file, so a bad line is found before anything is sent."""
    load = _trace_load(scenario, Path(scenario.trace)) if scenario.trace else None
    prompts = _read_prompts(scenario)
    if prompts:
        load = _file_load(scenario, prompts)
    rates = [] if scenario.trace else scenario.rate
    levels = list(itertools.product(rates or [0.0], scenario.concurrency or [0]))
    count = len(load.requests) if load else scenario.requests or DEFAULT_REQUESTS
    turns = ONE_TURN if scenario.trace else Turns(scenario.turns, scenario.think_time)
    if count * turns.count * len(levels) > MAX_REQUESTS:
        flags = "--requests or --turns" if turns.count > 1 else "--requests"
        raise DisaggError(
            f"{len(levels)} steps of {count * turns.count:,} requests are more than a run's limit "
            f"of {MAX_REQUESTS:,} requests; lower {flags}, or split the sweep"
        )
    steps = []
    for number, (rate, concurrency) in enumerate(levels):
        step = _with_turns(load or _made_up_load(scenario, count, number), turns, scenario)
        steps.append(_capped(_paced(step, rate, scenario.seed) if rate else step, concurrency))
    return steps


def trial_step(scenario: Scenario, endpoint: str) -> Step:
    """One short prompt that shares nothing with the measured ones, except a chat's template."""
    tokens = random_tokens(16, scenario.vocab_size, scenario.seed, _WARMUP, 0)
    text = str(tokens[:4])
    by_endpoint: dict[str, Content | OpenAiRequest] = {
        GENERATE_PATH: tokens,
        CHAT_PATH: OpenAiRequest({"messages": [{"role": "user", "content": text}]}),
        COMPLETIONS_PATH: OpenAiRequest({"prompt": text}),
    }
    request = _request(scenario, lambda: by_endpoint[endpoint], 4)
    return Step("warm-up", Requests(1, lambda _: request))


def rehearsal_step(steps: list[Step], warmup: int | None) -> Step:
    """The first requests of the step with the most in flight, without waiting for their times."""
    step = max(steps, key=lambda step: step.concurrency)
    paced = step.requests[0].due is not None
    concurrency = min(step.concurrency, DEFAULT_CONCURRENCY) if paced else step.concurrency
    total = warmup or _WARMUP_WAVES * max(concurrency, DEFAULT_CONCURRENCY)
    # Each turn of a chat is a wave, so a few turns stand for them all.
    turns = Turns(max(1, min(step.turns.count, _WARMUP_WAVES, total - 1)))
    # The trial is the first request of the total.
    count = min((total - 1) // turns.count, len(step.requests))
    requests = Requests(count, lambda index: replace(step.requests[index], due=None))
    return replace(step, name="warm-up", requests=requests, concurrency=concurrency, turns=turns)


def _read_prompts(scenario: Scenario) -> list[Prompt]:
    return read_prompts(Path(scenario.prompts), scenario.prompt_field) if scenario.prompts else []


def _trace_load(scenario: Scenario, path: Path) -> Step:
    entries, block_tokens = read_trace(
        path, scenario.requests, scenario.time_unit, scenario.block_tokens
    )
    scale, vocab_size, seed = scenario.input_scale, scenario.vocab_size, scenario.seed
    lengths = [scaled_length(entry.input_length, scale) for entry in entries]
    if longest := scenario.max_input_len:
        lengths = [min(length, longest) for length in lengths]
    if max(lengths) > MAX_LENGTH:
        raise DisaggError(
            f"--input-scale {scale:g} makes a prompt of {max(lengths):,} tokens, and the limit is "
            f"{MAX_LENGTH:,}; lower it, or pass --max-input-len"
        )

    def request(index: int) -> Request:
        entry, length = entries[index], lengths[index]
        tokens = partial(trace_tokens, entry, index, length, scale, vocab_size, seed, block_tokens)
        output_length = scaled_length(entry.output_length, scenario.output_scale)
        return _request(scenario, tokens, output_length, entry.timestamp * scenario.time_scale)

    count = len(entries)
    sharing = count if any(entry.hash_ids for entry in entries) else 1
    return Step("trace", Requests(count, request), sharing, sum(lengths) / count)


def _file_load(scenario: Scenario, prompts: list[Prompt]) -> Step:
    count = scenario.requests or len(prompts)
    if scenario.chat_api:
        prompts = list(map(as_chat, prompts))
    if scenario.turns > 1:
        check_continuable(prompts)
    contents = [prompt.content for prompt in prompts]
    openai = [content for content in contents if isinstance(content, OpenAiRequest)]
    if limited := sum(request.limits_output for request in openai):
        logger.warning(
            "%d of %d prompts set their own max_tokens, which --output-len does not change.",
            limited,
            len(prompts),
        )
    sent = contents[:count]

    def script(index: int) -> Script:
        return script_of(contents[index % len(contents)], scenario, _MESSAGE, index)

    return Step(
        "",
        _with_output_lengths(scenario, count, script),
        sharing=len(contents),
        mean_tokens=sum(map(_estimate_tokens, sent)) / len(sent),
        has_text=any(prompt.needs_tokenizer for prompt in prompts),
        openai_endpoints=tuple(sorted({endpoint_of(request.body) for request in openai})),
        has_token_ids=any(map(is_token_ids, sent)),
    )


def _estimate_tokens(content: Content | OpenAiRequest) -> float:
    return len(content) if isinstance(content, list) else len(str(content)) / _CHARACTERS_PER_TOKEN


def _made_up_load(scenario: Scenario, count: int, step: int) -> Step:
    seed, vocab_size = scenario.seed, scenario.vocab_size
    lengths = spread_lengths(scenario.input_len, scenario.length_spread, count, seed, _INPUT_LENGTH)

    def content(index: int) -> Content | OpenAiRequest:
        shared = min(lengths[index], scenario.shared_prefix)
        own = lengths[index] - shared
        # New tokens in each step keep a sweep's steps apart even under --warm-cache.
        prefix_key, own_key = (seed, _PREFIX, step), (seed, _PROMPT, step, index)
        if scenario.chat_api:
            return made_up_chat(random_words(shared, *prefix_key), random_words(own, *own_key))
        prefix = random_tokens(shared, vocab_size, *prefix_key)
        return prefix + random_tokens(own, vocab_size, *own_key)

    def script(index: int) -> Script:
        return Script(partial(content, index), scenario, (_MESSAGE, step, index))

    requests = _with_output_lengths(scenario, count, script)
    load = Step("", requests, count if scenario.shared_prefix else 1, scenario.input_len)
    if scenario.chat_api:
        return replace(load, has_text=True, has_token_ids=False, openai_endpoints=(CHAT_PATH,))
    return load


def _with_output_lengths(
    scenario: Scenario, count: int, script: Callable[[int], Script]
) -> Requests:
    spread = scenario.length_spread
    lengths = spread_lengths(scenario.output_len, spread, count, scenario.seed, _OUTPUT_LENGTH)

    def request(index: int) -> Request:
        own = script(index)
        return replace(_request(scenario, own.opening, lengths[index]), follow=own.follow)

    return Requests(count, request)


def _with_turns(step: Step, turns: Turns, scenario: Scenario) -> Step:
    """A chat is counted at the length of its last prompt, which the client then holds."""
    last = step.mean_tokens + (turns.count - 1) * (scenario.output_len + scenario.message_len)
    if turns.count > 1 and last > MAX_LENGTH:
        raise DisaggError(
            f"a chat of {turns.count:,} turns ends with a prompt of {last:,.0f} tokens, and the "
            f"limit is {MAX_LENGTH:,}; lower --turns, --output-len or --message-len"
        )
    return replace(step, turns=turns, mean_tokens=last)


def _paced(step: Step, rate: float, seed: int) -> Step:
    """The same requests, with Poisson arrivals."""
    gaps = np.random.default_rng([seed, _ARRIVAL]).exponential(size=len(step.requests))
    arrivals = (np.cumsum(gaps) - gaps[0]) / rate

    def request(index: int) -> Request:
        return replace(step.requests[index], due=float(arrivals[index]))

    name = f"{rate:g} {'chats' if step.turns.count > 1 else 'req'}/s"
    return replace(step, name=name, requests=Requests(len(arrivals), request))


def _capped(step: Step, concurrency: int) -> Step:
    """A step has a name already if its requests have arrival times. It then needs no cap."""
    most = max(1, int(MAX_TOKENS_IN_FLIGHT / step.mean_tokens))
    if step.name and not concurrency:
        return replace(step, concurrency=min(most, MAX_CONCURRENCY))
    concurrency = concurrency or DEFAULT_CONCURRENCY
    if (in_flight := min(concurrency, len(step.requests))) > most:
        raise DisaggError(
            f"{in_flight:,} prompts of {step.mean_tokens:,.0f} tokens are more than the limit of "
            f"{MAX_TOKENS_IN_FLIGHT:,} tokens in flight; lower --concurrency to {most:,}"
        )
    name = f"{step.name}, at most {concurrency}" if step.name else f"concurrency {concurrency}"
    return replace(step, name=name, concurrency=concurrency)


def _request(
    scenario: Scenario,
    content: Callable[[], Content | OpenAiRequest],
    output_length: int,
    due: float | None = None,
) -> Request:
    def body() -> dict[str, Any]:
        prompt = content()
        if isinstance(prompt, OpenAiRequest):
            streamed = {"stream": True, "stream_options": {"include_usage": True}}
            return prompt.with_defaults(output_length, ignore_eos=scenario.ignore_eos) | streamed
        sampling = {"max_new_tokens": output_length, "ignore_eos": scenario.ignore_eos}
        return generate_body(prompt, sampling, stream=True)

    return Request(body, due)
