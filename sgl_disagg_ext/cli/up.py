"""`sgl-disagg up`: a prefill server, a decode server and a router, from one command."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from sgl_disagg_ext.cli.output import JsonFlag, format_bytes, print_json, printable, stderr, stdout
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import asks_for_mapped_wire
from sgl_disagg_ext.tools.launch import host
from sgl_disagg_ext.tools.launch.ask import Reply, ask
from sgl_disagg_ext.tools.launch.commands import BACKEND
from sgl_disagg_ext.tools.launch.deployment import Deployment, PairSpec
from sgl_disagg_ext.tools.launch.download import local_model
from sgl_disagg_ext.tools.launch.ports import free_port, is_free
from sgl_disagg_ext.tools.launch.service import Service

_DEFAULT_PORT = 8000


class Device(str, Enum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


def up(
    model: Annotated[str, typer.Argument(help="A Hugging Face model name, or a directory.")],
    sglang_flags: Annotated[
        list[str] | None, typer.Argument(help="After --, flags for both SGLang servers.")
    ] = None,
    prefill_tp: Annotated[int, typer.Option(min=1, help="The prefill server's TP size.")] = 1,
    decode_tp: Annotated[int, typer.Option(min=1, help="The decode server's TP size.")] = 1,
    port: Annotated[
        int | None,
        typer.Option(min=1, max=65535, help="The endpoint's port.", show_default="8000 if free"),
    ] = None,
    device: Annotated[Device, typer.Option(help="auto is cuda if there is a GPU.")] = Device.AUTO,
    backend: Annotated[str, typer.Option(help="The KV transfer backend.")] = BACKEND,
    reuse: Annotated[
        bool, typer.Option("--reuse", help="Let prefill take a chat's earlier turns from decode.")
    ] = False,
    log_dir: Annotated[
        Path | None, typer.Option(help="Where the logs go.", show_default="a temporary directory")
    ] = None,
    timeout: Annotated[int, typer.Option(min=1, help="Seconds to wait for start-up.")] = 1800,
    question: Annotated[
        str | None, typer.Option("--ask", help="Send this chat message, print the answer, stop.")
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Serve a model from a prefill and a decode server on this host, until Ctrl-C.

    The OpenAI-compatible endpoint listens on loopback, and needs SGL_DISAGG_API_KEY if that is
    set. Example:

    sgl-disagg up Qwen/Qwen3-8B --prefill-tp 1 --decode-tp 2 -- --page-size 16
    """
    _check_arguments(model, sglang_flags or [])
    gpus = 0 if device is Device.CPU else host.gpu_count()
    spec = PairSpec(
        model=model,
        prefill_tp=prefill_tp,
        decode_tp=decode_tp,
        device="cuda" if gpus or device is Device.CUDA else "cpu",
        backend=backend,
        port=_choose_port(port),
        force_tcp=_needs_tcp(backend),
        reuse=reuse,
        extra_flags=[*_api_key_flags(), *(sglang_flags or ())],
    )
    _check_host(spec, gpus)
    log_dir = _make_log_directory(log_dir)

    _say(f"Starting {model} on {spec.device}: prefill TP {prefill_tp}, decode TP {decode_tp}.")
    if spec.force_tcp:
        _say("This host has no RDMA device, so KV moves over TCP (SGL_DISAGG_TRANSPORT=tcp).")
    if reuse and not os.environ.get("SGL_DISAGG_TOKEN", "").strip():
        _say("The servers get a random token. To run doctor or status, set SGL_DISAGG_TOKEN first.")
    _say(f"Logs are in {log_dir}")
    # On GPUs SGLang has other sources and weight formats, and chooses among them itself.
    path = local_model(model, spec.flag_value("--revision")) if spec.device == "cpu" else model
    deployment = Deployment(spec, log_dir, path)
    try:
        with _stop_on_termination(), ExitStack() as stack:
            _start(deployment, stack, timeout)
            if question is None:
                _serve(deployment, log_dir, json)
            else:
                reply = ask(
                    question,
                    model=spec.flag_value("--served-model-name") or model,
                    router_url=deployment.router.url,
                    prefill_url=deployment.prefill.url,
                    api_key=spec.flag_value("--api-key"),
                )
                _print_reply(question, reply, json)
    except KeyboardInterrupt:
        _say("Stopped.")
        if question is not None:
            raise typer.Exit(128 + signal.SIGINT) from None


