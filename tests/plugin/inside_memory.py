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
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context
from sglang.srt.sampling.sampling_params import SamplingParams

from bench.rig.rank import Rank
from bench.rig.shapes import Request, attention_config, gated_delta_shape
from bench.rig.stand_in import REQUEST_ROW
from sgl_disagg_ext.errors import ConfigError, LayoutError
from sgl_disagg_ext.kernels import cuda_copier
from sgl_disagg_ext.layout.compatibility import check_pair
from sgl_disagg_ext.plugin import budget, memory, retraction
from sgl_disagg_ext.plugin.facts import ModelFacts
from sgl_disagg_ext.plugin.pools import describe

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
    [({}, True), ({"lora_id": "adapter"}, False), ({"multimodal_inputs": object()}, False)],
    ids=["plain", "lora", "multimodal"],
)
def test_a_full_store_recomputes_only_what_token_ids_describe(scheduler, fields, resumes):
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
    from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool as Unknown

    with pytest.raises(ConfigError, match="the KV pool DeepSeekV4TokenToKVPool"):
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


def test_staging_is_charged_to_the_memory_budget(monkeypatch):
    monkeypatch.setenv("SGL_DISAGG_STAGING_MB", "64")

    assert budget.charge_staging(lambda: 100 * MIB) == 36 * MIB
    with pytest.raises(ConfigError, match="cannot spare 64 MiB"):
        budget.charge_staging(lambda: 64 * MIB)
