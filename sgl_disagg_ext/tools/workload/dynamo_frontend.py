"""Dynamo's frontend has only OpenAI's routes, and refuses the fields that it does not know."""

from typing import Any

# How it names itself in its list of models.
OWNER = "nvidia"

_PLAIN_FIELDS = {"text", "input_ids", "sampling_params", "stream", "cache_salt"}


def body_for_dynamo(body: dict[str, Any], model: str) -> dict[str, Any]:
    """A request for `/generate` becomes a completion, if that can say the same."""
    body = {name: value for name, value in body.items() if name not in ("rid", "extra_key")}
    if "sampling_params" in body and body.keys() <= _PLAIN_FIELDS:
        sampling = dict(body.pop("sampling_params"))
        prompt = body.pop("text" if "text" in body else "input_ids")
        body |= {"model": model, "prompt": prompt, "max_tokens": sampling.pop("max_new_tokens")}
        body |= sampling | ({"stream_options": {"include_usage": True}} if "stream" in body else {})
    if salt := body.pop("cache_salt", None):
        body["nvext"] = {**body.get("nvext", {}), "cache_salt": salt}
    return body
