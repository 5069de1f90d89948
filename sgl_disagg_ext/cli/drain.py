"""`sgl-disagg drain`: readies a server to be stopped."""

import asyncio
import math
from typing import Annotated

import typer

from sgl_disagg_ext.cli.output import printable, stdout
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.tools.workload import options
from sgl_disagg_ext.tools.workload.options import option
from sgl_disagg_ext.tools.workload.target import base_url, check_key


def drain(
    url: Annotated[
        str,
        typer.Argument(
            metavar="URL", help="A prefill or decode server, or a Dynamo worker's system port."
        ),
    ],
    router: Annotated[
        list[str] | None,
        option("Routers", "A router from whose list to remove it; repeatable.", metavar="URL"),
    ] = None,
    router_key: Annotated[
        str | None, option("Routers", "The routers' admin key.", envvar="SGL_DISAGG_ROUTER_KEY")
    ] = None,
    notice: Annotated[
        float,
        option("Routers", "Without --router: seconds for health checks to fail.", min=0, max=3600),
    ] = 5,
    api_key: options.ApiKey = None,
    admin_api_key: Annotated[
        str | None, option("Target", "If the server has one.", envvar="SGLANG_ADMIN_API_KEY")
    ] = None,
    timeout: Annotated[
        float, option("Target", "Seconds to wait for its requests.", min=0, max=86400)
    ] = 600,
    undo: Annotated[
        bool, option("Target", "Put the server back into service, and into --router.", "--undo")
    ] = False,
) -> None:
    """Take a server out of its routers, and wait until its requests and transfers have ended.

    Example: sgl-disagg drain http://decode-0:30001
    """
    from sgl_disagg_ext.tools.drain import Drain

    if math.isnan(timeout + notice):
        raise ConfigError("--timeout and --notice must be numbers of seconds.")
    keys = api_key, admin_api_key, router_key
    for key in keys:
        check_key(key)
    routers = [base_url(each) for each in router or ()]
    work = Drain(base_url(url), routers, *keys, timeout, _say)
    asyncio.run(work.put_back() if undo else work.take_out(notice))


def _say(line: str) -> None:
    stdout.print(printable(line), soft_wrap=True)
