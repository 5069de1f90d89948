"""The memory that a model's weights take on each GPU."""

from collections import Counter
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from sgl_disagg_ext.tools.planning.config import Config, ModelError
from sgl_disagg_ext.tools.planning.model import Model
from sgl_disagg_ext.tools.planning.quantization import Quantization, read_quantization
from sgl_disagg_ext.tools.planning.storage import DTYPE_BYTES, checkpoint_dtype
from sgl_disagg_ext.tools.planning.tensors import Tensor, language_tensors
from sgl_disagg_ext.tools.planning.wishes import GIB, Server

_TABLES = ("embedding", "lm_head")
_MLPS = ("dense", "shared_experts", "experts")


class Weights(Struct, frozen=True):
    # Without the draft's.
    total_bytes: int
    source: Literal["--weights", "checkpoint files", "config.json"]
    # Attention DP gives each group its own copy of this share: all but the MLPs and experts.
    attention_share: float
    # The bytes of each kind of matrix that is spread over the GPUs in its own way.
    parts: dict[str, int] = {}
    draft_parts: dict[str, int] = {}
    # The formats of the weights, the one that takes most bytes first.
    formats: list[str] = []

    def per_gpu(self, server: Server, model: Model | None = None) -> int:
        """In a pipeline, those of the fullest stage. `model` gives its layers and experts."""
        attention = round(self.total_bytes * self.attention_share)
        parts = self.parts or {"attention": attention, "experts": self.total_bytes - attention}
        own = {kind: size * _share(kind, server, model) for kind, size in parts.items()}
        first = own.pop("embedding", 0) + own.pop("vision", 0)
        last = own.pop("lm_head", 0)
        last += sum(size * _share(kind, server, model) for kind, size in self.draft_parts.items())
        if server.pp == 1:
            return round(first + sum(own.values()) + last)
        stage = -(-model.depth // server.pp) / model.depth if model else 1 / server.pp
        return round(stage * sum(own.values()) + max(first, last))


def _share(kind: str, server: Server, model: Model | None) -> float:
    """The share of one kind of matrix that each GPU of a stage holds."""
    has_attention_dp = server.attn_dp > 1
    if kind == "experts":
        experts = model.feed_forward.experts if model else 0
        return (1 + (server.redundant_experts / experts if experts else 0)) / server.tp
    is_whole = {
        "whole": True,
        "dense": server.whole_dense_mlps,
        # With an all-to-all backend, each GPU runs the shared experts on its own tokens.
        "shared_experts": server.moe_a2a_backend is not None,
    }
    in_attention_group = {
        "attention": True,
        "vision": True,
        "embedding": has_attention_dp,
        "lm_head": has_attention_dp and server.dp_lm_head,
    }
    if is_whole.get(kind):
        return 1
    return 1 / (server.head_ranks if in_attention_group.get(kind) else server.tp)


def size_weights(
    model: Model,
    config: Config,
    dtype: str,
    checkpoint_bytes: int | None,
    given_gib: float | None,
    *,
    saved: Quantization | None = None,
    loaded: Quantization | None = None,
    vision: Sequence[Tensor] = (),
    mtp: Sequence[Tensor] = (),
) -> Weights:
    """`saved` is the checkpoint's quantization, and `loaded` that after SGLang's own."""
    saved = saved or read_quantization(config)
    tensors = [*language_tensors(model, config), *vision]
    is_measured = given_gib is not None or checkpoint_bytes is not None
    parts, formats = count_bytes(tensors, loaded or saved, dtype, must_know=not is_measured)
    total = counted = sum(parts.values())
    source: Literal["--weights", "checkpoint files", "config.json"] = "config.json"
    if given_gib is not None:
        source, total = "--weights", round(given_gib * GIB)
    elif checkpoint_bytes is not None:
        # A quantized checkpoint that names no dtype keeps its other weights in 16 bits.
        on_disk = dtype if saved.rules else checkpoint_dtype(config)
        files, extra = (
            sum(count_bytes(some, saved, on_disk, must_know=False)[0].values())
            for some in (tensors, mtp)
        )
        # Some checkpoints leave out the MTP layer that their config names.
        has_mtp = checkpoint_bytes > files + extra / 2
        source, total = (
            "checkpoint files",
            round((checkpoint_bytes - extra * has_mtp) * counted / files),
        )
    parts = {kind: size * total // counted for kind, size in parts.items()}
    parts["attention"] += total - sum(parts.values())
    share = 1 - sum(parts.get(kind, 0) for kind in _MLPS) / max(total, 1)
    return Weights(total, source, share, parts, formats=formats)


def count_bytes(
    tensors: Sequence[Tensor], quantization: Quantization, dtype: str, must_know: bool = True
) -> tuple[dict[str, int], list[str]]:
    """The bytes of each kind of matrix, and the names of their formats."""
    by_kind: Counter[str] = Counter()
    by_format: Counter[str] = Counter()
    for tensor, packed in zip(tensors, quantization.formats_of(tensors), strict=True):
        name, size = packed or (dtype, DTYPE_BYTES[dtype])
        if size is None and must_know:
            raise _unknown_format(name, quantization)
        # Where the total is known, the count only divides it, and any one size will do for that.
        taken = round(tensor.parameters * (size or 1))
        by_kind[tensor.split] += taken
        by_format[name] += taken
    return dict(by_kind), [name for name, _ in by_format.most_common()]


def _unknown_format(name: str, quantization: Quantization) -> ModelError:
    problem = (
        f"plan cannot tell the size of weights quantized with {name!r:.40}; "
        "give it with --weights GIB"
    )
    return quantization.stated_in.error(problem) if quantization.stated_in else ModelError(problem)


def count_parameters(model: Model, config: Config) -> tuple[int, int, int]:
    """Those of the embeddings; of attention and recurrent layers; and of MLPs and experts."""
    by_kind: Counter[str] = Counter()
    for tensor in language_tensors(model, config):
        by_kind[tensor.split] += tensor.parameters
    tables, mlps = (sum(by_kind[kind] for kind in kinds) for kinds in (_TABLES, _MLPS))
    return tables, sum(by_kind.values()) - tables - mlps, mlps
