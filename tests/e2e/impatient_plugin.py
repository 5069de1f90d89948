"""An SGLang plugin that makes it free a failed request's pages after 1 s, in place of 30 s.

The backend turns that timeout off. With IMPATIENT_ALWAYS, it stays on in spite of that.
"""

import os

_QUEUE = "sglang.srt.disaggregation.decode.DecodeTransferQueue"


def _impatient(original, queue, *arguments, **keywords):
    result = original(queue, *arguments, **keywords)
    queue.deferred_kv_release_timeout = 1
    return result


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    method = "resolve_deferred_releases" if os.environ.get("IMPATIENT_ALWAYS") else "__init__"
    HookRegistry.register(f"{_QUEUE}.{method}", _impatient, HookType.AROUND)
