"""Durable maps under kill -9, and calls that are retried across it."""

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.nests import Step, described
from support.proxy import Proxy
from support.state_ops import INT32, do, fetch
from tensorsession import errors
from tensorsession._protocol.tensors import encode_tensor
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession.v1.call_pb2 import CallId
from tensorsession.v1.session_pb2 import GetServerInfoRequest


def crash(stored, session, *flags):
    stored.crash(*flags)
    with pytest.raises(errors.SessionRestored):
        session.stats()


def keys_of(staging):
    size = staging.size()
    return [key for key, _ in staging.pop_many(size, timeout=0)] if size else []


@pytest.fixture
def staging(session):
    return session.staging_map(shared_name="work", durable=True)


@pytest.mark.parametrize("transport", ["local", "stream", "unary"])
def test_puts_stay_and_pops_and_commits_stay_gone(stored, session, staging):
    large = np.arange(700_000, dtype=np.float32)
    staging.put(9, {"large": large, "text": np.array([b"a", b""], object)})
    staging.put_many({key: np.int32(key) for key in (5, 4, 3, 2, 1)})
    staging.pop(4)
    with pytest.raises(errors.Aborted), staging.take(1):
        with staging.take(2) as items:
            assert [key for key, _ in items] == [5, 3]
        crash(stored, session)

    key, item = staging.pop(timeout=0)
    assert (key, item["text"].tolist()) == (9, [b"a", b""])
    np.testing.assert_array_equal(item["large"], large)
    assert staging.put(None, np.int32(0)) == 10
    assert keys_of(staging) == [2, 1, 10]
    assert (staging.stats().total_put, staging.stats().total_popped, session.stats().held_bytes) == (7, 7, 0)


def test_clear_close_delete_parts_and_settings_are_durable(stored, session):
    maps = {name: session.staging_map(shared_name=name, durable=True) for name in ("clear", "close", "delete", "parts")}
    for each in maps.values():
        each.put_many({2: np.int32(2), 1: np.int32(1)})
    session.map_clear(shared_name="clear")
    maps["close"].close()
    maps["delete"].delete()
    for name in "ab":
        maps["parts"].put(0, {name: np.int32(0)}, fields=["a", "b", "c"])
    session.staging_map(shared_name="parts", ordered=True, capacity=5)

    crash(stored, session)

    found = {each.shared_name: (each.size, each.closed, each.capacity) for each in session.stats().maps}
    assert found == {"clear": (0, False, None), "close": (2, True, None), "parts": (2, False, 5)}
    maps["parts"].put(0, {"c": np.int32(0)}, fields=["a", "b", "c"])
    assert keys_of(maps["parts"]) == [0, 1, 2]


def test_graph_ops_on_a_durable_map_are_durable(stored, session, staging):
    both, named = np.int32([0, 1]), {"shared_name": "work", "dtypes": [INT32, INT32]}
    for key in range(3):
        do(session, "MapStage", np.int64(key), both, np.int32(key), np.int32(-key), **named)
    fetch(session, "MapUnstage", np.int64(0), both, **named)
    assert fetch(session, "MapUnstage", np.int64(1), both[:1], shared_name="work", dtypes=[INT32]) == 1

    crash(stored, session)

    assert fetch(session, "MapUnstage", np.int64(1), both[1:], shared_name="work", dtypes=[INT32]) == -1
    assert (staging.size(), staging.peek(2)) == (1, (2, (2, -2)))
    do(session, "MapClear", **named)
    crash(stored, session)
    assert staging.size() == 0


def test_a_snapshot_does_not_bring_back_what_a_map_held_before_it_was_durable(stored, session):
    for name in ("kept", "deleted"):
        session.staging_map(shared_name=name).put_many({1: np.int32(1), 2: np.int32(2)})
    session.snapshot()
    session.staging_map(shared_name="kept", durable=True).pop(1)
    session.staging_map(shared_name="deleted", durable=True).delete()

    crash(stored, session)

    assert [(each.shared_name, each.size, each.durable) for each in session.stats().maps] == [("kept", 1, True)]
    session.staging_map(shared_name="deleted").put(3, np.int32(3))
    session.snapshot()
    crash(stored, session)
    assert keys_of(session.staging_map(shared_name="deleted")) == [3]


def test_durable_is_a_setting_of_shared_maps(session, staging):
    with pytest.raises(errors.InvalidArgument, match="give it a shared_name"):
        session.staging_map(durable=True)
    with pytest.raises(errors.FailedPrecondition, match="has durable=True, but this call states durable=False"):
        session.staging_map(shared_name="work", durable=False)


