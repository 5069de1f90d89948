"""Input past a limit is refused by that limit's name, before it can grow."""

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.check.verdict import judge
from sgl_disagg_ext.tools.planning.lines import read_lines

pytestmark = pytest.mark.usefixtures("model")

SERVER = "sglang serve ./m --disaggregation-mode decode"


def bomb(item):
    levels = [f"a{n + 1}: &a{n + 1} {item.replace('*', f'*a{n}')}\n" for n in range(60)]
    return "a0: &a0 {k: v}\n" + "".join(levels)


def pod(variables):
    return f"{{args: [{SERVER}], env: [{{name: A0, value: xx}}, {', '.join(variables)}]}}"


YAML = {
    "60,000 keys": ("".join(f"key{n}: 1\n" for n in range(60_000)), "100,000 YAML values"),
    "2 MiB": ("#" * (2 << 20), "limit of 1 MiB"),
    "aliases": (bomb("[*, *, *]"), "100,000 YAML values"),
    "merges": (bomb("{<<: [*, *, *]}"), "100,000 YAML values"),
    "a long text's aliases": (f"a: &a {'x' * 10**5}\nb: [{'*a, ' * 999}]", "once expanded"),
    "a cycle": ("a: &a [*a]", "no finished anchor"),
    "brackets": ("[" * 500_000, "deeper than the limit of 64|nesting depth"),
    "dashes": ("- " * 200_000, "deeper than the limit of 64"),
    "1,000 flags": ("model-path: m\n" + "".join(f"k{n}: 1\n" for n in range(1000)), "500 flags"),
}
OTHERS = {
    "variants.yaml": (f"base: {{a: 1}}\nzip_override_a: {{b: [{'1, ' * 600}]}}", "512 servers"),
    "doubling.yaml": (
        pod(f"{{name: A{n + 1}, value: $(A{n})$(A{n})}}" for n in range(60)),
        "once expanded",
    ),
    "settings.sh": (
        f"export SGL_DISAGG_NAT_HOSTS={'::1,' * 9999}\n" + f"{SERVER}\n" * 9,
        "settings",
    ),
    "long.sh": ("true\n" * 30_000, "characters of shell"),
    "pipes.sh": ("a|" * 10_000, "pipes and opening brackets"),
    "errors.sh": (")" * 128_000, "not valid shell"),
    "doubling.sh": ("A=xx\n" + "A=$A$A\n" * 60, "once expanded"),
    "recursion.sh": ("f() { f; }; f", "nested too deeply"),
    "nesting.sh": ("( " * 1900 + "a" + " )" * 1900, "nested too deeply"),
    "calls.sh": (
        "f0() { :; }\n" + "".join(f"f{n + 1}() {{ f{n}; f{n}; }}\n" for n in range(40)) + "f40",
        "steps of shell",
    ),
    "servers.sh": (f"{SERVER}\n" * 600, "512 servers"),
    "pairs.sh": (f"{SERVER}\n{SERVER.replace('decode', 'prefill')}\n" * 9, "64 pairs"),
}


@pytest.mark.parametrize("case", YAML)
def test_oversize_yaml_is_refused_by_check_and_by_plan(tmp_path, case):
    text, limit = YAML[case]
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(DisaggError, match=limit):
        judge(["a.yaml"], {})
    with pytest.raises(DisaggError, match=limit):
        read_lines(["./m", "--config", "a.yaml"], {})


@pytest.mark.parametrize("name", OTHERS)
def test_what_multiplies_is_refused(judge_file, name):
    text, limit = OTHERS[name]

    with pytest.raises(DisaggError, match=limit):
        judge_file(text, name)


@pytest.mark.parametrize("number", ["9" * 5000, "1" + ":1" * 10_000, "0x" + "f" * 5000, "1e308"])
def test_a_huge_number_is_a_doubt(judge_file, number):
    verdict = judge_file(f"model-path: ./m\ndcp-size: {number}", "a.yaml")

    assert "is not a whole number from 1 to 512" in verdict.doubts[0].problem
