"""Sends a list of requests and accounts for each: done, failed, timed out or unsent.

Each request of the list opens a chat, which has one turn unless more are asked for. A chat keeps
its place among those in flight until its last turn. A turn that is not done ends its chat, and the
turns after it stay unsent.
"""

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
from sgl_disagg_ext.tools.workload.transcript import Transcript

Status = Literal["done", "failed", "timed_out"]
Ending = Literal["completed", "stalled", "interrupted"]

_TICK_SECONDS = 0.1


@dataclass(frozen=True)
class Request:
    body: Callable[[], dict[str, Any]]
    """Built when it is sent: the prompts of a whole trace do not fit in memory."""
    due: float | None = None
    """Seconds after the start, or None for as soon as there is room."""
    follow: "Callable[[Attempt, dict[str, Any]], dict[str, Any]] | None" = None
    """Makes the next turn's body from a finished turn and its body, or raises `RequestFailed`."""
    headers: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Turns:
    count: int = 1
    think_time: float = 0.0
    """Seconds between the end of an answer and the next turn."""


ONE_TURN = Turns()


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
    chat: int = 0
    turn: int = 0
    """From 0. `index` counts the turns of all chats, chat by chat."""
    due: float | None = None
    answer: Transcript = field(default_factory=Transcript)
    """Left empty in a load of single turns."""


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
        turns: Turns = ONE_TURN,
    ) -> None:
        self._turns = turns
        self._planned = len(requests) * turns.count
        self._client = client
        self._requests = requests
        self._limits = limits
        self._on_end = on_end
        self._on_tick = on_tick
        self._room = asyncio.Semaphore(limits.concurrency)
        self._chats: set[asyncio.Task[None]] = set()
        self._in_flight: dict[int, Attempt] = {}
        self._opened = 0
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
            for chat in self._chats:
                chat.cancel()
            for attempt in list(self._in_flight.values()):
                stage = "part-way" if attempt.tokens else "before the first token"
                status: Status = "timed_out" if ending == "stalled" else "failed"
                self._end(attempt, status, f"run {ending} {stage}")
            await asyncio.gather(*self._chats, return_exceptions=True)
        finally:
            dispatcher.cancel()
            for chat in self._chats:
                chat.cancel()
        if ending == "completed" and self._lost:
            # A backend that fails requests quickly when a side dies never stalls.
            diagnosis = find_dead_side(self._tally(), await probe_servers(self._client))
        self._on_tick(self._tally())
        return Outcome(ending, self._last_end, self._planned - self._sent, diagnosis)

    async def _watch(self, interrupt: asyncio.Event) -> Ending:
        while True:
            if self._crash:
                raise self._crash
            if self._opened == len(self._requests) and not self._chats:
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
        for number, request in enumerate(self._requests):
            await asyncio.sleep(max(0.0, (request.due or 0.0) - self._now()))
            await self._room.acquire()
            if interrupt.is_set():
                return
            chat = asyncio.create_task(self._converse(number, request))
            chat.add_done_callback(self._close_chat)
            self._chats.add(chat)
            self._opened += 1

    async def _converse(self, chat: int, request: Request) -> None:
        body: dict[str, Any] | None = request.body()
        due, route, turn = request.due, Route(headers=request.headers), 0
        while body:
            if "input_ids" in body:
                # The body is held until the request ends, and as a list it takes far more memory.
                body = body | {"input_ids": msgspec.Raw(msgspec.json.encode(body["input_ids"]))}
            index = chat * self._turns.count + turn
            attempt = Attempt(index, self._now(), route=route, chat=chat, turn=turn, due=due)
            attempt.endpoint = endpoint_of(body)
            if body := await self._send(attempt, body, request):
                due, route = attempt.ended + self._turns.think_time, route.of_next_turn()
                turn += 1
                await asyncio.sleep(max(0.0, due - self._now()))

    async def _send(
        self, attempt: Attempt, body: dict[str, Any], request: Request
    ) -> dict[str, Any] | None:
        """The body of the next turn, if the chat goes on."""
        timeout, following = self._limits.request_timeout, None
        self._in_flight[attempt.index] = attempt
        self._sent += 1
        try:
            sending = self._client.generate(body, partial(self._note_reply, attempt), attempt.route)
            await asyncio.wait_for(sending, timeout)
            # A reply can race with the end of the run, and then swallows the cancellation.
            is_last = attempt.turn + 1 == self._turns.count or attempt.index not in self._in_flight
            if request.follow and not is_last:
                following = request.follow(attempt, body)
        except asyncio.TimeoutError:
            missing = "not finished" if attempt.tokens else "no first token"
            self._end(attempt, "timed_out", f"{missing} in {timeout:g} s")
        except RequestFailed as error:
            self._end(attempt, "failed", str(error))
        else:
            self._end(attempt, "done", None)
        return following

    def _close_chat(self, chat: "asyncio.Task[None]") -> None:
        self._note_crash(chat)
        self._chats.remove(chat)
        self._room.release()

    def _note_reply(self, attempt: Attempt, reply: Reply) -> None:
        attempt.reply = reply
        if self._turns.count > 1:
            attempt.answer.add(reply)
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
        self._on_end(attempt)

    def _note_crash(self, task: "asyncio.Task[None]") -> None:
        if not task.cancelled():
            self._crash = task.exception() or self._crash

    def _tally(self) -> Tally:
        streaming = sum(attempt.tokens > 0 for attempt in self._in_flight.values())
        return Tally(
            finished=self._sent - len(self._in_flight),
            streaming=streaming,
            waiting=len(self._in_flight) - streaming,
            unsent=self._planned - self._sent,
        )

    def _now(self) -> float:
        return time.perf_counter() - self._started
