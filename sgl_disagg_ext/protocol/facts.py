"""What the two sides must agree on, beyond their layouts, for the KV to mean the same on both.

A fact is compared only if both sides state it. So one side alone can leave a fact unchecked.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from sgl_disagg_ext.errors import LayoutError

Facts = Mapping[str, str]

# A fact's name is one of these keys. A fact of one layer has the layer's number after a space.
TITLES = {
    "length": "the prompt's length",
    "tokens": "the digest of the prompt",
    "adapter": "the LoRA adapter",
    "media": "the digest of the images, video and audio",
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
    for name, theirs in prefill.items():
        if (ours := decode.get(name, theirs)) != theirs:
            kind, _, layer = name.partition(" ")
            title = TITLES.get(kind, kind) + (f" of layer {layer}" if layer else "")
            raise LayoutError(f"{title} differs: prefill has {theirs}, decode has {ours}")
