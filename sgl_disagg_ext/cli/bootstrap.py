"""`sgl-disagg bootstrap`: the bootstrap service as a daemon."""

import contextlib
import logging
import resource
import signal
import sys
from typing import Annotated

import typer

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.cli.output import JsonFlag, print_json, stdout
from sgl_disagg_ext.settings import Settings


def bootstrap(
    host: Annotated[str, typer.Option(help="0.0.0.0 or :: for every interface.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 8998,
    json: JsonFlag = False,
) -> None:
    """Keep the topologies of one prefill server or a fleet, until SIGTERM or Ctrl-C.

    Point the servers at it with SGL_DISAGG_BOOTSTRAP_URL. Example:

    SGL_DISAGG_TOKEN=secret sgl-disagg bootstrap --host 0.0.0.0 --port 8998
    """
    from sgl_disagg_ext.bootstrap.server import BootstrapServer

    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    # Every rank keeps a connection open, and a fleet has more than the usual limit of 1,024.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = BootstrapServer(host, port, Settings.from_env().token)
    url = f"http://{join_address(host, server.port)}"
    # After a graceful shutdown uvicorn raises the signal again, which is no failure.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt):
        if json:
            print_json({"url": url})
        else:
            stdout.print(f"Bootstrap service listening on {url}")
        sys.stdout.flush()
        server.run()