@pytest.mark.parametrize("transport", ["stream", "unary"])
def test_the_next_server_gives_the_replies_that_a_crash_swallowed(stored, session, transport, threads, wait_until):
    watched = session.staging_map(shared_name="work", durable=True)
    large = np.arange(100_000)
    watched.put_many({0: np.int32(0), 1: large})
    with Proxy(stored.target) as proxy, ts.connect(proxy.target, transport=transport, reconnect_timeout=60) as client:
        work, plain = client.staging_map(shared_name="work"), client.staging_map(shared_name="plain")
        small = client.staging_map(shared_name="small", capacity=1, durable=True)
        small.put(None, np.int32(0))
        admitted, never_ran = (client.submit(small.put, None, np.int32(1)) for _ in range(2))
        wait_until(lambda: small.stats().waiting_producers == 2)
        taking = work.take(1)
        taking.__enter__()
        proxy.swallow_replies = True
        put, pop = client.submit(work.put, None, np.int32(2)), client.submit(work.pop, 1)
        not_durable = client.submit(plain.put, 0, np.int32(0))
        session.staging_map(shared_name="small").pop()
        commit = threads.submit(taking.__exit__, None, None, None)
        wait_until(lambda: sum(each.total_put + each.total_popped for each in session.stats().maps) == 9)

        stored.kill()
        proxy.cut()
        crash(stored, session)

        commit.result(60)
        assert put.result(60) == 2
        np.testing.assert_array_equal(pop.result(60)[1], large)
        assert not_durable.exception(60).reason == "SERVER_RESTARTED"
        assert session.staging_map(shared_name="small").pop()[0] == 1
        assert {admitted.result(60), never_ran.result(60)} == {1, 2}
        assert keys_of(watched) == [2]
        with pytest.raises(errors.SessionRestored):
            work.size()


def test_a_take_that_waited_through_a_crash_commits(stored, session, staging, threads, wait_until):
    def take():
        with staging.take() as items:
            return items

    taken = threads.submit(take)
    wait_until(lambda: staging.stats().waiting_consumers)
    stored.crash()
    raw_put(stored.stub(), "producer")

    assert [key for key, _ in taken.result(60)] == [0]
    with pytest.raises(errors.SessionRestored):
        staging.stats()
    assert (staging.stats().taken, staging.stats().total_popped) == (0, 1)


def raw_put(stub, client, sequence=1, retry_of_epoch=0, name="work"):
    call_id = CallId(client=client, sequence=sequence, acknowledged_below=sequence, retry_of_epoch=retry_of_epoch)
    request = pb.MapPutRequest(map=pb.MapRef(shared_name=name), call_id=call_id)
    encode_tensor(np.zeros(1000), request.item.fields.add().tensor)
    try:
        return stub.MapPut(request).key
    except grpc.RpcError as failure:
        assert failure.code() == grpc.StatusCode.ABORTED
        return "aborted"


def test_a_retry_runs_only_if_it_is_known_not_to_have(stored, session, staging):
    stub = stored.stub()
    epoch = stub.GetServerInfo(GetServerInfoRequest()).epoch
    assert [raw_put(stub, "a", 1), raw_put(stub, "a", 2), raw_put(stub, "b", name="late")] == [0, 1, 0]
    session.staging_map(shared_name="late", durable=True)
    crash(stored, session)
    assert raw_put(stored.stub(), "new", 1, epoch) == 2
    crash(stored, session)

    stub = stored.stub()
    assert [raw_put(stub, "a", 1, epoch), raw_put(stub, "a", 2, epoch)] == ["aborted", 1]
    assert raw_put(stub, "new", 1, epoch) == 2
    assert raw_put(stub, "b", 1, epoch, "late") == "aborted"  # it ran before the map was durable
    assert raw_put(stub, "stranger", 1, epoch + 1) == "aborted"
    assert staging.size() == 3


def test_kept_replies_are_bounded_and_a_dropped_one_is_not_run_again(stored, session, staging):
    flags = "--max-kept-replies", "100KB"
    stored.restart(*flags)
    stub = stored.stub()
    epoch = stub.GetServerInfo(GetServerInfoRequest()).epoch
    staging.put_many([(None, np.zeros(5000))] * 4)

    def pop(client, retry_of_epoch=0):
        call_id = CallId(client=client, sequence=1, retry_of_epoch=retry_of_epoch)
        return stub.MapPop(pb.MapPopRequest(map=pb.MapRef(shared_name="work"), call_id=call_id)).item.key

    assert [pop(client) for client in "abc"] == [0, 1, 2]
    crash(stored, session, *flags)
    stub = stored.stub()

    assert [pop("b", epoch), pop("c", epoch)] == [1, 2]
    with pytest.raises(grpc.RpcError, match="no longer kept"):
        pop("a", epoch)
    assert staging.size() == 1


def test_the_journal_does_not_grow_with_what_has_passed_through(stored, session, staging):
    for _ in range(100):
        staging.put(None, np.zeros(2**15))
        staging.pop()
    stored.stop()
    assert sum(path.stat().st_size for path in stored.directory.iterdir()) < 2 * 2**20


@pytest.mark.parametrize("durable", [False, True])
def test_nests_and_chunks_come_back_whole(stored, session, durable):
    staging = session.staging_map(shared_name="nests", durable=durable, python_types=True)
    item = {"step": Step(np.arange(2), 0.5), 3: None, "name": "é"}
    staging.put(-1, item)
    staging.put_batch({"n": np.arange(600), "text": [str(n) for n in range(600)]}, range(1200, 0, -2))
    for key in range(1200, 600, -4):
        staging.pop(key)
    keys = staging.keys()
    if not durable:
        session.snapshot()
    crash(stored, session)

    assert staging.keys() == keys and described(staging.pop()[1]) == described(item)
    batch = staging.pop_batch(450)
    assert batch.data["text"] == [str(n) for n in batch.data["n"]] == [str(600 - key // 2) for key in keys[1:]]
    assert session.stats().held_bytes == 0
