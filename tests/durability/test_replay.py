"""Replay buffers in snapshots, in the log, and on the disk that they spill to."""

import resource

import numpy as np
import pytest

import tensorsession as ts
from support.restarts import StoringServer
from tensorsession import errors

MIB = 2**20


@pytest.fixture
def transport():
    return "auto"


def steps(start, stop, width=600):
    numbers = np.arange(start, stop)
    return {
        "n": numbers,
        "frame": numbers[:, None].repeat(width, 1).astype(np.int16),
        "text": numbers.astype(str).tolist(),
    }


def work_on(replay, start):
    with replay.writer() as writer:
        for number in range(start, start + 150):
            writer.append(
                {"n": np.int64(number), "frame": np.full(600, number, np.int16), "text": str(number)}, number % 5
            )
            if number % 3 == 0:
                writer.flush()
            if number % 40 == 0:
                writer.end_episode()
    replay.add_batch(steps(start + 150, start + 200))
    drawn = [replay.sample(20, window=window) for window in (None, 3, None)]
    replay.set_priorities(drawn[0].keys, np.arange(20))
    return [
        (each.keys.tolist(), each.data["text"].tolist(), each.weights.round(9).tolist(), each.times_sampled.tolist())
        for each in drawn
    ]


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"sampler": "prioritized", "evict": "random", "compression": "lz4"},
        {"sampler": "shuffle", "max_times_sampled": 2, "samples_per_insert": 0.5},
    ],
)
def test_a_restart_changes_nothing_that_later_calls_can_see(stored, session, server, durable, settings):
    with ts.connect(server.target) as steady:
        twin = steady.replay_buffer("r", capacity=300, seed=3, **settings)
        replay = session.replay_buffer("r", capacity=300, seed=3, durable=durable, **settings)
        for start in (0, 200, 400):
            assert work_on(replay, start) == work_on(twin, start)
            stored.crash() if durable else stored.restart()
            with ts.connect(stored.target) as fresh:
                assert fresh.stats().held_bytes == steady.stats().held_bytes
            if durable:
                with pytest.raises(errors.SessionRestored):
                    replay.size()
        assert replay.stats().total_evicted == twin.stats().total_evicted > 0


def test_a_clear_and_a_delete_outlast_a_crash_and_the_snapshot_before(stored, session):
    for name in ("cleared", "deleted"):
        session.replay_buffer(name).add_batch(steps(0, 5))
    session.snapshot()
    session.replay_buffer("cleared", durable=True).clear()
    session.replay_buffer("deleted", durable=True, capacity=9).delete()
    stored.crash()
    with ts.connect(stored.target) as fresh:
        assert fresh.replay_buffer("deleted").stats().capacity is None
        assert (fresh.stats().held_bytes, fresh.replay_buffer("cleared").add(1.5)) == (0, 5)


def test_calls_that_a_crash_cuts_off_are_applied_once(stored, session, threads):
    queue = session.replay_buffer("r", durable=True, sampler="fifo", max_times_sampled=1)

    def again(call, *arguments):
        while True:
            try:
                return call(*arguments)
            except errors.SessionRestored:
                pass

    adding = threads.submit(lambda: [again(queue.add, number) for number in range(300)])
    drawn = []
    for number in range(300):
        drawn += again(queue.sample, 1).data.tolist()
        if number % 100 == 20:
            ahead = threads.submit(again, queue.size)
            stored.crash()
            ahead.result()
    assert drawn == adding.result() == list(range(300))


def test_the_log_stays_in_proportion_to_the_buffer(stored, session):
    replay = session.replay_buffer("r", durable=True, capacity=200, sampler="prioritized")
    for start in range(0, 20_000, 100):
        replay.add_batch(steps(start, start + 100))
        replay.set_priorities(replay.sample(100).keys, 2)
    stored.restart()
    assert sum(path.stat().st_size for path in stored.directory.glob("journal.db.*")) < 3 * MIB
    assert set(replay.sample(2000).data["n"].tolist()) <= set(range(19_800, 20_000))


def test_a_change_that_cannot_be_written_is_undone(stored, session):
    replay = session.replay_buffer("r", durable=True, capacity=10, sampler="max_priority")
    keys = replay.add_batch(steps(0, 10), np.arange(10))
    resource.prlimit(stored.running.process.pid, resource.RLIMIT_FSIZE, (100, resource.RLIM_INFINITY))
    for change in (
        lambda: replay.add_batch(steps(10, 15)),
        lambda: replay.set_priorities(keys, 0),
        replay.clear,
        replay.delete,
    ):
        with pytest.raises(errors.FailedPrecondition, match="undone"):
            change()
        assert replay.sample(10).data["n"].tolist() == list(range(9, -1, -1))
    resource.prlimit(stored.running.process.pid, resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
    assert replay.add_batch(steps(20, 21), [20])[0] == 15
    stored.crash()
    with ts.connect(stored.target) as fresh:
        assert fresh.replay_buffer("r").sample(10).data["n"].tolist() == [20, *range(9, 0, -1)]


@pytest.mark.parametrize("durable", [False, True])
def test_a_buffer_outgrows_memory_and_restarts_so(tmp_path, durable):
    flags = "--max-memory", "16MiB", "--spill-dir", tmp_path / "spill"
    stored = StoringServer(tmp_path / "state", *flags)
    try:
        with ts.connect(stored.target, reconnect_timeout=60) as session:
            replay = session.replay_buffer("r", spill=True, durable=durable, seed=0)
            for start in range(0, 6000, 100):
                replay.add_batch(steps(start, start + 100, 4096))
            for _ in range(2):
                assert replay.stats().spilled_bytes > 30 * MIB and session.stats().used_bytes <= 16 * MIB
                data = replay.sample(256).data
                assert (data["frame"] == data["n"][:, None]).all() and data["text"].astype(int).tolist() == data[
                    "n"
                ].tolist()
                stored.restart(*flags)
    finally:
        stored.stop()
