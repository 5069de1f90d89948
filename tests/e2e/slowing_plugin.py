"""An SGLang plugin that blocks the tokenizer's loop or the scheduler, once, for 77 tokens."""

import os
import time

_done = []


def _stall(token_ids):
    if len(token_ids or ()) == 77 and not _done:
        _done.append(time.sleep(float(os.environ["SLOW_SECONDS"])))


async def _tokenize(original, tokenizer, request, *arguments, **keywords):
    _stall(request.input_ids)
    return await original(tokenizer, request, *arguments, **keywords)


def _run_batch(original, scheduler, batch, *arguments, **keywords):
    for request in batch.reqs:
        _stall(request.origin_input_ids)
    return original(scheduler, batch, *arguments, **keywords)


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    target, hook = {
        "tokenizer": ("tokenizer_manager.TokenizerManager._tokenize_one_request", _tokenize),
        "forward pass": ("scheduler.Scheduler.run_batch", _run_batch),
    }[os.environ["SLOW_PLACE"]]
    HookRegistry.register(f"sglang.srt.managers.{target}", hook, HookType.AROUND)
