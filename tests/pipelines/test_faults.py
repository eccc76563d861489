"""A pipeline of three stages on durable maps, whose stages, server and disk fail."""

import itertools
import random
import resource
import subprocess
import sys

import numpy as np
import pytest

import tensorsession as ts
from support import pipeline_stages
from support.pipeline_stages import GROUP_SIZE, open_maps, response_to
from support.restarts import StoringServer
from tensorsession import errors


@pytest.fixture
def stored(tmp_path):
    server = StoringServer(tmp_path / "state")
    yield server
    server.stop()


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("count", "kills"), [(10_000, 8), pytest.param(100_000, 60, marks=pytest.mark.long)])
def test_each_output_is_there_once_and_comes_from_its_own_input(stored, wait_until, count, kills):
    chance, seeds, stages = random.Random(count), itertools.count(), ["generate", "score", "train"] * 2

    def start(stage):
        return subprocess.Popen([sys.executable, pipeline_stages.__file__, stage, str(next(seeds)), stored.target])

    session = ts.connect(stored.target)
    prompts, rollouts, results = open_maps(session)
    workers = [*map(start, stages)]
    try:
        for share in np.array_split(np.arange(count), kills):
            before = results.size()
            prompts.put_batch(share)
            enough = before + chance.randrange(1, (share[-1] - before) // 2)
            wait_until(lambda: results.size() >= enough, 120)  # noqa: B023
            assert [worker.poll() for worker in workers] == [None] * len(workers)
            if chance.random() < 0.3:
                session.close()
                stored.crash()
                session = ts.connect(stored.target)
                prompts, rollouts, results = open_maps(session)
            else:
                victim = chance.randrange(len(workers))
                workers[victim].kill()
                workers[victim].wait()
                workers[victim] = start(stages[victim])
        wait_until(lambda: prompts.stats().total_popped >= count <= rollouts.stats().total_popped, 120)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    with session:
        found = results.pop_batch(results.size()).data
        assert np.array_equal(np.sort(found["n"]), np.arange(count))
        assert np.array_equal(found["reward"], response_to(found["n"]).sum(1))
        group = found["n"][:, None] // GROUP_SIZE * GROUP_SIZE + np.arange(GROUP_SIZE)
        assert np.array_equal(found["total"], response_to(group).sum((1, 2)))
        assert session.stats().held_bytes == 0


@pytest.mark.parametrize("count", [2, 20])
def test_a_commit_that_cannot_be_written_is_undone_in_every_map(stored, count):
    def limit_files(size):
        resource.prlimit(stored.running.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def work(before_commit):
        with rollouts.take_batch(count, consumer_group="score", timeout=0) as batch:
            batch.add_fields({"y": -batch.data["x"]})
            batch.put_batch(results, batch.keys)
            before_commit()

    with ts.connect(stored.target) as session:
        _, rollouts, results = open_maps(session)
        rollouts.put_batch({"x": np.arange(count)})
        with pytest.raises(errors.FailedPrecondition, match="undone"):
            work(lambda: limit_files(100))
        assert (results.size(), rollouts.stats().consumer_groups["score"].backlog) == (0, count)
        limit_files(resource.RLIM_INFINITY)
        work(lambda: None)
    stored.crash()
    with ts.connect(stored.target) as session:
        _, rollouts, results = open_maps(session)
        with rollouts.take_batch(count, consumer_group="train", timeout=0) as batch:
            assert (batch.data["x"] + batch.data["y"]).tolist() == [0] * count
        assert (results.size(), rollouts.size()) == (count, 0)
