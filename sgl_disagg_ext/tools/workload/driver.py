"""Sends a list of requests and accounts for each: done, failed, timed out or unsent."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol

import msgspec

from sgl_disagg_ext.tools.workload.client import Client
from sgl_disagg_ext.tools.workload.diagnosis import Diagnosis, Tally, diagnose_stall, find_dead_side
from sgl_disagg_ext.tools.workload.openai_request import GENERATE_PATH, endpoint_of
from sgl_disagg_ext.tools.workload.probe import probe_servers
from sgl_disagg_ext.tools.workload.reply import Reply, RequestFailed
from sgl_disagg_ext.tools.workload.route import Route

Status = Literal["done", "failed", "timed_out"]
Ending = Literal["completed", "stalled", "interrupted"]

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    body: Callable[[], dict[str, Any]]
    """Built when it is sent: the prompts of a whole trace do not fit in memory."""
    due: float | None = None
    """Seconds after the start, or None for as soon as there is room."""


class _Requests(Protocol):
    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Request]: ...


@dataclass(frozen=True)
class Limits:
    concurrency: int
    request_timeout: float
    stall_timeout: float


@dataclass
class Attempt:
    """One request that was sent. Times are seconds after the start."""

    index: int
    sent: float
    first_token: float | None = None
    last_token: float | None = None
    ended: float = 0.0
    longest_pause: float = 0.0
    tokens: int = 0
    reply: Reply | None = None
    status: Status = "done"
    cause: str | None = None
    endpoint: str = GENERATE_PATH
    route: Route = field(default_factory=Route)
    first_reply: Reply | None = None
    """The event that brought the first token."""


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    seconds: float
    unsent: int
    diagnosis: Diagnosis | None


@contextlib.contextmanager
def interrupt_event() -> Iterator[asyncio.Event]:
    """Turns Ctrl-C and SIGTERM into an event, so that a run can close its books."""
    event = asyncio.Event()
    loop = asyncio.get_running_loop()
    in_main_thread = threading.current_thread() is threading.main_thread()
    signals = (signal.SIGINT, signal.SIGTERM) if in_main_thread else ()
    for number in signals:
        loop.add_signal_handler(number, event.set)
    try:
        yield event
    finally:
        for number in signals:
            loop.remove_signal_handler(number)


class Driver:
    """Calls `on_end` exactly once for every request that it sends."""

    def __init__(
        self,
        client: Client,
        requests: _Requests,
        limits: Limits,
        on_end: Callable[[Attempt], None],
        on_tick: Callable[[Tally], None] = lambda tally: None,
    ) -> None:
        self._client = client
        self._requests = requests
        self._limits = limits
        self._on_end = on_end
        self._on_tick = on_tick
        self._room = asyncio.Semaphore(limits.concurrency)
        self._in_flight: dict[int, tuple[Attempt, asyncio.Task[None]]] = {}
        self._sent = 0
        self._lost = 0
        self._quiet_seconds = 0.0
        self._started = self._last_end = 0.0
        self._crash: BaseException | None = None

    async def run(self, interrupt: asyncio.Event) -> Outcome:
        self._started = time.perf_counter()
        diagnosis = None
        dispatcher = asyncio.create_task(self._dispatch(interrupt))
        dispatcher.add_done_callback(self._note_crash)
        try:
            ending = await self._watch(interrupt)
            dispatcher.cancel()
            if ending == "stalled":
                # Before hanging up, which would empty the queues that show the cause.
                diagnosis = diagnose_stall(self._tally(), await probe_servers(self._client))
            abandoned = list(self._in_flight.values())
            for attempt, task in abandoned:
                task.cancel()
                stage = "part-way" if attempt.tokens else "before the first token"
                status: Status = "timed_out" if ending == "stalled" else "failed"
                self._end(attempt, status, f"run {ending} {stage}")
            await asyncio.gather(*(task for _, task in abandoned), return_exceptions=True)
        finally:
            dispatcher.cancel()
            for _, task in self._in_flight.values():
                task.cancel()
        if ending == "completed" and self._lost:
            # A backend that fails requests quickly when a side dies never stalls.
            diagnosis = find_dead_side(self._tally(), await probe_servers(self._client))
        self._on_tick(self._tally())
        return Outcome(ending, self._last_end, len(self._requests) - self._sent, diagnosis)

    async def _watch(self, interrupt: asyncio.Event) -> Ending:
        while True:
            if self._crash:
                raise self._crash
            if self._sent == len(self._requests) and not self._in_flight:
                return "completed"
            if interrupt.is_set():
                return "interrupted"
            if self._quiet_seconds >= self._limits.stall_timeout:
                return "stalled"
            self._on_tick(self._tally())
            await asyncio.sleep(_TICK_SECONDS)
            # Ticks, not the clock: neither a gap between arrivals nor a pause of this process
            # is the servers' silence.
            if self._in_flight:
                self._quiet_seconds += _TICK_SECONDS

    async def _dispatch(self, interrupt: asyncio.Event) -> None:
        for index, request in enumerate(self._requests):
            await asyncio.sleep(max(0.0, (request.due or 0.0) - self._now()))
            await self._room.acquire()
            if interrupt.is_set():
                return
            body = request.body()
            if "input_ids" in body:
                # The body is held until the request ends, and as a list it takes far more memory.
                body = body | {"input_ids": msgspec.Raw(msgspec.json.encode(body["input_ids"]))}
            attempt = Attempt(index, self._now(), endpoint=endpoint_of(body))
            task = asyncio.create_task(self._send(attempt, body))
            task.add_done_callback(self._note_crash)
            self._in_flight[index] = attempt, task
            self._sent += 1

    async def _send(self, attempt: Attempt, body: dict[str, Any]) -> None:
        timeout = self._limits.request_timeout
        try:
            sending = self._client.generate(body, partial(self._note_reply, attempt), attempt.route)
            await asyncio.wait_for(sending, timeout)
        except asyncio.TimeoutError:
            missing = "not finished" if attempt.tokens else "no first token"
            self._end(attempt, "timed_out", f"{missing} in {timeout:g} s")
        except RequestFailed as error:
            self._end(attempt, "failed", str(error))
        else:
            self._end(attempt, "done", None)

    def _note_reply(self, attempt: Attempt, reply: Reply) -> None:
        attempt.reply = reply
        if reply.meta_info.completion_tokens <= attempt.tokens:
            return
        now = self._now()
        if attempt.last_token is None:
            attempt.first_token, attempt.first_reply = now, reply
        else:
            attempt.longest_pause = max(attempt.longest_pause, now - attempt.last_token)
        attempt.last_token = now
        attempt.tokens = reply.meta_info.completion_tokens
        self._quiet_seconds = 0.0

    def _end(self, attempt: Attempt, status: Status, cause: str | None) -> None:
        if self._in_flight.pop(attempt.index, None) is None:
            return  # Its reply raced with the end of the run.
        attempt.status, attempt.cause = status, cause
        attempt.ended = self._last_end = self._now()
        self._lost += status != "done"
        self._room.release()
        self._on_end(attempt)

    def _note_crash(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            self._crash = task.exception() or self._crash

    def _tally(self) -> Tally:
        streaming = sum(attempt.tokens > 0 for attempt, _ in self._in_flight.values())
        return Tally(
            finished=self._sent - len(self._in_flight),
            streaming=streaming,
            waiting=len(self._in_flight) - streaming,
            unsent=len(self._requests) - self._sent,
        )

    def _now(self) -> float:
        return time.perf_counter() - self._started
