"""Maps that outgrow --max-memory."""

import os

import numpy as np
import pytest

import tensorsession as ts
from support import servers
from support.restarts import StoringServer
from tensorsession import errors

MIB = 2**20
MEMORY = "--max-memory", "8MiB"


def rows(start, count, width=1024):
    return np.arange(start, start + count, dtype=np.int32)[:, None].repeat(width, 1)


def fill(staging, count=10_000):
    for start in range(0, count, 100):
        staging.put_batch(rows(start, 100))


def drain(staging, start, stop):
    for first in range(start, stop, 250):
        batch = staging.pop_batch(250, timeout=0)
        assert np.array_equal(batch.data, rows(first, 250)) and batch.keys[0] == first


def bytes_in(directory):
    return sum(path.stat().st_size for path in list(directory.rglob("*")) if os.path.isfile(path))


@pytest.fixture
def spilling(start_server, tmp_path):
    with ts.connect(start_server(*MEMORY, "--spill-dir", tmp_path / "spill").target) as session:
        yield session


def test_a_backlog_comes_back_in_order_and_gives_its_space_back(spilling, tmp_path, wait_until):
    backlog = spilling.staging_map(shared_name="backlog", spill=True)
    fill(backlog)
    stats = backlog.stats()
    assert (stats.spill, stats.size, stats.held_bytes) == (True, 10_000, 10_000 * 4096)
    assert stats.spilled_bytes > stats.held_bytes - 8 * MIB and spilling.stats().used_bytes <= 8 * MIB
    assert backlog.peek(9_000)[1][0] == backlog.peek_many([9_000, 5])[0][1][0] == 9_000
    with pytest.raises(KeyError), backlog.take_batch(500):
        raise KeyError
    drain(backlog, 0, 10_000)
    assert (backlog.stats().spilled_bytes, spilling.stats().held_bytes) == (0, 0)
    wait_until(lambda: not any((tmp_path / "spill").glob("*/*")))


@pytest.mark.parametrize(
    ("count", "item"),
    [
        (40, lambda key: {"frames": np.full(MIB, key, np.uint8), "step": np.int64(key)}),
        (4000, lambda key: {"frames": np.full(4000 + key, key % 256, np.uint8), "step": np.int64(key)}),
        (4000, lambda key: {"frames": np.array([bytes([key % 256]) * 5000], object), "step": np.int64(key)}),
    ],
    ids=["large", "unlike", "text"],
)
def test_single_items_of_any_kind_spill(spilling, count, item):
    backlog = spilling.staging_map(shared_name="backlog", spill=True)
    for key in range(count):
        backlog.put(key, item(key))
    assert backlog.stats().spilled_bytes
    for key in [*range(count - 1, count - 10, -1), *range(count - 9)]:
        got = backlog.pop(key, timeout=0)[1]
        assert got["step"] == key and np.array_equal(got["frames"], item(key)["frames"])
    assert spilling.stats().held_bytes == 0


def test_only_a_map_that_asks_spills_and_it_makes_room_for_the_others(spilling):
    fill(spilling.staging_map(shared_name="backlog", spill=True))
    spilling.delete_session_tensor(spilling.put(np.zeros(6 * MIB, np.uint8)))
    with pytest.raises(errors.ResourceExhausted, match="raise --max-memory"):
        fill(spilling.staging_map(shared_name="plain"))


def test_past_max_spill_puts_are_refused_and_nothing_is_lost(start_server, tmp_path):
    server = start_server(*MEMORY, "--spill-dir", tmp_path, "--max-spill", "10 mib")
    with ts.connect(server.target) as session:
        backlog = session.staging_map(shared_name="backlog", spill=True)
        with pytest.raises(errors.ResourceExhausted, match="reached --max-spill, 10 MiB"):
            fill(backlog)
        assert bytes_in(tmp_path) <= 10 * MIB < backlog.stats().held_bytes
        drain(backlog, 0, backlog.size() // 250 * 250)
        backlog.put_batch(rows(0, 100))


def test_spill_needs_a_directory(stored, session, tmp_path):
    with pytest.raises(errors.FailedPrecondition, match="--spill-dir") as refused:
        session.staging_map(shared_name="backlog", spill=True).size()
    assert (refused.value.reason, session.stats().maps) == ("NO_SPILL_DIR", ())
    (tmp_path / "file").touch()
    assert "not a directory" in servers.run_cli("serve", "--spill-dir", tmp_path / "file").stderr


def test_a_damaged_spill_file_is_an_error_and_not_a_wrong_item(spilling, tmp_path):
    backlog = spilling.staging_map(shared_name="backlog", spill=True)
    fill(backlog)
    for path in (tmp_path / "spill").glob("*/*"):
        with path.open("r+b") as file:
            file.seek(100_000)
            file.write(b"scratch")
    with pytest.raises(errors.DataLoss, match="stay in their map"):
        drain(backlog, 0, 10_000)
    assert backlog.stats().taken == 0 and backlog.clear().dropped_items


def test_files_go_with_their_server_and_no_other(start_server, tmp_path):
    killed, running = (start_server(*MEMORY, "--spill-dir", tmp_path) for _ in range(2))
    for server in (killed, running):
        with ts.connect(server.target) as session:
            fill(session.staging_map(shared_name="backlog", spill=True), 4000)
    killed.kill()
    start_server("--spill-dir", tmp_path).stop()
    assert len(list(tmp_path.iterdir())) == 1
    with ts.connect(running.target) as session:
        drain(session.staging_map(shared_name="backlog"), 0, 4000)
    running.stop()
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("durable", [True, False])
def test_a_backlog_survives_a_crash_under_the_same_limit(tmp_path, durable):
    flags = *MEMORY, "--spill-dir", tmp_path / "spill"
    server = StoringServer(tmp_path / "state", *flags)
    try:
        with ts.connect(server.target) as session:
            backlog = session.staging_map(shared_name="backlog", durable=durable, spill=True)
            fill(backlog)
            drain(backlog, 0, 250)
            session.snapshot()
            assert bytes_in(tmp_path / "state") < 1.1 * 10_000 * 4096 + 2 * MIB
            assert bool(bytes_in(tmp_path / "spill")) != durable  # a durable map writes nothing twice
        server.crash(*flags)
        with ts.connect(server.target) as session:
            assert session.stats().used_bytes <= 8 * MIB
            drain(session.staging_map(shared_name="backlog"), 250, 10_000)
    finally:
        server.stop()