def _say(message: str) -> None:
    stderr.print(printable(message), soft_wrap=True)


def _check_arguments(model: str, sglang_flags: list[str]) -> None:
    if model.startswith(("/", ".", "~")) and not Path(model).exists():
        raise ConfigError(f"There is no model at {model}.")
    if sglang_flags and not sglang_flags[0].startswith("-"):
        raise ConfigError(f"Unexpected argument {sglang_flags[0]!r}. SGLang's flags go after --.")


def _api_key_flags() -> list[str]:
    return ["--api-key", key] if (key := os.environ.get("SGL_DISAGG_API_KEY")) else []


def _choose_port(wanted: int | None) -> int:
    if wanted is None:
        return _DEFAULT_PORT if is_free(_DEFAULT_PORT) else free_port()
    if not is_free(wanted):
        raise ConfigError(f"Port {wanted} is not available. Choose another with --port.")
    return wanted


def _needs_tcp(backend: str) -> bool:
    chosen = "SGL_DISAGG_TRANSPORT" in os.environ or asks_for_mapped_wire()
    return backend == BACKEND and not chosen and not host.has_rdma_device()


def _check_host(spec: PairSpec, gpus: int) -> None:
    host.require_installed("sglang", "smg")
    if spec.device == "cpu":
        host.require_installed("sgl_disagg_cpu")
    elif (needed := spec.gpus(spec.prefill_tp) + spec.gpus(spec.decode_tp)) > gpus:
        raise ConfigError(
            f"The two servers need {needed} GPUs, and this host shows {gpus}. "
            "Lower --prefill-tp or --decode-tp, or use --device cpu."
        )


def _make_log_directory(wanted: Path | None) -> Path:
    try:
        directory = wanted or Path(tempfile.mkdtemp(prefix="sgl-disagg-"))
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise ConfigError(f"Cannot write logs to {wanted}: {error.strerror}.") from error
    return directory


@contextmanager
def _stop_on_termination() -> Iterator[None]:
    """The servers are in sessions of their own, so nothing else would stop them."""
    numbers = [signal.SIGTERM, signal.SIGHUP]
    # Under nohup, a hang-up stays ignored.
    numbers = [number for number in numbers if signal.getsignal(number) is not signal.SIG_IGN]
    previous = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _start(deployment: Deployment, stack: ExitStack, timeout: float) -> None:
    started = time.monotonic()
    columns = SpinnerColumn(), TextColumn("{task.description} is starting"), TimeElapsedColumn()
    with Progress(*columns, console=stderr, transient=True, disable=not stderr.is_terminal) as bars:
        tasks = {service.name: bars.add_task(service.name) for service in deployment.services}

        def report(service: Service) -> None:
            bars.remove_task(tasks[service.name])
            _say(f"{service.name} is ready after {time.monotonic() - started:.0f} s.")

        stack.enter_context(deployment.running(timeout, report))


def _serve(deployment: Deployment, log_dir: Path, json: bool) -> None:
    endpoint = f"{deployment.router.url}/v1"
    if json:
        urls = {"prefill": deployment.prefill.url, "decode": deployment.decode.url}
        print_json({"endpoint": endpoint, **urls, "log_dir": str(log_dir)})
    else:
        stdout.print(f"Serving an OpenAI-compatible API at {endpoint}", soft_wrap=True)
    sys.stdout.flush()
    _say("Press Ctrl-C to stop.")
    while True:
        for service in deployment.services:
            service.check_running()
        time.sleep(0.5)


def _print_reply(question: str, reply: Reply, json: bool) -> None:
    if json:
        print_json(reply)
        return
    stdout.print(printable(f"\n> {question}\n{reply.answer}\n"), soft_wrap=True)
    stdout.print(
        f"Request:     {reply.prompt_tokens} tokens in, {reply.completion_tokens} out, "
        f"{reply.seconds:.1f} s"
    )
    if reply.transfer_bytes is None or reply.transfer_seconds is None:
        stdout.print("KV transfer: not reported by this backend")
    else:
        size, milliseconds = format_bytes(reply.transfer_bytes), reply.transfer_seconds * 1000
        stdout.print(f"KV transfer: {size} in {milliseconds:.1f} ms")
