"""Launch lines and scripts, as people keep and paste them."""

import json
import shlex
import subprocess
import sys

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.check.verdict import judge
from sgl_disagg_ext.tools.deployments.inputs import read_deployments
from sgl_disagg_ext.tools.planning.lines import read_lines

pytestmark = pytest.mark.usefixtures("model")

SERVER = "python3 -m sglang.launch_server --model-path ./m --disaggregation-mode decode"
RUST = "SGLANG_RUST_SERVER=1"


def problems(findings):
    return " | ".join(each.problem for each in findings)


@pytest.mark.parametrize(
    ("line", "is_set"),
    [
        (f"{RUST} {SERVER}", True),
        (f"srun --nodes 1 env {RUST} {SERVER}", True),
        (f"srun --export=ALL,A=1,{RUST} -- {SERVER}", True),
        (f"mpirun -x {RUST} {SERVER}", True),
        (f"docker run --gpus all -e {RUST} --device /dev/infiniband image {SERVER}", True),
        (f"docker run --env={RUST} image {SERVER}", True),
        (f"{RUST} docker run -e SGLANG_RUST_SERVER image {SERVER}", True),
        (f"docker run --device /dev/x -e {RUST} image --model ./m --disaggregation-mode decode", 1),
        (f"kubectl exec pod -- sh -c 'cd /; export {RUST}; exec {SERVER}'", True),
        (f"{RUST} bash -lc \"sh -c '{SERVER}'\"", True),
        (f"ssh node '{RUST} {SERVER}'", True),
        (f"sbatch --wrap='{RUST} {SERVER}'", True),
        (f"{RUST} docker run image {SERVER}", False),
        (f"{RUST} env -u SGLANG_RUST_SERVER {SERVER}", False),
        (f"sh -c '{RUST}; {SERVER}'", False),
        (f"sh -c '{RUST} true; {SERVER}'", False),
    ],
)
@pytest.mark.parametrize("form", ["words", "quoted", "file"])
def test_a_variable_counts_where_it_reaches_the_server(judge_file, line, is_set, form):
    words = {"words": shlex.split(line), "quoted": [line]}.get(form)

    verdict = judge(words, {}) if words else judge_file(line)

    assert verdict.verdict == ("refused" if is_set else "accepted")
    assert [RUST in each.problem for each in verdict.refusals] == [True] * is_set


def mangled(flag, value=()):
    """Each is the words that a shell passes on, and the cause that the message must name."""
    return [
        ((" ".join([flag, *value]) + "\r").split(" "), "carriage return"),
        ([f" {flag}", *value], "backslash before its space"),
        ([" "], "space follows a backslash"),
        ([f"--trust-remote-code\xa0{flag}", *value], "no-break space"),
        ([f"{flag}\u200b", *value], "zero width space"),
        ([f"\u2013{flag[2:]}", *value], "typographic dash"),
        ([flag.replace("-", "\u2011"), *value], "typographic dash"),
        (["--" + flag[2:].replace("-", "_"), *value], f"is nearly {flag}"),
        ([flag[1:], *value], f"is nearly {flag}"),
        ([flag[2:], *value], f"is nearly {flag}"),
        ([flag.upper(), *value], f"is nearly {flag}"),
        ([flag[:-3] + flag[-2] + flag[-3] + flag[-1], *value], f"is nearly {flag}"),
        ([" ".join(["--port", "1", flag, *value])], "quotes around it"),
        ([" ".join(["--revision=v1", flag, *value])], "quotes around it"),
        ([f"--trust-remote-code{flag}", *value], "missing space"),
    ]


@pytest.mark.parametrize(("words", "cause"), mangled("--enable-hisparse"))
def test_check_names_what_is_wrong_with_a_mangled_flag(words, cause):
    with pytest.raises(DisaggError, match=cause):
        judge([*SERVER.split(), *words], {})


@pytest.mark.parametrize(("words", "cause"), mangled("--kv-cache-dtype", ["fp8_e4m3"]))
def test_plan_names_what_is_wrong_with_a_mangled_flag(words, cause):
    with pytest.raises(DisaggError, match=cause):
        read_lines(["./m", "--tp", "2", *words], {})


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (f"{SERVER} \\ \n  --enable-hisparse", "run.sh:1: a space after a backslash"),
        (f"{SERVER}\n  --enable-hisparse", "run.sh:2: '--enable-hisparse' begins a command"),
        (f"{SERVER} \\\n# why\n  --enable-hisparse", "run.sh:3: '--enable-hisparse' begins"),
        (f"export\xa0{RUST}\n{SERVER}", "run.sh:1: .* no-break space"),
        (f"SGLANG_RUST_SERVER=\u201c1\u201d env A=\u201c1\u201d {SERVER}", "quotation mark"),
        (f"{SERVER} {RUST}", "among the flags"),
        (f"\n{SERVER} 'open", "run.sh:2: this is not valid shell"),
        (f"{SERVER} --host <address> --enable-hisparse", "Fill in any <placeholder>"),
        (f"sh -c '{SERVER}' --enable-hisparse", "drops the words"),
        (f"kubectl apply -f - <<E\nargs:\n- {SERVER}\n- --enable-hisparse\nE\n", "YAML list"),
        ("python3 -m sglang_router.launch_router --pd-disaggregation", "No SGLang server"),
    ],
)
def test_a_script_that_would_not_do_what_it_seems_to_names_the_cause(judge_file, script, cause):
    with pytest.raises(DisaggError, match=cause):
        judge_file(script)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_script_from_windows_reads_like_a_clean_one(judge_file, encoding):
    script = f"#!/bin/sh\r\n{SERVER} \\\r\n  --enable-hisparse\r\n"

    assert "HiSparse" in problems(judge_file(script, encoding=encoding).refusals)


