"""Adds a transfer's steps to its request's trace, as OpenTelemetry spans."""

import time
from functools import partial
from typing import Any

from sgl_disagg_ext import BACKEND_NAME
from sgl_disagg_ext.protocol.states import Room
from sgl_disagg_ext.protocol.timeline import Step
from sgl_disagg_ext.transfer.node import Node

# For one request on one rank. The later steps are only counted.
MAX_SPANS = 256


def identify(room: Room, req: Any, node: Node, name: str = "kv_transfer") -> None:
    """With tracing off, this only notes the request's id, and OpenTelemetry is never imported."""
    room.rid = str(req.rid)
    context = req.time_stats.trace_ctx
    if context.tracing_enable and context.root_span_context is not None:
        rank = f"{node.role} {node.shard.position}"
        room.trace = partial(_add_spans, context.root_span_context, name, rank)


def _add_spans(
    parent: Any, title: str, rank: str, room: Room, steps: list[Step], ended: float
) -> None:
    from opentelemetry import trace

    tracer, epoch = trace.get_tracer(BACKEND_NAME), time.time() - time.monotonic()

    def add(name: str, inside: Any, start: float, end: float, /, **facts: str | int) -> Any:
        stated = {f"kv.{key}": value for key, value in facts.items() if value}
        span = tracer.start_span(name, inside, attributes=stated, start_time=_ns(epoch + start))
        if inside is parent and room.failure is not None:
            span.set_status(trace.StatusCode.ERROR, str(room.failure))
        span.end(_ns(epoch + end))
        return trace.set_span_in_context(span)

    steps = sorted(steps, key=lambda step: step.start)
    whole = add(
        *(title, parent, steps[0].start if steps else ended, ended),
        rank=rank,
        room=str(room.room),
        peer=room.peer,
        path="+".join(sorted({step.path for step in steps if step.path})),
        bytes=room.bytes,
        steps_left_out=max(0, len(steps) - MAX_SPANS),
        **{f"tokens_{source}": tokens for source, tokens in room.sources.items()},
    )
    for phase, start, end, link, path, size in steps[:MAX_SPANS]:
        add(f"kv_{phase}", whole, start, end, peer=room.peer, link=link, path=path, bytes=size)


def _ns(seconds: float) -> int:
    return int(seconds * 1e9)
