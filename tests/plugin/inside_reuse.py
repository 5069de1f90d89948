"""Reuse on SGLang's real pools and prefix cache, for the models that no CPU server can run."""

from array import array

import numpy as np
import pytest
import torch
from sglang.srt.disaggregation.decode import DecodePreallocQueue
from sglang.srt.managers.req import Req
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.kv.plan import TREE_TOKEN, TreeSlot
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.plugins import load_plugins
from sglang.srt.sampling.sampling_params import SamplingParams

from bench.rig.rank import Rank
from bench.rig.stand_in import REQUEST_ROW
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.plugin.reuse.tree import TOKENS, Tree
from tests.plugin.test_real_pools import DEEPSEEK_V4, DSA_MTP, LLAMA, MINIMAX_M3, changed

load_plugins()

PAGE = 64


def scheduler_with_cache(shape, page_size=PAGE):
    rank = Rank()
    rank.set_up("decode", shape, 0, 1, page_size, 2048, "127.0.0.1", "cpu", None)
    rank.start_backend("ours", "mooncake_ext", "", 1, {"SGL_DISAGG_STAGING_MB": "8"}, False)
    scheduler = rank.scheduler
    pools = scheduler.req_to_token_pool, scheduler.token_to_kv_pool_allocator
    wishes = CacheInitParams(
        False, *pools, page_size, tree_slots=(TreeSlot(component="FULL", family=TREE_TOKEN),)
    )
    scheduler.tree_cache = UnifiedRadixCache(wishes)
    scheduler.tp_worker.model_runner.forward_stream = None
    return scheduler


@pytest.mark.parametrize(
    "shape",
    [DSA_MTP, MINIMAX_M3, changed(LLAMA, kv_dtype="mxfp8")],
    ids=["sparse attention", "minimax", "scales"],
)
def test_a_pull_lists_every_state_as_sglangs_own_transfer_does(shape):
    scheduler = scheduler_with_cache(shape)
    kinds = scheduler.kv_manager.kv_args.state_types
    tree, req = Tree(scheduler, kinds), Req("", "", array("q", range(300)), SamplingParams())
    tree.allocate(PAGE)
    for tokens in (PAGE, 3 * PAGE):
        tree.insert(req, tree.match(req, 299), span := tree.allocate(tokens))
        tree.allocate(PAGE)
    prefix = tree.match(req, 299)
    req.kv.req_pool_idx = REQUEST_ROW
    scheduler.req_to_token_pool.req_to_token[REQUEST_ROW, : 4 * PAGE] = prefix.slots

    pages, lent, _ = tree.on_host(tree.span_of(req, prefix, 0))
    _, pulled, _ = tree.on_host(span)

    theirs = DecodePreallocQueue.state_transfer_payloads(
        scheduler, req, total_prefix_len=0, seq_len=4 * PAGE
    )
    assert pages.tolist() == [2, 4, 5, 6] and torch.equal(prefix.slots[PAGE:], span[TOKENS])
    assert len(kinds) == len(theirs) > 0
    for whole, last, expected in zip(lent, pulled, theirs, strict=True):
        assert np.array_equal(whole, expected) and np.array_equal(last, expected[1:])


def test_state_that_the_cache_does_not_keep_is_refused_by_name():
    scheduler = scheduler_with_cache(DEEPSEEK_V4, 256)

    with pytest.raises(ConfigError, match="does not cover state that the prefix cache does not"):
        Tree(scheduler, scheduler.kv_manager.kv_args.state_types)
