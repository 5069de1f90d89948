"""`sgl-disagg verify`."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sgl_disagg_ext.cli.output import (
    JsonFlag,
    print_error,
    print_json,
    print_table,
    printable,
    stderr,
    stdout,
)
from sgl_disagg_ext.cli.report import print_causes, print_diagnosis
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload import options
from sgl_disagg_ext.tools.workload.options import option
from sgl_disagg_ext.tools.workload.routing_key import DEFAULT_HEADER, check_header

if TYPE_CHECKING:
    from sgl_disagg_ext.tools.verify.findings import Finding, Findings

_MEANINGS = {
    "match": "the same tokens and log-probabilities",
    "noise": "parted at a near tie",
    "untested": "says nothing of the transfer",
    "corrupt": "differs by more than rounding explains",
    "failed": "an error instead of an answer",
    "timed_out": "no answer in time",
    "unsent": "the run or the chat ended first",
}


def verify(
    reference: Annotated[
        str, option("Reference", "A plain server, or saved answers.", metavar="URL|FILE")
    ],
    url: options.Url = None,
    prefill: options.PrefillUrls = None,
    decode: options.DecodeUrls = None,
    api_key: options.ApiKey = None,
    bootstrap_host: options.BootstrapHost = None,
    reference_api_key: Annotated[
        str | None, option("Reference", "If it differs from --api-key.")
    ] = None,
    reference_concurrency: Annotated[
        int | None, option("Reference", "If it differs from --concurrency.", min=1, max=16_384)
    ] = None,
    tolerance: Annotated[
        float | None,
        option(
            "Reference",
            "The largest difference in log-probability that counts as rounding.",
            min=0,
            show_default="0.01 for float32, else 0.3",
        ),
    ] = None,
    prompts: options.PromptFile = None,
    prompt_field: options.PromptField = None,
    template: Annotated[
        str | None, option("Workload", r"Wraps each prompt, as in 'Question: {prompt}\nAnswer:'.")
    ] = None,
    limit: Annotated[
        int | None, option("Workload", "Use only this many prompts.", min=1, max=1_000_000)
    ] = None,
    max_new_tokens: Annotated[
        int | None, option("Workload", "Tokens to generate.", min=1, max=2**20, show_default="64")
    ] = None,
    stop: Annotated[
        list[str] | None, option("Workload", "Text that ends an answer; repeatable.")
    ] = None,
    ignore_eos: Annotated[
        bool, option("Workload", "Generate the full length.", "--ignore-eos")
    ] = False,
    input_len: Annotated[
        int | None,
        option("Workload", "The longest made-up prompt.", min=1, max=2**20, show_default="256"),
    ] = None,
    vocab_size: Annotated[
        int | None,
        option(
            "Workload", "Made-up token ids stay below this.", min=2, max=10**9, show_default="256"
        ),
    ] = None,
    seed: Annotated[
        int | None, option("Workload", "For made-up prompts.", min=0, max=2**64, show_default="0")
    ] = None,
    turns: Annotated[
        int | None,
        option(
            "Chats",
            "Turns of each prompt. Each carries the answers before it.",
            min=1,
            max=1000,
            show_default="2 for made-up prompts, 1 for a file, or as saved",
        ),
    ] = None,
    routing_header: Annotated[
        str, option("Chats", "The header that gives a router each chat's key.", metavar="NAME")
    ] = DEFAULT_HEADER,
    concurrency: Annotated[int, option("Load", "Requests in flight.", min=1, max=16_384)] = 16,
    request_timeout: Annotated[
        float, option("Load", "Seconds that one request may take.", min=0.001)
    ] = 1800,
    stall_timeout: Annotated[
        float, option("Load", "End the run after this many seconds with no answer.", min=0.001)
    ] = 300,
    save: Annotated[
        Path | None, option("Output", "Save the reference server's answers.", metavar="FILE")
    ] = None,
    overwrite: options.Overwrite = False,
    json: JsonFlag = False,
) -> None:
    """Check that a disaggregated endpoint answers as a plain server does.

    Example: sgl-disagg verify http://127.0.0.1:8000 --reference http://127.0.0.1:30002
    """
    import asyncio

    from sgl_disagg_ext.tools.verify import inputs
    from sgl_disagg_ext.tools.verify.chats import make_chats
    from sgl_disagg_ext.tools.verify.runner import (
        Interrupted,
        LiveReference,
        Reference,
        Verification,
    )
    from sgl_disagg_ext.tools.workload.driver import Limits
    from sgl_disagg_ext.tools.workload.store import check_distinct, check_writable
    from sgl_disagg_ext.tools.workload.synthetic import SAFE_VOCAB_SIZE
    from sgl_disagg_ext.tools.workload.target import make_target

    if not all(map(math.isfinite, (tolerance or 0, request_timeout, stall_timeout))):
        raise DisaggError("--tolerance and the timeouts must be finite numbers")
    if (template or prompt_field) and not prompts:
        raise DisaggError("--template and --prompt-field need --prompts")
    if prompts and input_len:
        raise DisaggError(
            "--input-len is for made-up prompts, and cannot change those of --prompts"
        )
    check_header(routing_header)
    only_saving = save and not (url or prefill or decode)
    target = None if only_saving else make_target(url, prefill, decode, api_key, bootstrap_host)
    saved = inputs.saved_reference(reference)
    if save:
        if saved:
            raise DisaggError("--save needs a server as --reference, not saved answers")
        check_writable(save, overwrite)
        check_distinct([save], [prompts] if prompts else [])
    sampling = inputs.choose_sampling(
        saved,
        max_new_tokens=max_new_tokens,
        ignore_eos=ignore_eos,
        stop=tuple(map(inputs.unescape, stop or ())),
    )
    chosen = inputs.file_prompts(prompts, prompt_field, template, limit) if prompts else None
    shape = {"input_len": input_len, "vocab_size": vocab_size, "seed": seed}
    given = {name: value for name, value in shape.items() if value is not None}

    source: Reference | LiveReference
    if saved:
        entries = saved.select(chosen, limit)
        if given and not prompts:
            made_up = inputs.synthetic_prompts(saved.header.prompts, **given)
            inputs.check_synthetic(saved.path, entries, made_up)
        chats, answers = inputs.saved_chats(saved, entries, turns)
        source = Reference(saved.header.server, answers)
    else:
        count = len(chosen) if chosen else limit or inputs.default_count(target)
        turns = turns or inputs.default_turns(0 if chosen else count, sampling)
        inputs.check_requests(count, turns)
        # The answers to real prompts may end long before --max-new-tokens.
        if ignore_eos or not chosen:
            inputs.check_answer_tokens(count * turns, sampling)
        chosen = chosen or inputs.synthetic_prompts(count, **given)
        chats = make_chats(chosen, turns, vocab_size or SAFE_VOCAB_SIZE, seed or 0)
        server = make_target(reference, api_key=reference_api_key or api_key)
        source = LiveReference(server, reference_concurrency or concurrency, save, overwrite)
    limits = Limits(concurrency, request_timeout, stall_timeout)
    header = routing_header if chats[0].turns > 1 else None
    verification = Verification(chats, sampling, limits, stderr, header)

    try:
        if target:
            _conclude(asyncio.run(verification.check(target, source, tolerance)), json)
        elif isinstance(source, LiveReference):
            asyncio.run(verification.ask(source))
            if json:
                print_json({"ok": True, "saved": str(save), "prompts": len(chats)})
            else:
                total = sum(chat.turns for chat in chats)
                stdout.print(printable(f"Saved {total} answers to {save}."), soft_wrap=True)
    except Interrupted as error:
        print_error(str(error))
        raise typer.Exit(130) from None


def _conclude(result: "Findings", json: bool) -> None:
    if json:
        print_json(result)
    else:
        _print_findings(result)
    if not result.ok:
        raise typer.Exit(130 if result.ending == "interrupted" else 1)


def _print_findings(result: "Findings") -> None:
    rows = [(name.replace("_", " "), n, _MEANINGS[name]) for name, n in result.counts.items()]
    print_table(f"{result.prompts} prompts", ("Verdict", "Prompts", "Meaning"), rows)
    if result.turns > 1:
        _print_turns(result)
    if score := result.score:
        scores = (("reference", score.reference_correct), ("target", score.target_correct))
        print_table(
            f"Score on {score.questions} questions",
            ("Server", "Correct", "Accuracy"),
            [(side, correct, f"{correct / score.questions:.1%}") for side, correct in scores],
        )
    if result.first_divergence:
        _print_divergence(result.first_divergence, result.turns)
    print_causes("Not answered", result.causes)
    if result.diagnosis:
        print_diagnosis(result.diagnosis)
    stdout.print(
        f"Compared {result.tokens_compared:,} tokens, with {result.retractions:,} retractions. "
        f"Log-probabilities differ by up to {result.largest_difference:.3g} "
        f"(tolerance {result.tolerance:g}).",
        soft_wrap=True,
    )
    verdict, style = _verdict(result)
    stdout.print(printable(verdict), style=f"bold {style}", soft_wrap=True)


def _print_turns(result: "Findings") -> None:
    print_table(
        "By turn",
        ("Turn", *(name.replace("_", " ").capitalize() for name in result.counts)),
        [(turn, *counts.values()) for turn, counts in enumerate(result.counts_by_turn, 1)],
    )
    stdout.print(
        f"{result.after_own_answers:,} of {result.prompts * (result.turns - 1):,} later turns "
        "followed an answer that the target had given itself, and could reuse all of it.\n",
        soft_wrap=True,
    )


def _verdict(result: "Findings") -> tuple[str, str]:
    """The last line, and its colour."""
    counts = result.counts
    if result.untested:
        return f"NOT TESTED: {result.untested}.", "red"
    if not result.ok:
        unanswered = counts["failed"] + counts["timed_out"] + counts["unsent"]
        return f"FAIL: {counts['corrupt']} corrupt, {unanswered} unanswered.", "red"
    if result.plain_target:
        return (
            "The answers agree. The target is a plain server, so no transfer was tested.",
            "yellow",
        )
    tested = counts["match"] + counts["noise"]
    return f"PASS: no corruption in the {tested} prompts tested, and all were answered.", "green"


def _print_divergence(finding: "Finding", turns: int) -> None:
    from sgl_disagg_ext.tools.verify.chats import name_turn

    if (where := finding.divergence) is None:
        return
    origin = name_turn(finding.origin, finding.turn, turns)
    heading = (
        f"First divergence ({finding.verdict}): {origin}, output token {where.position + 1}"
        f": {where.reason}.\nPrompt: {finding.prompt_excerpt!r}"
    )
    if finding.retractions:
        heading += f"\nRetractions of this request: {finding.retractions}"
    stdout.print(printable(heading), soft_wrap=True)
    sides = (
        ("reference", where.reference_token, where.reference_logprob, finding.reference_excerpt),
        ("target", where.target_token, where.target_logprob, finding.target_excerpt),
    )
    print_table(
        "",
        ("Server", "Token", "Log-probability", "Output near it"),
        [
            (
                side,
                "–" if token is None else repr(token),
                "–" if value is None else f"{value:.4f}",
                text,
            )
            for side, token, value, text in sides
        ],
    )
