import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.loadtest.scenario import load_scenario


def test_flags_override_the_file_and_paths_are_relative_to_it(tmp_path):
    path = tmp_path / "s.toml"
    path.write_text('prompts = "p.txt"\r\nconcurrency = 4\r\noutput-len = 9\r\n', encoding="utf-16")
    scenario = load_scenario(path, {"output_len": None, "rate": "0.5, 2"})
    assert (scenario.prompts, scenario.output_len) == (str(tmp_path / "p.txt"), 9)
    assert (scenario.concurrency, scenario.rate) == ([4], [0.5, 2])
    scenario = load_scenario(path, {"trace": "t.jsonl", "concurrency": "8"})
    assert (scenario.prompts, scenario.trace, scenario.concurrency) == (None, "t.jsonl", [8])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("concurency = 4", {}, "did you mean concurrency"),
        ("seed = 1\nrate 4", {}, "line 2"),
        ("requests = 0", {}, r"s\.toml: requests = 0: expected int >= 1"),
        ("# empty", {}, "holds no settings"),
        ("seed = 1", {"concurrency": "1,x"}, "--concurrency 1,x"),
        ("seed = 1", {"stall_timeout": float("nan")}, "--stall-timeout nan"),
        ("rate = [1, 2]", {"concurrency": "1,2"}, "not both"),
        ("seed = 1", {"trace": "t.jsonl", "rate": "3"}, "--rate has no effect with --trace"),
        ("seed = 1", {"shared_prefix": 600}, "cannot be longer"),
        ("seed = 1", {"concurrency": "1," * 1000 + "1"}, "1,001 steps is more than the limit"),
        ("rate = 1e-320", {}, "expected float >="),
        ("rate = 1" + "0" * 400, {}, "rate = 1000"),
        ("rate = " + "[" * 450 + "]" * 450, {}, r"s\.toml"),
        ('prompts = "a\\u0000"', {}, "expected a file's name"),
        ("seed = 1\nrate =\xa04", {}, r"line 2.*'rate =\\xa04'"),
        ("turns = 1001", {}, "turns = 1001: expected int <= 1000"),
        ("seed = 1", {"think_time": 2}, "--think-time has no effect without --turns"),
        ("seed = 1", {"trace": "t.jsonl", "turns": 2}, "--turns has no effect with --trace"),
        ("chat_api = true", {"vocab_size": 9}, "--vocab-size has no effect with --chat-api"),
        ('routing_header = "A: b\\r\\nC"', {}, "is not the name of an HTTP header"),
        ("seed = 1", {"routing_header": "Authorization"}, "has another use"),
        ('prompts = ""', {}, "expected a file's name"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_names_the_bad_setting(tmp_path, text, flags, message):
    (tmp_path / "s.toml").write_text(text, encoding="utf-8")
    with pytest.raises(DisaggError, match=message):
        load_scenario(tmp_path / "s.toml", flags)
