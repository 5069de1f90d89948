"""Command lines for SGLang's server and router, listening on loopback."""

import sys
from collections.abc import Sequence
from typing import Literal

from sgl_disagg_ext.bootstrap.drain import ROUTING_HEALTH_PATH
from sgl_disagg_ext.settings import NIXL_EXT
from sgl_disagg_ext.tools.launch.ports import LOOPBACK, free_port

Role = Literal["prefill", "decode"]

BACKEND = "mooncake_ext"
OURS = (BACKEND, NIXL_EXT)
LAUNCH_SERVER = ("-m", "sglang.launch_server")
LAUNCH_ROUTER = ("-m", "smg", "launch")
# With these, `smg` keeps a chat on its decode: by its routing key, or else by its text.
CHAT_ROUTER_FLAGS = ("--decode-policy=cache_aware", "--routing-key-override")
# The same server, with its ranks forked from one import of SGLang. Part of the CPU platform.
WARM_LAUNCH_SERVER = ("-m", "sgl_disagg_cpu.warm", *LAUNCH_SERVER)


def loopback_url(port: int) -> str:
    return f"http://{LOOPBACK}:{port}"


def server_flags(model: str, tp: int, port: int) -> list[str]:
    return ["--model-path", model, "--tp-size", str(tp), "--host", LOOPBACK, "--port", str(port)]


def role_flags(role: Role, backend: str, bootstrap_port: int) -> list[str]:
    return [
        *("--disaggregation-mode", role, "--disaggregation-transfer-backend", backend),
        *("--disaggregation-bootstrap-port", str(bootstrap_port)),
    ]


def cpu_role_flags(role: Role, backend: str) -> list[str]:
    """By default, the built-in backends' decode server pins host memory through CUDA."""
    if role == "decode" and backend not in OURS:
        return ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
    return []


def router_flags(backend: str = BACKEND) -> list[str]:
    """With these, `smg` drops a server within seconds, and its retries last for longer than that.

    Its circuit breaker is off, because it blames both servers of a failed request.
    """
    path = ROUTING_HEALTH_PATH if backend in OURS else "/health"
    return [
        *(f"--health-check-endpoint={path}", "--health-check-interval-secs=1"),
        *("--health-check-timeout-secs=3", "--health-failure-threshold=2"),
        *("--retry-max-retries=10", "--disable-circuit-breaker"),
    ]


def router_command(
    port: int,
    prefills: Sequence[tuple[str, int]],
    decodes: Sequence[str],
    flags: Sequence[str] = tuple(router_flags()),
) -> list[str]:
    """`prefills` holds each prefill server's URL and bootstrap port; `decodes` holds URLs."""
    command = [sys.executable, *LAUNCH_ROUTER, "--pd-disaggregation"]
    command += ["--host", LOOPBACK, "--port", str(port)]
    command += ["--prometheus-host", LOOPBACK, "--prometheus-port", str(free_port())]
    command += ["--worker-startup-check-interval", "1", *flags]
    for url, bootstrap_port in prefills:
        command += ["--prefill", url, str(bootstrap_port)]
    for url in decodes:
        command += ["--decode", url]
    return command
