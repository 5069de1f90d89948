"""`sgl-disagg doctor`: checks this machine and a live pair."""

import math
from collections import Counter
from typing import Annotated

import typer
from rich.text import Text

from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table, printable, stderr, stdout
from sgl_disagg_ext.errors import ConfigError
from sgl_disagg_ext.settings import Settings
from sgl_disagg_ext.tools.doctor.check import Check
from sgl_disagg_ext.tools.workload import options
from sgl_disagg_ext.tools.workload.options import option
from sgl_disagg_ext.tools.workload.target import make_target

_RESULTS = {
    "ok": Text("ok", "green"),
    "warning": Text("WARNING", "bold yellow"),
    "failed": Text("FAILED", "bold red"),
    "skipped": Text("skipped", "dim"),
}

Servers = Annotated[
    list[str] | None, option("Target", "A server to check; repeatable.", metavar="URL")
]


def doctor(
    url: Annotated[
        str | None,
        typer.Argument(
            metavar="URL", help="A router to send one request through.", show_default=False
        ),
    ] = None,
    prefill: Servers = None,
    decode: Servers = None,
    api_key: options.ApiKey = None,
    bootstrap_host: Annotated[
        str | None, option("Target", "How decode reaches prefill, if not by --prefill's host.")
    ] = None,
    timeout: Annotated[
        float, option("Target", "Seconds to wait for each answer.", min=0.001, max=86400)
    ] = 60,
    skip_machine: Annotated[
        bool, option("Target", "Check only the servers, not this machine.", "--skip-machine")
    ] = False,
    json: JsonFlag = False,
    links: Annotated[
        bool, option("Target", "Time every link from a prefill rank to a decode rank.", "--links")
    ] = False,
) -> None:
    """Check this machine and, given URLs, live servers. Each fault comes with its fix.

    Example: sgl-disagg doctor --prefill http://prefill-0:30000 --decode http://decode-0:30001
    """
    from sgl_disagg_ext.cli.link_matrix import print_matrix
    from sgl_disagg_ext.tools.doctor import examination
    from sgl_disagg_ext.tools.doctor.host import Host
    from sgl_disagg_ext.tools.doctor.system import read_settings

    if math.isnan(timeout):
        raise ConfigError("--timeout must be a number of seconds.")
    if links and not prefill:
        raise ConfigError("--links needs the servers", fix="Name them with --prefill and --decode.")
    target, timed = None, None
    if url or prefill or decode or skip_machine:
        target = make_target(url, prefill, decode, api_key, bootstrap_host)
    host = Host.current()
    try:
        settings = read_settings(host)
    except ConfigError:
        if skip_machine:
            raise
        settings = Settings()  # The machine's checks report it.

    sections: dict[str, list[Check]] = {}
    with stderr.status("Checking") as spinner:

        def announce(step: str) -> None:
            if stderr.is_terminal:
                spinner.update(Text(printable(step)))
            else:
                stderr.print(printable(step), soft_wrap=True)

        if not skip_machine:
            sections["This machine"] = examination.examine_machine(host, announce)
        if target and links:
            sections["Servers"], timed = examination.examine_links(
                target, settings, timeout, announce
            )
        elif target:
            sections["Servers"] = examination.examine_servers(target, settings, timeout, announce)

    checks = [check for section in sections.values() for check in section]
    ok = all(check.status != "failed" for check in checks)
    if json:
        print_json({"ok": ok, "checks": checks} | ({} if timed is None else {"links": timed}))
    else:
        for title, section in sections.items():
            rows = [(check.name, _RESULTS[check.status], check.detail) for check in section]
            print_table(title, ("Check", "Result", "Found"), rows)
        print_matrix(timed or [])
        _print_conclusion(checks, ok)
    if not ok:
        raise typer.Exit(1)


def _print_conclusion(checks: list[Check], ok: bool) -> None:
    for check in checks:
        if check.fix:
            heading = Text.assemble(_RESULTS[check.status], f" {printable(check.name)}")
            stdout.print(heading, soft_wrap=True)
            stdout.print(f"  Fix: {printable(check.fix)}\n", soft_wrap=True)
    counts: Counter[str] = Counter(check.status for check in checks)
    summary = ", ".join(f"{counts[status]} {status}" for status in _RESULTS if counts[status])
    stdout.print(
        f"{'PASS' if ok else 'FAIL'}: {summary}.", style="bold green" if ok else "bold red"
    )
