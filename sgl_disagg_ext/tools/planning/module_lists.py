"""The lists by which a checkpoint names the modules that it packs or spares.

Each checkpoint has its own spelling. Names are brought to the one spelling of `tensors.py`, such
as `layers.3.mlp.experts.0.up_proj`.
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations

from sgl_disagg_ext.tools.planning import pattern_matcher
from sgl_disagg_ext.tools.planning.config import Config

_ROOTS = ("", "model.", "model.language_model.", "language_model.model.", "backbone.")
_ROOT = re.compile(r"^((model|language_model|backbone)\.)+")
_EXPERT_NUMBER = re.compile(r"(?<=experts\.)\d+")
_WILDCARD = re.compile(r"[*?[]")
_SPELLINGS = {
    **dict.fromkeys(("block_sparse_moe", "feed_forward", "ffn"), "mlp"),
    "attn": "self_attn",
    "head": "lm_head",
    "shared_expert": "shared_experts",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
    # Nemotron-H has one module in each layer, and calls every kind by this name.
    "mixer": "*",
}
_SPELLED_OTHERWISE = re.compile(rf"\b(?:{'|'.join(_SPELLINGS)})\b")


@dataclass(frozen=True, eq=False)
class Modules:
    """A name stands for all the modules below it. One without a layer may be in any."""

    plain: frozenset[str]
    globs: tuple[str, ...]
    expressions: tuple[str, ...]


def read_modules(names: Iterable[str]) -> Modules:
    """`names` may have wildcards, or be expressions after `re:`."""
    listed = set(names)
    written = {name for name in listed if name.startswith("re:")}
    one_expert = {_EXPERT_NUMBER.sub("0", name) for name in listed - written}
    spelled = {_respelled(_ROOT.sub("", name), any_word="*") for name in one_expert}
    wild = set(filter(_WILDCARD.search, spelled))
    return Modules(
        frozenset(spelled - wild),
        tuple(f"{'' if name.startswith('layers.') else '*'}.{name}.*" for name in wild),
        tuple(_respelled(name.removeprefix("re:"), any_word=r"\w+") for name in written),
    )


def members(
    lists: Sequence[Modules], names: Sequence[str], origin: Config
) -> dict[Modules, set[str]]:
    """Those of the tensors' `names` that each list has."""
    patterns = tuple((each.globs, each.expressions) for each in lists)
    has_patterns = any(map(any, patterns))
    matched = _match(patterns, tuple(names)) if has_patterns else [[] for _ in lists]
    if matched is None:
        raise origin.error(
            f"its modules' patterns take over {pattern_matcher.CPU_SECONDS} s or "
            f"{pattern_matcher.MEMORY_BYTES >> 20} MiB to match; simplify or remove them"
        )
    if isinstance(matched, str):
        raise origin.error(f"a module's regular expression is not valid: {matched:.200}")
    ways = {name: set(_ways_to_name(name)) for name in names}
    return {
        each: {*found, *(name for name in names if not each.plain.isdisjoint(ways[name]))}
        for each, found in zip(lists, matched, strict=True)
    }


@lru_cache(maxsize=16)
def _match(patterns: tuple[object, ...], names: tuple[str, ...]) -> list[list[str]] | str | None:
    """The matches of each list; or why a pattern is not valid; or None if they cost too much."""
    command = [sys.executable, "-I", "-S", pattern_matcher.__file__]
    job = json.dumps([patterns, names, _ROOTS]).encode()
    finished = subprocess.run(command, input=job, capture_output=True)
    return None if finished.returncode else json.loads(finished.stdout)


def _ways_to_name(name: str) -> Iterator[str]:
    """Each run of its words. The layers of an MTP module are not the model's own."""
    words = name.split(".")
    for start, end in combinations(range(len(words) + 1), 2):
        way = ".".join(words[start:end])
        if start == 0 or not way.startswith("layers."):
            yield way


def _respelled(name: str, any_word: str) -> str:
    return _SPELLED_OTHERWISE.sub(lambda word: _SPELLINGS[word[0]].replace("*", any_word), name)
