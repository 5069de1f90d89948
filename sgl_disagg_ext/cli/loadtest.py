"""`sgl-disagg loadtest`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from sgl_disagg_ext.cli.output import JsonFlag, print_json, printable, stderr
from sgl_disagg_ext.cli.report import print_runs
from sgl_disagg_ext.tools.workload import options
from sgl_disagg_ext.tools.workload.options import option
from sgl_disagg_ext.tools.workload.routing_key import DEFAULT_HEADER


def _setting(panel: str, text: str, default: str | None = None, *names: str, **more: Any) -> Any:
    """A flag that is None unless given, so that the scenario file's value can stand."""
    return option(panel, text, *names, show_default=default or False, **more)


def loadtest(
    context: typer.Context,
    url: options.Url = None,
    prefill: options.PrefillUrls = None,
    decode: options.DecodeUrls = None,
    api_key: options.ApiKey = None,
    bootstrap_host: options.BootstrapHost = None,
    scenario: Annotated[
        Path | None, option("Workload", "Settings in TOML; flags override them.", metavar="FILE")
    ] = None,
    prompts: options.PromptFile = None,
    prompt_field: options.PromptField = None,
    requests: Annotated[
        int | None,
        _setting(
            "Workload", "Requests in each step; with --turns, chats.", "200, or the whole file"
        ),
    ] = None,
    input_len: Annotated[
        int | None, _setting("Workload", "Tokens in a synthetic prompt.", "512")
    ] = None,
    output_len: Annotated[int | None, _setting("Workload", "Tokens to generate.", "128")] = None,
    length_spread: Annotated[
        float | None, _setting("Workload", "Vary the lengths by up to this fraction.", "0")
    ] = None,
    shared_prefix: Annotated[
        int | None, _setting("Workload", "Leading tokens that synthetic prompts share.", "0")
    ] = None,
    vocab_size: Annotated[
        int | None, _setting("Workload", "Made-up token ids stay below this.", "256")
    ] = None,
    seed: Annotated[int | None, _setting("Workload", "For tokens and arrivals.", "0")] = None,
    ignore_eos: Annotated[
        bool | None,
        _setting("Workload", "Generate the full length.", "ignore", "--ignore-eos/--stop-at-eos"),
    ] = None,
    turns: Annotated[
        int | None, _setting("Chats", "Turns of each chat. Each carries the last answer.", "1")
    ] = None,
    think_time: Annotated[
        float | None, _setting("Chats", "Seconds between an answer and the next turn.", "0")
    ] = None,
    message_len: Annotated[
        int | None, _setting("Chats", "Tokens in each made-up later message.", "32")
    ] = None,
    chat_api: Annotated[
        bool | None,
        _setting(
            "Chats",
            "Send made-up and text prompts as chat messages.",
            "off",
            "--chat-api/--no-chat-api",
        ),
    ] = None,
    routing_key: Annotated[
        bool | None,
        _setting(
            "Chats",
            "Give each chat its own key in a header.",
            "off",
            "--routing-key/--no-routing-key",
        ),
    ] = None,
    routing_header: Annotated[
        str | None,
        _setting("Chats", "That header. Implies --routing-key.", DEFAULT_HEADER, metavar="NAME"),
    ] = None,
    trace: Annotated[
        Path | None,
        option("Trace", "Replay a trace: Mooncake's JSON, or Azure's CSV.", metavar="FILE"),
    ] = None,
    time_scale: Annotated[
        float | None, _setting("Trace", "Multiplies arrival times: 0.5 is twice as fast.", "1")
    ] = None,
    input_scale: Annotated[
        float | None, _setting("Trace", "Multiplies prompt and shared-prefix lengths.", "1")
    ] = None,
    output_scale: Annotated[
        float | None, _setting("Trace", "Multiplies output lengths.", "1")
    ] = None,
    max_input_len: Annotated[
        int | None, _setting("Trace", "Cut scaled prompts to this many tokens.")
    ] = None,
    concurrency: Annotated[
        str | None,
        _setting(
            "Load",
            "Requests or chats at once; a list such as 1,8,64 is a sweep. "
            "A cap with --rate or --trace.",
            "16",
            metavar="N,...",
        ),
    ] = None,
    rate: Annotated[
        str | None,
        _setting("Load", "Poisson arrivals a second; a list is a sweep.", metavar="R,..."),
    ] = None,
    warmup: Annotated[
        int | None,
        _setting("Load", "Unmeasured requests sent first.", "3 x the concurrency, at least 48"),
    ] = None,
    warm_cache: Annotated[
        bool | None,
        _setting(
            "Load",
            "Let prompts hit what earlier runs, steps and passes over a file have cached.",
            "cold",
            "--warm-cache/--cold-cache",
        ),
    ] = None,
    flush_cache: Annotated[
        bool | None,
        _setting(
            "Load",
            "Also empty the prefix caches before each step, for every client.",
            "keep",
            "--flush-cache/--keep-cache",
        ),
    ] = None,
    request_timeout: Annotated[
        float | None, _setting("Load", "Seconds that one request may take.", "600")
    ] = None,
    stall_timeout: Annotated[
        float | None, _setting("Load", "End the run after this many seconds with no token.", "60")
    ] = None,
    slo_ttft_ms: Annotated[
        float | None, _setting("Output", "Goodput's limit on time to first token.", "2000")
    ] = None,
    slo_tpot_ms: Annotated[
        float | None, _setting("Output", "Goodput's limit on time per output token.", "100")
    ] = None,
    output: Annotated[
        Path | None, _setting("Output", "The results file.", "loadtest-TIME.jsonl", metavar="FILE")
    ] = None,
    html: Annotated[
        Path | None, _setting("Output", "The HTML report.", "beside the results", metavar="FILE")
    ] = None,
    baseline: Annotated[
        Path | None, option("Output", "Earlier results to set beside this run.", metavar="FILE")
    ] = None,
    label: Annotated[
        str | None, _setting("Output", "This run's name in reports.", "the results file's name")
    ] = None,
    overwrite: options.Overwrite = False,
    json: JsonFlag = False,
    time_unit: Annotated[
        str | None, _setting("Trace", "The unit of its numeric timestamps.", metavar="s|ms|us|ns")
    ] = None,
    block_tokens: Annotated[
        int | None, _setting("Trace", "Tokens for each of its hash_ids.", "from the file, or 512")
    ] = None,
) -> None:
    """Put load on a router or a pair, measure it, and account for every request.

    Example: sgl-disagg loadtest http://127.0.0.1:8000 --concurrency 1,8,64 --output run.jsonl
    """
    import asyncio

    import msgspec

    from sgl_disagg_ext.tools.loadtest.report import render_report
    from sgl_disagg_ext.tools.loadtest.results import read_run
    from sgl_disagg_ext.tools.loadtest.runner import run_loadtest
    from sgl_disagg_ext.tools.loadtest.scenario import Scenario, load_scenario
    from sgl_disagg_ext.tools.loadtest.summary import summarize
    from sgl_disagg_ext.tools.workload.store import check_distinct, check_writable, write_text
    from sgl_disagg_ext.tools.workload.target import make_target

    target = make_target(url, prefill, decode, api_key, bootstrap_host)
    flags = {name: context.params[name] for name in Scenario.__struct_fields__}
    settings = load_scenario(scenario, flags)
    earlier = [read_run(baseline)] if baseline else []
    output = output or Path(time.strftime("loadtest-%Y%m%d-%H%M%S.jsonl"))
    check_writable(output, overwrite)
    html = html or output.with_suffix(".html")
    check_writable(html, overwrite)
    inputs = (scenario, baseline, settings.prompts, settings.trace)
    check_distinct([output, html], [Path(path) for path in inputs if path])

    label = label or output.stem
    run, saved = asyncio.run(run_loadtest(target, settings, label, output, overwrite, stderr))
    if saved != output:
        html = saved.with_suffix(".html")  # The older results keep their report.
    summary = summarize(run)
    if json:
        print_json(msgspec.structs.asdict(summary) | {"results": str(saved), "html": str(html)})
    else:
        print_runs([*earlier, run])
    write_text(html, render_report([*earlier, run]), overwrite)
    stderr.print(printable(f"Results: {saved}\nReport: {html}"), soft_wrap=True)
    if not summary.ok:
        raise typer.Exit(130 if any(step.ending == "interrupted" for step in summary.steps) else 1)
