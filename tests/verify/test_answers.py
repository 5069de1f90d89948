import json
from pathlib import Path

import msgspec
import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.verify.answers import read_answers

# Each was saved by the release that brought its format.
RELEASED = [Path(__file__).with_name(f"reference-v{version}.jsonl") for version in (1, 2, 3)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("released", RELEASED, ids=["v1", "v2", "v3"])
def test_a_released_format_opens_whole(tmp_path, released, encoding):
    text = released.read_text("utf-8")
    header, *entries = map(json.loads, text.splitlines())
    (tmp_path / "copy").write_text(text, encoding, newline="\r\n")

    saved = read_answers(tmp_path / "copy")

    del header["format"], header["version"]
    assert json.loads(msgspec.json.encode(saved.header)) == header
    assert json.loads(msgspec.json.encode(saved.select(None, None))) == entries


@pytest.mark.parametrize(
    ("indices", "message"),
    [
        ([0, 1, 1, 3], "holds answer 1 twice"),
        ([0, 1, 2, 3, 3], "holds answer 3 twice"),
        ([0, 1, 2, 4], "holds answer 4, but was saved with 4 prompts"),
        ([-1, 1, 2, 3], "holds answer -1"),
        ([0, 2, 3], "holds 3 of its 4 answers"),
        ([], "holds no answers"),
    ],
)
def test_each_prompt_needs_its_one_answer(tmp_path, indices, message):
    header, entry, *_ = map(json.loads, RELEASED[1].read_text("utf-8").splitlines())
    lines = [header, *(entry | {"index": index} for index in indices)]
    (tmp_path / "edited").write_text("\n".join(map(json.dumps, lines)))

    with pytest.raises(DisaggError, match=message):
        read_answers(tmp_path / "edited").select(None, None)
