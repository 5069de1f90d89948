"""Every place where we reach into SGLang. Start-up checks each of them.

`HOOKS` has the functions that we wrap, and each does nothing under another backend. `NAMES` has the
places where we only set, replace or offer an attribute, which would fail silently after a rename.
"""

import os
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pkgutil import resolve_name
from types import CodeType
from typing import Any

from sglang.srt.arg_groups.model_override_base import resolving_view
from sglang.srt.disaggregation.utils import KVClassType, TransferBackend
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_disagg

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin import (
    budget,
    draining,
    dynamo,
    flushing,
    http_routes,
    intake,
    loopback,
    manager,
    memory,
    reply,
    retraction,
    weights,
)
from sgl_disagg_ext.plugin.bootstrap_server import ExtKVBootstrapServer
from sgl_disagg_ext.plugin.identity import name_next_request
from sgl_disagg_ext.plugin.receiver import ExtKVReceiver, choose_dp_rank
from sgl_disagg_ext.plugin.release import release, sglang_version
from sgl_disagg_ext.plugin.sender import ExtKVSender
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.wire.mooncake.causes import moves_virtual_memory

Hook = Callable[..., Any]

CLASSES = {
    KVClassType.MANAGER: manager.ExtKVManager,
    KVClassType.SENDER: ExtKVSender,
    KVClassType.RECEIVER: ExtKVReceiver,
    KVClassType.BOOTSTRAP_SERVER: ExtKVBootstrapServer,
}


def _class_for(original: Hook, transfer_backend: Any, class_type: Any) -> Any:
    if getattr(transfer_backend, "value", None) == BACKEND_NAME and class_type in CLASSES:
        return CLASSES[class_type]
    return original(transfer_backend, class_type)


def _keep_pools_reachable(original: Hook, server_args: Any) -> bool:
    """Turns post-capture sizing off where the transport could not register the pools it makes."""
    ours = resolving_view(server_args).disaggregation_transfer_backend == BACKEND_NAME
    if ours and not (Settings.from_env().uses_mooncake and moves_virtual_memory(os.environ)):
        return False
    return bool(original(server_args))


def _build_manager(original: Hook, scheduler: Any) -> None:
    verify()
    manager.init_disaggregation(original, scheduler)
    loopback.confine()


def _build_model(original: Hook, *args: Any, **kwargs: Any) -> Any:
    loopback.confine()
    return weights.watch_loading(original, *args, **kwargs)


def _open_doors(original: Hook, *args: Any, **kwargs: Any) -> Any:
    dynamo.extend_worker()
    return http_routes.extend(original, *args, **kwargs)


def _when_serving(hook: Hook) -> Hook:
    def around(original: Hook, *args: Any, **kwargs: Any) -> Any:
        config = get_disagg()
        ours = config.disaggregation_transfer_backend == BACKEND_NAME
        if ours and config.disaggregation_mode != "null":
            return hook(original, *args, **kwargs)
        return original(*args, **kwargs)

    return around


_COMPONENTS = "managers.scheduler_components"
_CONFIGURATOR = "mem_cache.kv_cache_configurator.KVCacheConfigurator"
_OPENAI = "entrypoints.openai.serving_base.OpenAIServingBase"
_PREALLOC = "disaggregation.decode.DecodePreallocQueue"
_PREFILL = "disaggregation.prefill.SchedulerDisaggregationPrefillMixin"
_STREAMER = f"{_COMPONENTS}.output_streamer"
_TOKENIZER = "managers.tokenizer_manager.TokenizerManager"
_TRANSFERS = "disaggregation.decode.DecodeTransferQueue"
_UPDATES = f"{_COMPONENTS}.weight_updater.SchedulerWeightUpdaterManager"
_UPDATER = "model_executor.model_runner_components.weight_updater.WeightUpdater"

_WHEN_SERVING: dict[str, Hook] = {
    "managers.scheduler.Scheduler.init_disaggregation": _build_manager,
    "managers.scheduler.Scheduler.release_host_resources": manager.close_first,
    "disaggregation.prefill.PrefillBootstrapQueue.create_sender": name_next_request,
    f"{_PREALLOC}._create_receiver_and_enqueue": name_next_request,
    # Our own checksum takes the place of SGLang's.
    release().checksum_factory: lambda *_, **__: None,
    f"{_PREALLOC}._resolve_prefill_dp_rank": choose_dp_rank,
    "model_loader.loader._initialize_model": _build_model,
    f"{_UPDATER}.update_weights_from_tensor": weights.watch_tensor_update,
    "lora.lora.LoRAAdapter._process_weight": weights.watch_adapter,
    f"{_CONFIGURATOR}._profile_available_bytes": budget.charge_staging,
    f"{_CONFIGURATOR}.config_from_budget": budget.charge_staging_after_capture,
    f"{_CONFIGURATOR}._init_pools": memory.share_host_pools,
    f"{_CONFIGURATOR}._handle_max_mamba_cache": budget.cap_mamba_pool,
    release().retraction: retraction.finish_step_first,
    "mem_cache.common.backup_kv_cache": retraction.save,
    "mem_cache.common.restore_kv_cache": retraction.restore,
    "mem_cache.common.discard_kv_cache_backup": retraction.discard,
    f"{_PREALLOC}.add": retraction.requeue,
    **dict.fromkeys(release().retractions_without_backup, retraction.allow_recompute),
    f"{_TRANSFERS}.resolve_deferred_releases": manager.tend_recomputes,
    release().rejection: intake.announce_scheduler_rejection,
    release().queued_abort: intake.announce_scheduler_rejection,
    f"{_OPENAI}.handle_request": intake.announce_route_rejection,
    f"{_TOKENIZER}.generate_request": intake.receive,
    f"{_TOKENIZER}._mark_state_dispatched": intake.note_dispatch,
    f"{_TOKENIZER}._create_tokenized_object": intake.prepare,
    f"{_TOKENIZER}.init_disaggregation": _open_doors,
    "managers.tokenizer_manager.SignalHandler.sigterm_handler": draining.close_before_exit,
    f"{_PREFILL}.process_batch_result_disagg_prefill": reply.keep_hidden_states,
    f"{_TRANSFERS}._commit_transfer_to_req": reply.adopt,
    f"{_STREAMER}.SchedulerOutputStreamer._stream_output_generation": reply.join_experts,
    f"{_STREAMER}._GenerationStreamAccumulator.__post_init__": reply.stream_prompt_logprobs,
    f"{_COMPONENTS}.flush_wrapper.SchedulerFlushWrapper.handle": flushing.answer,
    "managers.scheduler.Scheduler.flush_cache": flushing.flush,
    f"{_UPDATES}.flush_cache_after_weight_update": flushing.flush_after_update,
}

