import json
import os
import signal

import pytest

from sgl_disagg_ext.errors import DisaggError
from tests.workload.commands import REPOSITORY, public_data, run, run_json
from tests.workload.mock_sglang import MockServer, honest_choices

VERSION_1 = REPOSITORY / "tests/verify/reference-v1.jsonl"
SMALL = ("--limit", 4, "--max-new-tokens", 4)


@pytest.fixture
def reference():
    with MockServer() as server:
        yield server


def wrong_from_the_second_token(prompt, count):
    return honest_choices(prompt, 1) + honest_choices("another state", count)[1:]


def slightly_off(prompt, count):
    return [
        [(token, value - 0.05) for token, value in top] for top in honest_choices(prompt, count)
    ]


def test_passes_a_pair_without_a_tokenizer(reference):
    with (
        MockServer("prefill", skip_tokenizer_init=True) as prefill,
        MockServer("decode", peer=prefill, skip_tokenizer_init=True, retractions=2) as decode,
    ):
        pair = ("--prefill", prefill.url, "--decode", decode.url)
        result = run_json("verify", *pair, "--reference", reference.url, *SMALL)
        with pytest.raises(DisaggError, match="cannot take text"):
            run("verify", *pair, "--reference", VERSION_1)
    assert (result["counts"]["match"], result["tokens_compared"]) == (4, 32)
    assert (result["retractions"], result["score"]) == (16, None)


def test_shows_the_first_divergence(reference):
    with MockServer(model=wrong_from_the_second_token) as target:
        result = run("verify", target.url, "--reference", reference.url, *SMALL)
    assert result.exit_code == 1
    assert "First divergence (corrupt): synthetic:1, turn 1, output token 2" in result.stdout
    assert "FAIL: 4 corrupt, 0 unanswered" in result.stdout


@pytest.mark.parametrize(("position", "verdict", "status"), [(1, "noise", 0), (0, "untested", 1)])
def test_a_near_tie_passes_only_after_the_first_token(position, verdict, status):
    def tie(first, second):
        tied = [(first, -0.70), (second, -0.71)]
        return lambda prompt, count: honest_choices(prompt, position) + [tied] * (count - position)

    with MockServer(model=tie(1, 2)) as reference, MockServer(model=tie(2, 1)) as target:
        command = ("verify", target.url, "--reference", reference.url, *SMALL)
        assert run_json(*command, exit_code=status)["counts"][verdict] == 4


def test_one_new_token_is_refused(reference):
    with pytest.raises(DisaggError, match="tests no transfer"):
        run("verify", reference.url, "--reference", reference.url, "--max-new-tokens", 1)
    assert reference.bodies == []


@pytest.mark.parametrize(
    ("ending_at_once", "status", "last_line"),
    [
        (4, 1, "NOT TESTED: only 0 of 4 answers"),
        (2, 1, "NOT TESTED: only 2 of 4 answers"),
        (1, 0, "PASS: no corruption in the 3 prompts tested"),
    ],
)
def test_most_answers_must_go_past_the_first_token(ending_at_once, status, last_line):
    def model(prompt, count):
        return honest_choices(prompt, 1 if len(prompt) <= ending_at_once else count)

    with MockServer(model=model) as reference, MockServer("router", model=model) as target:
        result = run("verify", target.url, "--reference", reference.url, *SMALL, "--input-len", 4)
    assert result.exit_code == status
    assert result.stdout.splitlines()[-1].startswith(last_line)


def test_every_pairing_must_be_tested(reference):
    with MockServer("prefill") as one, MockServer("prefill") as two, MockServer("decode") as decode:
        command = ("verify", "--prefill", one.url, "--prefill", two.url, "--decode", decode.url)
        command += ("--reference", reference.url)
        result = run_json(*command, "--limit", 1, exit_code=1)
        assert f"from {two.url} to {decode.url}" in result["untested"]
        assert run_json(*command, "--limit", 2)["untested"] is None


def test_a_pair_is_not_its_own_reference():
    with MockServer("router", model=wrong_from_the_second_token) as router:
        with pytest.raises(DisaggError, match="is part of the target"):
            run("verify", router.url, "--reference", router.url + "/v1", *SMALL)
        with MockServer("decode") as decode, pytest.raises(DisaggError, match="part of the target"):
            run("verify", router.url, "--decode", decode.url, "--reference", decode.url, *SMALL)


def test_a_plain_server_is_measured_and_no_transfer_is_claimed(reference):
    command = ("verify", reference.url, "--reference", reference.url, *SMALL)
    result = run(*command, "--reference-concurrency", 1)
    assert (result.exit_code, "PASS" in result.stdout) == (0, False)
    assert "no transfer was tested" in result.stdout


