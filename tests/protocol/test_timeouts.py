from sgl_disagg_ext.protocol.limits import MAX_OVERDUE_WRITES
from sgl_disagg_ext.protocol.states import Status
from tests.protocol.wiring import DIRECT, Decode, Prefill, Wire


def test_prefill_gives_up_on_a_decode_that_never_has_pages_and_tells_it():
    wire = Wire(Prefill(bootstrap_timeout=30), Decode())
    outgoing, incoming = wire.prefill.open(1), wire.decode.open(1, wire)
    wire.talk()
    wire.prefill.tick(29.9)
    assert not outgoing.ended
    wire.prefill.tick(30)
    wire.talk()
    for room in (outgoing, incoming):
        assert room.failure.cause == "timeout"
        assert "30 s (SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT)" in room.failure.detail
    assert outgoing.failure.stage == "handshake"


def test_a_long_prefill_is_timed_by_decode_from_when_it_had_pages():
    wire = Wire(Prefill(bootstrap_timeout=30), Decode(waiting_timeout=100))
    receiver = wire.decode.receiver
    outgoing, incoming = wire.prefill.open(1), wire.decode.open(1, wire)
    wire.decode.tick(500)
    receiver.request(incoming, [0], [], 0)
    wire.talk()
    wire.prefill.tick(599)
    wire.decode.tick(599)
    assert (outgoing.status, incoming.status) == (Status.WAITING_FOR_INPUT, Status.TRANSFERRING)
    wire.decode.tick(600)
    wire.talk()
    assert "100 s (SGLANG_DISAGGREGATION_WAITING_TIMEOUT)" in outgoing.failure.detail
    assert str(incoming.failure).startswith(f"timeout (stage transfer, peer {wire.downlink.name})")
    assert not (receiver.rooms or wire.prefill.sender.rooms)


def test_a_lost_link_fails_its_requests_at_once_and_no_others():
    prefill = Prefill()
    lost, kept = Wire(prefill, Decode()), Wire(prefill, Decode())
    doomed, spared = lost.offered(1, range(8)), kept.offered(2, range(8))
    lost.cut()
    kept.write_all()
    assert [room.failure.cause for room in doomed] == ["peer_lost"] * 2
    assert lost.decode.epoch in doomed[0].failure.peer
    assert [room.status for room in spared] == [Status.SUCCESS] * 2


def test_stuck_writes_end_their_link_and_shut_out_their_peer_only_past_a_bound():
    prefill, decode = Prefill(rule=DIRECT), Decode(slots=64, rule=DIRECT, withhold_limit=9)
    sender = prefill.sender
    for room in range(1, MAX_OVERDUE_WRITES // 4 + 1):
        wire = Wire(prefill, decode)
        _, incoming = wire.offered(room, range(0, 2048, 2))
        assert len(prefill.start_writes()) == 4
        prefill.tick(prefill.local.now + prefill.limits.write_timeout - 1)
        assert wire.uplink.is_open
        prefill.tick(prefill.local.now + 1)
        wire.talk()
        assert "SGL_DISAGG_WRITE_TIMEOUT" in incoming.failure.detail

    wire = Wire(prefill, decode)
    _, refused = wire.offered(98, range(8))
    wire.write_all()
    sender.wrote(next(iter(prefill.writes)), "failed")
    _, served = wire.offered(99, range(8))
    wire.write_all()

    assert f"{MAX_OVERDUE_WRITES} earlier writes" in refused.failure.detail
    assert served.status is Status.SUCCESS
