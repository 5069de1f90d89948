"""Makes a chat's next request from its last one, the answer to that, and a new message."""

from itertools import pairwise
from typing import Any

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompts import Content, Prompt
from sgl_disagg_ext.tools.workload.reply import FunctionCall, RequestFailed
from sgl_disagg_ext.tools.workload.transcript import Transcript

MAX_TURNS = 1000

Messages = list[dict[str, Any]]


def is_token_ids(content: Content | OpenAiRequest) -> bool:
    prompt = content.body.get("prompt") if isinstance(content, OpenAiRequest) else content
    return isinstance(prompt, list)


def check_continuable(prompts: list[Prompt]) -> None:
    for prompt in prompts:
        if isinstance(prompt.content, OpenAiRequest) and is_token_ids(prompt.content):
            raise DisaggError(
                f"{prompt.origin} is a completion of token ids, and its answer comes only as "
                "text, so no turn can follow it. Give it as text, or without its settings"
            )


def next_body(
    body: dict[str, Any], answer: Transcript, message: Content | Messages
) -> dict[str, Any]:
    """`message` is token ids after token ids, text after text, and text or messages in a chat."""
    if "messages" in body:
        return _next_chat(body, answer, message)
    if "input_ids" in body:
        if not answer.ids:
            raise RequestFailed("the reply has no output_ids, which the next turn must carry")
        ids = body["input_ids"]
        earlier = msgspec.json.decode(ids) if isinstance(ids, msgspec.Raw) else ids
        return body | {"input_ids": [*earlier, *answer.ids, *message]}
    field = "text" if "text" in body else "prompt"
    earlier = "" if body.get("echo") else body[field]
    return body | {field: f"{earlier}{answer.text}\n\n{message}"}


def split_turns(messages: Messages, most: int) -> list[Messages]:
    """The messages that each turn adds, without the recorded answers that real ones replace.

    If the conversation has more turns than `most`, the first takes the earlier ones as recorded.
    """
    answers = [
        at
        for at, message in enumerate(messages[:-1])
        if at > 0
        and message["role"] == "assistant"
        and messages[at - 1]["role"] in ("user", "tool", "function")
        and messages[at + 1]["role"] == "user"
    ]
    cuts = [-1, *answers[max(0, len(answers) - most + 1) :], len(messages)]
    return [messages[start + 1 : end] for start, end in pairwise(cuts)]


def _next_chat(body: dict[str, Any], answer: Transcript, message: Any) -> dict[str, Any]:
    history, said = list(body["messages"]), _assistant_message(answer)
    last = history[-1]
    if last["role"] == "assistant" and (body.get("continue_final_message") or last.get("prefix")):
        said["content"] = _text_of(history.pop()) + said["content"]
    new = [{"role": "user", "content": message}] if isinstance(message, str) else message
    if calls := said.get("tool_calls"):
        # Chat templates expect a call's result next, so the new message stands for it.
        result = {"role": "tool", "content": _text_of(new[0])}
        new = [result | {"tool_call_id": call["id"]} for call in calls]
    continued = body | {"messages": [*history, said, *new]}
    if new[-1]["role"] != "assistant":
        continued.pop("continue_final_message", None)
    return continued


def _assistant_message(answer: Transcript) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": answer.text}
    if answer.reasoning:
        message["reasoning_content"] = answer.reasoning
    for number, call in enumerate(answer.tool_calls):
        function = call.function or FunctionCall()
        arguments = function.arguments or "{}"
        if function.name and _is_json_object(arguments):
            called = {"name": function.name, "arguments": arguments}
            whole = {"id": call.id or f"call_{number}", "type": "function", "function": called}
            message.setdefault("tool_calls", []).append(whole)
        else:
            # The limit on tokens cut this call short, and the server would refuse it as a call.
            message["content"] += function.arguments or ""
    return message


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(msgspec.json.decode(text), dict)
    except (msgspec.DecodeError, RecursionError):
        return False


def _text_of(message: dict[str, Any]) -> str:
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(str(part.get("text", "")) for part in content if isinstance(part, dict))
