import os
import subprocess
import sys
import threading

import pytest

from sgl_disagg_ext.errors import DisaggError
from sgl_disagg_ext.tools.workload.store import Format, RecordWriter, read_records, write_text

KIND = Format("test", 1)
HEADER = b'{"format":"test","version":1}\n'


def records(path):
    return read_records(path, KIND, Format, object)[1]


@pytest.fixture
def old(tmp_path):
    (tmp_path / "r.jsonl").write_bytes(HEADER + b'"old"\n')
    return tmp_path / "r.jsonl"


def test_the_old_file_stays_until_the_new_one_is_whole(old):
    old.chmod(0o600)
    (link := old.with_name("latest.jsonl")).symlink_to(old)
    with RecordWriter(link, KIND, {}, overwrite=True) as writer:
        writer.write("new")
        assert (records(old), records(writer.path)) == (["old"], ["new"])
        writer.finish()

    assert (records(old), old.stat().st_mode & 0o777) == (["new"], 0o600)
    assert link.is_symlink() and sorted(old.parent.iterdir()) == [link, old]


def test_a_run_that_is_cut_off_leaves_both_files_and_names_the_new_one(old, caplog):
    with RecordWriter(old, KIND, {}, overwrite=True) as writer:
        writer.write("new")

    assert (records(old), records(writer.path)) == (["old"], ["new"])
    assert str(writer.path) in caplog.text


def test_a_write_that_runs_out_of_room_keeps_the_old_text_and_leaves_nothing(old):
    program = (
        "import pathlib, resource, sys\n"
        "from sgl_disagg_ext.tools.workload.store import write_text\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))\n"
        "write_text(pathlib.Path(sys.argv[1]), 'a' * 200, True)"
    )
    finished = subprocess.run([sys.executable, "-c", program, old], capture_output=True, text=True)

    assert "DisaggError: cannot write" in finished.stderr
    assert records(old) == ["old"] and list(old.parent.iterdir()) == [old]


def test_a_pipe_is_written_through_and_read_once(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    text = HEADER.decode() + "7\n"
    writer = threading.Thread(target=write_text, args=(pipe, text, True), daemon=True)
    writer.start()

    assert records(pipe) == [7]
    writer.join()
    assert pipe.is_fifo()


def test_a_file_cut_at_any_byte_keeps_its_whole_records(tmp_path):
    body = '["é"]\n["数"]\n'.encode()
    for size in range(len(body) + 1):
        (tmp_path / "r.jsonl").write_bytes(HEADER + body[:size])
        assert records(tmp_path / "r.jsonl") == [["é"], ["数"]][: body[:size].count(b"]")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        pytest.param(HEADER + b"[1\n", ":2: damaged record", id="ended"),
        pytest.param(HEADER + b"[" * 100_000 + b"\n", ":2: .*nested too deeply", id="deep"),
        pytest.param(HEADER + b"9" * 5000 + b"\n", ":2: damaged record", id="long number"),
        pytest.param(b"", ": not a test file", id="empty"),
    ],
)
def test_names_the_damage(tmp_path, content, message):
    (tmp_path / "r.jsonl").write_bytes(content)
    with pytest.raises(DisaggError, match=r"r\.jsonl" + message):
        records(tmp_path / "r.jsonl")
