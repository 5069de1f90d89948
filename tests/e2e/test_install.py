"""The package as users get it, started as they start it, from outside the checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.e2e.harness import Pair, assert_matches_transformers

CHECKOUT = Path(__file__).parents[2]
OUR_DISTRIBUTIONS = {"sgl-disagg-ext", "sgl-disagg-cpu"}


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def sglang_environment(path):
    """A new environment that has everything of this one's, except this project."""
    venv.create(path, symlinks=True)
    (packages,) = path.glob("lib/*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "sgl_disagg" not in entry.name and entry.name != "__pycache__":
            (packages / entry.name).symlink_to(entry)
    return path / "bin" / "python"


def install(python, *requirements):
    report = run(python, "-m", "pip", "install", "--quiet", "--report", "-", *requirements)
    return {item["metadata"]["name"] for item in json.loads(report)["install"]}


@pytest.mark.matrix
def test_a_wheel_and_a_git_install_serve_a_request(cluster, models, tmp_path):
    source, ignored = tmp_path / "source", shutil.ignore_patterns("__pycache__", "*.egg-info")
    for folder in ("sgl_disagg_ext", "deploy/cpu"):
        shutil.copytree(CHECKOUT / folder, source / folder, ignore=ignored)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, source)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Test"]):
        run(*git, *step, cwd=source)
    wheels = tmp_path / "wheels"
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "-w",
        wheels,
        source,
        source / "deploy/cpu",
    )
    from_wheel, from_git = (sglang_environment(tmp_path / name) for name in ("wheel", "git"))

    assert install(from_wheel, *wheels.iterdir()) == OUR_DISTRIBUTIONS
    assert install(from_git, f"git+{source.as_uri()}", *wheels.glob("*cpu*")) == OUR_DISTRIBUTIONS
    shutil.rmtree(source)

    model, sglang = models("llama"), Path(sys.executable).with_name("sglang")
    pair = Pair(
        cluster.start(model, "prefill", command=[from_wheel, sglang, "serve"]),
        cluster.start(model, "decode", command=[from_git, "-m", "sglang.launch_server"]),
    )
    cluster.wait(pair.prefill, pair.decode)
    assert_matches_transformers(pair, model, model.prompts(40))
    for python in (from_wheel, from_git):
        where = run(python, "-c", "import sgl_disagg_ext as p; print(p.__file__)", cwd=tmp_path)
        assert where.startswith(str(python.parents[1]))
        assert "Example" in run(python.with_name("sgl-disagg"), "plan", "--help")
