"""What decode asks prefill to compute again, and how prefill's tokenizer runs that.

The job goes straight to the tokenizer, so it needs no HTTP server of SGLang's.
"""

import asyncio
import contextlib
from contextvars import Context
from functools import cache
from typing import Any

import msgspec
import torch
from sglang.srt.managers.io_struct import GenerateReqInput, ImageData, VideoData

from sgl_disagg_ext.bootstrap import relay
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.plugin import server_key
from sgl_disagg_ext.protocol.messages import MAX_RECOMPUTE_BYTES

MOST_JOBS, MOST_JOB_BYTES = 4096, 256 << 20
# Decode's tokenizer leaves a request's media under this name in its `custom_params`.
_MEDIA = "mooncake_ext_media"
# The rest of a job's bytes are for its tokens.
_MOST_MEDIA_BYTES = MAX_RECOMPUTE_BYTES - (4 << 20)
_MEDIA_FIELDS = (
    *("text", "input_ids", "image_data", "video_data", "audio_data", "modalities"),
    *("use_audio_in_video", "video_config", "images_config", "mm_processor_kwargs"),
    *("max_dynamic_patch", "min_dynamic_patch"),
    *("image_max_dynamic_patch", "video_max_dynamic_patch"),
)


class Job(msgspec.Struct, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    """All but the first three fields have SGLang's names and meanings."""

    # Without `media` these are the prompt and the output. With it, they are the output alone.
    tokens: list[int]
    # The prompt as the client gave it, because decode's scheduler does not keep its pixels.
    media: str | None = None
    address: tuple[str, int]
    rid: str
    bootstrap_room: int
    disagg_prefill_dp_rank: int | None = None
    lora_path: str | None = None
    extra_key: str | None = None
    cache_salt: str | None = None
    routing_key: str | None = None
    priority: int | None = None
    return_routed_experts: bool = False
    routed_experts_start_len: int = 0


def media_of(req: Any) -> str | None:
    return (req.sampling_params.custom_params or {}).get(_MEDIA)


def keep_media(request: Any, sampling: Any) -> None:
    """Media that are too large, or are objects in this process, cannot be recomputed."""
    fields = {name: value for name in _MEDIA_FIELDS if (value := getattr(request, name, None))}
    params = {name: x for name, x in (sampling.custom_params or {}).items() if name != _MEDIA}
    with contextlib.suppress(TypeError):
        if len(media := msgspec.json.encode(fields)) <= _MOST_MEDIA_BYTES:
            params[_MEDIA] = media.decode()
    sampling.custom_params = params


def append_output(request: Any, input_ids: Any, mm_inputs: Any) -> Any:
    """Adds a job's output to its prompt, once the media's placeholders have been expanded."""
    output = getattr(request, "mooncake_ext_output", None)
    if not output or mm_inputs is None:
        return input_ids
    for name in ("input_ids", "padded_input_ids"):
        if getattr(mm_inputs, name, None) is not None:
            setattr(mm_inputs, name, [*getattr(mm_inputs, name), *output])
    if (positions := mm_inputs.mrope_positions) is not None:
        after = torch.arange(len(output)) + positions.max() + 1
        mm_inputs.mrope_positions = torch.cat([positions, after.expand(len(positions), -1)], dim=1)
    return [*input_ids, *output]


@cache
def runner_for(tokenizer: Any) -> "Runner":
    """Call this in the tokenizer's event loop."""
    return Runner(tokenizer)


class Runner:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, self._bytes = tokenizer, 0
        self._running: dict[str, tuple[Any, asyncio.Task[None]]] = {}
        # Jobs must not inherit the context of the client's request that got here first.
        self._listening = Context().run(relay.listen, server_key.read(), self._handle)

    def _handle(self, name: str, body: bytes) -> None:
        if body:
            self._start(name, body)
        elif name in self._running:
            request, task = self._running[name]
            # The scheduler ends a request that it has, because its room has failed.
            if not hasattr(request, "mooncake_ext_dispatched"):
                task.cancel()

    def _start(self, name: str, body: bytes) -> None:
        def forget(_: object) -> None:
            self._bytes -= size
            self._running.pop(name, None)

        size = len(body)
        if len(self._running) >= MOST_JOBS or self._bytes + size > MOST_JOB_BYTES:
            raise DisaggError(f"it runs at most {MOST_JOBS} recomputes of {MOST_JOB_BYTES} bytes")
        try:
            request = _request_for(msgspec.json.decode(body, type=Job))
        except (msgspec.MsgspecError, TypeError, UnicodeError) as error:
            raise DisaggError(f"the recompute is malformed: {error}") from None
        task = asyncio.create_task(self._run(request))
        self._running[name], self._bytes = (request, task), self._bytes + size
        task.add_done_callback(forget)

    async def _run(self, request: Any) -> None:
        # The door or the scheduler tells decode of a failure.
        with contextlib.suppress(Exception):
            async for _ in self._tokenizer.generate_request(request, None):
                pass


def _request_for(job: Job) -> Any:
    fields = msgspec.structs.asdict(job)
    tokens, media, (host, port) = (fields.pop(name) for name in ("tokens", "media", "address"))
    prompt: dict[str, Any] = {"input_ids": tokens}
    if media is not None:
        given = msgspec.json.decode(media, type=dict[str, Any])
        prompt = {name: given[name] for name in _MEDIA_FIELDS if name in given}
        for name, kind in {"image_data": ImageData, "video_data": VideoData}.items():
            if isinstance(items := prompt.get(name), list):
                prompt[name] = [
                    kind(**x) if isinstance(x, dict) and "url" in x else x for x in items
                ]
    request = GenerateReqInput(
        **prompt,
        **fields,
        bootstrap_host=host,
        bootstrap_port=port,
        routed_dp_rank=job.disagg_prefill_dp_rank,
        sampling_params={"max_new_tokens": 1, "temperature": 0},
    )
    request.mooncake_ext_output = [] if media is None else tokens
    return request
