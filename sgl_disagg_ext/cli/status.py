"""`sgl-disagg status`: the ranks that a bootstrap service knows."""

import asyncio
from typing import Annotated
from urllib.parse import urlsplit

import typer
from rich.text import Text

from sgl_disagg_ext.addresses import join_address, without_password
from sgl_disagg_ext.bootstrap.schema import InstanceStatus, RankStatus
from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.settings import Settings

_TIMEOUT_SECONDS = 10
_STATES = {
    "live": Text("live", "green"),
    "stale": Text("STALE", "bold yellow"),
    "missing": Text("MISSING", "bold red"),
}


def status(
    url: Annotated[
        str | None,
        typer.Argument(
            help="A daemon, or a prefill's bootstrap port, HTTP port or Dynamo system port.",
            show_default="SGL_DISAGG_BOOTSTRAP_URL, or http://127.0.0.1:8998",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show every prefill server's ranks. Fails if a rank is missing or stale.

    Example: sgl-disagg status http://prefill-0:8998
    """
    from sgl_disagg_ext.bootstrap.client import BootstrapClient, NotFound

    settings = Settings.from_env()
    url = (url or settings.bootstrap_url or "127.0.0.1:8998").rstrip("/")
    url = url if "://" in url else f"http://{url}"
    client = BootstrapClient(settings, _TIMEOUT_SECONDS)
    try:
        instances = client.status(url)
    except NotFound as error:
        instances = client.status(asyncio.run(_bootstrap_url_of(url, error)))
    if json:
        print_json({"instances": instances})
    else:
        for instance in instances:
            _print_instance(instance)
    if not instances:
        shown = without_password(url)
        raise DisaggError(f"No rank has registered with {shown}. Does the server use a daemon?")
    if broken := sum(not instance.whole for instance in instances):
        raise DisaggError(f"{broken} of {len(instances)} prefill servers are not whole.")


async def _bootstrap_url_of(server: str, not_found: DisaggError) -> str:
    """Dynamo picks a worker's bootstrap port by itself, so the worker must be asked for it."""
    from sgl_disagg_ext.tools.workload.client import describe
    from sgl_disagg_ext.tools.workload.http import open_session

    async with open_session(None) as session:
        info = await describe(session, server, None)
    if info.disaggregation_mode == "decode":
        raise DisaggError(f"{server} is a decode server. Only prefill's ranks are registered.")
    if info.disaggregation_mode != "prefill" or not info.disaggregation_bootstrap_port:
        raise not_found
    host = urlsplit(server).hostname or ""
    return f"http://{join_address(host, info.disaggregation_bootstrap_port)}"


def _print_instance(instance: InstanceStatus) -> None:
    def row(rank: RankStatus) -> list[object]:
        at, age = rank.position, rank.seconds_since_renewal
        renewed = "" if age is None else f"{age:.0f} s ago"
        return [
            at.dp_rank,
            at.pp_rank,
            at.tp_rank,
            _STATES[rank.state],
            rank.address or "",
            renewed,
        ]

    print_table(
        f"{instance.instance}  {instance.model}",
        ["DP", "PP", "TP", "State", "Control address", "Renewed"],
        map(row, instance.ranks),
    )
