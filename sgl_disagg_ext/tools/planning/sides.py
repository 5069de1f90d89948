"""Works out one server of the pair: what it loads, how it lays its caches out, and its budget."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec

from sgl_disagg_ext.layout.geometry import Layout
from sgl_disagg_ext.tools.planning.architectures import read_model, text_config
from sgl_disagg_ext.tools.planning.config import Config, ModelError
from sgl_disagg_ext.tools.planning.costs import Costs, server_costs
from sgl_disagg_ext.tools.planning.drafts import find_draft, mtp_of
from sgl_disagg_ext.tools.planning.layouts import make_layout
from sgl_disagg_ext.tools.planning.model import Compressed, Latent, Model
from sgl_disagg_ext.tools.planning.pools import Budget
from sgl_disagg_ext.tools.planning.quantization import Quantization, read_quantization
from sgl_disagg_ext.tools.planning.source import Source
from sgl_disagg_ext.tools.planning.splitting import check_split, possible_sizes
from sgl_disagg_ext.tools.planning.spreading import stages_of
from sgl_disagg_ext.tools.planning.storage import Storage, choose_storage
from sgl_disagg_ext.tools.planning.tensors import vision_tensors
from sgl_disagg_ext.tools.planning.weights import Weights, size_weights
from sgl_disagg_ext.tools.planning.wishes import GIB, Server, Wishes

# What SGLang assumes of a config that gives no length.
_DEFAULT_CONTEXT_LEN = 2048
# SGLang's --max-running-requests for DeepSeek-V4, and under speculation.
_COMPRESSED_MAX_RUNNING, _SPECULATIVE_MAX_RUNNING = 256, 48
# With any other --moe-a2a-backend, SGLang raises --ep-size to --tp-size.
_A2A_WITHOUT_FULL_EP = (None, "flashinfer")


@dataclass(frozen=True, kw_only=True)
class Side:
    server: Server
    wishes: Wishes
    model: Model
    # The language model's fields.
    config: Config
    quantization: Quantization
    storage: Storage
    weights: Weights
    stages: list[Layout]

    @property
    def static_bytes(self) -> int:
        return int(self.server.gpu_memory_gib * GIB * self.wishes.mem_fraction_static)

    @property
    def weight_bytes(self) -> int:
        return self.weights.per_gpu(self.server, self.model)

    @property
    def context_len(self) -> int:
        stated = self.config.number("max_position_embeddings", default=_DEFAULT_CONTEXT_LEN)
        return self.server.tuning.context_length or stated

    @property
    def costs(self) -> Costs:
        return server_costs(self.stages, self.model, self.storage, self.server, self.context_len)

    def budget(self) -> Budget:
        server, model = self.server, self.model
        if (free := self.static_bytes - self.weight_bytes) <= 0:
            raise self._too_heavy()
        is_compressed = isinstance(model.attention, Compressed)
        return Budget(
            server, self.wishes, free, self.stages[0], model.window, self.costs, is_compressed
        )

    def _too_heavy(self) -> ModelError:
        server, static = self.server, self.static_bytes
        sizes = possible_sizes(self.model, server)
        enough = next((s.tp for s in sizes if self.weights.per_gpu(s, self.model) < static), None)
        return ModelError(
            f"The weights take about {self.weight_bytes / GIB:.1f} GiB of each {server.role} GPU "
            f"at TP {server.tp}, and --mem-fraction-static {self.wishes.mem_fraction_static:g} of "
            f"{server.gpu_memory_gib:g} GiB is {static / GIB:.1f} GiB. Raise --{server.role}-tp"
            f"{f' to at least {enough},' if enough else ''} or --gpu-memory."
        )


def work_out(source: Source, shared: Wishes, server: Server) -> Side:
    whole = overridden(source.config, shared.config_overrides)
    model, config = read_model(whole), text_config(whole)
    server = _with_defaults(server, model, shared)
    wishes = shared.of_server(server)
    saved = read_quantization(config, source.quant_file)
    loaded = saved.with_flag(server.tuning.quantization, bool(model.feed_forward.experts))
    storage = choose_storage(model, config, wishes, loaded, server.tuning)
    weights = size_weights(
        model,
        config,
        storage.dtype,
        source.checkpoint_bytes,
        wishes.weights_gib,
        saved=saved,
        loaded=loaded,
        vision=list(vision_tensors(whole)),
        mtp=mtp_of(model, config),
    )
    if server.speculation and server.speculation.has_draft:
        draft, parts = find_draft(server.speculation, model, config, source, loaded, storage.dtype)
        model = replace(model, draft=draft)
        weights = msgspec.structs.replace(weights, draft_parts=parts)
    if wishes.disable_hybrid_swa_memory and model.window_layers:
        model = _without_window_pool(model)
    check_split(model, server)
    if storage.kv_scale_block and (model.draft or server.dcp > 1 or server.kv_sharding):
        raise ModelError(
            f"plan does not know --kv-cache-dtype {storage.kv_flag} beside a draft, and the "
            "servers refuse it beside --dcp-size and KV sharding."
        )
    layout = make_layout(model, storage, server.attention_tp, server.speculation is not None)
    return Side(
        server=server,
        wishes=wishes,
        model=model,
        config=config,
        quantization=loaded,
        storage=storage,
        weights=weights,
        stages=stages_of(layout, model, server),
    )


def overridden(config: Config, overrides: str | None) -> Config:
    if overrides is None:
        return config
    values = dict(config.values)
    for name, value in Config.parse("--json-model-override-args", overrides).values.items():
        is_nested = name == "text_config" and isinstance(value, dict)
        values[name] = {**config.section(name).values, **value} if is_nested else value
    return replace(config, values=values)


def _with_defaults(server: Server, model: Model, wishes: Wishes) -> Server:
    """Fills in what SGLang derives from the model and from the other flags."""
    own, changes = server.tuning, dict[str, Any]()
    if wishes.of_server(server).reuse:
        changes["radix_cache"] = True
    if server.moe_a2a_backend not in _A2A_WITHOUT_FULL_EP:
        server = replace(server, ep=server.tp)
    is_compressed = isinstance(model.attention, Compressed)
    if server.prefill_cp and (is_compressed or isinstance(model.attention, Latent)):
        is_chosen = model.index_layers and server.cp_strategy == "interleave" and server.attn_cp > 1
        is_whole = is_compressed or server.cp_strategy != "interleave" or server.whole_dense_mlps
        ranks = server.attn_cp if is_chosen else max(1, server.attention_tp)
        server = replace(server, attn_cp=ranks, whole_dense_mlps=is_whole)
    if server.role == "prefill" and not own.max_running_requests:
        speculative = _SPECULATIVE_MAX_RUNNING if server.speculation else None
        changes["max_running_requests"] = _COMPRESSED_MAX_RUNNING if is_compressed else speculative
    if model.architecture.startswith("Gemma3") and own.attention_backend == "fa3":
        changes["disable_hybrid_swa_memory"] = True
    if model.index_layers:
        # SGLang would choose these two by the GPU. They must agree, so one side's choice is both's.
        other = (wishes.decode if server.role == "prefill" else wishes.prefill).tuning
        changes["dsa_backend"] = own.dsa_backend or other.dsa_backend
        changes["kv_cache_dtype"] = own.kv_cache_dtype or other.kv_cache_dtype
    if not model.has_state:
        # SGLang ignores these on such a model, and a launch line may have them.
        changes |= {"mamba_ssm_dtype": None, "max_mamba_cache_size": None}
    return replace(server, tuning=replace(own, **changes))


def _without_window_pool(model: Model) -> Model:
    if isinstance(model.attention, Compressed) or model.window_attention not in (
        None,
        model.attention,
    ):
        raise ModelError(
            f"The window layers of {model.architecture} have a shape of their own, so plan does "
            "not know its pools under --disable-hybrid-swa-memory."
        )
    layers = tuple(sorted(model.full_layers + model.window_layers))
    return replace(model, full_layers=layers, window_layers=(), window=0, window_attention=None)
