"""Finds the prompt among a record's fields. A bad or ambiguous record raises `ValueError`."""

from typing import Any

from sgl_disagg_ext.tools.workload.openai_records import (
    batch_requests,
    chat_request,
    is_conversation,
    text_request,
)
from sgl_disagg_ext.tools.workload.record_fields import is_blank, take_settings

# In a training set, `text` and `input_ids` are the other fields joined, with the answer.
PROMPT_FIELDS = ("prompt", "question", "instruction", "messages", "input", "text", "input_ids")

_CONTEXTS = ("context", "passage", "article")
# Each data set words these into its prompts in a way of its own.
_OTHER_PARTS = (
    *("choices", "options", "history", "chat_history", "conversation", "conversations"),
    *("contexts", "passages", "document", "documents", "instructions", "parameters", "body"),
)


def take_prompts(fields: dict[str, Any], named: str | None) -> list[Any]:
    """What the record asks for. Only the fields that are not sent remain in `fields`."""
    wanted = (named,) if named else PROMPT_FIELDS
    present = [name for name in wanted if name in fields]
    name = next((name for name in present if not is_blank(fields[name])), next(iter(present), None))
    if name in (None, "body") and isinstance(fields.get("body"), dict):
        requests = batch_requests(fields)
        del fields["body"]
        if outside := take_settings(fields):
            raise ValueError(f"{min(outside)} is outside the body; move it there, or remove it")
        return requests
    if name is None and "role" in fields and "content" in fields:
        raise ValueError('this is a single message; write each chat as {"messages": [...]}')
    if name is None:
        raise ValueError(
            f"no prompt under {', '.join(wanted)}; this record has "
            f"{', '.join(key[:40] for key in list(fields)[:10]) or 'no values'}. "
            "Name the field with --prompt-field"
        )
    prompt = fields.pop(name)
    if name == "instruction":
        prompt = _alpaca_prompt(prompt, fields, bool(named))
    if isinstance(prompt, str) and prompt.strip():
        prompt = _with_context(prompt, fields, context_first=name != "instruction")
    settings = take_settings(fields)
    if not named:
        _refuse_other_parts(name, prompt, fields)
    # Text under `messages` is a plain prompt only if the user has named that field.
    if is_conversation(prompt) or (name == "messages" and not named):
        return [chat_request(prompt, settings)]
    return [text_request(prompt, settings) if settings else prompt]


def _alpaca_prompt(instruction: Any, fields: dict[str, Any], named: bool) -> Any:
    """The instruction, then the input that it is about. Either may be blank.

    A record with `input_ids` in place of `input` has been tokenized, so the ids are its whole
    prompt, unless the user has `named` the instruction as the field to read.
    """
    if not named and "input" not in fields and "input_ids" in fields:
        return fields.pop("input_ids")
    parts = (instruction, fields.pop("input", ""))
    for part in parts:
        if not isinstance(part, str):
            return part  # Token ids are a whole prompt, and the caller refuses anything else.
    return "\n\n".join(part for part in parts if part.strip())


def _with_context(prompt: str, fields: dict[str, Any], context_first: bool) -> str:
    for name in _CONTEXTS:
        if isinstance(fields.get(name), str):
            context = fields.pop(name)
            if context.strip() not in prompt:
                prompt = f"{context}\n\n{prompt}" if context_first else f"{prompt}\n\n{context}"
    return prompt


def _refuse_other_parts(name: str, prompt: Any, fields: dict[str, Any]) -> None:
    """Another field that could be the prompt, or part of it, must add nothing."""
    sent = _wording(prompt)
    for other in (*PROMPT_FIELDS, *_CONTEXTS, *_OTHER_PARTS):
        if other not in fields or other == "input_ids" or is_blank(fields[other]):
            continue
        parts = _wording(fields[other])
        is_sent = parts and all(any(part in text for text in sent) for part in parts)
        is_rendering = other == "text" and all(text in str(fields[other]) for text in sent)
        if not (is_sent or is_rendering):
            raise ValueError(
                f"has {other} beside {name}, and only one of them can be sent. "
                "Join them, or name the one to send with --prompt-field"
            )


def _wording(value: Any) -> list[str]:
    """The paragraphs of a text, or of a conversation before its last answer."""
    if is_conversation(value) and all(isinstance(message, dict) for message in value):
        asked = value[:-1] if value[-1].get("role") == "assistant" else value
        value = "\n\n".join(str(message.get("content", message)) for message in asked)
    return [part.strip() for part in value.split("\n\n", 100)] if isinstance(value, str) else []
