"""A full disk, a damaged file, a newer format, a second server, too little memory: one error, and nothing destroyed."""

import contextlib
import resource
import shutil
import sqlite3
import subprocess
from pathlib import Path

import numpy as np
import pytest
import xxhash

import tensorsession as ts
from support import servers
from support.restarts import StoringServer, contents
from support.state_ops import INT32, do
from support.stored_formats import FIXTURES
from tensorsession import errors

LARGE = np.zeros(2**20)
NO_PAGE = 4000  # room for the log, which is a file too
SEGMENT = "journal.db.000001"


def refusal(directory, *flags):
    """The one line with which a server refuses to start."""
    before = contents(directory) if directory.is_dir() else None
    result = servers.run_cli("serve", "--listen", "127.0.0.1:0", "--state-dir", directory, *flags)
    assert result.returncode == 1
    assert before is None or contents(directory) == before
    (line,) = result.stderr.splitlines()
    return line


def limit_files(stored, size):
    resource.prlimit(stored.running.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@pytest.fixture(scope="module")
def crashed(tmp_path_factory):
    """A directory with a snapshot, and with later commits."""
    server = StoringServer(tmp_path_factory.mktemp("crashed") / "state")
    try:
        with ts.connect(server.target, close_on_exit=False) as session:
            session.staging_map(shared_name="plain").put(0, np.full(20_000, 7.0))
            session.snapshot()
            for key in range(3):
                session.staging_map(shared_name="durable", durable=True).put(key, np.full(20_000, 7.0))
    finally:
        server.kill()
    return server.directory


@pytest.fixture
def used(crashed, tmp_path):
    return shutil.copytree(crashed, tmp_path / "used")


def sizes_after_start(directory, warning=None):
    server = StoringServer(directory)
    try:
        assert warning in server.running.log() if warning else "WARNING" not in server.running.log()
        with ts.connect(server.target) as session:
            return {each.shared_name: each.size for each in session.stats().maps}
    finally:
        server.kill()


def flip_a_value(data):
    return data.replace(np.full(4, 7.0).tobytes(), np.float64([7, 7, 7, 8]).tobytes(), 1)


DAMAGE = {
    "a changed value": flip_a_value,
    "torn": lambda data: data[: len(data.rstrip(b"\0")) // 2],
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("name", "named"), [("snapshot.db", "snapshot.db"), (SEGMENT, "journal.db")])
def test_a_damaged_file_is_named_and_left_alone(used, name, named, damage):
    (used / name).write_bytes(DAMAGE[damage]((used / name).read_bytes()))
    assert f"{named} is damaged" in refusal(used)


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["snapshot.db", "journal.db"])
def test_so_is_one_of_an_older_format(tmp_path, name, damage):
    used = shutil.copytree(FIXTURES / "format_2/state", tmp_path / "used")
    data = (used / name).read_bytes()
    (used / name).write_bytes(data.replace(b"kind", b"kine") if damage == "a changed value" else DAMAGE[damage](data))
    assert f"{name} is damaged" in refusal(used)


@pytest.mark.parametrize("mark", [b"", b"\1\2\3", bytes(16), None])
def test_a_journal_whose_end_cannot_be_shown_is_warned_of(used, mark):
    (used / "journal.mark").unlink()
    if mark is not None:
        (used / "journal.mark").write_bytes(mark)
    assert sizes_after_start(used, "acknowledged changes may be lost") == {"plain": 1, "durable": 3}
    assert sizes_after_start(used) == {"plain": 1, "durable": 3}


def test_a_missing_segment_is_noticed(stored, session):
    staging = session.staging_map(shared_name="durable", durable=True)
    while len(list(stored.directory.glob("journal.db.*"))) < 2:
        staging.put(None, LARGE)
    stored.kill()
    for path in sorted(stored.directory.glob("journal.db.*")):
        path.rename(stored.directory / "away")
        assert "journal.db is damaged" in refusal(stored.directory)
        (stored.directory / "away").rename(path)
    stored.start()


def test_each_file_can_be_given_up_without_the_other(used):
    (used / "snapshot.db").rename(used / "away")
    assert sizes_after_start(used, "snapshot.db is missing") == {"durable": 3}
    for path in used.glob("journal.*"):
        path.unlink()
    (used / "away").rename(used / "snapshot.db")
    assert sizes_after_start(used, "a snapshot but no journal") == {"plain": 1}


def test_a_snapshot_that_a_crash_cut_short_is_ignored(used):
    (used / "snapshot.db.new").write_bytes(b"SQLite format 3\0")
    assert sizes_after_start(used) == {"plain": 1, "durable": 3}
    assert not (used / "snapshot.db.new").exists()


@pytest.mark.parametrize("name", ["snapshot.db", "journal.db"])
def test_a_newer_format_is_refused(used, name):
    if name == "journal.db":
        with contextlib.closing(sqlite3.connect(used / name)) as database:
            database.execute("PRAGMA user_version = 4")
    else:
        with (used / name).open("r+b") as file:
            header = b"tensorsession\0\4\0" + bytes(8)
            file.write(header + xxhash.xxh3_64_intdigest(header).to_bytes(8, "little"))
    assert f"{name} has format 4, and this server reads up to format 3" in refusal(used)


def test_a_second_server_is_refused(stored, session):
    assert "another server is using" in refusal(stored.directory)
    session.snapshot()


def test_a_file_is_no_state_directory(tmp_path):
    (tmp_path / "file").touch()
    assert "not a directory" in refusal(tmp_path / "file")


@pytest.mark.parametrize(
    ("flag", "value"), [("--max-memory", "300KB"), ("--max-memory", "600KB"), ("--max-resources", 1)]
)
def test_state_that_is_over_a_limit_is_refused(used, flag, value):
    line = refusal(used, flag, value)
    assert "more than this server's limits allow" in line
    assert f"raise {flag}" in line


def test_only_its_owner_can_read_the_state(crashed):
    assert {path.stat().st_mode & 0o077 for path in (crashed, *crashed.iterdir())} == {0}


def test_a_change_that_cannot_be_written_is_undone(stored, session, threads, wait_until):
    staging = session.staging_map(shared_name="work", durable=True)
    staging.put_many({key: np.int32(key) for key in (3, 1, 2)})
    staging.put(7, {"a": np.int32(7)}, fields=["a", "b"])
    held, version = session.stats().held_bytes, staging.peek_newer(1).version
    consumer = threads.submit(staging.pop, 5)
    wait_until(lambda: staging.stats().waiting_consumers)

    def take_and_commit():
        with staging.take(2):
            pass

    limit_files(stored, NO_PAGE)
    for change in (
        lambda: staging.put(5, np.int32(5)),
        lambda: staging.put_many({1: np.zeros(3), 7: np.zeros(3)}, replace=True),
        lambda: staging.put(7, {"b": np.int32(7)}, fields=["a", "b"]),
        lambda: do(session, "MapStage", np.int64(6), np.int32([0]), np.int32(6), shared_name="work", dtypes=[INT32]),
        *(staging.pop, take_and_commit, staging.clear, staging.close, staging.delete),
    ):
        with pytest.raises(errors.FailedPrecondition, match=r"cannot write journal\.db.*the change was undone"):
            change()
    assert consumer.exception(30).reason == "DISK_ERROR"  # it never saw the put that was undone
    with ts.connect(stored.target) as visitor:
        assert visitor.staging_map(shared_name="work").peek(1) == (1, 1)
        assert staging.peek_newer(1).version == version
        limit_files(stored, resource.RLIM_INFINITY)
        assert (staging.stats().size, staging.stats().total_put, session.stats().held_bytes) == (3, 3, held)
        staging.put(4, np.int32(4))

        stored.crash()

        with pytest.raises(errors.SessionRestored):
            visitor.stats()
        assert [key for key, _ in visitor.staging_map(shared_name="work").pop_many(4, timeout=0)] == [3, 1, 2, 4]


@pytest.mark.parametrize("drop", [ts.StagingMap.clear, lambda staging: staging.put(1, np.int32(2), replace=True)])
def test_a_take_does_not_commit_what_an_undone_change_put_back(stored, session, drop):
    staging = session.staging_map(shared_name="work", durable=True)
    staging.put(1, np.int32(1))
    with pytest.raises(errors.Aborted), staging.take():
        limit_files(stored, NO_PAGE)
        with pytest.raises(errors.FailedPrecondition):
            drop(staging)
        limit_files(stored, resource.RLIM_INFINITY)
    assert staging.pop(timeout=0) == (1, 1)


def test_a_last_snapshot_that_fails_says_so_and_keeps_the_one_before(stored, session):
    kept = session.put(np.arange(3))
    session.snapshot()
    session.put(LARGE).export()
    limit_files(stored, 2**20)
    stored.running.process.terminate()

    assert stored.running.process.wait(30) == 1
    assert "the last snapshot failed: cannot write snapshot.db" in stored.running.log()
    stored.crash()
    with pytest.raises(errors.SessionRestored):
        session.stats()
    assert session.get(kept).tolist() == [0, 1, 2]


@pytest.fixture
def small_disk(tmp_path, monkeypatch):
    """A volume of 8 MiB at `tmp_path`, as servers see it. This gives its path for this process."""
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo && read _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    if not (shutil.which("unshare") and shutil.which("nsenter")):
        pytest.skip("it needs unshare and nsenter")
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, tmp_path], **pipes) as holder:
        if not holder.stdout.readline():
            pytest.skip("it needs a mount namespace")
        enter = ["nsenter", "-U", "-m", "--preserve-credentials", "-t", str(holder.pid)]
        monkeypatch.setattr(servers, "COMMAND", [*enter, *servers.COMMAND])
        yield Path(f"/proc/{holder.pid}/root{tmp_path}")


