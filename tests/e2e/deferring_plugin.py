"""An SGLang plugin that makes decode publish its pages one iteration late, as it does on CUDA.

SGLANG_ENABLE_WAR_BARRIER alone does not, because SGLang also wants a CUDA stream for it.
"""

import contextlib
import sys
from types import SimpleNamespace

DEFERRED = "A publish was deferred."
_QUEUE = "sglang.srt.disaggregation.decode.DecodePreallocQueue"


class _Finished:
    """A stream or an event of a device that has always done its work."""

    def query(self):
        return True

    def wait_event(self, *_):
        pass

    record = synchronize = wait_stream = wait_event


class _TorchWithHostStreams:
    cuda = SimpleNamespace(
        Event=_Finished,
        Stream=lambda priority: _Finished(),
        current_stream=_Finished,
        is_available=lambda: True,
        stream=contextlib.nullcontext,
    )

    def __getattr__(self, name):
        return getattr(sys.modules["torch"], name)


def _with_host_streams(original, *arguments, **keywords):
    sys.modules[_QUEUE.rpartition(".")[0]].torch = _TorchWithHostStreams()
    return original(*arguments, **keywords)


def _noting(original, queue):
    if queue._pending_publish:
        print(DEFERRED, flush=True)
    return original(queue)


def register():
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register(f"{_QUEUE}.__init__", _with_host_streams, HookType.AROUND)
    HookRegistry.register(f"{_QUEUE}.publish_pending_destinations", _noting, HookType.AROUND)
