"""Load tests whose chats have several turns."""

import json
import os
import signal
import threading
from collections import defaultdict
from itertools import pairwise
from pathlib import Path

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.results import read_run
from tests.workload.commands import run, run_json
from tests.workload.mock_sglang import MockServer, honest_choices

KEY = "X-SMG-Routing-Key"
LOAD = ("--turns", 3, "--output-len", 4, "--message-len", 2, "--output", "r.jsonl", "--overwrite")
BARE = (*LOAD, "--warmup", 0)


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def chats_at(server, header=KEY):
    chats = defaultdict(list)
    for headers, body in zip(server.headers, server.bodies, strict=True):
        chats[headers[header]].append(body)
    return list(chats.values())


def answer_to(prompt):
    return [top[0][0] for top in honest_choices(prompt, 4)]


def records():
    return sorted(read_run(Path("r.jsonl")).steps[0].requests, key=lambda record: record.index)


@pytest.mark.parametrize("incremental", [False, True], ids=["whole", "incremental"])
def test_each_turn_carries_the_real_answer_under_its_chats_salt_and_key(incremental):
    Path("p.jsonl").write_text('[5, 6, 7]\n"Hello"\n')
    with MockServer(incremental_streaming_output=incremental) as server:
        run_json("loadtest", server.url, *BARE, "--prompts", "p.jsonl", "--routing-key")
    of_ids, of_text = sorted(chats_at(server), key=lambda chat: "text" in chat[0])
    assert len(of_ids) == len(of_text) == 3
    for earlier, later in pairwise(body["input_ids"] for body in of_ids):
        assert later[:-2] == earlier + answer_to(earlier)
    for earlier, later in pairwise(body["text"] for body in of_text):
        history, _, message = later.rpartition("\n\n")
        assert history == earlier + " ".join(map(str, answer_to(earlier)))
        assert len(message.split()) == 2
    assert len({body["cache_salt"] for body in of_ids}) == 1
    assert len({body["rid"] for body in server.bodies}) == 6


def test_a_files_later_messages_follow_real_answers_and_made_up_ones_follow_them():
    roles = ("system", "user", "assistant", "user", "assistant")
    messages = [{"role": role, "content": f"{role}{at}"} for at, role in enumerate(roles)]
    Path("c.jsonl").write_text(json.dumps({"messages": messages}))
    with MockServer() as server:
        run_json("loadtest", server.url, *BARE, "--prompts", "c.jsonl")
    sent = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert sent[:2] == [["system0", "user1"], ["system0", "user1", "a", "user3"]]
    assert sent[2][:-1] == [*sent[1], "a"] and len(sent[2][-1].split()) == 2
    assert KEY not in server.headers[0]


def test_made_up_chats_keep_their_mark_behind_a_gateway_that_drops_salts():
    with MockServer("router") as gateway:
        gateway.drops = ("rid", "cache_salt", "extra_key")
        flags = ("--chat-api", "--input-len", 9, "--requests", 2, "--routing-header", "X-Chat")
        run_json("loadtest", gateway.url, *BARE, *flags)
    _trial, *chats = chats_at(gateway, "X-Chat")
    openings = [{body["messages"][0]["content"] for body in chat} for chat in chats]
    assert [[len(text.split()) for text in texts] for texts in openings] == [[10], [10]]
    assert openings[0] != openings[1]
    assert [len(body["messages"]) for body in chats[0]] == [1, 3, 5]


def test_a_chat_keeps_its_place_while_it_thinks_and_that_is_no_stall():
    flags = ("--requests", 2, "--concurrency", 1, "--think-time", 0.4, "--stall-timeout", 0.3)
    with MockServer() as server:
        run_json("loadtest", server.url, *BARE, *flags, "--turns", 2)
    assert [record.turn for record in records()] == [0, 1, 0, 1]
    for earlier, later in pairwise(records()):
        assert later.sent >= earlier.ended + 0.39 * later.turn


def test_chats_arrive_at_the_rate_and_stay_on_their_pair():
    with MockServer("prefill") as prefill, MockServer("decode") as one, MockServer("decode") as two:
        sides = ("--prefill", prefill.url, "--decode", one.url, "--decode", two.url)
        result = run_json("loadtest", *sides, *BARE, "--requests", 4, "--rate", 500)
    assert result["steps"][0]["name"] == "500 chats/s"
    assert [record.decode_url for record in records()] == ([one.url] * 3 + [two.url] * 3) * 2
    assert len({record.room for record in records()}) == 12
    assert all(b.due == a.ended for a, b in pairwise(records()) if b.turn)


