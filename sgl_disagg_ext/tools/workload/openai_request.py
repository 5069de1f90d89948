"""A prompt that goes to one of SGLang's OpenAI endpoints, with the settings that came with it."""

from typing import Any

import msgspec

GENERATE_PATH = "/generate"
CHAT_PATH = "/v1/chat/completions"
COMPLETIONS_PATH = "/v1/completions"
MAX_DEPTH = 100

# The router refuses a completion that names no model, and SGLang takes this name for its own.
_DEFAULT_MODEL = "default"


class OpenAiRequest(msgspec.Struct, frozen=True):
    body: dict[str, Any]
    """It has either `messages` or a `prompt`."""

    def __post_init__(self) -> None:
        messages = self.body.get("messages", [])
        if not isinstance(messages, list) or not (messages or "prompt" in self.body):
            raise ValueError("a request needs a prompt or a list of messages")
        if not all(isinstance(message, dict) and "role" in message for message in messages):
            raise ValueError("each message needs a role")
        level: list[Any] = [self.body]
        for _ in range(MAX_DEPTH):
            inner = (value.values() if isinstance(value, dict) else value for value in level)
            level = [item for items in inner for item in items if isinstance(item, (dict, list))]
            if not level:
                return
        raise ValueError(f"nested more deeply than the limit of {MAX_DEPTH} levels")

    @property
    def is_chat(self) -> bool:
        return "messages" in self.body

    @property
    def limits_output(self) -> bool:
        return "max_tokens" in self.body or "max_completion_tokens" in self.body

    def with_defaults(self, max_tokens: int, **settings: Any) -> dict[str, Any]:
        """The body, greedy and with these settings wherever it does not have its own."""
        limit = {} if self.limits_output else {"max_tokens": max_tokens}
        return {"model": _DEFAULT_MODEL, "temperature": 0, **limit, **settings, **self.body}

    def __str__(self) -> str:
        if self.is_chat:
            return "\n".join(f"{m['role']}: {m.get('content', '')}" for m in self.body["messages"])
        return str(self.body["prompt"])


def endpoint_of(body: dict[str, Any]) -> str:
    """Each endpoint has its own name for the prompt, so a body shows where it goes."""
    if "messages" in body:
        return CHAT_PATH
    return COMPLETIONS_PATH if "prompt" in body else GENERATE_PATH
