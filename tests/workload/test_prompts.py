import gzip
import json
import math

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.verify.scoring import final_number
from sgl_disagg_ext.tools.workload.prompts import read_prompts
from sgl_disagg_ext.tools.workload.textfile import MAX_INPUT_BYTES
from tests.workload.commands import public_data

PROMPTS = ["[INST] Où est la gare? NaN", "two\u2028parts, 数"]
RECORDS = [{"id": 1, "Question": prompt, "tags": [{}]} for prompt in PROMPTS]
FORMS = {
    "plain.txt": "\n\n".join(PROMPTS),
    "lines.jsonl": "\n \n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(PROMPTS),
    "strings.txt": "".join(json.dumps(prompt) + "\n" for prompt in PROMPTS),
    "indented.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "commas.jsonl": ",\n".join(map(json.dumps, RECORDS)) + "\n\x1a",
    "missing.jsonl": "\n".join(json.dumps(record | {"image": math.nan}) for record in RECORDS),
    "missing.json": json.dumps([record | {"image": math.nan} for record in RECORDS]),
    "joined.jsonl": "\n\ufeff".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_reads_every_encoding_and_line_ending(tmp_path, name):
    marked = [("\ufeff", encoding) for encoding in ("utf-8", "utf-16-le", "utf-16-be")]
    for mark, encoding in [("", "utf-8"), *marked]:
        for newline in ("\n", "\r\n", "\r", "\r\r\n"):
            text = mark + FORMS[name].replace("\n", newline)
            (tmp_path / name).write_bytes(text.encode(encoding))
            assert [prompt.content for prompt in read_prompts(tmp_path / name)] == PROMPTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_no_other_encoding_is_guessed(tmp_path, encoding):
    (tmp_path / "p.txt").write_bytes("Où est la gare?\n".encode(encoding))
    with pytest.raises(DisaggError, match="save it as UTF-8"):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize("shift", range(5))
def test_a_character_or_a_line_ending_may_straddle_two_reads(tmp_path, shift):
    long = "a" * (2**20 - shift) + "数"
    (tmp_path / "p.txt").write_bytes(f"{long}\r\nb".encode())
    found = [(prompt.content, prompt.origin) for prompt in read_prompts(tmp_path / "p.txt")]
    assert found == [(long, "p.txt:1"), ("b", "p.txt:2")]


def test_an_arrays_records_know_their_lines(tmp_path):
    (tmp_path / "p.json").write_text('\n[ "a", "a",\n{"prompt":\n"a"},\n\n[1,\n2], "a"]')
    origins = [prompt.origin for prompt in read_prompts(tmp_path / "p.json")]
    assert origins == [f"p.json:{line}" for line in (2, 2, 3, 6, 7)]


def test_keeps_token_ids_answers_and_line_numbers(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('{"input_ids": [1, 2], "text": null}\n\n{"prompt": "1-1?", "answer": 0}\n')
    found = [(prompt.content, prompt.origin, prompt.answer) for prompt in read_prompts(path)]
    assert found == [([1, 2], "p.jsonl:1", None), ("1-1?", "p.jsonl:3", "0")]


def test_a_named_field_wins(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('{"prompt": "no", "instruction": "yes"}')
    assert read_prompts(path, "instruction")[0].content == "yes"


@pytest.mark.parametrize(
    ("record", "field", "content"),
    [
        ({"instruction": "Translate.", "input": "Hi"}, None, "Translate.\n\nHi"),
        ({"instruction": "Translate.", "input": "Hi"}, "instruction", "Translate.\n\nHi"),
        ({"instruction": "Translate.", "input": "Hi"}, "input", "Hi"),
        ({"instruction": "Count.", "input": " "}, None, "Count."),
        ({"instruction": "Count.", "input": None}, None, "Count."),
        ({"instruction": "", "input": "Hi"}, None, "Hi"),
        ({"instruction": "Count.", "input": [1, 2]}, None, [1, 2]),
        ({"instruction": "Count.", "input_ids": [1, 2]}, None, [1, 2]),
        ({"instruction": "Count.", "input_ids": [1, 2]}, "instruction", "Count."),
    ],
)
def test_an_alpaca_record_keeps_its_instruction_and_its_input(tmp_path, record, field, content):
    path = tmp_path / "alpaca.json"
    path.write_text(json.dumps([record | {"output": "never sent"}]))
    assert read_prompts(path, field)[0].content == content


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\r\n\r\n{"prompt": "b"\r\n{"prompt": "c"}', ":3: not valid JSON"),
        (b'[\n{"prompt": "a"},\n{"title": "b"}\n]', ":3: no prompt under .* has title"),
        (b'\n[{"prompt": "a"},\n', ": not valid JSON.*cut off"),
        (b'[\n{"prompt": "a"}\n{"prompt": "b"}]', ":3: not valid JSON.*near"),
        (b'{"prompt": "a"}\n{"prompt": " "}', ":2: the prompt is empty"),
        (b'{"instruction": "", "input": ""}', ":1: the prompt is empty"),
        (b'{"instruction": "a", "input": {"b": 1}}', ":1: a prompt is text or a list"),
        (b'{"input_ids": [1, -2]}', ":1: a prompt is text or a list of token ids"),
        (b'{"prompt": "\\ud83d"}', ":1: holds half of"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', ":2: not valid UTF-8"),
        pytest.param(b"[" * 100_000, ": nested too deeply", id="deep array"),
        pytest.param(b'{"a":' * 100_000, ":1: nested too deeply", id="deep line"),
        pytest.param(
            b'{"prompt": "a", "tools": %b}' % (b"[" * 900 + b"]" * 900),
            ":1: nested more deeply than the limit of 100",
            id="deep setting",
        ),
        (b"\n\n", ": holds no prompts"),
        pytest.param(gzip.compress(b"{}"), ": is compressed", id="gzip"),
    ],
)
def test_names_the_bad_line(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(DisaggError, match=r"p\.jsonl" + message):
        read_prompts(tmp_path / "p.jsonl")


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1234\n", "Git LFS"),
        ("{\\rtf1\\ansi\nWhy?\\par\nHow?}", "RTF"),
        ("%PDF-1.7\n1 0 obj\n", "PDF"),
        ("PK\3\4\24\0", "office document"),
        ("\n<!DOCTYPE html>\n<p>Why?</p>", "HTML"),
        ('<?xml version="1.0"?>\n<a/>', "XML"),
        ("<prompts>\n<q>Why?</q>\n</prompts>", "markup"),
        ("<p>Why?</p>\n<p>How?</p>", "markup"),
        ("---\nWhy?", "YAML"),
        ("# Mine\n- Why?\n- How?", "YAML"),
        ("prompts:\n  - Why?\n  - How?", "YAML"),
        ("- prompt: Why?\n  max_tokens: 4", "YAML"),
        ("prompt: Why?\nmax_tokens: 4", "YAML"),
        ('[[prompts]]\ntext = "Why?"', "settings file"),
        ("id\tprompt\n1\tWhy?", "table"),
        ("Why is it?\tBecause it is.\nHow is it?\tWell.", "table"),
        ("My prompts\n\nid;Prompt\n1;Why?", "table"),
        ("topic,what to ask\nsky,Why?\nsea,How?", "table"),
        ('1,Why?\n2,"Well, how?"', "table"),
        ("prompt\nWhy?\nHow?", "table"),
        ('Why?\n"Say ""yes"""', "table"),
        ('Why?\n"Two\nlines"', "table"),
        ('Why?\n"Well, how?"', "table"),
        ("| Ask |\n|---|\n| Why? |", "table"),
        ("{'prompt': 'Why?'}\n{'prompt': 'How?'}", "not valid JSON"),
        ('# Mine\n{"prompt": "Why?"}', "not valid JSON"),
    ],
)
def test_another_format_is_refused_by_name_whatever_the_file_is_called(tmp_path, text, kind):
    (tmp_path / "p.txt").write_text(text)
    with pytest.raises(DisaggError, match=rf"p\.txt: (is|looks like) [^;]*{kind}"):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize("text", ["id\tprompt\r\n1\tWhy?", '<?xml version="1.0"?>', "<html>"])
def test_another_format_is_refused_in_utf16_too(tmp_path, text):
    (tmp_path / "p.txt").write_text(text, encoding="utf-16")
    with pytest.raises(DisaggError, match=r"looks like (a table|XML)"):
        read_prompts(tmp_path / "p.txt")


@pytest.mark.parametrize(
    "lines",
    [
        ["Question: Why?", "Question: How?"],
        ["summarize: The sky is blue.", "translate: It rains."],
        ["Hello, who are you?", "Well, what now?"],
        ["What is 1,000+2?", "What is 2,000+3?"],
        ['"Cat" in French is what?', 'Explain "dog"', '"No," she said.'],
        ["<s>[INST] Why? [/INST]", "<|user|>How?"],
        ["[1] is a citation. Explain.", "- or is it?"],
        ["x = 2. What is x + 1?", "Fix this:\tprint(1", "Why?"],
        ["# Write a function"],
    ],
)
def test_prompts_that_resemble_a_format_are_still_prompts(tmp_path, lines):
    (tmp_path / "p.txt").write_text("\n".join(lines))
    assert [prompt.content for prompt in read_prompts(tmp_path / "p.txt")] == lines


def test_refuses_an_oversized_or_missing_file(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(MAX_INPUT_BYTES + 1)
    with pytest.raises(DisaggError, match="limit of 256 MiB"):
        read_prompts(tmp_path / "big.txt")
    with pytest.raises(DisaggError, match="cannot be read"):
        read_prompts(tmp_path / "absent.txt")


def test_gsm8ks_questions_are_taken_as_lines_from_any_starting_point(tmp_path):
    records = map(json.loads, public_data("gsm8k-test.jsonl").read_text().splitlines())
    questions = [" ".join(record["question"].split()) for record in records]
    for start in range(0, len(questions), 3):
        lines = questions[start : start + 1 + start % 4]
        (tmp_path / "p.txt").write_text("\n".join(lines))
        assert [prompt.content for prompt in read_prompts(tmp_path / "p.txt")] == lines


def test_reads_gsm8k_with_every_answer():
    prompts = read_prompts(public_data("gsm8k-test.jsonl"))
    assert len(prompts) == 1319
    for prompt in prompts:
        assert final_number(prompt.answer) == int(prompt.answer.split()[-1].replace(",", ""))