@pytest.mark.parametrize(
    ("script", "doubt"),
    [
        (f"{SERVER} $MORE", "$MORE"),
        (f'{SERVER} --trust-remote-code "$@"', "$@"),
        (f"{SERVER} --speculative-algorithm $(cat choice)", "--speculative-algorithm"),
        (f"if [ -e x ]; then export {RUST}; fi; {SERVER}", "SGLANG_RUST_SERVER is not known"),
        (f"[ -e x ] && A=--use-ray; {SERVER} $A", "$A"),
        (f"SGLANG_RUST_SERVER=1\xa0 {SERVER}", "no-break space"),
        ("bash start.sh --model ./m --disaggregation-mode decode", "inside start.sh"),
        (f"source common.sh; {SERVER}", "common.sh"),
        (f"docker run --env-file prod.env image {SERVER}", "prod.env"),
        (f"{SERVER} --config /etc/pod/flags.yaml", "flags.yaml"),
        (f"{SERVER} --disaggregation-mode Decode", "neither prefill nor decode"),
    ],
)
def test_what_cannot_be_known_is_a_doubt_and_the_rest_is_judged(judge_file, script, doubt):
    verdict = judge_file(script)

    assert (verdict.verdict, doubt in problems(verdict.doubts)) == ("could not tell", True)
    assert judge_file(f"{script} --enable-hisparse").verdict == "refused"


def test_unknown_values_that_no_rule_reads_leave_no_doubt(judge_file):
    script = f"SGL_DISAGG_TOKEN=$(cat key) {SERVER} --port $PORT --host=$(hostname) --tp $TP"

    assert judge_file(script).verdict == "accepted"


SCRIPTS = [
    r"""A="--port 2"; B=(--x "y z"); B+=(--w); serve $A "${B[@]}" 'a''b' a\ b "q\"$A" >/dev/null""",
    r"""export X=1; Y=2; Z=3; export Z; unset X; W=${N:-a b} serve --u http://h:${Y}/v${Y:+x}""",
    """f() { local m=$1; shift; K=$m serve -z "$m" "$@"; }; export X=0; f a --b; X=1 f c""",
    """set -a; X=1; set +a; Y=2; (export Z=1); : ${W:=w}; serve --w $W \\\n `# why` \\\n --v""",
    """X=out; export X; A=(--x 1); bash -c "X=in serve ${A[*]} \\"\\$@\\"" sh --b 'c d' | cat""",
    """E=(); C="serve --x 'b c'"; eval "$C" && serve "${E[@]}" --y '{"k": [1]}' & wait""",
]


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_server_gets_the_words_and_variables_that_bash_gives_it(tmp_path, script):
    (program := tmp_path / "sglang").write_text(
        f"#!{sys.executable} -IS\nimport json, os, sys\n"
        "own = {name: value for name, value in os.environ.items() if name in 'KWXYZ'}\n"
        "print(json.dumps([sys.argv[2:], own]), file=open('log', 'a'))\n"
    )
    program.chmod(0o755)
    (tmp_path / "run.sh").write_text(script.replace("serve", "./sglang serve"))
    subprocess.run(["bash", "run.sh"], env={"PATH": "/usr/bin:/bin"}, check=True, timeout=60)

    (lines,) = read_deployments(["run.sh"], {})

    read = [[list(line.command.words), dict(line.command.variables)] for line in lines]
    assert read == [json.loads(each) for each in (tmp_path / "log").read_text().splitlines()]


def test_reading_a_script_runs_none_of_it(judge_file, tmp_path):
    judge_file(f"touch a; X=$(touch b) {SERVER} --port `touch c` > d")

    assert {path.name for path in tmp_path.iterdir()} == {"m", "run.sh"}


def test_sglang_serve_takes_its_model_as_a_bare_word(model):
    model(indexer_n_heads=4)

    assert "QSA" in problems(judge(["sglang", "serve", "./m", "--tp", "2"], {}).refusals)
