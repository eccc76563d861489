"""Any shard serves any client."""

import asyncio
import os
import pickle
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorsession as ts
import tensorsession.aio
from support.graphs import const, graph, node
from support.raw import Raw, RawStream, ints, item, status_of, tensor
from support.servers import run_cli
from support.shards import keys_on, name_on


def test_a_map_is_on_one_shard_and_is_found_from_each(shards, transport):
    sessions = [ts.connect(running.target, transport=transport) for running in shards.servers]
    for owner in range(3):
        maps = [session.staging_map(shared_name=name_on(owner)) for session in sessions]
        for key, staging in enumerate(maps * 3):
            staging.put(key, np.full(100, key))
        with Raw(shards.servers[owner].target) as raw:
            assert [each.size for each in raw.GetStats(this_shard=True).maps] == [9]
        assert [staging.pop()[1][0] for staging in maps[::-1] * 3] == list(range(9))
    stats = sessions[1].stats()
    assert (stats.sessions, len(stats.maps), stats.missing_shards) == (3, 3, ())
    for session in sessions:
        session.close()


def test_a_container_in_braces_is_on_one_shard(shards, session):
    for number in range(12):
        session.staging_map(container="{together}", shared_name=f"map{number}").put(1, number)
    counts = []
    for running in shards.servers:
        with Raw(running.target) as raw:
            counts.append(sum(each.container == "{together}" for each in raw.GetStats(this_shard=True).maps))
            assert raw.MapStats(map={"container": "{together}", "shared_name": "map7"}).stats.size == 1
    assert sorted(counts) == [0, 0, 12]
    with pytest.raises(ts.errors.InvalidArgument, match="leave out the braces"):
        session.staging_map(container="{together}", shared_name="spread", partitioned=True)
    with pytest.raises(ts.errors.InvalidArgument, match="leave out the braces"):
        session.replay_buffer("spread", container="{together}", capacity=5, partitioned=True)


def test_the_owner_lets_go_of_a_popped_item_that_it_kept_for_a_retry(session, wait_until):
    staging = session.staging_map(shared_name=name_on(1))
    before = session.stats().kept_reply_bytes
    staging.put(1, np.zeros(2**20, np.uint8))
    assert staging.pop()[1].shape == (2**20,)
    wait_until(lambda: session.stats().kept_reply_bytes < before + 2**20)


def test_the_python_client_calls_the_owner_itself(start_shards):
    cluster = start_shards(count=2)
    with ts.connect(cluster.target, reconnect_timeout=0) as session:
        staging = session.staging_map(shared_name=name_on(1, 2))
        cluster.kill(0)
        staging.put(1, 2)
        with staging.take() as items:
            assert items == [(1, 2)]


def test_a_session_is_joined_through_any_shard(shards, session, transport):
    handle = pickle.loads(pickle.dumps(session.put(np.arange(100_000))))
    with ts.connect(shards.servers[2].target, session_id=session.id, transport=transport) as joined:
        assert joined.run([ts.ops.sum(handle + 1)]).outputs[0] == 5_000_050_000
        assert joined.get(handle)[-1] == 99_999
        joined.staging_map().put(1, 2)
        joined.staging_map(shared_name=name_on(1)).put(3, handle)
        with joined.staging_map(shared_name=name_on(1)).take() as items:
            assert items[0][1].shape == (100_000,)
        assert joined.stats().handles == 1
    assert session.staging_map().pop(timeout=0) == (1, 2)


def test_asyncio_is_routed_too(shards, transport):
    async def main():
        async with tensorsession.aio.connect(shards.target, transport=transport) as session:
            spread = await session.staging_map(shared_name="spread", partitioned=True)
            waiting = asyncio.ensure_future(spread.pop_many(4))
            await spread.put_many([(key, key) for key in range(6)])
            first = await waiting
            await spread.close()
            return sorted(first + [pair async for pair in spread])

    assert asyncio.run(main()) == [(key, key) for key in range(6)]


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_retry_through_a_shard_that_passes_it_on_is_applied_once(shards, partitioned):
    ref = {"shared_name": name_on(1), "partitioned": partitioned}
    with Raw(shards.target) as raw:
        put = {"map": ref, "item": item(ints(1)), "call_id": {"client": f"put {partitioned}", "sequence": 1}}
        assert raw.MapPut(**put) == raw.MapPut(**put)
        raw.MapPut(map=ref, item=item(ints(2)))
        pop = {"map": ref, "call_id": {"client": f"pop {partitioned}", "sequence": 1}}
        assert raw.MapPop(**pop) == raw.MapPop(**pop)
        assert (raw.MapStats(map=ref).stats.total_put, raw.MapStats(map=ref).stats.size) == (2, 1)


