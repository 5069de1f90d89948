"""With SGLang's tracing on, both servers add their part of a transfer to the request's trace."""

import time

import pytest

from tests.e2e.harness import assert_same
from tests.e2e.harness.collector import Collector
from tests.waiting import wait_for

TOKENS = 150
# 2 layers of K and V, 2 heads of 16 floats.
BYTES = TOKENS * 2 * 2 * 2 * 16 * 4
TRACE = "0af7651916cd43dd8448eb211c80319c"


@pytest.fixture(scope="module")
def collector():
    collector = Collector()
    yield collector
    collector.close()


@pytest.fixture(scope="module")
def pair(module_cluster, models, collector):
    env = {"SGL_DISAGG_PATH": "packed"}
    return module_cluster.pair(models("llama"), 1, 2, flags=collector.flags, env=env)


def transfers(collector, trace):
    """By rank, once the three ranks' spans have come, and SGLang's own above them."""

    def found():
        ours = [span for span in collector.named("kv_transfer") if span.trace == trace]
        whole = {span.parent for span in ours} <= {span.id for span in collector.spans}
        return len(ours) == 3 and whole and {s.attributes["kv.rank"]: s for s in ours}

    wait_for(found)
    # The spans of one transfer may be exported in two batches.
    wait_for(lambda: all(map(collector.inside, found().values())))
    return found()


def test_one_trace_has_every_phase_of_both_servers(pair, models, collector):
    model, began = models("llama"), time.time()
    prompt, headers = model.prompt(TOKENS), {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}

    assert_same(pair.generate(prompt, headers=headers), model.expected(prompt))

    ranks = transfers(collector, TRACE)
    roots = {span.id: span.name for span in collector.spans}
    assert {rank: roots[span.parent].split()[0] for rank, span in ranks.items()} == {
        "prefill TP0": "prefill",
        "decode TP0": "decode",
        "decode TP1": "decode",
    }
    own = {"prefill": {"kv_pack", "kv_confirm"}, "decode": {"kv_wait_pages", "kv_scatter"}}
    peers = {
        "prefill": pair.decode.url.removeprefix("http://"),
        "decode": f"127.0.0.1:{pair.prefill.bootstrap_port}",
    }
    for rank, whole in ranks.items():
        role = rank.split()[0]
        wanted = {"kv_wait_peer", "kv_compute", "kv_wire"} | own[role]
        wait_for(lambda w=whole, names=wanted: names <= {s.name for s in collector.inside(w)})
        steps = collector.inside(whole)
        wires = [step.attributes for step in steps if step.name == "kv_wire"]
        assert sum(x["kv.bytes"] for x in wires) == (BYTES if role == "prefill" else BYTES // 2)
        assert {(x["kv.path"], x["kv.peer"]) for x in wires} == {("packed", peers[role])}
        assert all(began < step.start <= step.end <= whole.end < time.time() for step in steps)
    assert "kv_wait_grant" in {step.name for step in collector.inside(ranks["prefill TP0"])}


def test_a_failed_transfer_is_in_the_trace_and_in_the_log(pair, models, collector):
    model, trace = models("llama"), TRACE[::-1]
    answer = pair.generate(
        model.prompt(20),
        headers={"traceparent": f"00-{trace}-b7ad6b7169203331-01"},
        prefill={"input_ids": model.prompt(20, seed=1)},
        rid="two\nlines",
        bootstrap_room=4242,
    )

    assert "mismatch" in answer.error
    assert all("digest of the prompt" in s.error for s in transfers(collector, trace).values())
    for server in (pair.prefill, pair.decode):
        assert "Failed transfer: rid='two\\nlines' room=4242 peer='127.0.0.1:" in server.log()


@pytest.mark.matrix
def test_the_router_gives_both_servers_one_trace(module_cluster, pair, models, collector):
    router = module_cluster.router([pair.prefill], [pair.decode], collector.flags)
    size = 33 * BYTES // TOKENS

    assert router.generate(models("llama").prompt(33)).error is None

    wait_for(lambda: collector.named("kv_transfer", bytes=size))
    assert len(transfers(collector, collector.named("kv_transfer", bytes=size)[0].trace)) == 3
