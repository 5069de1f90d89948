"""Staging, unknown states and retraction, on SGLang's real pools."""

from array import array
from contextlib import nullcontext
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.base.conn import StateType
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache import kv_cache_configurator
from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigurator
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from bench.rig.rank import Rank
from bench.rig.shapes import Request, attention_config, gated_delta_shape
from bench.rig.stand_in import REQUEST_ROW
from sgl_disagg_ext.errors import ConfigError, LayoutError
from sgl_disagg_ext.kernels import cuda_copier
from sgl_disagg_ext.layout.compatibility import check_pair
from sgl_disagg_ext.plugin import budget, memory, placement, retraction
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.pools import describe
from sgl_disagg_ext.transfer.aux_rows import DeviceAuxRows

load_plugins()

SHAPE = msgspec.structs.replace(
    gated_delta_shape("hybrid", 4, 2, 32, 4, 16), draft_config=attention_config(1, 8, 48)
)
MIB = 1 << 20


@pytest.fixture(scope="module")
def rank():
    rank = Rank()
    rank.set_up("decode", SHAPE, 0, 1, 4, 2000, "127.0.0.1", "cpu", None)
    get_context().override("test", disaggregation_decode_retraction_backup="mooncake_ext")
    rank.start_backend(
        "ours", "mooncake_ext", "", 1, {"SGL_DISAGG_RETRACTION_STORE_MB": "1"}, False
    )
    return rank


@pytest.fixture
def scheduler(rank):
    scheduler = rank.scheduler
    scheduler.disagg_decode_prealloc_queue = scheduler
    scheduler.state_transfer_payloads = DecodePreallocQueue.state_transfer_payloads.__get__(
        scheduler
    )
    return scheduler


def running_request(tokens, **fields):
    req = Req("rid", "", array("q", range(tokens)), SamplingParams())
    req.kv.req_pool_idx = REQUEST_ROW
    for name, value in fields.items():
        setattr(req, name, value)
    return req


def retract(scheduler, req):
    return retraction.save(None, req, scheduler.token_to_kv_pool_allocator, "mooncake_ext")


def test_kv_draft_kv_and_state_come_back_exactly_in_other_pages(rank, scheduler):
    before, after = Request(tokens=101, shuffled=True), Request(tokens=101, shuffled=True, seed=1)
    rank.oracle.fill(before, scheduler.place(before))
    req = running_request(101)

    assert retract(scheduler, req)
    rank.oracle.clear(before)
    moved = scheduler.place(after)
    assert rank.oracle.wrong_buffers(before, moved)
    retraction.restore(None, req, "mooncake_ext")

    assert rank.oracle.wrong_buffers(before, moved) == []
    assert scheduler.kv_manager.store.used == 0


@pytest.mark.parametrize(
    ("fields", "resumes"),
    [({}, True), ({"lora_id": "adapter"}, True), ({"multimodal_inputs": object()}, False)],
    ids=["plain", "lora", "media_not_kept"],
)
def test_a_full_store_recomputes_only_what_prefill_can_be_sent(scheduler, fields, resumes):
    """SGLang answers False with a retryable 503."""
    scheduler.place(Request(tokens=2000))
    too_large = running_request(2000, **fields)

    assert retract(scheduler, too_large) is resumes
    assert too_large.kv.retraction_backup is None


def describe_with(scheduler, tp_size, kv_args):
    pools = scheduler.pools
    facts = ModelFacts.of(pools.model, pools.draft_model)
    return describe(kv_args, pools.kv, pools.draft, facts, tp_size, {})[0]


def test_a_state_that_we_cannot_describe_needs_equal_tp(scheduler):
    kv_args, rows = (
        SimpleNamespace(**vars(scheduler.kv_manager.kv_args)),
        np.zeros((4, 64), np.uint8),
    )
    kv_args.state_types = [StateType.REQUEST_ROW]
    kv_args.state_data_ptrs, kv_args.state_data_lens = [[rows.ctypes.data]], [[rows.nbytes]]
    kv_args.state_item_lens = [[64]]
    one, two = (describe_with(scheduler, tp_size, kv_args) for tp_size in (1, 2))

    check_pair(one, one)
    with pytest.raises(LayoutError, match="can only be copied whole, at equal TP"):
        check_pair(one, two)
    assert one.stream("request_row").parts[0].opaque


