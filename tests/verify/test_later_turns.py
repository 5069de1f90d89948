"""`verify` on the later turns of a chat."""

import json
from pathlib import Path

import pytest

from sgl_disagg_ext.errors import DisaggError
from tests.workload.commands import run, run_json
from tests.workload.mock_sglang import MockServer, honest_choices

VERSION_1, VERSION_3 = (Path(__file__).with_name(f"reference-v{n}.jsonl") for n in (1, 3))
# The first prompts have 4 and 8 tokens, and each turn adds 20.
SMALL = ("--limit", 2, "--input-len", 8, "--max-new-tokens", 4, "--concurrency", 1)


@pytest.fixture
def reference():
    with MockServer() as server:
        yield server


def prompts_at(server):
    return [body["input_ids"] for body in server.bodies]


def test_a_fault_that_only_a_later_turn_shows_is_found_and_named(reference):
    def wrong_in_the_third_turn(prompt, count):
        return honest_choices(prompt if len(prompt) < 40 else "stale", count)

    with MockServer("router", model=wrong_in_the_third_turn) as target:
        command = ("verify", target.url, "--reference", reference.url, *SMALL)
        assert run_json(*command)["turns"] == 2
        result = run_json(*command, "--turns", 3, exit_code=1)
        assert "synthetic:1, turn 3, output token 1" in run(*command, "--turns", 3).stdout
    assert (result["prompts"], result["counts"]["corrupt"], result["after_own_answers"]) == (
        2,
        2,
        4,
    )
    assert [counts["corrupt"] for counts in result["counts_by_turn"]] == [0, 0, 2]
    assert [(found["index"], found["turn"]) for found in result["findings"]] == [(0, 2), (1, 2)]
    first, second = prompts_at(target)[:2]
    assert second[:-16] == first + [top[0][0] for top in honest_choices(first, 4)]
    keys = [headers["X-SMG-Routing-Key"] for headers in target.headers[:4]]
    assert keys[0] == keys[1] != keys[2] == keys[3]


def test_after_a_near_tie_both_servers_still_get_the_same_prompt():
    def tie(first, second):
        def model(prompt, count):
            choices = honest_choices(prompt, count)
            return choices if len(prompt) > 4 else [*choices[:-1], [(first, -0.7), (second, -0.7)]]

        return model

    with MockServer(model=tie(1, 2)) as reference, MockServer(model=tie(2, 1)) as target:
        result = run_json("verify", target.url, "--reference", reference.url, *SMALL)
    assert prompts_at(target) == prompts_at(reference)
    assert [counts["match"] for counts in result["counts_by_turn"]] == [1, 2]
    assert (result["counts"]["noise"], result["after_own_answers"]) == (1, 1)


def test_a_failed_turn_ends_its_chat_on_either_server(reference):
    with MockServer(fault={1: "abort"}.get) as target:
        command = ("verify", target.url, "--reference", reference.url, *SMALL, "--turns", 3)
        result = run_json(*command, exit_code=1)
    assert (result["counts"]["failed"], result["counts"]["match"]) == (1, 1)
    assert [counts["unsent"] for counts in result["counts_by_turn"]] == [0, 0, 1]
    named = "The first is synthetic:1, turn 2"
    with MockServer(fault={1: "abort"}.get) as broken, pytest.raises(DisaggError, match=named):
        run("verify", reference.url, "--reference", broken.url, *SMALL)


def test_later_turns_that_all_end_at_once_are_not_a_pass():
    def model(prompt, count):
        return honest_choices(prompt, count if len(prompt) <= 8 else 1)

    with MockServer(model=model) as reference, MockServer(model=model) as target:
        result = run_json("verify", target.url, "--reference", reference.url, *SMALL, exit_code=1)
    assert result["untested"].startswith("no later turn could be judged")


def test_saved_chats_of_ids_text_and_messages_are_sent_as_they_were(reference):
    """The mock's tokens depend on the whole prompt, so a match means that it is the same."""
    command = ("verify", reference.url, "--reference", VERSION_3, "--concurrency", 1)
    result = run_json(*command)
    assert [counts["match"] for counts in result["counts_by_turn"]] == [3, 3, 3]
    roles = [message["role"] for message in reference.bodies[-1]["messages"]]
    assert roles == ["user", "assistant", "user", "assistant", "user"]
    assert run_json(*command, "--turns", 2)["tokens_compared"] == 12


def test_turns_that_were_not_saved_are_refused(reference, tmp_path):
    with pytest.raises(DisaggError, match="save it again with --turns 2"):
        run("verify", reference.url, "--reference", VERSION_1, "--turns", 2)
    header, entry, *_ = map(json.loads, VERSION_3.read_text("utf-8").splitlines())
    first, second = entry["later"]
    for later, message in [
        ([first], "holds 2 of its 3 turns"),
        ([first, second | {"message": "text"}], "mixes text and token ids"),
    ]:
        lines = (header, entry | {"later": later})
        (tmp_path / "edited").write_text("\n".join(map(json.dumps, lines)))
        with pytest.raises(DisaggError, match=message):
            run("verify", reference.url, "--reference", tmp_path / "edited", "--limit", 1)
    assert reference.bodies == []
