"""The records of chat files and OpenAI batch files. A bad one raises `ValueError`."""

from typing import Annotated, Any

import msgspec

from sgl_disagg_ext.tools.workload.openai_request import (
    CHAT_PATH,
    COMPLETIONS_PATH,
    OpenAiRequest,
)
from sgl_disagg_ext.tools.workload.record_fields import CHAT_ONLY, COMPLETION_ONLY

# These say how a request travels, which the command and the router decide.
_TRANSPORT_FIELDS = frozenset(
    {"stream", "stream_options", "rid", "bootstrap_host", "bootstrap_port", "bootstrap_room"}
)
# OpenAI's roles, and then the two that SGLang adds.
_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "root", "latest_reminder")
_COUNTS = ("max_tokens", "max_completion_tokens", "n")

_Count = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


def given_fields(record: dict[str, Any]) -> dict[str, Any]:
    """The fields that are not null, under their names in lower case."""
    fields: dict[str, Any] = {}
    for key, value in record.items():
        if value is not None and fields.setdefault(key.strip().lower(), value) is not value:
            raise ValueError(f"{key[:40]!r} is given twice, in two spellings")
    return fields


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def text_request(prompt: Any, settings: dict[str, Any]) -> OpenAiRequest:
    """A completion, or else a chat of one message, if a setting exists only for chats."""
    for_chat = sorted(settings.keys() & {"system", *CHAT_ONLY})
    if not for_chat:
        return _request({"prompt": prompt, **settings})
    if not isinstance(prompt, str) or not prompt.strip():
        raise ValueError(f"{for_chat[0]} can be sent only with a prompt of text")
    return chat_request([{"role": "user", "content": prompt}], settings)


def chat_request(conversation: Any, settings: dict[str, Any]) -> OpenAiRequest:
    """A training example ends with the answer that the model should give, which is left out."""
    messages = _messages(conversation)
    while messages and messages[-1]["role"] == "assistant":
        if settings.get("continue_final_message") or messages[-1].get("prefix"):
            break  # The model is asked to continue this message.
        messages.pop()
    if not messages:
        raise ValueError("the conversation has only the assistant's messages")
    if misplaced := sorted(settings.keys() & COMPLETION_ONLY):
        raise ValueError(f"{misplaced[0]} cannot be sent with a chat; remove it")
    body = {"messages": messages, **settings}
    if system := body.pop("system", None):
        if messages[0]["role"] != "system":
            messages.insert(0, _message(0, {"role": "system", "content": system}))
        elif messages[0]["content"] != system:
            raise ValueError("system differs from the conversation's own system message")
    return _request(body)


def expansion(record: Any) -> tuple[int, int]:
    """How many requests a record stands for, and the size of the settings that they repeat."""
    body = given_fields(record).get("body") if isinstance(record, dict) else None
    if not isinstance(body, dict):
        return 1, 0
    settings = given_fields(body)
    count = len(_listed(settings.pop("prompt", None)))
    return count, (count - 1) * len(str(settings)) if count > 1 else 0


def batch_requests(line: dict[str, Any]) -> list[OpenAiRequest]:
    """A completion may list several prompts. Each becomes a request, as each needs a room."""
    body = given_fields(line["body"])
    url = str(line.get("url") or (CHAT_PATH if "messages" in body else COMPLETIONS_PATH))
    # Azure's batch files leave out the /v1.
    path = url.strip().partition("?")[0].rstrip("/")
    if not path.endswith("/completions"):
        raise ValueError(f"its url is {url}; only {CHAT_PATH} and {COMPLETIONS_PATH} are sent")
    is_chat = path.endswith("/chat/completions")
    wanted, unwanted = ("messages", "prompt") if is_chat else ("prompt", "messages")
    if wanted not in body or unwanted in body:
        raise ValueError(f"the body of a request to {url} must have {wanted}, and no {unwanted}")
    if is_chat:
        return [_request(body | {"messages": _messages(body["messages"])})]
    return [_request(body | {"prompt": prompt}) for prompt in _listed(body["prompt"])]


def _listed(prompts: Any) -> list[Any]:
    is_several = isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)
    return prompts if is_several else [prompts]


def _messages(conversation: Any) -> list[dict[str, Any]]:
    if not isinstance(conversation, list):
        raise ValueError(f"messages must be a list, not {str(conversation)[:60]}")
    if not conversation:
        raise ValueError("the conversation is empty")
    return [_message(number, message) for number, message in enumerate(conversation, 1)]


def _message(number: int, value: Any) -> dict[str, Any]:
    message = given_fields(value) if isinstance(value, dict) else {}
    role = message.get("role")
    if not isinstance(role, str) or not role.strip():
        raise ValueError(f"message {number} needs a role and a content: {str(value)[:60]}")
    role = role.strip().lower()
    if role not in _ROLES:
        raise ValueError(f"message {number} has the role {role[:30]!r}; use {', '.join(_ROLES)}")
    # An assistant's message may be a tool call alone.
    content = message.get("content", "" if role == "assistant" else None)
    if not isinstance(content, str | list):
        raise ValueError(f"message {number} needs text or a list of parts as its content")
    return message | {"role": role}


def _request(fields: dict[str, Any]) -> OpenAiRequest:
    body = {name: value for name, value in fields.items() if name not in _TRANSPORT_FIELDS}
    for name in _COUNTS:
        if name in body:
            try:
                body[name] = msgspec.convert(body[name], _Count, strict=False)
            except msgspec.ValidationError:
                found = str(body[name])[:60]
                raise ValueError(f"{name} must be a whole number above 0, not {found}") from None
    if body.get("n", 1) > 1:
        raise ValueError(
            f"n is {body['n']}, and disaggregated servers give one answer to a request; "
            "repeat the record instead"
        )
    return OpenAiRequest(body)
