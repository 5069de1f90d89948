"""`python -m bench.soak`: many rooms through real Mooncake, some aborted, then a leak check."""

import gc
import multiprocessing
import random
import time
from collections import Counter, deque
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Annotated, Any

import psutil
import typer

from bench.bare import AUX_ROWS, BareDecode, BarePrefill, Spec
from bench.command import run
from sgl_disagg_ext.cli.output import JsonFlag, print_json, print_table, stderr
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.failures import failure
from sgl_disagg_ext.protocol.states import Room, Status
from sgl_disagg_ext.settings import MIB, Settings

MAX_PAGES = 16
ABORTED = failure("aborted", "the soak aborted it")
# Python's allocator keeps partly used arenas.
MEMORY_SLACK = 16 * MIB
# The threads that a burst of writes adds have retired after this long.
SPARE_THREAD_SECONDS = 35
_STALL_SECONDS = 60


@dataclass
class Flight:
    """Every process draws the same size and abort from the room's number."""

    handle: Any
    pages: list[int]
    # The number of polls after which this rank aborts it.
    abort_in: int | None
    doomed: bool
    started: bool = False


class Worker:
    def __init__(self, role: str, rank: Any, address: str, abort_share: float) -> None:
        self._role, self._rank, self._address, self._abort_share = role, rank, address, abort_share
        self._free = deque(range(rank.spec.pages))
        self._name = f"{role} TP{rank.spec.tp_rank}"

    def run(self, rooms: range, in_flight: int) -> Counter[str]:
        counts: Counter[str] = Counter()
        waiting, flights, last_progress = deque(rooms), {}, time.monotonic()
        while waiting or flights:
            # A room's metadata row must be free before the room that shares it opens.
            while waiting and len(flights) < in_flight and waiting[0] - AUX_ROWS not in flights:
                room = waiting.popleft()
                flights[room] = self._open(room)
            counts["most in flight"] = max(counts["most in flight"], len(flights))
            for room, flight in list(flights.items()):
                if outcome := self._step(flight):
                    counts[outcome] += 1
                    self._free.extend(flights.pop(room).pages)
                    last_progress = time.monotonic()
            if time.monotonic() - last_progress > _STALL_SECONDS:
                counts["lost"] += len(flights) + len(waiting)
                break
            time.sleep(0.002)
        return counts

    def _open(self, room: int) -> Flight:
        draw = random.Random(room)
        pages = [self._free.popleft() for _ in range(draw.randint(1, MAX_PAGES))]
        doomed = draw.random() < self._abort_share
        culprit, polls = draw.choice(["prefill TP0", "decode TP0", "decode TP1"]), draw.randrange(4)
        if self._role == "prefill":
            self._rank.fill(room, pages)
            handle: Room = self._rank.open(room)
        else:
            handle = self._rank.connect(room, self._address)
        return Flight(handle, pages, polls if doomed and culprit == self._name else None, doomed)

    def _step(self, flight: Flight) -> str | None:
        handle, rank = flight.handle, self._rank
        status = handle.status
        if status is Status.FAILED:
            if not getattr(handle, "settled", True):
                return None
            return "aborted" if flight.doomed else f"failed: {handle.failure.cause}"
        if status is Status.SUCCESS:
            token = rank.first_tokens[handle.room % AUX_ROWS]
            return (
                "done"
                if rank.holds(handle.room, flight.pages) and token == handle.room
                else "wrong"
            )
        if status is Status.BOOTSTRAPPING:
            return None
        if not flight.started:
            flight.started = True
            if self._role == "prefill":
                rank.rank.send(handle, rank.computed(handle.room, flight.pages))
            else:
                rank.request(handle, flight.pages)
        if flight.abort_in is not None:
            flight.abort_in -= 1
            if flight.abort_in == -1:
                rank.rank.fail(handle, ABORTED)
        return None

    def resources(self) -> dict[str, int]:
        gc.collect()
        process, reactor = psutil.Process(), self._rank.rank
        machine = reactor.sender if self._role == "prefill" else reactor.receiver
        return {
            "memory": process.memory_info().rss,
            "threads": process.num_threads(),
            "descriptors": process.num_fds(),
            "sockets": len(process.net_connections("tcp")),
            "rooms": len(machine.rooms) + len(getattr(machine, "lobby", ())),
            "slots": machine.local.slots.in_use,
        }


