"""Context parallelism on either side, through real servers."""

import pytest

from tests.e2e.harness import assert_matches_transformers
from tests.e2e.test_production import CHECKSUM, LENGTHS, bytes_moved
from tests.e2e.test_retraction import FORCED, retractions

pytestmark = pytest.mark.matrix

PREFILL_CP = ["--attn-cp-size", 2, "--enable-prefill-cp", "--cp-strategy", "zigzag"]
CHUNKED = ["--chunked-prefill-size", 64, *CHECKSUM]


def kv_bytes(model, lengths):
    config = model.config
    row = 2 * config.num_key_value_heads * config.head_dim * 4
    return sum(lengths) * config.num_hidden_layers * row


@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(2, 2), (4, 1)])
def test_prefill_cp_sends_each_byte_once_and_from_every_rank(
    cluster, models, prefill_tp, decode_tp
):
    model = models("qwen3_moe")
    pair = cluster.pair(model, prefill_tp, decode_tp, flags=CHUNKED, prefill={"flags": PREFILL_CP})

    assert_matches_transformers(pair, model, model.prompts(*LENGTHS))

    scrape = pair.prefill.metrics()
    sent = [scrape.total("sgl_disagg_bytes_total", rank=f"TP{rank}") for rank in range(prefill_tp)]
    assert sent == [kv_bytes(model, LENGTHS) / prefill_tp] * prefill_tp


def test_dcp_gets_each_token_on_one_rank_and_keeps_it_through_retraction(cluster, models):
    model, lengths = models("llama"), (*LENGTHS, 5, 20, 30)
    decode = {"flags": ["--dcp-size", 2], "env": FORCED}
    pair = cluster.pair(model, 1, 4, flags=CHUNKED, decode=decode)

    assert_matches_transformers(pair, model, model.prompts(*lengths), 40)

    assert bytes_moved(pair.decode) == kv_bytes(model, lengths)
    assert retractions(pair.decode, "offloaded") > 0
