"""A stand-in for SGLang's HTTP API on loopback, into which tests inject faults."""

import asyncio
import itertools
import json
import operator
import socket
import threading
import time
import zlib
from collections import Counter

from aiohttp import web

VOCAB = 1000
SOURCES = ("computed", "cached", "pulled")


def honest_choices(prompt, count):
    """The top log-probabilities at each position, as (token, value), the chosen token first."""
    seed = zlib.crc32(repr(prompt).encode())
    return [
        [((seed + 31 * position + rank) % VOCAB, -0.5 - rank) for rank in range(5)]
        for position in range(count)
    ]


def _shared_length(first, second):
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))


def _text_in(part):
    """The text of a tool, a message or a part of a message."""
    if "function" in part:
        return part["function"].get("description", "")
    content = part.get("content") or part.get("text", "")
    return content if isinstance(content, str) else "".join(map(_text_in, content))


class MockServer:
    """`fault(number)` names what goes wrong with each request; `model` makes its tokens.

    A decode server with a `peer` answers a room only once that prefill server has served it.
    """

    def __init__(self, mode="null", *, peer=None, fault=None, model=honest_choices, **info):
        self.mode, self.peer, self.model, self.info = mode, peer, model, info
        self.fault = fault or (lambda number: None)
        self.api_key = None
        self.metrics = "ours"
        self.text_of = lambda prompt, tokens: " ".join(map(str, tokens))
        self.token_seconds = 0.0
        self.frozen = None  # "process" or "scheduler"
        self.bodies, self.served_rooms = [], set()
        self.headers = []  # Of each of the bodies.
        self.prompt_tokens = Counter()  # By source, as prefill counts them.
        self.queues = Counter()
        self.in_flight = self.most_in_flight = self.flushes = 0
        self.hold_until_in_flight = 0
        self.workers = None  # The servers behind it, if it stands in for a router.
        self.chat_events = []
        self.cache = None  # A dict here turns the prefix cache on.
        self.cached = []  # What each request found in it, in characters or token ids.
        self.drops = self.refuses = ()  # Fields of a request, if it stands in for a gateway.
        self.openai_id = lambda rid: rid
        self.held_rids = lambda rid: False
        self.pullable = lambda prompt: 0  # The leading tokens that prefill can take from decode.
        self.pulls = 0  # Each takes 4 ms.
        self._published = 0.0

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._call(self._start(listener))
        return self

    def __exit__(self, *exception):
        self._call(self._runner.cleanup())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(60)

    async def _start(self, listener):
        @web.middleware
        async def gate(request, handler):
            if self.frozen == "process":
                await asyncio.Future()
            if self.api_key and request.headers.get("Authorization") != f"Bearer {self.api_key}":
                return web.json_response({"error": "Unauthorized"}, status=401)
            return await handler(request)

        app = web.Application(middlewares=[gate], client_max_size=2**26)
        app.router.add_get("/server_info", self._server_info)
        app.router.add_get("/v1/loads", self._loads)
        app.router.add_get("/metrics", self._metrics)
        app.router.add_post("/flush_cache", self._flush)
        app.router.add_post("/generate", self._generate)
        app.router.add_post("/v1/chat/completions", self._chat)
        app.router.add_post("/v1/completions", self._generate)
        app.router.add_get("/health", self._model_info)
        app.router.add_get("/health/routing", self._model_info)
        app.router.add_get("/model_info", self._model_info)
        app.router.add_get("/v1/models", self._models)
        app.router.add_get("/workers", self._workers)
        self._runner = web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.05)
        await self._runner.setup()
        await web.SockSite(self._runner, listener, backlog=1024).start()

    async def _models(self, request):
        if "owned_by" not in self.info:
            raise web.HTTPNotFound
        return web.json_response({"data": [{"id": "mock", "owned_by": self.info["owned_by"]}]})

    async def _model_info(self, request):
        return web.json_response({"model_path": "mock/model", "is_generation": True})

    async def _workers(self, request):
        if self.workers is None:
            raise web.HTTPNotFound
        listed = [{"url": server.url, "worker_type": server.mode} for server in self.workers]
        return web.json_response({"workers": listed})

    async def _chat(self, request):
        """Streams `chat_events` if there are any, whatever was asked."""
        if not self.chat_events:
            return await self._generate(request)
        self.bodies.append(await request.json())
        events = "".join(f"data: {json.dumps(event)}\n\n" for event in self.chat_events)
        return web.Response(text=events + "data: [DONE]\n\n", content_type="text/event-stream")

    async def _server_info(self, request):
        if self.mode == "router":
            raise web.HTTPNotFound
        if self.frozen:
            await asyncio.Future()
        info = {
            "model_path": "mock/model",
            "dtype": "auto",
            "tp_size": 1,
            "disaggregation_mode": self.mode,
            "disaggregation_transfer_backend": "mooncake_ext",
            "disaggregation_bootstrap_port": 8765,
            "internal_states": [{}],
        }
        return web.json_response(info | self.info)

    async def _loads(self, request):
        if not self.frozen:
            self._published = time.time()
        load = {
            "timestamp": self._published,
            "num_running_reqs": self.queues["running"],
            "queues": {"waiting": 0, "retracted": 0},
            "disaggregation": {
                "mode": self.mode,
                "decode_transfer_queue_reqs": self.queues["transfer"],
                "kv_transfer_latency_ms": 0.5,
            },
        }
        return web.json_response({"loads": [load]})

    async def _metrics(self, request):
        """Each room moves 1 MiB on each of two ranks, in 2 ms."""
        if self.metrics is None:
            raise web.HTTPNotFound
        rooms, lines = len(self.served_rooms), []
        for rank in range(2):
            ours, theirs = f'role="{self.mode}",rank="{rank}"', f'{{tp_rank="{rank}"}}'
            if self.metrics == "ours":
                lines += [
                    f"sgl_disagg_transfer_bytes_total{{{ours}}} {rooms * 2**20}",
                    f"sgl_disagg_transfer_seconds_count{{{ours}}} {rooms}",
                    f"sgl_disagg_transfer_seconds_sum{{{ours}}} {rooms * 0.002}",
                ]
            lines += [
                f"sglang:kv_transfer_latency_ms_count{theirs} {rooms}",
                f"sglang:kv_transfer_latency_ms_sum{theirs} {rooms * 2}",
                f"sglang:kv_transfer_total_mb_sum{theirs} {rooms}",
            ]
        return web.Response(text="\n".join(lines + self._prompt_metrics()) + "\n")

    def _prompt_metrics(self):
        tokens = self.prompt_tokens
        lines = [
            f"sglang:prompt_tokens_histogram_sum {tokens.total()}",
            f"sglang:uncached_prompt_tokens_histogram_sum {tokens['computed']}",
        ]
        if self.metrics == "ours":
            name = 'sgl_disagg_prompt_tokens_total{role="prefill",rank="0",source='
            lines += [f'{name}"{source}"}} {tokens[source]}' for source in SOURCES]
            lines += [f"sgl_disagg_pull_seconds_count {self.pulls}"]
            lines += [f"sgl_disagg_pull_seconds_sum {self.pulls * 0.004}"]
        return lines

    async def _flush(self, request):
        self.flushes += 1
        if self.cache:
            self.cache.clear()
        if self.info.get("refuses_flush"):
            raise web.HTTPBadRequest(text="busy")
        return web.Response(text="flushed")

    async def _generate(self, request):
        body = {
            key: value for key, value in (await request.json()).items() if key not in self.drops
        }
        if unknown := [key for key in self.refuses if key in body]:
            return web.json_response({"message": f"unknown fields: {unknown}"}, status=400)
        if "rid" in body and self.held_rids(body["rid"]):
            message = f"Duplicate request ID detected: {body['rid']}"
            return web.json_response({"message": message}, status=400)
        fault = self.fault(len(self.bodies))
        self.bodies.append(body)
        self.headers.append(request.headers)
        if fault in ("freeze_process", "freeze_scheduler"):
            self.frozen = fault.removeprefix("freeze_")
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            await self._wait("held", lambda: self.most_in_flight >= self.hold_until_in_flight)
            if self.frozen or fault == "hang":
                await asyncio.Future()
            if fault == "http_error":
                return web.json_response({"object": "error", "message": "overloaded"}, status=503)
            room = body.get("bootstrap_room", len(self.bodies))
            if self.peer:
                await self._wait("transfer", lambda: room in self.peer.served_rooms)
            self.served_rooms.add(room)
            return await self._answer(request, body, fault)
        finally:
            self.in_flight -= 1

    async def _wait(self, queue, ready):
        self.queues[queue] += 1
        try:
            while not ready():
                await asyncio.sleep(0.005)
        finally:
            self.queues[queue] -= 1

    def _look_up(self, body, prompt):
        """The longest prefix that the prompt shares with an earlier one of its salt and key."""
        if self.cache is None:
            return 0
        earlier = self.cache.setdefault((body.get("cache_salt"), body.get("extra_key")), [])
        shared = [_shared_length(prompt[:-1], other) for other in earlier]
        earlier.append(prompt)
        self.cached.append(max(shared, default=0))
        return self.cached[-1]

    def _openai_answer(self, body):
        """One token, unless it is verified. The tools come first, as in some templates."""
        parts = [*(body.get("tools") or ()), *body.get("messages", ())]
        prompt = body.get("prompt") or "".join(map(_text_in, parts))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 1}
        cached = self._look_up(body, prompt)
        if self.info.get("enable_cache_report"):
            usage["prompt_tokens_details"] = {"cached_tokens": cached}
        choice = {"text": "a"} if "prompt" in body else {"delta": {"content": "a"}}
        if body.get("top_logprobs"):
            choice = self._chat_choice(prompt, body["max_tokens"])
            usage["completion_tokens"] = body["max_tokens"]
        event = {"id": self.openai_id(body.get("rid", "0" * 32)), "usage": usage}
        event["choices"] = [choice | {"finish_reason": "length"}]
        if not body.get("stream"):
            return web.json_response(event)
        text = f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"
        return web.Response(text=text, content_type="text/event-stream")

    def _chat_choice(self, prompt, count):
        tops = [
            [{"token": f" {token}", "logprob": value} for token, value in top]
            for top in self.model(prompt, count)
        ]
        return {
            "message": {"content": "".join(top[0]["token"] for top in tops)},
            "logprobs": {"content": [top[0] | {"top_logprobs": top} for top in tops]},
        }

    async def _answer(self, request, body, fault):
        if request.path != "/generate":
            return self._openai_answer(body)
        prompt = body.get("text") or body["input_ids"]
        cached = self._look_up(body, prompt)
        pulled = max(0, self.pullable(prompt) - cached)
        self.pulls += pulled > 0
        self.prompt_tokens.update(
            computed=len(prompt) - cached - pulled, cached=cached, pulled=pulled
        )
        count = 1 if self.mode == "prefill" else body["sampling_params"]["max_new_tokens"]
        choices = self.model(prompt, count)
        finish = {"type": "length", "length": count}
        if fault == "abort":
            finish = {"type": "abort", "message": "transfer failed", "status_code": 500}
        if not body.get("stream"):
            # Labelled as a router may label it.
            reply = self._reply(body, prompt, cached, choices, finish)
            return web.Response(body=json.dumps(reply).encode())

        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        if fault in ("stream_error", "garbage"):
            error = json.dumps({"error": {"message": "prompt too long", "code": 400}})
            await response.write(f"data: {error if fault != 'garbage' else '<p>'}\n\n".encode())
            return response
        for made in range(1, count + 1):
            await asyncio.sleep(self.token_seconds)
            ending = finish if made == count else None
            reply = self._reply(body, prompt, cached, choices[:made], ending)
            if self.info.get("incremental_streaming_output"):
                reply["output_ids"] = reply["output_ids"][-1:]
                reply["text"] = " " * (made > 1) + str(reply["output_ids"][0])
            event = f"data: {json.dumps(reply)}\n\n".encode()
            await response.write(event[:20])
            await response.write(event[20:])
            if fault == "hang_streaming":
                await self._wait("running", lambda: False)
            if fault == "reset":
                request.transport.abort()
            if fault in ("reset", "end_early"):
                return response
        await response.write(b"data: [DONE]\n\n")
        return response

    def _reply(self, body, prompt, cached, choices, finish):
        tokens = [top[0][0] for top in choices]
        meta = {
            "id": body.get("rid", "0" * 32),
            "finish_reason": finish,
            "prompt_tokens": len(prompt),
            "completion_tokens": len(tokens),
            "cached_tokens": cached,
            "num_retractions": self.info.get("retractions", 0),
        }
        if body.get("return_logprob"):
            tops = [[[value, token, None] for token, value in top] for top in choices]
            meta["output_token_logprobs"] = [top[0] for top in tops]
            meta["output_top_logprobs"] = [top[: body["top_logprobs_num"]] for top in tops]
        reply = {"output_ids": tokens, "meta_info": meta}
        if "output_ids" in self.drops:
            del reply["output_ids"]
        if not self.info.get("skip_tokenizer_init"):
            reply["text"] = self.text_of(prompt, tokens)
        return reply