@pytest.mark.parametrize("partitioned", [False, True])
def test_items_too_large_for_a_forwarded_reply_stay_in_their_map(shards, partitioned, wait_until):
    ref = {"shared_name": name_on(1), "partitioned": partitioned}
    with Raw(shards.target) as raw:
        raw.MapPutMany(map=ref, items=[item(tensor("UINT8", 2 * 2**20), key=key) for key in range(3)])
        assert status_of(raw.refused("MapPopMany", map=ref, count=3)) == ("RESOURCE_EXHAUSTED", "MESSAGE_LIMIT")
        wait_until(lambda: raw.MapStats(map=ref).stats.size == 3)
        assert len(raw.MapPeek(map=ref, key=1).item.fields[0].tensor.tensor_content) == 2 * 2**20
        assert raw.MapPopMany(map=ref, count=3, max_reply_bytes=7 * 2**20).ByteSize() > 6 * 2**20


@pytest.mark.parametrize("entry", [0, 2], ids=["its session's shard", "another"])
def test_a_forwarded_take_goes_back_when_its_stream_ends(shards, entry, wait_until):
    with Raw(shards.target) as raw, Raw(shards.servers[entry].target) as through:
        ref = {"shared_name": name_on(1), "session_id": raw.CreateSession().session_id}
        raw.MapPut(map=ref, item=item(ints(1)))
        with RawStream(through) as stream:
            stream.send(id=1, map_take={"map": ref, "count": 1})
            assert stream.receive().map_take.take_id
            assert raw.MapStats(map=ref).stats.taken == 1
        wait_until(lambda: raw.MapStats(map=ref).stats.size == 1)
        through.CloseSession(session_id=ref["session_id"])


@pytest.mark.parametrize(
    ("name", "fields", "status"),
    [
        ("MapPut", {"item": item(tensor("UINT8", 2, tensor_content=b"\1"))}, "INVALID_ARGUMENT"),
        ("MapPut", {"item": item(tensor("UINT8", 2**50))}, "RESOURCE_EXHAUSTED"),
        ("MapPut", {"item": item({"handle": "none"})}, "INVALID_ARGUMENT"),
        ("MapPut", {}, "INVALID_ARGUMENT"),
        ("MapPutMany", {"stack": {"keys": [1, 2], "fields": [{"tensor": ints(1)}]}}, "INVALID_ARGUMENT"),
        ("MapPeek", {}, "INVALID_ARGUMENT"),
        ("MapPopMany", {}, "INVALID_ARGUMENT"),
        ("MapTake", {"count": 1}, "INVALID_ARGUMENT"),
        ("MapPop", {"timeout": {"seconds": -1}}, "INVALID_ARGUMENT"),
    ],
)
def test_a_bad_request_is_refused_as_a_single_server_would(shards, name, fields, status):
    with Raw(shards.target) as raw:
        for ref in ({"shared_name": name_on(1)}, {"shared_name": "spread", "partitioned": True}):
            assert status_of(raw.refused(name, map=ref, **fields))[0] == status
        assert raw.GetStats().held_bytes == 0


@pytest.mark.parametrize("partitioned", [False, True])
def test_graph_ops_reach_a_map_on_other_shards(session, partitioned, wait_until):
    staging = session.staging_map(shared_name=name_on(1), partitioned=partitioned)
    named = {"shared_name": name_on(1)}
    both, one = {"dtypes": [np.dtype("f4"), np.dtype(object)], **named}, {"dtypes": [np.dtype("f4")], **named}
    session.extend(
        graph(
            *(node("key", "Placeholder", dtype=np.dtype("i8")), node("x", "Placeholder", dtype=np.dtype("f4"))),
            *(const("both", [0, 1], np.int32), const("first", [0], np.int32), const("text", b"a\0")),
            node("stage", "MapStage", "key", "both", "x", "text", **both),
            node("part", "MapStage", "key", "first", "x", **both),
            node("peek", "MapPeek", "key", "first", **one),
            node("unstage", "MapUnstage", "key", "both", **both),
            node("any", "MapUnstageNoKey", "both", **both),
            *(node(op, f"Map{op}", **both) for op in ("Size", "IncompleteSize", "Clear")),
        )
    )
    waiting = session.submit(session.run, ["any:0", "any:2"])
    wait_until(lambda: session.stats().waiters)
    for key in range(5):
        session.run([], {"key": key, "x": np.full(20_000, key, "f4")}, targets=["stage"])
        waiting.result()
    session.run([], {"key": 9, "x": 0.0}, targets=["part"])

    assert [each.item() for each in waiting.result().outputs] == [0, b"a\0"]
    assert session.run(["Size", "IncompleteSize"]).outputs == [4, 1]
    assert session.run(["peek"], {"key": 1}).outputs[0].sum() == 20_000
    assert session.run(["unstage:0"], {"key": 2}).outputs[0].sum() == 40_000
    assert staging.pop(3)[1][1].item() == b"a\0"
    with pytest.raises(ts.errors.DeadlineExceeded):
        session.run(["unstage:0"], {"key": 77}, timeout=0.05)
    wait_until(lambda: session.stats().waiters == 0)
    session.run([], targets=["Clear"])
    assert session.stats().held_bytes == 0