def test_float32_servers_are_held_to_a_tighter_tolerance():
    with (
        MockServer(dtype="float32") as reference,
        MockServer(dtype="float32", model=slightly_off) as target,
    ):
        command = ("verify", target.url, "--reference", reference.url, *SMALL)
        result = run_json(*command, exit_code=1)
        assert "the same token" in result["first_divergence"]["divergence"]["reason"]
        assert run_json(*command, "--tolerance", 0.1)["counts"]["match"] == 4


def test_a_failed_request_fails_the_run(reference):
    with MockServer(fault={1: "abort", 2: "http_error"}.get) as target:
        result = run_json("verify", target.url, "--reference", reference.url, *SMALL, exit_code=1)
    assert (result["counts"]["match"], result["counts"]["failed"]) == (2, 2)
    assert result["causes"] == {"aborted: transfer failed": 1, "HTTP 503: overloaded": 1}


def test_saved_answers_stand_in_for_the_server(reference, tmp_path):
    saved = tmp_path / "saved.jsonl"
    save = ("verify", "--reference", reference.url, "--save", saved, *SMALL)
    assert run_json(*save)["prompts"] == 4
    with pytest.raises(DisaggError, match="--overwrite"):
        run(*save)
    with MockServer(model=wrong_from_the_second_token) as target:
        result = run_json("verify", target.url, "--reference", saved, exit_code=1)
    assert result["counts"]["corrupt"] == 4

    check = ("verify", reference.url, "--reference", saved)
    assert run_json(*check)["tokens_compared"] == 32
    with pytest.raises(DisaggError, match="saved with max_new_tokens = 4"):
        run(*check, "--max-new-tokens", 9)
    saved.write_bytes(saved.read_bytes()[:-30])
    with pytest.raises(DisaggError, match="holds 3 of its 4 answers"):
        run(*check)
    assert run_json(*check, "--limit", 3)["counts"]["match"] == 3


def test_a_reference_with_a_repeated_and_a_missing_line_does_not_pass(reference, tmp_path):
    header, first, _ = VERSION_1.read_text().splitlines(keepends=True)
    (tmp_path / "edited.jsonl").write_text(header + first + first)
    with pytest.raises(DisaggError, match="holds answer 0 twice"):
        run("verify", reference.url, "--reference", tmp_path / "edited.jsonl")


def test_the_length_of_prompts_is_never_ignored(reference, tmp_path):
    saved, shape = tmp_path / "saved.jsonl", ("--input-len", 40, "--seed", 3)
    run_json("verify", "--reference", reference.url, "--save", saved, *SMALL, *shape)
    check = ("verify", reference.url, "--reference", saved)

    assert run_json(*check, *shape, "--limit", 2)["counts"]["match"] == 2
    with pytest.raises(DisaggError, match="saved with other prompts than --input-len"):
        run(*check, "--input-len", 32768, "--seed", 3)
    with pytest.raises(DisaggError, match="--input-len is for made-up prompts"):
        run(*check, "--input-len", 32768, "--prompts", tmp_path / "p.txt")


def test_the_old_answers_stay_until_the_new_are_whole(reference, tmp_path):
    def interrupt(number):
        if number == 2:
            os.kill(os.getpid(), signal.SIGINT)
            return "hang"
        return None

    (saved := tmp_path / "saved.jsonl").write_bytes(old := VERSION_1.read_bytes())
    save = ("verify", "--save", saved, "--overwrite", *SMALL, "--concurrency", 1, "--reference")

    with MockServer(fault={3: "abort"}.get) as broken, pytest.raises(DisaggError, match="3 of 4"):
        run(*save, broken.url)
    assert saved.read_bytes() == old
    with MockServer(fault=interrupt) as slow:
        assert run(*save, slow.url).exit_code == 130
    assert saved.read_bytes() == old

    run_json(*save, reference.url)
    assert run_json("verify", reference.url, "--reference", saved)["counts"]["match"] == 4


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--limit 1000000 --input-len 32768", "limit of 4,000,000"),
        ("--limit 1000000 --input-len 32768 --max-new-tokens 2", "limit of 25,000,000"),
        ("--prompts p.txt --ignore-eos --max-new-tokens 1000000", "limit of 4,000,000"),
        ("--prompts p.txt --template " + "{prompt}" * 10_000, "limit of 256 MiB"),
    ],
    ids=["answers", "made_up_prompts", "file_of_prompts", "template"],
)
def test_too_much_is_refused_before_it_is_made(reference, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "p.txt").write_text(("word " * 10_000 + "\n") * 5)
    with pytest.raises(DisaggError, match=message):
        run("verify", reference.url, "--reference", reference.url, *flags.split())
    assert reference.bodies == []


