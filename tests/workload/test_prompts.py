import gzip
import json

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.verify.scoring import final_number
from sgl_disagg_ext.tools.workload.prompts import read_prompts
from sgl_disagg_ext.tools.workload.textfile import MAX_INPUT_BYTES
from tests.workload.commands import public_data

PROMPTS = ["[INST] Où est la gare?", "two\u2028parts, 数"]
RECORDS = [{"id": 1, "Question": prompt, "tags": [{}]} for prompt in PROMPTS]
FORMS = {
    "plain.txt": "\n\n".join(PROMPTS),
    "lines.jsonl": "\n \n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
    "lines.txt": "\n".join(map(json.dumps, RECORDS)),
    "array.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(PROMPTS),
    "joined.jsonl": "\n\ufeff".join(map(json.dumps, RECORDS)),
}


@pytest.mark.parametrize("name", FORMS)
def test_reads_every_encoding_and_line_ending(tmp_path, name):
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"):
        for newline in ("\n", "\r\n", "\r"):
            (tmp_path / name).write_bytes(FORMS[name].replace("\n", newline).encode(encoding))
            assert [prompt.content for prompt in read_prompts(tmp_path / name)] == PROMPTS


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
        (b'\n[{"prompt": "a"},\n', ":2: this array is never closed"),
        (b'{"prompt": "a"}\n{"prompt": " "}', ":2: the prompt is empty"),
        (b'{"instruction": "", "input": ""}', ":1: the prompt is empty"),
        (b'{"instruction": "a", "input": {"b": 1}}', ":1: a prompt is text or a list"),
        (b'{"input_ids": [1, -2]}', ":1: a prompt is text or a list of token ids"),
        (b'{"prompt": "\\ud83d"}', ":1: holds half of"),
        (b'{"prompt": "a"}\n{"prompt": "caf\xe9"}', ":2: not valid UTF-8"),
        pytest.param(b"[" * 100_000, ":1: nested too deeply", id="deep"),
        (b"\n\n", ": holds no prompts"),
        pytest.param(gzip.compress(b"{}"), ": is compressed", id="gzip"),
    ],
)
def test_names_the_bad_line(tmp_path, content, message):
    (tmp_path / "p.jsonl").write_bytes(content)
    with pytest.raises(DisaggError, match=r"p\.jsonl" + message):
        read_prompts(tmp_path / "p.jsonl")


def test_refuses_an_oversized_or_missing_file(tmp_path):
    with (tmp_path / "big.txt").open("wb") as file:
        file.truncate(MAX_INPUT_BYTES + 1)
    with pytest.raises(DisaggError, match="limit of 256 MiB"):
        read_prompts(tmp_path / "big.txt")
    with pytest.raises(DisaggError, match="cannot be read"):
        read_prompts(tmp_path / "absent.txt")


def test_reads_gsm8k_with_every_answer():
    prompts = read_prompts(public_data("gsm8k-test.jsonl"))
    assert len(prompts) == 1319
    for prompt in prompts:
        assert final_number(prompt.answer) == int(prompt.answer.split()[-1].replace(",", ""))
