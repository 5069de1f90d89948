import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sgl_disagg_ext.errors import ProtocolError
from sgl_disagg_ext.protocol import messages as m
from sgl_disagg_ext.protocol.channel import (
    FROM_DECODE,
    FROM_PREFILL,
    MAX_FRAME_BYTES,
    Channel,
    lone_frame,
)
from sgl_disagg_ext.protocol.states import failure
from tests.protocol.wiring import Decode


def frames_of(*messages):
    channel, frames = Channel(FROM_PREFILL), []
    for message in messages:
        channel.put(message)
        frames += channel.seal()
    return frames


def test_a_repeated_frame_is_dropped_and_a_lost_one_breaks_the_link():
    first, second, _, fourth = frames_of(*map(m.Done, range(4)))
    channel = Channel(FROM_DECODE)
    opened = [channel.open(frame) for frame in (first, second, first)]
    assert opened == [[m.Done(0)], [m.Done(1)], []]
    with pytest.raises(ProtocolError, match="frame 2 was lost"):
        channel.open(fourth)


def test_a_refusal_is_read_whatever_the_numbering():
    channel, refusal = Channel(FROM_PREFILL), m.Refuse(failure("mismatch", "no"))
    channel.open(*frames_of(m.Ping()))
    assert channel.open(lone_frame(refusal)) == [refusal]


def test_a_large_backlog_is_split_into_frames_that_fit():
    sender, reader = Channel(FROM_DECODE), Channel(FROM_PREFILL)
    aux = bytes(4 << 20)
    for generation in range(10):
        sender.put(m.Ready(generation, (), 1, aux))
    frames = sender.seal()
    assert max(map(len, frames)) <= MAX_FRAME_BYTES
    assert [x.generation for frame in frames for x in reader.open(frame)] == list(range(10))


def test_another_protocol_version_is_refused_with_both_values():
    (frame,) = frames_of(m.Ping())
    with pytest.raises(ProtocolError, match=f"version 99, and this rank version {frame[4]}"):
        Channel(FROM_DECODE).open(frame[:4] + bytes([99]) + frame[5:])


@pytest.mark.parametrize(
    "frame",
    [
        b"",
        b"GET / HTTP/1.1\r\n",
        *frames_of(m.Matched(1)),
        *frames_of(m.Request(1, prefix=-1)),
        *frames_of(m.Done(1 << 62)),
        lone_frame(m.Ping())[:-1],
        lone_frame(m.Ping())[:5] + b"\x91" * 100_000,
    ],
    ids=["empty", "http", "wrong way", "negative", "huge", "cut short", "deeply nested"],
)
def test_a_malformed_frame_is_a_protocol_error(frame):
    with pytest.raises(ProtocolError):
        Channel(FROM_DECODE).open(frame)


HELLO = lone_frame(Decode().hello("link", "epoch"))


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.integers(0, len(HELLO) - 1), st.binary(max_size=4), st.integers(0, 4))
def test_a_damaged_frame_raises_nothing_but_a_protocol_error(at, inserted, removed):
    with contextlib.suppress(ProtocolError):
        messages = Channel(FROM_DECODE).open(HELLO[:at] + inserted + HELLO[at + removed :])
        assert all(isinstance(message, m.ToPrefill) for message in messages)
