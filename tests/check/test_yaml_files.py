"""Manifests, recipes and --config files."""

from pathlib import Path

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.check.verdict import judge
from sgl_disagg_ext.tools.planning.lines import read_lines

pytestmark = pytest.mark.usefixtures("model")

DEPLOY = Path(__file__).parents[2] / "deploy"
FLAGS = "--model-path ./m --disaggregation-mode"
# In each, decode alone has a refused flag, and both have a refused variable.
FILES = {
    "pods": f"""
kind: ConfigMap
metadata: {{name: shared}}
data: {{SGLANG_RUST_SERVER: 1, FEATURE: hisparse}}
---
kind: Deployment
spec:
  template:
    spec:
      containers:
        - command: [sh, -c]
          args:
            - |
              ulimit -l unlimited
              exec python3 -m sglang.launch_server \\
                {FLAGS} prefill --host $POD_IP
          env:
            - name: SGLANG_RUST_SERVER
              valueFrom: {{configMapKeyRef: {{name: shared, key: SGLANG_RUST_SERVER}}}}
          livenessProbe: {{exec: {{command: [pgrep, -f, sglang.launch_server]}}}}
---
kind: Pod
spec:
  containers:
    - command: [sglang, serve, ./m]
      args: [--disaggregation-mode, decode, --tp, 2, --enable-$(FEATURE)]
      envFrom: [configMapRef: {{name: shared}}]
""",
    "dynamo": f"""
kind: DynamoGraphDeployment
spec:
  envs: [{{name: SGLANG_RUST_SERVER, value: "1"}}]
  services:
    front: {{extraPodSpec: {{mainContainer: {{args: [python3 -m dynamo.frontend]}}}}}}
    a: {{extraPodSpec: {{mainContainer: {{args: [python3 -m dynamo.sglang {FLAGS} prefill]}}}}}}
    b:
      extraPodSpec:
        mainContainer:
          args: [--model-path, ./m, --disaggregation-mode=decode, --enable-hisparse]
""",
    "compose": f"""
x-both: &both
  environment: ["SGLANG_RUST_SERVER=${{RUST:-1}}"]
services:
  a: {{<<: *both, command: sglang serve {FLAGS} prefill}}
  b: {{<<: *both, entrypoint: [sglang, serve], command: {FLAGS} decode --enable-hisparse}}
""",
    "recipe": """
model: {path: ./m}
backend:
  prefill_environment: {SGLANG_RUST_SERVER: 1}
  decode_environment: {SGLANG_RUST_SERVER: true}
  sglang_config:
    prefill: {tp-size: 2, enable-hisparse: false}
    decode: {enable_hisparse: true, cuda-graph-bs: [1, 2]}
""",
}
VARIANTS = """
base:
  model: {path: ./m}
  resources: {gpus_per_node: 4}
  backend:
    sglang_config:
      prefill: {tp-size: 1}
      decode: {use-ray: true}
override_plain:
  backend: {sglang_config: {decode: {use-ray: null, tp-size: 2}}}
zip_override_sweep:
  backend:
    sglang_config:
      decode: {use-ray: [false], enable-hisparse: [false, true], kv-cache-dtype: auto}
"""


def roles_by_problem(findings):
    found = {}
    for each in findings:
        feature = each.problem.partition("support ")[2].partition(" (")[0]
        found.setdefault(feature, set()).update(server.split()[0] for server in each.servers)
    return found


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(("name", "encoding"), [("a.yaml", "utf-8"), ("pasted", "utf-16")])
def test_each_side_is_judged_by_its_own_flags_and_variables(judge_file, kind, name, encoding):
    verdict = judge_file(FILES[kind].replace("\n", "\r\n"), name, encoding=encoding)

    expected = {"the Rust server": {"prefill", "decode"}, "HiSparse": {"decode"}}
    assert roles_by_problem(verdict.refusals) == expected
    assert (len(verdict.servers), verdict.doubts) == (2, [])


@pytest.mark.parametrize("name", ["dynamo/graph.yaml", "kubernetes", "docker/compose.yaml"])
def test_our_own_manifests_need_no_change_and_the_shells_variables_do_not_count(name):
    verdict = judge([str(DEPLOY / name)], {"SGLANG_RUST_SERVER": "1"}, "./m")

    assert (verdict.verdict, len(verdict.servers), verdict.changes) == ("accepted", 2, [])


