"""`cluster resize`, on shards with no Ray."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node, shape
from support.raw import Raw
from support.shards import STEPS, keys_on, resize_until
from support.tools import released_client
from tensorsession._protocol.methods import SERVICE
from tensorsession._protocol.placement import Placement
from tensorsession.v1.cluster_pb2 import MoveResourcesRequest

NAMES = [f"map{number}" for number in range(8)]
ROWS = 600


def moving_name(*sizes):
    names = map("name{}".format, range(1000))
    return next(
        name for name in names if len({Placement(*each).shard_of_map("", name) for each in (sizes[:-1], sizes)}) > 1
    )


def fill(session, durable):
    """Maps and buffers, whole and partitioned, with batches, single items and an item in parts."""
    for number, name in enumerate(NAMES):
        settings = {"durable": durable and number % 4 < 2, "partitioned": number % 2 == 0}
        staging = session.staging_map(shared_name=name, capacity=5000, ordered=number >= 4, **settings)
        staging.put_batch({"x": np.arange(ROWS) * number}, keys=np.arange(ROWS))
        staging.put_many([(key, {"x": np.int64(key * number)}) for key in range(ROWS, ROWS + 20)])
        staging.pop(3)
        for key in range(-6, 0):
            staging.put(key, {"a": key}, fields=["a", "b"])
        replay = session.replay_buffer(name, capacity=5000, sampler="shuffle", **settings)
        for episode in range(8):
            with replay.writer() as writer:
                for step in range(5):
                    writer.append({"x": np.int64(10 * episode + step)})


def check(session, durable):
    keys = [key for key in range(ROWS + 20) if key != 3]
    for number, name in enumerate(NAMES):
        staging, replay = session.staging_map(shared_name=name), session.replay_buffer(name)
        stats = staging.stats()
        assert (stats.size, stats.incomplete_size, stats.total_put, stats.total_popped) == (len(keys), 6, ROWS + 20, 1)
        assert (stats.partitioned, stats.durable) == (number % 2 == 0, durable and number % 4 < 2)
        assert (stats.capacity, stats.ordered) == (5000, number >= 4)
        assert [(key, item["x"]) for key, item in staging.peek_many(keys, timeout=0)] == [(k, k * number) for k in keys]
        assert (replay.stats().size, replay.stats().total_added) == (40, 40)
        assert set(replay.sample(80).data["x"].tolist()) == {10 * e + step for e in range(8) for step in range(5)}
        assert all(clip == [*range(clip[0], clip[0] + 5)] for clip in replay.sample(8, window=5).data["x"].tolist())
    assert sorted(each.shared_name for each in session.stats().maps) == NAMES


def sizes_on(running):
    with Raw(running.target) as raw:
        return {each.shared_name: each.size for each in raw.GetStats(this_shard=True).maps}


@pytest.mark.parametrize("durable", [False, True], ids=["in memory", "stored"])
def test_everything_is_whole_after_growing_and_shrinking(start_shards, tmp_path, durable):
    cluster = start_shards(count=2, state_dir=tmp_path if durable else None)
    with (
        ts.connect(cluster.target) as direct,
        ts.connect(cluster.target, transport="unary") as forwarded,
        ts.connect(cluster.target) as asleep,
    ):
        fill(direct, durable)
        check(asleep, durable)
        assert cluster.resize(4) == (2, [], None)
        assert all(100 < sizes_on(running)["map0"] < 220 for running in cluster.servers)
        check(direct, durable)
        assert cluster.resize(3) == (4, [], None) and cluster.count() == 3
        for session in (direct, forwarded, asleep):
            check(session, durable)
    if durable:
        assert sorted(path.name for path in tmp_path.iterdir()) == ["shard-0", "shard-1", "shard-2"]
        for shard in range(3):
            cluster.kill(shard)
            cluster.start(shard)
    with ts.connect(cluster.servers[2].target) as session:
        check(session, durable)
        for name in NAMES:
            staging, replay = session.staging_map(shared_name=name), session.replay_buffer(name)
            staging.put(-1, {"b": 1}, fields=["a", "b"])
            chosen = [staging.put(None, {"x": 0}) for _ in range(6)]
            assert min(chosen) >= ROWS and staging.pop(-1, timeout=0)[1] == {"a": -1, "b": 1}
            assert len({key for key, _ in staging.pop_many(ROWS + 25, timeout=0)}) == ROWS + 25
            assert len({replay.add({"x": np.int64(0)}) for _ in range(6)} | set(replay.sample(92).keys.tolist())) == 46
            staging.delete(), replay.delete()
        assert session.stats().held_bytes == 0


def test_priorities_and_the_rate_limit_of_a_partitioned_buffer_hold(start_shards):
    cluster, name = start_shards(count=2), moving_name(2, 3)
    with ts.connect(cluster.target) as session:
        limits = {"min_size": 4, "samples_per_insert": 1, "tolerance": 10}
        replay = session.replay_buffer(name, capacity=100, sampler="prioritized", partitioned=True, **limits)
        keys = [replay.add(np.int64(number), priority=0) for number in range(6)]
        cluster.resize(3)
        keys += [replay.add(np.int64(number), priority=0) for number in range(6, 9)]
        for number, key in enumerate(keys):
            replay.set_priorities(keys, [float(each == key) for each in keys])
            assert replay.sample(1, timeout=0).data.tolist() == [number]
        cluster.resize(1)
        assert replay.sample(3, timeout=0).data.tolist() == [8] * 3
        with pytest.raises(ts.errors.DeadlineExceeded, match="rate limit"):
            replay.sample(8, timeout=0)


@pytest.mark.parametrize("crash", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_resize_that_is_killed_can_be_finished_or_called_off(start_shards, tmp_path, crash):
    cluster, count = start_shards(state_dir=tmp_path), 3
    with ts.connect(cluster.servers[2].target, close_on_exit=False) as session:  # which keeps that shard running
        fill(session, durable=True)
        session.snapshot()
    for number, point in enumerate(STEPS * (1 if crash else 2)):
        resize_until(cluster, 5 - count, point)
        if crash:
            cluster.kill(number % 3)
            cluster.start(number % 3)
        count = 5 - count if number % 3 or number >= len(STEPS) else count
        assert cluster.resize(count).leaving == [2] * (count == 2)
        with ts.connect(cluster.target) as session:
            check(session, durable=True)


def test_calls_on_what_moves_wait_and_the_rest_are_served(start_shards, transport, wait_until):
    cluster, moving = start_shards(count=2), moving_name(2, 3)
    staying = next(name for name in NAMES if Placement(2, 3).shard_of_map("", name) < 2)
    with ts.connect(cluster.target, transport=transport) as session:
        moved, kept = (session.staging_map(shared_name=name, capacity=1) for name in (moving, staying))
        spread = session.staging_map(shared_name="spread", partitioned=True)
        moved.put(0, 0)
        waiting = [session.submit(moved.put, 1, 1), session.submit(spread.pop), session.submit(spread.pop, 77)]
        wait_until(lambda: moved.stats().waiting_producers and spread.stats().waiting_consumers == 2)
        resize_until(cluster, 3, ("decide", 0))

        assert kept.pop(kept.put(None, 5))[1] == 5
        with pytest.raises(ts.errors.DeadlineExceeded, match="run it again") as raised:
            moved.pop(timeout=0)
        assert raised.value.reason == "CLUSTER_RESIZING"
        late = session.submit(spread.put_many, [(5, 5)])
        cluster.resize(3)
        assert late.result() == [5] and waiting[1].result() == (5, 5)
        spread.put(77, 7)
        assert [waiting[2].result(), moved.pop(), moved.pop(), waiting[0].result()] == [(77, 7), (0, 0), (1, 1), 1]


def test_a_take_may_end_first_and_one_that_lasts_goes_back(start_shards, transport, wait_until):
    cluster = start_shards(count=2)
    with ts.connect(cluster.target, transport=transport) as session, ThreadPoolExecutor() as threads:
        inputs, outputs = (session.staging_map(shared_name=name, partitioned=True) for name in "ab")
        inputs.put_many([(key, key) for key in range(20)])
        with inputs.take(10) as items:
            resizing = threads.submit(cluster.resize, 3)
            wait_until(lambda: all(cluster.ask(shard, step="report")["resizing"] for shard in (0, 1)), 60)
            outputs.put_many(items)
        resizing.result()
        with pytest.raises(ts.errors.Aborted, match="went back"), inputs.take(10):
            cluster.resize(2, take_timeout=0)
        assert sorted(key for each in (inputs, outputs) for key, _ in each.pop_many(10, timeout=0)) == [*range(20)]


def test_a_pipeline_moves_together_with_its_groups_and_attempts(start_shards, tmp_path):
    cluster, after = start_shards(count=1, state_dir=tmp_path), Placement(1, 2)
    container = next(each for each in map("{{job{}}}".format, range(99)) if after.shard_of_map(each, ""))
    settings = {"consumer_groups": ["score", "log"], "max_attempts": 2, "dead_letter": "failed", "durable": True}
    with ts.connect(cluster.target) as session:
        prompts = session.staging_map(container=container, shared_name="prompts", **settings)
        scores = session.staging_map(container=container, shared_name="scores", capacity=4)
        prompts.put_batch({"x": np.arange(4)})
        with prompts.take(3, consumer_group="log"):
            pass
        with prompts.take(2, consumer_group="score") as items:
            items.give_back(0)
        letters = next(name for name in NAMES if after.shard_of_map("", name) != after.shard_of_map("", "loose"))
        loose = session.staging_map(shared_name="loose", max_attempts=1, dead_letter=letters)
        with pytest.raises(ts.errors.FailedPrecondition, match="from its dead_letter map"):
            cluster.resize(2)
        loose.delete()
        cluster.resize(2)
        cluster.kill(1)
        cluster.start(1)

        assert {"prompts", "scores"} <= sizes_on(cluster.servers[1]).keys()
        with prompts.take(consumer_group="log", timeout=0) as items:
            assert [key for key, _ in items] == [3]
        attempts = {}
        while len(attempts) < 3:
            with prompts.take(consumer_group="score", timeout=0) as items:
                attempts[items[0][0]] = items.attempts[0]
                items.put(scores, items[0][0], 1)
        assert attempts == {0: 2, 2: 1, 3: 1} and (prompts.size(), scores.size()) == (0, 3)


@pytest.mark.parametrize("durable", [False, True], ids=["in the spill directory", "in the log"])
def test_a_map_that_is_larger_than_memory_moves(start_shards, tmp_path, durable):
    flags = "--max-memory", "12MiB", *(() if durable else ("--spill-dir", tmp_path / "spill"))
    cluster = start_shards(*flags, count=1, state_dir=tmp_path / "state")
    batches = [np.full((64, 4096), number, np.uint8) for number in range(100)]
    with ts.connect(cluster.target) as session:
        backlog = session.staging_map(shared_name=moving_name(1, 2), spill=True, durable=durable)
        replay = session.replay_buffer(moving_name(1, 2), spill=True, durable=durable)
        for batch in batches:
            backlog.put_batch(batch)
            replay.add_batch(batch)
        cluster.resize(2)
        session.snapshot()
        cluster.kill(1)
        cluster.start(1)
        sample = replay.sample(16)
        assert sample.data[:, -1].tolist() == (sample.keys // 64).tolist()
        assert all(np.array_equal(backlog.pop_batch(64, timeout=0).data, batch) for batch in batches)


def test_a_graph_that_waits_follows_its_map(start_shards, wait_until):
    cluster, name = start_shards(count=1), moving_name(1, 2)
    with ts.connect(cluster.target) as session:
        unstage = node("any", "MapUnstageNoKey", "first", dtypes=[np.dtype("i8")], shared_name=name)
        session.extend(graph(const("first", [0], np.int32), unstage))
        waiting = session.submit(session.run, ["any:0", "any:1"])
        wait_until(lambda: session.stats().waiters)
        cluster.resize(2)
        session.staging_map(shared_name=name).put(3, (np.int64(4),))
        assert list(waiting.result().outputs) == [3, 4]


def test_no_resources_are_taken_in_outside_a_resize(shards):
    with Raw(shards.target) as raw:
        move = raw.channel.unary_unary(f"/{SERVICE}/MoveResources", MoveResourcesRequest.SerializeToString)
        with pytest.raises(grpc.RpcError, match="not at that attempt"):
            move(MoveResourcesRequest(piece={"dtype": "DT_UINT8", "int_val": [1]}))


def test_a_shard_that_lacks_the_memory_calls_the_resize_off(start_shards):
    cluster = start_shards("--max-memory", "24MiB", count=2)
    with ts.connect(cluster.target) as session:
        spread = session.staging_map(shared_name="spread", partitioned=True)
        for key in (keys := keys_on(0, 14, 2) + keys_on(1, 14, 2)):
            spread.put(key, np.full(2**20, key, np.uint8))
        with pytest.raises(ts.errors.ResourceExhausted, match="--max-memory"):
            cluster.resize(1)
        assert [sizes_on(running) for running in cluster.servers] == [{"spread": 14}] * 2
        assert [spread.pop(key, timeout=0)[1][-1] for key in keys] == keys


def variable_graph(name):
    return graph(
        node("w", "VariableV2", dtype=np.int64, shape=shape(()), shared_name=name),
        const("seven", np.int64(7)),
        node("set", "Assign", "w", "seven"),
    )


def test_a_shard_leaves_once_its_sessions_have_and_hands_on_their_variables(start_shards):
    cluster = start_shards(count=2)
    with ts.connect(cluster.servers[1].target) as session:
        session.extend(variable_graph("w"))
        session.run(["set"])
        assert cluster.resize(1) == (2, [1], "it has 1 open session")
        staging = session.staging_map(shared_name="late", partitioned=True)
        assert staging.pop(staging.put(None, 1))[1] == 1 and sizes_on(cluster.servers[1]) == {}
        newcomer = ts.connect(cluster.servers[1].target)
    with newcomer:
        assert cluster.resize(1) == (1, [], None)
        newcomer.extend(variable_graph("w"))
        assert newcomer.run(["w"]).outputs[0] == 7
        cluster.resize(2)
        session = ts.connect(cluster.servers[1].target)
        session.extend(variable_graph("w"))
        session.run(["set"])
        assert cluster.resize(1, force=True) == (2, [], None)
        with pytest.raises(ts.errors.Error, match="has left the cluster"):
            session.run(["w"])


def test_the_released_client_works_until_a_resize_and_is_then_told(start_shards, tmp_path):
    def run_released():
        program = """if True:
            import sys, tensorsession as ts
            assert ts.__file__.startswith(sys.argv[2])
            for transport in ("auto", "unary"):
                with ts.connect(sys.argv[1], transport=transport) as session:
                    try:
                        spread = session.staging_map(shared_name="spread")
                        print(sum(spread.peek(key, timeout=0)[1] for key in range(30)))
                    except ts.errors.FailedPrecondition as error:
                        print(error)
        """
        command = [sys.executable, "-c", program, cluster.target, released]
        return subprocess.check_output(command, env={"PYTHONPATH": released}, text=True).splitlines()

    cluster, released = start_shards(count=2), released_client(tmp_path)
    with ts.connect(cluster.target) as session:
        session.staging_map(shared_name="spread", partitioned=True).put_many([(key, key) for key in range(30)])
    resize_until(cluster, 3, ("drain", 1))  # a third shard runs, and has no slots yet
    assert run_released() == ["435", "435"]
    cluster.resize(3)
    refusal, forwarded = run_released()
    assert "the cluster has been resized" in refusal and "upgrade" in refusal and forwarded == "435"