def test_a_full_disk_refuses_what_does_not_fit_and_goes_on(tmp_path, small_disk):
    server = StoringServer(tmp_path / "state")
    try:
        with ts.connect(server.target) as session:
            staging = session.staging_map(shared_name="work", durable=True)
            staging.put(0, np.int32(0))
            with session.put(LARGE), pytest.raises(errors.ResourceExhausted, match=r"is full.*last one stays"):
                session.snapshot()
            session.snapshot()
            with pytest.raises(errors.ResourceExhausted, match="disk of --state-dir is full") as refused:
                staging.put(1, LARGE)
            assert refused.value.reason == "DISK_FULL"
            session.snapshot()
            for key in range(1, 300):
                staging.put(key, np.int32(key))
                assert staging.pop() == (key - 1, key - 1)
    finally:
        server.stop()


@pytest.mark.parametrize("width", [100, 10_000])
@pytest.mark.parametrize("by_clear", [False, True])
def test_a_disk_that_is_full_to_the_last_byte_can_be_restarted_on_and_drained(
    tmp_path, small_disk, wait_until, width, by_clear
):
    server, count = StoringServer(tmp_path / "state"), 0
    try:
        with ts.connect(server.target) as session, pytest.raises(errors.ResourceExhausted, match="is full"):
            while True:
                count += len(session.staging_map(shared_name="work", durable=True).put_batch(np.ones((10, width))))
        with (small_disk / "another program's").open("wb", 0) as file, pytest.raises(OSError, match="No space"):
            while True:
                file.write(bytes(4096))
        server.crash()
        with ts.connect(server.target) as session:
            staging = session.staging_map(shared_name="work")
            if by_clear:
                assert staging.clear().dropped_items == count
            else:
                keys = [key for _ in range(count // 5) for key in staging.pop_batch(5, timeout=0).keys]
                assert keys == list(range(count))
            wait_until(lambda: shutil.disk_usage(small_disk).free > 4 * 2**20)
            staging.put(0, np.ones(100_000))
    finally:
        server.stop()
