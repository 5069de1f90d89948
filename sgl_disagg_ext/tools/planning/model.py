"""The totals of a model that decide its caches, whatever its config.json calls them."""

from dataclasses import dataclass
from typing import Literal

Layers = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Attention that keeps a key and a value for each KV head."""

    kv_heads: int
    head_dim: int


@dataclass(frozen=True, kw_only=True)
class Latent:
    """MLA: one compressed row a token, whole on every rank. With DSA, an index beside it."""

    rank: int
    rope_dim: int
    index_dim: int = 0
    index_layers: Layers = ()


@dataclass(frozen=True, kw_only=True)
class Recurrent:
    kind: Literal["gated DeltaNet", "Mamba2", "KDA"]
    layers: Layers
    heads: int
    head_dim: int
    # Mamba2's groups of B and C, or a delta rule's key heads.
    groups: int
    state_size: int
    kernel: int
    # The dtype that SGLang gives the state unless --mamba-ssm-dtype is set.
    dtype: str = "float32"


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    dense_layers: int
    dense_width: int
    expert_layers: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    shared_width: int = 0


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str
    hidden_size: int
    vocab_size: int
    query_heads: int
    attention: Heads | Latent
    full_layers: Layers
    feed_forward: FeedForward
    window_layers: Layers = ()
    # The tokens that a window layer keeps, which is one less than the config's sliding_window.
    window: int = 0
    recurrent: Recurrent | None = None

    @property
    def index_layers(self) -> Layers:
        return self.attention.index_layers if isinstance(self.attention, Latent) else ()

    def describe(self) -> list[str]:
        if isinstance(self.attention, Heads):
            kind = f"{self.attention.kv_heads} KV heads of {self.attention.head_dim}"
        else:
            kind = f"an MLA latent of {self.attention.rank} + {self.attention.rope_dim}"
        lines = [f"{len(self.full_layers)} attention layers with {kind}"]
        if self.index_layers:
            lines.append(f"{len(self.index_layers)} of them with a DSA index")
        if self.window_layers:
            lines.append(f"{len(self.window_layers)} more with a window of {self.window + 1:,}")
        if state := self.recurrent:
            shape = f"{state.heads} state heads of {state.head_dim} × {state.state_size}"
            lines.append(f"{len(state.layers)} {state.kind} layers with {shape}")
        if (mlp := self.feed_forward).experts:
            lines.append(f"{mlp.experts} experts, {mlp.experts_per_token} a token")
        return lines