def test_a_failed_turn_ends_only_its_chat():
    with MockServer(fault={1: "abort"}.get) as server:
        flags = ("--requests", 2, "--concurrency", 1)
        result = run_json("loadtest", server.url, *BARE, *flags, exit_code=1)
    assert [result["counts"][name] for name in ("planned", "done", "failed", "unsent")] == [
        6,
        4,
        1,
        1,
    ]
    chats = result["steps"][0]["chats"]
    assert (chats["planned"], chats["finished"], chats["broken"]) == (2, 1, 1)
    assert "1 of 2 chats ended at a turn that failed" in run("report", "r.jsonl").stdout


def test_an_answer_without_its_ids_is_not_carried_as_an_empty_one():
    with MockServer() as server:
        server.drops = ("output_ids",)
        result = run_json("loadtest", server.url, *BARE, "--requests", 1, exit_code=1)
    assert "no output_ids" in str(result["steps"][0]["causes"])
    assert len(server.bodies) == 1


def test_ctrl_c_does_not_wait_for_a_chat_that_thinks():
    def interrupt_soon(number):
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()

    with MockServer(fault=interrupt_soon) as server:
        flags = ("--requests", 1, "--think-time", 600)
        result = run_json("loadtest", server.url, *BARE, *flags, exit_code=130)
    assert (result["counts"]["unsent"], len(server.bodies)) == (2, 1)


def test_the_warm_up_has_later_turns_and_leaves_nothing_to_hit():
    with MockServer() as server:
        server.cache = {}
        flags = ("--requests", 2, "--input-len", 8, "--turns", 2, "--warmup", 3, "--concurrency", 1)
        run_json("loadtest", server.url, *LOAD, *flags)
    assert server.cached == [0] + [0, 8] * 3


@pytest.mark.parametrize(
    ("metrics", "pullable", "expected"),
    [("ours", 3, [14, 22, 6, 2]), ("sglang", 0, [20, 22, 0, 0]), (None, 0, None)],
)
def test_the_report_has_prefills_own_count_and_each_kind_of_turn(metrics, pullable, expected):
    """The prompts have 8, 14 and 20 tokens. Decode holds all but the last token of an answer."""
    with MockServer("prefill") as prefill, MockServer("decode", peer=prefill) as decode:
        prefill.metrics, prefill.cache = metrics, {}
        prefill.pullable = lambda prompt: len(prompt) - 6 + pullable if len(prompt) > 8 else 0
        sides = ("--prefill", prefill.url, "--decode", decode.url)
        result = run_json("loadtest", *sides, *BARE, "--requests", 1, "--input-len", 8)
    (step,) = result["steps"]
    tokens = step["prefill_tokens"]
    assert (tokens and [tokens[n] for n in ("computed", "cached", "pulled", "pulls")]) == expected
    first, *later = (record.ttft_ms for record in records())
    assert step["chats"]["first_ttft_ms"]["p50"] == pytest.approx(first)
    assert step["chats"]["later_ttft_ms"]["mean"] == pytest.approx(sum(later) / 2)
    for text in (run("report", "r.jsonl").stdout, Path("r.html").read_text(encoding="utf-8")):
        assert "Later turns" in text
        assert ("not known" in text) == ("pulled from decode" not in text) == (expected is None)


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"input_ids": [1], "max_tokens": 2}, (), r"p\.jsonl:1 is a completion of token ids"),
        ([1, 2], ("--chat-api",), r"--chat-api needs text, and p\.jsonl:1 has token ids"),
        ({"prompt": "a", "suffix": "b"}, ("--chat-api",), "suffix cannot be sent with a chat"),
        ("a", ("--requests", 400_000), "1,200,000 requests are more than"),
        ("a", ("--message-len", 2**24), "the limit is 16,777,216"),
        ([1, 2], (), "Dynamo's frontend answers only with text"),
    ],
)
def test_a_chat_that_cannot_be_held_is_refused_before_any_load(record, flags, message):
    Path("p.jsonl").write_text(json.dumps(record) + "\n" + json.dumps(record))
    with (
        MockServer("router", owned_by="nvidia") as server,
        pytest.raises(DisaggError, match=message),
    ):
        run("loadtest", server.url, *LOAD, "--prompts", "p.jsonl", *flags)
    assert server.bodies == []
