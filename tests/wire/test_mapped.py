"""The mapped wire on real shared memory: who can map it, and what it refuses to write."""

import os
import subprocess
from pathlib import Path

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from sgl_disagg_ext.errors import ConfigError, ProtocolError
from sgl_disagg_ext.kernels.host_copier import HostCopier
from sgl_disagg_ext.layout.pieces import Copy, Pieces, Selection
from sgl_disagg_ext.layout.regions import Region
from sgl_disagg_ext.protocol.links import Link
from sgl_disagg_ext.wire.mapped import host_memory
from sgl_disagg_ext.wire.mapped.wire import MappedWire, Pools
from tests.transfer.ranks import begin, spec
from tests.transfer.remote import move
from tests.waiting import wait_for

ROW = 64


class Pair:
    """A wire that has exported four rows, and a peer that has not mapped them yet."""

    def __init__(self, alter=lambda export: export):
        self.copier = HostCopier()
        self.target = host_memory.own_arena().take(4 * ROW)
        self.source = np.full(4 * ROW, 7, np.uint8)
        wire = MappedWire("here", self.copier, cuda=False)
        wire.register([Region(self.target.ctypes.data, len(self.target))], writable=True)
        (export,) = msgspec.msgpack.decode(wire.metadata("link"), type=Pools).exports
        only_ours = Region(
            export.region.address, self.target.ctypes.data + 4 * ROW - export.region.address
        )
        export = alter(replace(export, region=only_ours))
        self.peer = wire.peer_of(msgspec.msgpack.encode(Pools([export])))

    def copy(self, row, shift=0):
        def rows_of(memory, offset, row):
            pieces = Pieces(np.array([memory.ctypes.data + offset]), np.array([ROW]), ROW, 1)
            return Selection(pieces, np.array([row]))

        return Copy(rows_of(self.source, 0, 0), rows_of(self.target, shift, row))


@pytest.mark.parametrize(("row", "shift"), [(4, 0), (3, 1), (-1, 0), (1 << 58, 0), (0, -(1 << 44))])
def test_a_write_outside_the_mapping_launches_nothing(row, shift, caplog):
    pair = Pair()
    pair.peer.probe(pair.copy(3))

    assert not pair.peer.write([pair.copy(0), pair.copy(row, shift)])

    assert pair.target.tolist() == [0] * 3 * ROW + [7] * ROW
    assert "outside decode's mapped memory" in caplog.text


def test_nothing_is_written_once_the_peer_is_closed():
    pair = Pair()
    pair.peer.probe(pair.copy(3))

    pair.peer.close()

    assert not pair.peer.write([pair.copy(0)])
    assert not pair.target[:ROW].any()


@pytest.mark.parametrize(
    "change", [{"name": "sgl-disagg-other"}, {"descriptor": 0}, {"pid": 1 << 30}]
)
def test_memory_that_is_not_that_ranks_is_never_opened(change):
    def elsewhere(export):
        file = msgspec.msgpack.decode(export.handle) | change
        return replace(export, handle=msgspec.msgpack.encode(file))

    pair = Pair(elsewhere)

    with pytest.raises(ConnectionError, match="on one host, as one user and in one PID namespace"):
        pair.peer.probe(pair.copy(0))


def test_metadata_of_another_wire_is_refused():
    with pytest.raises(ProtocolError, match="malformed"):
        MappedWire("here", HostCopier(), cuda=False).peer_of(b"\x01")


def test_a_pool_in_private_memory_stops_decode_but_not_prefill():
    copier = HostCopier()
    wire, private = MappedWire("here", copier, cuda=False), copier.allocate(4096)

    wire.register([private], writable=False)
    with pytest.raises(ConfigError, match=r"not in shared memory.*SGL_DISAGG_TRANSPORT=tcp"):
        wire.register([private], writable=True)


@pytest.mark.skipif(os.geteuid() != 0, reason="changing the user needs root")
@pytest.mark.parametrize(("user", "opens"), [(0, True), (65534, False)])
def test_no_other_user_can_open_it(user, opens):
    file = host_memory.own_arena().file
    command = ["head", "-c1", f"/proc/{file.pid}/fd/{file.descriptor}"]

    assert (subprocess.run(command, user=user, capture_output=True).returncode == 0) is opens


def shared_kib():
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("Shmem:"))


@pytest.mark.slow
def test_it_takes_nothing_from_dev_shm_and_leaves_nothing_after_a_sigkill(remotes):
    large, pages = spec("mapped", head_bytes=32768, pages=1024), list(range(1024))
    prefill, decode = remotes.prefill(large), remotes.decode(large)
    decode.holds_back()
    free, before = os.statvfs("/dev/shm").f_bfree, shared_kib()

    move(1, [prefill], [decode], pages, pages)
    assert shared_kib() - before > 250 << 10
    assert free - os.statvfs("/dev/shm").f_bfree < 256
    decode.kill()

    wait_for(lambda: shared_kib() - before < 32 << 10)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("tp_sizes", [(1, 1), (1, 4), (4, 1)])
def test_a_request_is_one_launch_on_each_link_and_no_word_from_decode(
    ranks, monkeypatch, tp_sizes, checksum
):
    prefills, decodes = ranks.pair(*tp_sizes, path="mapped", limits={"checksum": checksum})
    begin(prefills, decodes).assert_arrives()
    said, launches, put, push = [], [], Link.send, HostCopier.push
    monkeypatch.setattr(
        Link, "send", lambda *given, **more: (said.append(given[1]), put(*given, **more))
    )
    monkeypatch.setattr(HostCopier, "push", lambda *a: (launches.append(a), push(*a))[1])

    begin(prefills, decodes, range(2000)).assert_arrives()

    links, kinds = max(tp_sizes), [type(m).__name__ for m in said]
    assert len(launches) == links
    assert sorted(kinds) == sorted(["Open", "Request", "Grant", "Offer", "Written", "Done"] * links)
    assert "Grant" not in kinds[kinds.index("Offer") :] or links > 1
    assert {rank.metric("slots") for rank in prefills + decodes} == {0}


def test_a_damaged_write_is_caught_by_its_checksum_and_made_again(ranks):
    (prefill,), (decode,) = pair = ranks.pair(path="mapped", limits={"checksum": True})
    begin(*pair).assert_arrives()
    push, damaged = prefill.copier.push, iter([True])

    def faulty(copies):
        job = push(copies)
        decode.pools[1][5] += np.uint64(next(damaged, False))
        return job

    prefill.copier.push = faulty

    begin(*pair).assert_arrives()
    assert decode.metric("retries_total", cause="checksum") == 1


def test_it_does_not_pair_with_mooncake(ranks):
    (why,) = begin(ranks.prefills(path="mapped"), ranks.decodes()).outcomes()

    assert "the transport differs: prefill has mapped_host, decode has tcp" in why.detail
