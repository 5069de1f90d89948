"""`python -m bench.bystander`: one peer's pace while a server beside it is frozen, over TCP."""

import itertools
import signal
import statistics
import time
from typing import Annotated, Any

import typer

from bench.bare import Spec
from bench.command import run
from sgl_disagg_ext.cli.output import print_table
from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.protocol.facts import About
from sgl_disagg_ext.settings import Settings
from tests.transfer.remote import Remotes
from tests.waiting import wait_for

FLOOR = 0.8
FROZEN_RANKS = 4
# 128 MiB, which is half of the default staging.
PAGES = list(range(2048))
SHAPE: dict[str, Any] = {"layers": 16, "head_bytes": 1024, "pages": len(PAGES)}
_rooms = itertools.count(1)


def main(rounds: Annotated[int, typer.Option(min=1)] = 5) -> None:
    """A TP 4 server freezes in mid-transfer, with all the slots that it may have."""
    rows = []
    for role in ("prefill", "decode"):
        remotes = Remotes()
        try:
            alone, beside = _alternate(remotes, role, rounds)
        finally:
            remotes.close()
        rows.append((role, alone, beside))
    print_table(
        "A request of 128 MiB on the packed path: median ms",
        ["Frozen server", "Alone", "Beside it", "Pace"],
        ([role, f"{a * 1e3:.0f}", f"{b * 1e3:.0f}", f"{a / b:.2f}×"] for role, a, b in rows),
    )
    if any(alone / beside < FLOOR for _, alone, beside in rows):
        raise DisaggError(f"The pace fell below {FLOOR}.")


def _spec(**fields: Any) -> Spec:
    return Spec(settings=Settings(path="packed"), **SHAPE | fields)


def _alternate(remotes: Remotes, role: str, rounds: int) -> tuple[float, float]:
    prefill, decode, frozen = remotes.prefill(_spec()), remotes.decode(_spec()), []
    for rank in range(FROZEN_RANKS):
        spec = _spec(tp_size=FROZEN_RANKS, tp_rank=rank, limits={"about": About(server="frozen")})
        address = frozen[0].address() if frozen and role == "prefill" else None
        frozen.append(remotes.prefill(spec, address) if role == "prefill" else remotes.decode(spec))
    senders, receivers = (frozen, [decode]) if role == "prefill" else ([prefill], frozen)
    alone, beside = [], []
    for _ in range(rounds):
        alone += [_timed(prefill, decode) for _ in range(5)]
        room = _freeze_in_mid_transfer(senders, receivers, frozen)
        if not (decode if role == "prefill" else prefill).slots_in_use():
            raise DisaggError("The frozen server holds no slots, so nothing would be measured.")
        beside += [_timed(prefill, decode) for _ in range(5)]
        for rank in frozen:
            rank.resume()
        for rank in frozen if role == "prefill" else ():
            rank.reply()
        for rank in receivers:
            rank.outcome(room)
    return statistics.median(alone), statistics.median(beside)


def _freeze_in_mid_transfer(senders: list[Any], receivers: list[Any], frozen: list[Any]) -> int:
    room = next(_rooms)
    for rank in receivers:
        rank.receive(room, PAGES, senders[0].address())
    for rank in frozen:
        if rank in senders:
            rank.signal_after(0, signal.SIGSTOP)
        else:
            senders[0].signal_after(0, signal.SIGSTOP, rank.process.pid)
    for rank in senders:
        rank.post("send", room, PAGES)
    wait_for(lambda: all(rank.process.status() == "stopped" for rank in frozen))
    for rank in () if senders is frozen else senders:
        rank.reply()
    time.sleep(0.3)
    return room


def _timed(prefill: Any, decode: Any) -> float:
    room = next(_rooms)
    decode.receive(room, PAGES, prefill.address())
    prefill.send(room, PAGES)
    if why := prefill.outcome(room) or decode.outcome(room):
        raise DisaggError(f"The healthy pair failed: {why}")
    return prefill.seconds(room)


if __name__ == "__main__":
    run(main)
