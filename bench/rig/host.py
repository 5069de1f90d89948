"""A machine's agent: it forks a rank whenever the driver asks, on the CPU with SGLang imported."""

import functools
import gc
import importlib
import os
import select
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Client, Connection
from pkgutil import resolve_name
from typing import Any, get_type_hints

import msgspec

from sgl_disagg_ext.addresses import split_address

KEY_VARIABLE = "BENCH_KEY"
_PRELOADED = (
    "sglang.launch_server",
    "sglang.srt.managers.scheduler",
    "sglang.srt.models.registry",
    "sgl_disagg_ext.kernels.host_copier",
)


def connect(address: str) -> Connection:
    return Client(split_address(address), authkey=os.environ[KEY_VARIABLE].encode())


def run_host(address: str) -> None:
    driver = connect(address)
    device, rank_class, import_in_ranks = msgspec.json.decode(driver.recv_bytes())
    if device == "cpu":
        from sgl_disagg_cpu import NAME, set_default_environment

        os.environ["SGLANG_PLATFORM"] = NAME
        set_default_environment()
    os.environ["OMP_NUM_THREADS"] = "1"
    if not import_in_ranks:
        _import_rank_class(rank_class)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    driver.send_bytes(b"ready")
    while True:
        try:
            environment = msgspec.json.decode(driver.recv_bytes())
        except (EOFError, OSError):
            return
        if not os.fork():
            driver.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.environ.update(environment)
            try:
                _serve(connect(address), functools.cache(lambda: _import_rank_class(rank_class)()))
            finally:
                os._exit(0)


@functools.cache
def _import_rank_class(name: str) -> Any:
    for module in _PRELOADED:
        importlib.import_module(module)
    from sglang.srt.plugins import load_plugins

    load_plugins()
    rank_class = resolve_name(name)
    gc.freeze()
    return rank_class


def _serve(driver: Connection, rank: Callable[[], Any]) -> None:
    """The first command builds the rank, so that a failed import reaches the driver."""
    parent = os.pidfd_open(os.getppid())
    threading.Thread(target=_exit_with, args=(parent,), daemon=True).start()
    while True:
        name, given = msgspec.json.decode(driver.recv_bytes())
        try:
            method = getattr(rank(), name)
            types = get_type_hints(method)
            arguments = {key: msgspec.convert(value, types[key]) for key, value in given.items()}
            reply: tuple[Any, str | None] = method(**arguments), None
        except Exception:
            reply = None, traceback.format_exc()
        driver.send_bytes(msgspec.json.encode(reply))


def _exit_with(parent: int) -> None:
    select.select([parent], [], [])
    os._exit(1)


if __name__ == "__main__":
    run_host(sys.argv[1])