@pytest.mark.parametrize("partitioned", [False, True])
def test_a_run_that_times_out_while_another_shard_answers_its_unstage_loses_nothing(shards, session, partitioned):
    staging, (key,) = session.staging_map(shared_name=name_on(1), partitioned=partitioned), keys_on(1, 1)
    staging.put(key, np.float32(7))
    named = {"dtypes": [np.dtype("f4")], "shared_name": name_on(1)}
    inputs = const("key", key, np.int64), const("first", [0], np.int32)
    session.extend(graph(*inputs, *(node(op, f"Map{op}", "key", "first", **named) for op in ("Peek", "Unstage"))))
    assert session.run(["Peek"]).outputs == [7]  # so that the shards are connected
    owner = shards.servers[1].process
    owner.send_signal(signal.SIGSTOP)
    try:
        os.waitpid(owner.pid, os.WUNTRACED)
        with pytest.raises(ts.errors.DeadlineExceeded):
            session.run(["Unstage"], timeout=0.1)
    finally:
        owner.send_signal(signal.SIGCONT)
    assert session.run(["Unstage"], timeout=30).outputs == [7]
    assert (staging.stats().total_popped, staging.stats().taken) == (1, 0)


def test_the_end_of_a_session_ends_its_calls_on_other_shards(shards, transport, wait_until):
    with ts.connect(shards.target, lease=4) as maker:
        joined = ts.connect(shards.target, session_id=maker.id, transport=transport)
        staging = joined.staging_map(shared_name=name_on(1))
        waiting = joined.submit(staging.pop)
        wait_until(lambda: maker.stats().waiters)
    with joined, pytest.raises(ts.errors.NotFound):
        assert isinstance(waiting.exception(), ts.errors.Cancelled)
        staging.put(1, 1)


def test_a_take_lasts_while_its_consumer_runs_and_goes_back_when_that_freezes_past_its_lease(shards, wait_until):
    program = f"""
import sys, tensorsession as ts
staging = ts.connect(sys.argv[1], lease=3).staging_map(shared_name={name_on(1)!r})
with staging.take():
    sys.stdin.read()
"""
    with ts.connect(shards.target) as session:
        staging = session.staging_map(shared_name=name_on(1))
        staging.put(1, 1)
        with subprocess.Popen([sys.executable, "-c", program, shards.target], stdin=subprocess.PIPE) as consumer:
            try:
                wait_until(lambda: staging.stats().taken)
                with pytest.raises(ts.errors.DeadlineExceeded):
                    staging.pop(timeout=3.5)
                consumer.send_signal(signal.SIGSTOP)
                assert staging.pop(timeout=30) == (1, 1)
            finally:
                consumer.kill()


def test_stock_tensorflow_clients_share_a_staging_area_through_different_shards(shards):
    tf = pytest.importorskip("tensorflow").compat.v1
    from tensorflow.python.ops.data_flow_ops import MapStagingArea

    with tf.Graph().as_default():
        area = MapStagingArea([tf.float32], shared_name=name_on(1), ordered=True)
        key, value = tf.placeholder(tf.int64, ()), tf.placeholder(tf.float32)
        put, get, size = area.put(key, [value], [0]), area.get(), area.size()
        with (
            tf.Session(f"grpc://{shards.target}") as producer,
            tf.Session(f"grpc://{shards.servers[2].target}") as user,
        ):
            for each in (3, 1, 2):
                producer.run(put, {key: each, value: each / 2})
            assert (user.run(get), user.run(size)) == ((1, [0.5]), 2)
        tf.Session.reset(f"grpc://{shards.target}")
    with ts.connect(shards.target) as session:
        assert session.stats().maps == ()


def test_the_commands_cover_the_cluster(shards):
    with ts.connect(shards.servers[1].target) as session:
        session.staging_map(shared_name="spread", partitioned=True).put_many([(key, 0.0) for key in range(30)])
        session.staging_map(shared_name=name_on(2)).put(1, 0.0)
        listed = run_cli("ls", "--server", shards.target).stdout
        assert listed.count("spread") == 1 and name_on(2) in listed and session.id[-8:] in listed
        assert "Dropped 30 items" in run_cli("clear", "spread", "--server", shards.target).stdout