def _serve(driver: Connection, role: str, spec: Spec, address: str, abort_share: float) -> None:
    rank = BarePrefill(spec) if role == "prefill" else BareDecode(spec)
    worker = Worker(role, rank, address, abort_share)
    driver.send(getattr(rank, "address", ""))
    while job := driver.recv():
        driver.send(worker.run(*job) if job != "resources" else worker.resources())
    rank.close()


def soak(rooms: int, in_flight: int, abort_share: float, path: str) -> dict[str, Any]:
    context, ranks, address = multiprocessing.get_context("spawn"), {}, ""
    settings = Settings(staging_mb=16, path=path)  # type: ignore[arg-type]
    for role, tp_rank, tp_size in (("prefill", 0, 1), ("decode", 0, 2), ("decode", 1, 2)):
        spec = Spec(
            tp_rank=tp_rank, tp_size=tp_size, pages=in_flight * MAX_PAGES, settings=settings
        )
        ours, theirs = context.Pipe()
        arguments = theirs, role, spec, address, abort_share
        context.Process(target=_serve, args=arguments, daemon=True).start()
        theirs.close()
        ranks[f"{role} TP{tp_rank}"] = ours
        address = ours.recv() or address

    def ask(job: Any) -> dict[str, Any]:
        for rank in ranks.values():
            rank.send(job)
        return {name: rank.recv() for name, rank in ranks.items()}

    def at_rest() -> dict[str, Any]:
        time.sleep(2)
        return ask("resources")

    warm = 4 * in_flight + 1
    ask((range(1, warm), in_flight))
    before, began = at_rest(), time.monotonic()
    stderr.print(f"Moving {rooms:,} rooms on the {path} path")
    counts = ask((range(warm, warm + rooms), in_flight))
    seconds, after = time.monotonic() - began, at_rest()
    if any(after[name]["threads"] > before[name]["threads"] for name in ranks):
        time.sleep(SPARE_THREAD_SECONDS)
        after = ask("resources")
    for rank in ranks.values():
        rank.send(None)
    return {"seconds": seconds, "counts": counts, "before": before, "after": after}


def problems(result: dict[str, Any], rooms: int) -> list[str]:
    found = []
    for name, counts in result["counts"].items():
        if counts["done"] + counts["aborted"] != rooms:
            found.append(f"{name} ended its rooms as {dict(counts)}")
        for kind, after in result["after"][name].items():
            before = result["before"][name][kind]
            if after > before + (MEMORY_SLACK if kind == "memory" else 0):
                found.append(f"{name} went from {before} to {after} {kind}")
    return found


def main(
    rooms: Annotated[int, typer.Option(min=1, max=10_000_000)] = 100_000,
    in_flight: Annotated[int, typer.Option(min=1, max=AUX_ROWS // 2)] = 1024,
    abort_share: Annotated[float, typer.Option(min=0, max=1)] = 0.05,
    direct: Annotated[bool, typer.Option("--direct", help="Not the packed path.")] = False,
    json: JsonFlag = False,
) -> None:
    """Move rooms from prefill TP 1 to decode TP 2. Fails on a wrong byte, a lost room or a leak."""
    result = soak(rooms, in_flight, abort_share, "direct" if direct else "packed")
    if json:
        print_json(result)
    else:
        outcomes = ["done", "aborted", "wrong", "lost", "most in flight"]
        rows = [[name, *(counts[o] for o in outcomes)] for name, counts in result["counts"].items()]
        print_table(f"{rooms:,} rooms in {result['seconds']:.0f} s", ["Rank", *outcomes], rows)
        print_table(
            "Before → after",
            ["Rank", *result["after"]["prefill TP0"]],
            (
                [name, *(f"{result['before'][name][k]:,} → {v:,}" for k, v in after.items())]
                for name, after in result["after"].items()
            ),
        )
    if found := problems(result, rooms):
        raise DisaggError("; ".join(found))


if __name__ == "__main__":
    run(main)
