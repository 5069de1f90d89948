"""What the two sides must agree on, beyond their layouts, for the KV to mean the same on both.

Both sides must state every fact. Either may state one as `UNCHECKED`, if an operator can waive it.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sgl_disagg_ext.errors import LayoutError

Facts = Mapping[str, str]

UNCHECKED = "unchecked"
_NEVER_WAIVED = ("length", "tokens", "salt")

# A fact's name is one of these keys. A fact of one layer has the layer's number after a space.
TITLES = {
    "length": "the prompt's length",
    "tokens": "the digest of the prompt",
    "adapter": "the LoRA adapter",
    "media": "the digest of the images, video and audio",
    "salt": "the digest of cache_salt and extra_key",
    "weights": "the fingerprint of the weights",
    "weight_version": "weight_version",
    "rope": "RoPE",
    "kv_recipe": "the KV quantization",
    "kv_scales": "the KV scaling",
}


@dataclass(frozen=True, kw_only=True)
class About:
    """What a rank says of itself."""

    # The same for all the ranks of one decode server.
    server: str = ""
    # Where that server takes requests, which names it in its peers' logs and metrics.
    address: str = ""
    # These are compared when a link opens.
    model: Facts = field(default_factory=dict)
    # These can change while the server runs, so they are compared at the end of each request.
    weights: Callable[[], Facts] = dict


def require_same(prefill: Facts, decode: Facts) -> None:
    for name in {**prefill, **decode}:
        kind, _, layer = name.partition(" ")
        optional = kind not in _NEVER_WAIVED
        if optional and UNCHECKED in (prefill.get(kind), decode.get(kind)):
            continue
        # A pipeline stage knows only its own layers.
        if layer and not (name in prefill and name in decode):
            continue
        if prefill.get(name) != decode.get(name):
            title = TITLES.get(kind, kind) + (f" of layer {layer}" if layer else "")
            theirs, ours = (side.get(name, "not stated it") for side in (prefill, decode))
            advice = f"If that is meant, name {kind} in SGL_DISAGG_UNCHECKED." if optional else ""
            raise LayoutError(
                f"{title} differs: prefill has {theirs}, decode has {ours}", fix=advice
            )


def require_same_prompt(prefill: Facts, decode: Facts) -> None:
    """The digest is what entitles decode to the KV, so no error may give prefill's away."""
    for side, facts in {"prefill": prefill, "decode": decode}.items():
        if "tokens" not in facts:
            raise LayoutError(f"{side} has not stated {TITLES['tokens']}")
    require_same({"length": prefill.get("length", "")}, {"length": decode.get("length", "")})
    if prefill["tokens"] != decode["tokens"]:
        raise LayoutError(f"{TITLES['tokens']} differs between prefill and decode")
    require_same(prefill, decode)