def test_answers_that_may_end_early_are_counted_as_they_come(reference, tmp_path, monkeypatch):
    (tmp_path / "p.txt").write_text("One\nTwo\n")
    monkeypatch.setattr("sgl_disagg_ext.tools.verify.runner.MAX_ANSWER_TOKENS", 100)
    with pytest.raises(DisaggError, match="answers have more than the limit of 100 tokens"):
        run("verify", reference.url, "--reference", reference.url, "--prompts", tmp_path / "p.txt")


def test_a_failing_reference_is_not_blamed_on_the_target(reference):
    with MockServer(fault={0: "abort"}.get) as broken:
        command = ("verify", reference.url, "--reference", broken.url, *SMALL)
        with pytest.raises(DisaggError, match="reference answered 3 of 4"):
            run(*command)
    assert reference.bodies == []


def test_version_1_answers_open_and_a_newer_version_is_refused(reference, tmp_path):
    assert run_json("verify", reference.url, "--reference", VERSION_1)["counts"]["match"] == 2
    newer = tmp_path / "newer.jsonl"
    newer.write_text(VERSION_1.read_text().replace('"version":1', '"version":4', 1))
    with pytest.raises(DisaggError, match="format version 4"):
        run("verify", reference.url, "--reference", newer)


def test_saved_answers_must_cover_the_prompts(reference, tmp_path):
    (tmp_path / "p.txt").write_text("What is 2 + 2?\nSomething new\n")
    with pytest.raises(DisaggError, match=r"no answer to the prompt at p\.txt:2"):
        run("verify", reference.url, "--reference", VERSION_1, "--prompts", tmp_path / "p.txt")


def test_scores_both_servers(reference, tmp_path):
    path = tmp_path / "q.json"
    path.write_text(json.dumps([{"question": f"{n}", "answer": f"x\n#### {n}"} for n in (1, 2)]))
    reference.text_of = lambda prompt, tokens: f"It is {prompt.split()[1]}."
    with MockServer() as target:
        target.text_of = lambda prompt, tokens: "#### 2"
        flags = ("--prompts", path, "--template", r"Q: {prompt}\nA:", "--stop", "Q:")
        result = run_json("verify", target.url, "--reference", reference.url, *flags)
    assert result["score"] == {"questions": 2, "reference_correct": 2, "target_correct": 1}
    assert {body["text"] for body in target.bodies} == {"Q: 1\nA:", "Q: 2\nA:"}
    assert target.bodies[0]["sampling_params"]["stop"] == ["Q:"]


def test_small_and_negative_answers_keep_their_values(reference, tmp_path):
    lines = ['{"question": "a", "answer": 0.00001}', '{"question": "b", "answer": "\u22125"}']
    (tmp_path / "q.jsonl").write_text("\n".join(lines), "utf-8")
    reference.text_of = lambda prompt, tokens: {"a": "0.00001", "b": "-5"}[prompt]
    with MockServer() as target:
        target.text_of = lambda prompt, tokens: "5"
        flags = ("--reference", reference.url, "--prompts", tmp_path / "q.jsonl")
        result = run_json("verify", target.url, *flags)
    assert result["score"] == {"questions": 2, "reference_correct": 2, "target_correct": 0}


@pytest.mark.slow
def test_all_of_gsm8k_at_256_concurrency(reference):
    flags = ("--prompts", public_data("gsm8k-test.jsonl"), "--max-new-tokens", 2)
    with MockServer() as target:
        target.hold_until_in_flight = 256
        command = ("verify", target.url, "--reference", reference.url, "--concurrency", 256)
        result = run_json(*command, *flags)
    assert (result["counts"]["match"], target.most_in_flight) == (1319, 256)


def test_a_chat_takes_no_template_and_needs_a_tokenizer(reference, tmp_path):
    (tmp_path / "c.jsonl").write_text('{"messages": [{"role": "user", "content": "Hi"}]}')
    with MockServer(skip_tokenizer_init=True) as target:
        command = ("verify", target.url, "--reference", reference.url)
        command += ("--prompts", tmp_path / "c.jsonl")
        with pytest.raises(DisaggError, match=r"c\.jsonl:1 is a chat"):
            run(*command, "--template", "Q: {prompt}")
        with pytest.raises(DisaggError, match="cannot take text"):
            run(*command)
