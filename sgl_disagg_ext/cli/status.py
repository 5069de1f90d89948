"""`sgl-disagg status`: the ranks that a bootstrap service knows."""

from typing import Annotated

import typer
from rich.text import Text

from sgl_disagg_ext.addresses import without_password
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
            help="A daemon, or a prefill server's bootstrap port.",
            show_default="SGL_DISAGG_BOOTSTRAP_URL, or http://127.0.0.1:8998",
        ),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Show every prefill server's ranks. Fails if a rank is missing or stale.

    Example: sgl-disagg status http://prefill-0:8998
    """
    from sgl_disagg_ext.bootstrap.client import BootstrapClient

    settings = Settings.from_env()
    url = (url or settings.bootstrap_url or "127.0.0.1:8998").rstrip("/")
    url = url if "://" in url else f"http://{url}"
    instances = BootstrapClient(settings, _TIMEOUT_SECONDS).status(url)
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
