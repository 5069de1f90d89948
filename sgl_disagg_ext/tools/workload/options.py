"""Command-line options that `verify` and `loadtest` have in common."""

from pathlib import Path
from typing import Annotated, Any

import typer


def option(panel: str, text: str, *names: str, **settings: Any) -> Any:
    if "min" in settings:
        # Typer's "<int range>" is wide enough to cut flag names short in 80 columns.
        settings.setdefault("metavar", "N")
    return typer.Option(*names, help=text, rich_help_panel=panel, **settings)


Url = Annotated[
    str | None,
    typer.Argument(metavar="URL", help="The router, or a plain server.", show_default=False),
]
PrefillUrls = Annotated[
    list[str] | None,
    option(
        "Target",
        "A prefill server; repeatable. With URL it is only watched, without it gets the requests.",
        metavar="URL",
    ),
]
DecodeUrls = Annotated[
    list[str] | None, option("Target", "A decode server, as for --prefill.", metavar="URL")
]
ApiKey = Annotated[
    str | None, option("Target", "Sent as a bearer token.", envvar="SGL_DISAGG_API_KEY")
]
BootstrapHost = Annotated[
    str | None,
    option("Target", "Without a router: how decode reaches prefill, if not by --prefill's host."),
]
PromptFile = Annotated[
    Path | None,
    option(
        "Workload",
        "Prompts, chats or OpenAI batch lines in JSON; or text with one prompt a line.",
        metavar="FILE",
    ),
]
PromptField = Annotated[
    str | None, option("Workload", "The field that holds the prompt, if it has an unusual name.")
]
Overwrite = Annotated[bool, option("Output", "Replace output files that exist.", "--overwrite")]