HOOKS: dict[str, Hook] = {
    "sglang.srt.disaggregation.utils.get_kv_class": _class_for,
    "sglang.srt.arg_groups.overrides.post_capture_kv_sizing_planned": _keep_pools_reachable,
    **{f"sglang.srt.{target}": _when_serving(hook) for target, hook in _WHEN_SERVING.items()},
}

# For each module under `sglang.srt`: names that its code must still use.
NAMES = {
    # `arguments.py` follows these two steps of resolving the flags.
    "arg_groups.pipeline": ("handle_pd_disaggregation", release().last_resolution_step),
    "disaggregation.decode": (
        # These four keep a failed request's pages for as long as a write may reach them.
        "deferred_kv_release_timeout",
        "enable_deferred_decode_kv_release",
        "ensure_abort_notified",
        "is_abort_release_safe",
        "kv_checksum_computer",
    ),
    "disaggregation.prefill": (release().send_event, "kv_checksum_computer"),
    # `intake.py` reads the first, and `retraction.py` resets the second.
    "managers.tokenizer_manager": ("_sub_obj_cache",),
    "managers.scheduler": ("last_batch", "run_batch"),
    # `layerwise.py` wraps these, and `run_batch`, on the scheduler's own objects.
    "layers.attention.base_attn_backend": ("forward",),
    "layers.attention.hybrid_linear_attn_backend": ("linear_attn_backend",),
    # `http_routes.py` wraps these routes, and calls their function.
    "entrypoints.http_server": ("/health", "/health_generate", "health_generate"),
    # `reply.py` calls or sets these.
    f"{_COMPONENTS}.batch_result_processor": (
        "_append_prefill_hidden_states",
        "_get_prefill_hidden_capture_mode",
        "_maybe_collect_routed_experts",
        "routed_experts_start_len",
    ),
    _STREAMER: ("disaggregation_mode", "input_logprob_sent"),
}


@cache
def install() -> None:
    _add_backend_member()
    for target, hook in HOOKS.items():
        HookRegistry.register(target, hook, HookType.AROUND)


def verify() -> None:
    """Raises if a hook did not take hold, which SGLang itself would only log."""
    HookRegistry.apply_hooks()
    missing = [target for target, hook in HOOKS.items() if not _wraps(target, hook)]
    for module, names in NAMES.items():
        used = _names_in(f"sglang.srt.{module}")
        missing += [f"{name} in sglang.srt.{module}" for name in names if name not in used]
    if missing:
        raise ConfigError(
            f"{BACKEND_NAME} could not hook {', '.join(missing)}. SGLang {sglang_version()} "
            "lacks it, or another plugin hooks the same place; the log above has the cause."
        )


def _wraps(target: str, hook: Hook) -> bool:
    try:
        function = resolve_name(target)
    except (ImportError, AttributeError):
        return False
    while function is not None:
        if any(cell.cell_contents is hook for cell in getattr(function, "__closure__", None) or ()):
            return True
        function = getattr(function, "__wrapped__", None)
    return False


@cache
def _names_in(module: str) -> set[object]:
    """The names and constants in a module's code, which is read but not run."""
    spec, names = find_spec(module), set[object]()
    codes = [spec.loader.get_code(module)] if spec and spec.loader else []  # type: ignore[attr-defined]
    while codes:
        code = codes.pop()
        names.update(code.co_names, (each for each in code.co_consts if isinstance(each, str)))
        codes += (each for each in code.co_consts if isinstance(each, CodeType))
    return names


def _add_backend_member() -> None:
    """Changes SGLang's enum in place, because its modules have already imported it."""
    member = object.__new__(TransferBackend)
    member._name_, member._value_ = BACKEND_NAME.upper(), BACKEND_NAME
    setattr(TransferBackend, member._name_, member)
    TransferBackend._member_map_[member._name_] = member
    TransferBackend._value2member_map_[BACKEND_NAME] = member
