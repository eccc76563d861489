"""Two machines that see one folder, whose lock holds on each alone.

A second folder of hard links stands for the other machine's view: the files are the same, and the lock is not.
"""

import os
import shutil
import signal

import pytest

import tensorsession as ts
from support.shards import RunningShards
from tensorsession_server.cluster.fence import LEASE


def view_of(state, view):
    return shutil.copytree(state, view, copy_function=os.link)


def test_a_folder_in_use_elsewhere_is_refused_and_one_that_was_left_opens(start_shards, tmp_path):
    first = start_shards(count=1, state_dir=tmp_path / "a", fence_seconds=15)
    with ts.connect(first.target) as session:
        session.staging_map(shared_name="kept", durable=True).put(1, 1)
    with pytest.raises(AssertionError, match="a shard on another machine is using"):
        RunningShards(1, state_dir=view_of(tmp_path / "a", tmp_path / "b"), fence_seconds=15)
    first.kill(0)
    first.start(0)  # on the same machine the lock says that it is dead
    assert "another machine" not in first.servers[0].log()
    first.stop()
    second = start_shards(count=1, state_dir=view_of(tmp_path / "a", tmp_path / "c"), fence_seconds=15)
    assert "another machine" not in second.servers[0].log()
    with ts.connect(second.target) as session:
        assert session.staging_map(shared_name="kept").pop(timeout=0) == (1, 1)


@pytest.mark.long
def test_a_frozen_shard_is_replaced_and_never_runs_again(start_shards, tmp_path):
    first = start_shards(count=1, state_dir=tmp_path / "a", fence_seconds=15)
    with ts.connect(first.target) as session:
        session.staging_map(shared_name="kept", durable=True).put(1, 1)
    first.process.send_signal(signal.SIGSTOP)
    try:
        folder = view_of(tmp_path / "a", tmp_path / "b")
        second = start_shards(count=1, state_dir=folder, fence_seconds=15)
    finally:
        first.process.send_signal(signal.SIGCONT)
    assert first.process.wait(60) == -signal.SIGALRM
    with ts.connect(second.target) as session:
        session.staging_map(shared_name="kept").put(2, 2)
    second.kill(0)
    with max((tmp_path / "a/shard-0").glob("journal.db.*")).open("r+b") as segment:  # a write that was still on its way
        segment.seek(len(segment.read().rstrip(b"\0")) + 64)
        segment.write(b"late" * 1000)
    second.start(0)
    with ts.connect(second.target) as session:
        assert session.staging_map(shared_name="kept").pop_many(2, timeout=0) == [(1, 1), (2, 2)]


def test_a_shard_whose_folder_was_taken_ends(start_shards, tmp_path, wait_until):
    cluster = start_shards(count=1, state_dir=tmp_path, fence_seconds=15)

    def has_ended():
        with (tmp_path / "shard-0" / LEASE).open("r+") as lease:
            lease.write("another")
        return cluster.process.poll()

    wait_until(has_ended, 60)
    assert "another shard has taken" in cluster.servers[0].log()
