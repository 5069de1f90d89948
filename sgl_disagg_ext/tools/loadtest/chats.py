"""What the user says in each turn of a load test's chat."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.scenario import Scenario
from sgl_disagg_ext.tools.workload.driver import Attempt
from sgl_disagg_ext.tools.workload.openai_records import chat_request
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompts import Content, Prompt
from sgl_disagg_ext.tools.workload.synthetic import random_tokens, random_words, spread_lengths
from sgl_disagg_ext.tools.workload.turns import Messages, next_body, split_turns


@dataclass(frozen=True)
class Script:
    opening: Callable[[], Content | OpenAiRequest]
    scenario: Scenario
    key: tuple[int, ...]
    """With the seed, it decides the made-up messages."""
    recorded: Sequence[Messages] = ()
    """What a file has for the later turns. Made-up messages follow them."""

    def follow(self, attempt: Attempt, body: dict[str, Any]) -> dict[str, Any]:
        return next_body(body, attempt.answer, self._message(attempt.turn, "input_ids" in body))

    def _message(self, after_turn: int, as_ids: bool) -> Content | Messages:
        if after_turn < len(self.recorded):
            return self.recorded[after_turn]
        scenario = self.scenario
        key = (scenario.seed, *self.key, after_turn)
        (length,) = spread_lengths(scenario.message_len, scenario.length_spread, 1, *key, 0)
        if as_ids:
            return random_tokens(length, scenario.vocab_size, *key)
        return random_words(length, *key)


def script_of(content: Content | OpenAiRequest, scenario: Scenario, *key: int) -> Script:
    """The script of a prompt from a file."""
    if scenario.turns == 1 or not (isinstance(content, OpenAiRequest) and content.is_chat):
        return Script(lambda: content, scenario, key)
    first, *later = split_turns(content.body["messages"], scenario.turns)
    opening = OpenAiRequest(content.body | {"messages": first})
    return Script(lambda: opening, scenario, key, later)


def made_up_chat(*parts: str) -> OpenAiRequest:
    return OpenAiRequest({"messages": [{"role": "user", "content": " ".join(parts).strip()}]})


def as_chat(prompt: Prompt) -> Prompt:
    """For --chat-api: a prompt of text becomes the user's message."""
    content = prompt.content
    if isinstance(content, OpenAiRequest) and content.is_chat:
        return prompt
    settings = dict(content.body) if isinstance(content, OpenAiRequest) else {"prompt": content}
    if not isinstance(text := settings.pop("prompt"), str):
        raise DisaggError(f"--chat-api needs text, and {prompt.origin} has token ids")
    try:
        chat = chat_request([{"role": "user", "content": text}], settings)
    except ValueError as error:
        raise DisaggError(f"with --chat-api, {prompt.origin}: {error}") from None
    return msgspec.structs.replace(prompt, content=chat)
