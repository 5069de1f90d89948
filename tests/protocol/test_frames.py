import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.frames import MAX_FRAME_BYTES, frames_of, lone_frame, messages_in
from tests.protocol.wiring import Decode, Prefill, Wire

FRAME = lone_frame(m.Admitted())
HELLO = lone_frame(Wire(Prefill(), Decode()).uplink.hello)


def test_a_large_backlog_is_split_into_frames_that_fit():
    frames = frames_of([m.Offer(number, 0, {}, 0, aux=bytes(4 << 20)) for number in range(10)])
    assert max(map(len, frames)) <= MAX_FRAME_BYTES
    assert [x.generation for frame in frames for x in messages_in(frame)] == list(range(10))


def test_another_protocol_version_is_refused_with_both_values():
    with pytest.raises(ProtocolError, match=f"version 99, and this rank version {FRAME[4]}"):
        messages_in(FRAME[:4] + bytes([99]) + FRAME[5:])


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"GET / HTTP/1.1\r\n",
        lone_frame(m.Request(1, prefix=-1, tokens=1)),
        lone_frame(m.Done(1 << 62)),
        FRAME[:-1],
        FRAME[:5] + b"\x91" * 100_000,
    ],
    ids=["empty", "http", "negative", "huge", "cut short", "deeply nested"],
)
def test_a_malformed_frame_is_a_protocol_error(frame):
    with pytest.raises(ProtocolError):
        messages_in(frame)


@pytest.mark.parametrize(("side", "message"), [("prefill", m.Matched(1)), ("decode", m.Go(1))])
def test_a_message_for_a_direction_that_is_not_open_ends_the_link(side, message):
    wire = Wire(Prefill(), Decode())
    assert not wire.tell(getattr(wire, side), message)


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, len(HELLO) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_frame_raises_nothing_but_a_protocol_error(at, inserted, removed):
    with contextlib.suppress(ProtocolError):
        messages = messages_in(HELLO[:at] + inserted + HELLO[at + removed :])
        assert all(isinstance(message, m.AnyMessage) for message in messages)
