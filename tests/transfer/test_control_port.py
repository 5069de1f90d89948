"""Whatever a stranger sends to a control port costs little, and the rank lives on."""

import contextlib
import random
import socket
from pathlib import Path

import pytest

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.frames import lone_frame, messages_in
from sgl_disagg_ext.transfer.control import listener
from sgl_disagg_ext.transfer.control.dialing import dial
from sgl_disagg_ext.transfer.control.framing import PULSE, Frames, framed
from tests.transfer.ranks import begin, spec
from tests.transfer.remote import move
from tests.waiting import wait_for

MIB = 1 << 20


def connect(record):
    return socket.create_connection((record.host, record.port), timeout=10)


def last_words(stream):
    """The last message before the rank hangs up."""
    frames, heard = Frames(MIB), [None]
    with stream, contextlib.suppress(ConnectionResetError):
        while received := stream.recv(MIB):
            heard += [messages_in(frame)[0] for frame in frames.feed(received)]
    return heard[-1]


def test_frames_survive_any_cuts_and_pulses_at_any_place():
    draw = random.Random(0)
    sent = [bytes(draw.choices(b"\xf5\xf6\xf7enp", k=draw.randrange(40))) for _ in range(500)]
    stream, frames, heard = b"".join(map(framed, sent)), Frames(100), []

    while stream:
        cut = draw.randrange(9)
        heard += frames.feed(stream[:cut] + PULSE * draw.randrange(2))
        stream = stream[cut:]

    assert heard == sent
    with pytest.raises(ProtocolError, match="more than 100 bytes"):
        frames.feed(bytes(101))


@pytest.mark.parametrize(
    ("sent", "refusal"),
    [
        (b"\xff" + bytes(8) + b"\x7f", "speaks protocol version 1, and this rank version 2"),
        (b"SGLX\x03", "speaks protocol version 3, and this rank version 2"),
        (b"GET / HTTP/1.1", "does not speak the mooncake_ext protocol"),
        (b"SGLX\x02" + bytes(600), "more than 512 bytes"),
        (framed(lone_frame(m.Measure())), "did not begin with a proof"),
        (framed(lone_frame(m.Proof("guess"))), "SGL_DISAGG_TOKEN differs"),
    ],
    ids=["zeromq", "version", "http", "long", "no proof", "wrong proof"],
)
def test_a_stranger_is_refused_at_once_and_by_name(ranks, sent, refusal):
    pair = ranks.pair(token="secret")
    stranger = connect(pair[0][0].rank.record)

    stranger.sendall(sent)

    assert refusal in last_words(stranger).failure.detail
    begin(*pair).assert_arrives()


def test_malformed_frames_are_refused_after_a_proof_too(ranks):
    pair = ranks.pair()
    draw, valid = random.Random(0), lone_frame(m.Done(1))
    frames = [b"SGLX\x02\x90", b"SGLX\x02" + b"\x91" * 9999, lone_frame(m.Admitted())]
    frames += [valid[:5] + draw.randbytes(draw.randrange(1, 64)) for _ in range(200)]
    frames += [valid[:cut] for cut in range(len(valid) + 1)]

    for frame in frames:
        guest = dial(pair[0][0].rank.record, None, 10)
        guest.sendall(framed(frame))
        assert last_words(guest).failure.cause == "protocol"

    begin(*pair).assert_arrives()


def test_idle_strangers_are_few_and_brief_and_keep_no_decode_out(ranks, monkeypatch):
    monkeypatch.setattr(listener, "MAX_GUESTS", 8)
    monkeypatch.setattr(listener, "PROOF_SECONDS", 2)
    pair = (prefill,), _ = ranks.pair()

    strangers = [connect(prefill.rank.record) for _ in range(50)]
    begin(*pair).assert_arrives()

    assert len(prefill.rank.connections.open) <= 9
    assert all(isinstance(last_words(each), m.Challenge) for each in strangers)
    wait_for(lambda: len(prefill.rank.connections.open) == 1)


def peak_bytes(remote):
    status = Path(f"/proc/{remote.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


@pytest.mark.slow
def test_gigabytes_cost_little_even_without_a_token(remotes):
    prefill, decode = remotes.prefill(spec()), remotes.decode(spec())
    move(1, [prefill], [decode], [1], [1])
    record, before = prefill.record(), peak_bytes(prefill)

    with dial(record, None, 10) as endless, pytest.raises(ConnectionError):
        for _ in range(150):
            endless.sendall(b"SGLX\x02" + bytes(16 * MIB))
    with contextlib.ExitStack() as stack:
        for _ in range(200):
            with contextlib.suppress(ConnectionError):
                guest = stack.enter_context(dial(record, None, 10))
                guest.sendall(b"SGLX\x02" + bytes(3 * MIB))
        move(2, [prefill], [decode], [1], [1])

    assert peak_bytes(prefill) - before < 64 * MIB
