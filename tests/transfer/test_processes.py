"""Between processes on each wire: huge pools, and peers that die or freeze in mid-transfer."""

import os
import signal
import time
from pathlib import Path

import pytest

from sgl_disagg_ext.addresses import join_address
from sgl_disagg_ext.tools.launch.ports import free_port
from tests.transfer.ranks import NIXL_PATHS, spec
from tests.transfer.remote import move
from tests.waiting import wait_for

pytestmark = pytest.mark.slow

# 192 MiB: six direct chunks, or 192 packed ones.
BIG = {"layers": 6, "head_bytes": 8192, "pages": 1024, "limits": {"peer_timeout": 2}}
PAGES = list(range(1024))
PATHS = pytest.mark.parametrize("path", ["packed", "direct", "mapped", *NIXL_PATHS])
# Long enough for whatever a resumed process still had to write.
AFTERMATH = 1.0


@PATHS
@pytest.mark.parametrize(("prefill_tp", "decode_tp"), [(1, 2), (2, 1)])
def test_pages_beyond_2_and_4_gib_arrive(remotes, path, prefill_tp, decode_tp):
    # A page is 16 KiB on a TP 2 rank, whose pool thus passes 4 GiB. Only touched pages use memory.
    huge = {"layers": 1, "heads": 2, "head_bytes": 1024, "page_size": 16, "pages": (1 << 18) + 9}
    pages = [1, (1 << 16) + 1, (1 << 17) - 1, 1 << 17, (1 << 17) + 5, 1 << 18, (1 << 18) + 8]
    prefills = [remotes.prefill(spec(path, tp_size=prefill_tp, **huge))]
    if prefill_tp == 2:
        prefills += [
            remotes.prefill(spec(path, tp_rank=1, tp_size=2, **huge), prefills[0].address())
        ]
    decodes = [
        remotes.decode(spec(path, tp_rank=rank, tp_size=decode_tp, **huge))
        for rank in range(decode_tp)
    ]

    move(1, prefills, decodes, pages, pages[::-1])


def interrupted(remotes, path, victim, number):
    """Room 2 is cut short by a signal. Returns the ranks, and what the surviving one says of it."""
    prefill, decode = remotes.prefill(spec(path, **BIG)), remotes.decode(spec(path, **BIG))
    move(1, [prefill], [decode], PAGES[:4], PAGES[:4])
    if path == "mapped":
        # The gauge is set at a tick. Until then, its 0 would pass for a peer that was unmapped.
        wait_for(lambda: prefill.metric("mapped_bytes"))
    struck, survivor = (prefill, decode) if victim == "prefill" else (decode, prefill)
    prefill.signal_after(2, number, struck.process.pid if victim == "decode" else None)
    decode.receive(2, PAGES, prefill.address())
    prefill.post("send", 2, PAGES)
    if victim == "decode":
        prefill.reply()
    why = survivor.outcome(2)
    assert (why.cause, why.stage) == ("peer_lost", "transfer"), why
    assert victim in why.peer
    return prefill, decode


def next_owner_keeps_its_bytes(remotes, path, frozen, decode):
    """Room 3 comes from another prefill. It takes room 2's pages as soon as decode frees them."""
    healthy = remotes.prefill(spec(path, **BIG))
    if "packed" not in path and not decode.settled(2):
        frozen.resume()
        wait_for(lambda: decode.settled(2))
    decode.delay_scatters()
    decode.receive(3, PAGES, healthy.address())
    healthy.send(3, PAGES)
    if "packed" in path:
        # Every slot that room 3 may have now holds its bytes, and waits for a scatter.
        granted = decode.slots_in_use
        wait_for(
            lambda: 2 <= decode.scatters_waiting() == granted() - decode.metric("slots_withheld")
        )
    else:
        assert decode.outcome(3) is None
    frozen.resume()
    time.sleep(AFTERMATH)
    decode.run_scatters()
    assert decode.outcome(3) is None
    return decode.holds(3, PAGES)


@PATHS
def test_a_frozen_prefills_late_writes_reach_nothing(remotes, path):
    prefill, decode = interrupted(remotes, path, "prefill", signal.SIGSTOP)
    withheld = "slots_withheld" if "packed" in path else "tokens_withheld"
    wait_for(lambda: decode.metric(withheld))
    if "packed" not in path:
        assert "may still write to them" in wait_for(decode.complaint)

    assert next_owner_keeps_its_bytes(remotes, path, prefill, decode)

    wait_for(lambda: not (decode.holds_back() or decode.slots_in_use() or decode.complaint()))
    prefill.reply()
    move(4, [prefill], [decode], PAGES, PAGES)


@PATHS
def test_without_withholding_they_corrupt_the_next_request(remotes, monkeypatch, path):
    start = remotes.decode

    def unprotected(spec):
        decode = start(spec)
        decode.turn_withholding_off()
        return decode

    monkeypatch.setattr(remotes, "decode", unprotected)
    prefill, decode = interrupted(remotes, path, "prefill", signal.SIGSTOP)

    assert not next_owner_keeps_its_bytes(remotes, path, prefill, decode)


