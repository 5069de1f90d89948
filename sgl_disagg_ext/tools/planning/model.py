"""The totals of a model that decide its caches, whatever its config.json calls them."""

from dataclasses import dataclass
from typing import Literal

Layers = tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Heads:
    """Attention that keeps a key and a value for each KV head."""

    kv_heads: int
    head_dim: int
    # The width of a value, if it is not that of a key.
    narrow_value_dim: int = 0
    # MiniMax-M3 keeps one more key for each token of these layers, whole on every rank.
    index_dim: int = 0
    index_layers: Layers = ()

    @property
    def value_dim(self) -> int:
        return self.narrow_value_dim or self.head_dim

    def describe(self) -> str:
        values = f" and {self.value_dim}" if self.value_dim != self.head_dim else ""
        return f"{self.kv_heads} KV heads of {self.head_dim}{values}"


@dataclass(frozen=True, kw_only=True)
class Latent:
    """MLA: one compressed row a token, whole on every rank. With DSA, an index beside it."""

    rank: int
    rope_dim: int
    index_dim: int = 0
    index_layers: Layers = ()

    def describe(self) -> str:
        return f"an MLA latent of {self.rank} + {self.rope_dim}"


@dataclass(frozen=True, kw_only=True)
class Compressed:
    """DeepSeek-V4: every layer has a window, and most also keep a row for 4 or 128 tokens."""

    head_dim: int
    rope_dim: int
    index_dim: int
    # The layers of ratio 4 also have an index.
    by_4: Layers
    by_128: Layers
    # The output projection is split between ranks by these groups of heads.
    output_groups: int

    @property
    def index_layers(self) -> Layers:
        return self.by_4

    def describe(self) -> str:
        return f"compressed rows: {len(self.by_4)} at 4 tokens a row, {len(self.by_128)} at 128"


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
class ShortConvolutions:
    """Inkling's state: in each layer, the last few keys, values and hidden states."""

    layers: Layers
    kernel: int
    # Every layer has room for the keys and values of both kinds of attention.
    heads: tuple[Heads, Heads]


@dataclass(frozen=True, kw_only=True)
class FeedForward:
    dense_layers: int
    dense_width: int
    expert_layers: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    shared_width: int = 0
    # Each dense MLP's layer and width, and the layers with experts. By default, dense are first.
    dense_at: tuple[tuple[int, int], ...] = ()
    experts_at: Layers = ()


@dataclass(frozen=True, kw_only=True)
class Draft:
    """The layers of a speculative draft, which have caches of their own."""

    attention: Heads | Latent | Compressed
    layers: Layers


@dataclass(frozen=True, kw_only=True)
class Model:
    architecture: str
    hidden_size: int
    vocab_size: int
    query_heads: int
    attention: Heads | Latent | Compressed
    full_layers: Layers
    feed_forward: FeedForward
    window_layers: Layers = ()
    # The tokens that a window layer keeps. For most models that is one less than sliding_window.
    window: int = 0
    recurrent: Recurrent | None = None
    # The heads of the window layers, if they differ from those of the others.
    window_attention: Heads | None = None
    convolutions: ShortConvolutions | None = None
    # Layers for which SGLang allocates KV although they have no attention.
    idle_layers: Layers = ()
    draft: Draft | None = None

    @property
    def index_layers(self) -> Layers:
        """Those with a DSA index."""
        return self.attention.index_layers if isinstance(self.attention, Latent) else ()

    @property
    def has_state(self) -> bool:
        """Whether SGLang gives it a Mamba pool."""
        return bool(self.recurrent or self.convolutions)

    @property
    def depth(self) -> int:
        mlp, state = self.feed_forward, self.recurrent.layers if self.recurrent else ()
        mlps = (*(layer for layer, _ in mlp.dense_at), *mlp.experts_at)
        return max((*self.full_layers, *self.window_layers, *state, *mlps)) + 1

    def describe(self) -> list[str]:
        attention = self.attention
        lines = [f"{len(self.full_layers)} attention layers with {attention.describe()}"]
        if self.idle_layers:
            lines.append(
                f"{len(self.idle_layers)} of them skip attention, yet SGLang gives them KV"
            )
        if self.index_layers:
            lines.append(f"{len(self.index_layers)} of them with a DSA index")
        if isinstance(attention, Heads) and attention.index_layers:
            lines.append(f"{len(attention.index_layers)} of them with a sparse-attention index")
        if self.window_layers:
            which = "layers in all" if isinstance(attention, Compressed) else "more"
            heads = f", in {self.window_attention.describe()}" if self.window_attention else ""
            lines.append(
                f"{len(self.window_layers)} {which} that keep {self.window:,} tokens{heads}"
            )
        if state := self.recurrent:
            shape = f"{state.heads} state heads of {state.head_dim} × {state.state_size}"
            lines.append(f"{len(state.layers)} {state.kind} layers with {shape}")
        if self.convolutions:
            lines.append(f"Short convolutions of {self.convolutions.kernel} in every layer")
        if (mlp := self.feed_forward).experts:
            lines.append(f"{mlp.experts} experts, {mlp.experts_per_token} a token")
        if draft := self.draft:
            count = f"{len(draft.layers)} layer{'s' * (len(draft.layers) > 1)}"
            is_window = isinstance(draft.attention, Compressed)
            kind = "a window" if is_window else draft.attention.describe()
            lines.append(f"A draft of {count} with {kind}")
        return lines
