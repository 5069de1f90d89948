"""What can be checked of the images and the Compose file without a container runtime."""

import re
import shutil
import sys
import zipfile

import pytest

from tests.deploy.files import COMPOSE, DEPLOY, MONITORING, ROOT, compose_process, load, run

DOCKERFILES = sorted(DEPLOY.glob("docker/*Dockerfile"))


def copies(dockerfile):
    """Each source of a COPY, with where it goes."""
    lines = [line.split() for line in re.findall(r"^COPY (.*)", dockerfile.read_text(), re.M)]
    return {source: target for *sources, target in lines for source in sources}


def test_compose_schema():
    schema = ("--builtin-schema", "vendor.compose-spec")

    run(sys.executable, "-m", "check_jsonschema", *schema, COMPOSE)


def test_the_router_and_prometheus_name_the_ports_that_the_servers_open():
    from smg.launch_router import parse_router_args

    prefill, decode = (f"{r}:{compose_process(r).flag('--port')}" for r in ("prefill", "decode"))
    bootstrap_port = int(compose_process("prefill").flag("--disaggregation-bootstrap-port"))
    router = parse_router_args(compose_process("router").command[2:])
    servers, _ = load(MONITORING / "prometheus.yml")["scrape_configs"]

    assert router.prefill_urls == [(f"http://{prefill}", bootstrap_port)]
    assert router.decode_urls == [f"http://{decode}"]
    assert servers["static_configs"] == [{"targets": [prefill, decode]}]


def test_compose_publishes_no_port_of_a_rank_and_none_beyond_loopback():
    for name, service in load(COMPOSE)["services"].items():
        ports = service.get("ports", ())

        assert "network_mode" not in service
        assert name in ("router", "prometheus") or not ports
        assert all(port.startswith("127.0.0.1:") for port in ports)


@pytest.mark.parametrize("dockerfile", DOCKERFILES, ids=lambda path: path.name)
def test_the_build_context_is_what_the_image_copies(dockerfile):
    let_in = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)

    assert set(copies(dockerfile)) == set(let_in)


def test_the_image_pins_the_releases_that_the_tests_run():
    pins = (DEPLOY / "cpu/requirements-no-deps.txt").read_text()
    tested = dict(re.findall(r"^(\S+)==(\S+)", pins, re.M))
    dockerfile = (DEPLOY / "docker/Dockerfile").read_text()

    assert f"/sglang:v{tested['sglang']}\n" in dockerfile
    assert f"smg=={tested['smg']}" in dockerfile
    assert "mooncake-transfer-engine" not in dockerfile


def test_the_images_own_check_runs():
    (check,) = re.findall(r'python3 -c "(.*)"', (DEPLOY / "docker/Dockerfile").read_text())

    run(sys.executable, "-c", check)


@pytest.mark.slow
@pytest.mark.parametrize("dockerfile", DOCKERFILES, ids=lambda path: path.name)
def test_the_copied_files_build_the_whole_package(dockerfile, tmp_path):
    for source, target in copies(dockerfile).items():
        destination = tmp_path / target.lstrip("/")
        destination.mkdir(parents=True, exist_ok=True)
        if (ROOT / source).is_dir():
            caches = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / source, destination, ignore=caches, dirs_exist_ok=True)
        else:
            shutil.copy(ROOT / source, destination)
    source = tmp_path / "src"
    files = list(source.glob("sgl_disagg_ext/**/*.*"))

    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", cwd=source)

    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert {str(path.relative_to(source)) for path in files} - set(archive.namelist()) == set()
