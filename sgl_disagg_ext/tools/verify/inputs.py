"""The prompts and sampling settings that a verification's flags describe."""

from pathlib import Path
from typing import Any

import msgspec

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.verify.answers import Sampling, SavedAnswers, read_answers
from sgl_disagg_ext.tools.workload.openai_request import OpenAiRequest
from sgl_disagg_ext.tools.workload.prompts import Prompt, read_prompts
from sgl_disagg_ext.tools.workload.synthetic import random_tokens

DEFAULT_SYNTHETIC_PROMPTS = 32


def saved_reference(reference: str) -> SavedAnswers | None:
    """The answers in the file that `--reference` names, or None if it names a server."""
    is_host_and_port = ":" in reference and reference.rpartition(":")[2].isdigit()
    return None if "://" in reference or is_host_and_port else read_answers(Path(reference))


def file_prompts(path: Path, field: str | None, template: str | None) -> list[Prompt]:
    prompts = read_prompts(path, field)
    if template is None:
        return prompts
    if "{prompt}" not in template:
        raise DisaggError("--template must hold {prompt}, where each prompt goes")
    wrapped = []
    for prompt in prompts:
        if isinstance(prompt.content, OpenAiRequest):
            raise DisaggError(
                f"--template needs text, and {prompt.origin} is a chat or a batch line"
            )
        if not isinstance(prompt.content, str):
            raise DisaggError(f"--template needs text, and {prompt.origin} has token ids")
        content = unescape(template).replace("{prompt}", prompt.content)
        wrapped.append(msgspec.structs.replace(prompt, content=content))
    return wrapped


def synthetic_prompts(count: int, longest: int, vocab_size: int, seed: int) -> list[Prompt]:
    """Lengths run evenly up to `longest`, so that prompts end at many offsets within a page."""
    lengths = [max(1, longest * number // count) for number in range(1, count + 1)]
    return [
        Prompt(random_tokens(length, vocab_size, seed, index), f"synthetic:{index + 1}")
        for index, length in enumerate(lengths)
    ]


def choose_sampling(saved: SavedAnswers | None, **flags: Any) -> Sampling:
    """Saved answers fix the settings: under others, the outputs would rightly differ."""
    given = {name: value for name, value in flags.items() if value}
    if saved is None:
        return Sampling(**given)
    for name, value in given.items():
        if value != (fixed := getattr(saved.header.sampling, name)):
            flag = "--" + name.replace("_", "-")
            raise DisaggError(f"{saved.path} was saved with {name} = {fixed}; leave {flag} out")
    return saved.header.sampling


def unescape(text: str) -> str:
    """Shells pass `\\n` as two characters."""
    return text.replace("\\n", "\n")