@PATHS
def test_a_killed_prefill_frees_what_it_could_have_reached(remotes, path):
    _, decode = interrupted(remotes, path, "prefill", signal.SIGKILL)

    wait_for(lambda: decode.settled(2) and not decode.slots_in_use())

    move(3, [remotes.prefill(spec(path, **BIG))], [decode], PAGES, PAGES)


@pytest.mark.parametrize("path", ["packed", "direct", *NIXL_PATHS])
def test_a_frozen_decode_resumes_with_its_pages_safe(remotes, path):
    prefill, decode = interrupted(remotes, path, "decode", signal.SIGSTOP)
    # Prefill has freed the pages that its stalled writes will read.
    prefill.fill(99, PAGES)
    move(3, [prefill], [remotes.decode(spec(path, **BIG))], PAGES, PAGES)

    decode.resume()

    assert decode.outcome(2).cause == "peer_lost"
    wait_for(lambda: decode.settled(2), timeout=60)
    move(4, [prefill], [decode], PAGES, PAGES)
    time.sleep(AFTERMATH)
    assert decode.holds(4, PAGES)
    wait_for(lambda: not (decode.slots_in_use() or prefill.slots_in_use()))


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_prefill_unmaps_a_decode_that_it_has_lost_and_serves_the_next(remotes, number):
    prefill, decode = interrupted(remotes, "mapped", "decode", number)

    wait_for(lambda: not prefill.metric("mapped_bytes"))
    held = Path(f"/proc/{prefill.process.pid}/maps").read_text()
    held += "".join(map(os.readlink, Path(f"/proc/{prefill.process.pid}/fd").iterdir()))
    assert "memfd:sgl-disagg" not in held
    if number == signal.SIGSTOP:
        decode.resume()
        wait_for(lambda: decode.settled(2))
    else:
        decode = remotes.decode(spec("mapped", **BIG))
    move(3, [prefill], [decode], PAGES, PAGES)
    assert "memfd:sgl-disagg" in Path(f"/proc/{prefill.process.pid}/maps").read_text()
    wait_for(lambda: prefill.metric("mapped_bytes") > 192 << 20)


@pytest.mark.parametrize("path", ["packed", "direct", *NIXL_PATHS])
def test_prefill_outlives_a_killed_decode(remotes, path):
    prefill, _ = interrupted(remotes, path, "decode", signal.SIGKILL)

    move(3, [prefill], [remotes.decode(spec(path, **BIG))], PAGES, PAGES)

    assert prefill.slots_in_use() == 0


def test_a_busy_prefill_is_not_declared_dead(remotes):
    quick = spec(limits={"peer_timeout": 1})
    prefill, decode = remotes.prefill(quick), remotes.decode(quick)
    move(1, [prefill], [decode], [1], [1])
    decode.receive(2, [5], prefill.address())

    prefill.hog_the_gil(4)

    prefill.send(2, [5])
    assert decode.outcome(2) is None


@pytest.mark.parametrize("leaving", ["prefill", "decode"])
def test_peers_that_come_and_go_leave_no_descriptors_or_threads(remotes, leaving):
    port, quick = free_port(), spec(limits={"bootstrap_timeout": 3})
    start = {
        "prefill": lambda: remotes.prefill(quick, None, port),
        "decode": lambda: remotes.decode(quick),
    }
    staying = start["decode" if leaving == "prefill" else "prefill"]()
    wait_for(lambda: staying.metric("healthy"))
    descriptors, threads = staying.process.num_fds(), staying.process.num_threads()
    sockets = len(staying.process.net_connections("tcp"))

    for room in range(1, 7):
        visitor = start[leaving]()
        prefill, decode = (visitor, staying) if leaving == "prefill" else (staying, visitor)
        move(room, [prefill], [decode], [1], [2])
        visitor.kill()

    # The first peer starts the caretaker and some workers, and leaves a few descriptors.
    wait_for(lambda: staying.process.num_threads() <= threads + 3)
    wait_for(lambda: len(staying.process.net_connections("tcp")) <= sockets + 1)
    wait_for(lambda: staying.process.num_fds() <= descriptors + 5)


@pytest.mark.parametrize("spelling", ["[::1]", "::1"])
def test_an_ipv6_host_with_or_without_brackets(remotes, spelling):
    port = free_port()
    prefill = remotes.prefill(spec(host="::1"), None, port)
    decode = remotes.decode(spec(host="::1"))
    # This returns once prefill listens. Before that, its closed port would fail the request.
    prefill.address()

    decode.receive(1, [2], join_address(spelling, port))
    prefill.send(1, [1])

    assert decode.outcome(1) is None
    assert decode.holds(1, [2])