def test_a_pool_class_that_we_do_not_know_is_refused_by_name(scheduler):
    from sglang.srt.mem_cache.qsa_kv_pool import QSATokenToKVPool as Unknown

    with pytest.raises(ConfigError, match="the KV pool QSATokenToKVPool"):
        describe(
            scheduler.kv_manager.kv_args,
            Unknown.__new__(Unknown),
            None,
            ModelFacts(kv_heads=1),
            1,
            {},
        )


def test_staging_comes_from_sglangs_custom_memory_pool(scheduler, monkeypatch):
    pool, nvlink, entered = scheduler.pools.kv, object(), []
    real = cuda_copier.CudaCopier
    monkeypatch.setattr(pool, "device", "cuda")
    monkeypatch.setattr(pool.full_kv_pool, "custom_mem_pool", nvlink)
    monkeypatch.setattr(cuda_copier, "CudaCopier", lambda device, custom: real("cpu", custom))
    monkeypatch.setattr(torch.cuda, "use_mem_pool", lambda p: nullcontext(entered.append(p)))

    memory.copier_for(pool, 0).allocate(MIB)

    assert entered == [nvlink]


def test_staging_is_charged_to_the_memory_budget(rank, monkeypatch):
    monkeypatch.setenv("SGL_DISAGG_STAGING_MB", "64")

    assert budget.charge_staging(lambda: 100 * MIB) == 36 * MIB
    with pytest.raises(ConfigError, match="cannot spare 64 MiB"):
        budget.charge_staging(lambda: 64 * MIB)


def test_staging_is_charged_again_when_the_pool_is_sized_after_capture(rank, monkeypatch):
    """The first sizing gives no cap, and `charge_staging` has already charged its budget."""
    monkeypatch.setenv("SGL_DISAGG_STAGING_MB", "64")
    memory_config = SimpleNamespace(enable_unified_memory=True)
    monkeypatch.setattr(kv_cache_configurator, "get_memory", lambda: memory_config)
    # This branch of SGLang's own method hands the budget on unchanged.
    sizing = SimpleNamespace(is_draft_worker=False, _unified_config_from_budget=lambda b, **_: b)

    assert KVCacheConfigurator.config_from_budget(sizing, 100 * MIB) == 100 * MIB
    assert KVCacheConfigurator.config_from_budget(sizing, 100 * MIB, cap_tokens=9) == 36 * MIB


@pytest.mark.parametrize(
    ("gpu_gib", "transport", "staging_mb"),
    [(80, "auto", 1024), (24, "auto", 384), (8, "auto", 256), (80, "tcp", 256)],
)
def test_the_default_staging_follows_the_gpu(monkeypatch, gpu_gib, transport, staging_mb):
    gpu = SimpleNamespace(total_memory=gpu_gib << 30)
    monkeypatch.delenv("MC_FORCE_TCP", raising=False)
    monkeypatch.setenv("SGL_DISAGG_TRANSPORT", transport)
    monkeypatch.setattr(placement, "get_device", lambda: SimpleNamespace(device="cuda"))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)

    assert budget.charge_staging(lambda: 2048 * MIB) == (2048 - staging_mb) * MIB


def test_metadata_on_a_device_moves_in_one_job_with_its_flag_last(scheduler):
    buffers = memory.aux_buffers(scheduler.metadata_buffers)
    tensors = {name: torch.from_numpy(np.zeros_like(rows)) for name, rows in buffers.items()}
    copier, targets = cuda_copier.CudaCopier("cpu"), []
    upload = copier._stream.upload
    copier._stream.upload = lambda target, *rest: (targets.append(target), upload(target, *rest))
    draw = np.random.default_rng(0)
    row = {name: draw.bytes(tensors[name].shape[1]) for name in sorted(tensors)}

    DeviceAuxRows(tensors, copier).write(1, row)

    assert {name: rows[1].numpy().tobytes() for name, rows in tensors.items()} == row
    assert not any(rows[[0, 2]].any() for rows in tensors.values())
    assert targets[-1] == tensors["bootstrap_room"][1].data_ptr()
    assert DeviceAuxRows(tensors, copier).read(1) == row