def test_a_config_map_that_was_not_given_is_a_doubt():
    verdict = judge([str(DEPLOY / "kubernetes/decode.yaml")], {}, "./m")

    (doubt,) = verdict.doubts
    assert "the ConfigMap settings" in doubt.problem


def test_each_variant_of_a_recipe_is_judged_and_can_be_named(judge_file):
    (refusal,) = judge_file(VARIANTS, "r.yaml").refusals

    assert refusal.servers == ["decode (r.yaml:zip_override_sweep[1])"]
    assert judge(["r.yaml:zip_override_sweep[0]"], {}).verdict == "accepted"
    assert "--use-ray" in judge(["r.yaml:base"], {}).refusals[0].problem
    assert read_lines(["r.yaml:override_plain"], {}).of["decode"].flags.tp_size == 2
    with pytest.raises(DisaggError, match=r"these are 3. Name one, such as r.yaml:override_plain"):
        read_lines(["r.yaml"], {})


def test_plan_takes_a_nested_recipes_flags(tmp_path):
    sides = "{prefill: {kv_cache_dtype: fp8_e4m3}, decode: {kv-cache-dtype: fp8_e4m3}}"
    (tmp_path / "r.yaml").write_text(f"backend: {{sglang_config: {sides}}}")

    lines = read_lines(["./m", "r.yaml"], {})

    assert [line.flags.kv_cache_dtype for line in lines.of.values()] == ["fp8_e4m3"] * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_in_a_config_file_count_and_the_command_overrides_them(tmp_path, encoding):
    text = "dcp-size: 4\r\nenable_hisparse: true\r\nuse-ray: false\r\ncuda-graph-bs: [1, 2]\r\n"
    (tmp_path / "server.yaml").write_text(text, encoding)

    verdict = judge(f"--config server.yaml --dcp-size 1 {FLAGS} prefill".split(), {})

    assert roles_by_problem(verdict.refusals) == {"HiSparse": {"prefill"}}


def test_dynamos_config_file_is_read_under_its_key(tmp_path):
    (tmp_path / "both.yaml").write_text("prefill: {use-ray: true}\ndecode: {enable-hisparse: on}")

    line = f"--disagg-config both.yaml --disagg-config-key decode {FLAGS} decode"

    assert roles_by_problem(judge(line.split(), {}).refusals) == {"HiSparse": {"decode"}}


@pytest.mark.parametrize(
    ("text", "words", "cause"),
    [
        (FILES["recipe"], f"--config a.yaml {FLAGS} decode", "backend holds more settings"),
        ("- tp-size", f"--config a.yaml {FLAGS} decode", "does not map flags"),
        (FILES["recipe"].replace("e_hisparse", "e_hisprase"), "a.yaml", "nearly --enable-hisparse"),
        ("a: 1\nargs: {{ .Values.args }}", "a.yaml", "a.yaml:2: .* render it first"),
        ("a:\n\tb: 1", "a.yaml", "a.yaml:2: .* not tabs"),
        ("decode:\n\xa0\xa0use-ray: true", "a.yaml", "a.yaml:2: .* no-break space"),
        ("backend: {decode_environment: [A=1]}", "a.yaml", "decode_environment does not map"),
        ("a: [1\nb: 2", "a.yaml", "a.yaml:2: not valid YAML"),
        ("a: !!python/name:os.system", "a.yaml", "not valid YAML"),
        ("kind: Kustomization\npatches: []", "a.yaml", "kubectl kustomize"),
        (VARIANTS.replace("[false]", "[1, 2, 3]"), "a.yaml", "zips a list of 2 with one of 3"),
        (VARIANTS, "a.yaml:other", "no variant other"),
        ("", "a.yaml", "No SGLang server is started in a.yaml"),
        ("", "b.yaml", "b.yaml: cannot be read"),
        ("", "a.yaml misspelled", "misspelled: cannot be read"),
        ("", "m", "No SGLang server"),
    ],
)
def test_a_file_that_cannot_be_used_names_the_cause(tmp_path, text, words, cause):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(DisaggError, match=cause):
        judge(words.split(), {})
