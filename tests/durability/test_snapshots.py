"""What comes back after a restart, and what clients are told."""

import asyncio
import contextlib
import json
import shutil
import sqlite3

import grpc
import numpy as np
import psutil
import pytest

import tensorsession as ts
import tensorsession.aio
from support import every_state
from support.graphs import const, graph, node
from support.restarts import StoringServer
from support.state_ops import add, do, read, variable
from support.stored_formats import FIXTURES, HAS_ONNX, check_2, check_3
from tensorsession import errors
from tensorsession.v1 import graph_pb2, session_pb2, tensorflow_master_pb2
from tensorsession_server.storage.segment import FORMAT


def told_of_a_crash(session):
    try:
        session.stats()
    except errors.SessionRestored:
        return True
    return False


def test_everything_survives_sigterm_and_nobody_is_told(stored, session):
    known = every_state.fill(session, stored.stub())
    stored.restart()
    stored.restart()  # what was loaded is saved again
    every_state.check(session, stored.stub(), known)


def test_a_crash_goes_back_to_the_last_snapshot_and_says_so_once(stored, session):
    known = every_state.fill(session, stored.stub())
    session.snapshot()
    later = session.put(np.ones(3)).export()

    stored.crash()

    assert [told_of_a_crash(session), told_of_a_crash(session)] == [True, False]
    with pytest.raises(errors.InvalidArgument, match="names no tensor"):
        session.get(later)
    every_state.check(session, stored.stub(), known)


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_directory_of_each_format_opens_whole(tmp_path, number):
    folder = shutil.copytree(FIXTURES / f"format_{number}", tmp_path / "fixture")
    known = json.loads((folder / "known.json").read_text())
    server = StoringServer(folder / "state", *(("--model-dir", folder) if HAS_ONNX else ()))
    try:
        with ts.connect(server.target, session_id=known["session"]) as session:
            every_state.check(session, server.stub(), known)
            if number >= 3:
                check_3(session)
            if number >= 2:
                check_2(session, known)
    finally:
        server.stop()


def test_a_journal_of_format_1_takes_versions_and_says_so_to_older_releases(tmp_path):
    server = StoringServer(shutil.copytree(FIXTURES / "format_1" / "state", tmp_path / "state"))
    try:
        with ts.connect(server.target) as session:
            durable = session.staging_map(shared_name="durable")
            durable.put(5, 1.0, replace=True)
            version = durable.peek_newer(5, 1, timeout=0).version
            server.crash()
            assert told_of_a_crash(session)
            assert [durable.peek_newer(key).version for key in (3, 5)] == [1, version]
    finally:
        server.stop()
    with contextlib.closing(sqlite3.connect(server.directory / "journal.db")) as journal:
        assert journal.execute("PRAGMA user_version").fetchone()[0] > 1


def test_neither_renewals_nor_a_clean_restart_use_up_the_news_of_a_crash(stored, session):
    stored.crash()
    stored.stub().RenewSession(session_pb2.RenewSessionRequest(session_id=session.id))
    stored.restart()
    assert [told_of_a_crash(session), told_of_a_crash(session)] == [True, False]


def test_a_new_session_comes_back_empty_and_a_closed_one_does_not(stored, session):
    closed = ts.connect(stored.target)
    closed.put(np.ones(100)).export()
    session.snapshot()
    closed.close()
    with ts.connect(stored.target, lease=500, reconnect_timeout=60) as new:
        x = ts.placeholder("float32", (), name="x")
        assert new.run([x + 1], {x: 1.0}).outputs == [2]

        stored.crash()

        assert told_of_a_crash(new)
        assert new.run([x + 1], {x: 2.0}).outputs == [3]
        assert (new.stats().sessions, new.stats().held_bytes) == (2, 0)
        assert stored.stub().RenewSession(session_pb2.RenewSessionRequest(session_id=new.id)).lease.seconds == 500
        with pytest.raises(errors.NotFound, match="ended before the server restarted"):
            ts.connect(stored.target, session_id=closed.id)


def test_a_lease_runs_on_after_a_restart(stored, wait_until):
    request = session_pb2.CreateSessionRequest()
    request.lease.seconds = 2
    stored.stub().CreateSession(request)
    stored.restart()
    stub = stored.stub()
    wait_until(lambda: stub.GetStats(session_pb2.GetStatsRequest()).sessions == 0)


def test_snapshots_come_by_themselves(stored, session, wait_until):
    stored.restart("--snapshot-interval", "50ms")
    path = stored.directory / "snapshot.db"
    handle = session.put(np.arange(100_000))
    wait_until(lambda: path.stat().st_size > 800_000)

    stored.crash()

    assert told_of_a_crash(session)
    assert session.get(handle, np.s_[-1]) == 99_999


def test_taken_items_count_as_present(stored, session):
    staging = session.staging_map(shared_name="work")
    staging.put_many({key: np.int32(key) for key in (3, 1, 2)})
    with pytest.raises(errors.Aborted), staging.take(2):
        session.snapshot()
        stored.crash()
    told_of_a_crash(session)
    assert [key for key, _ in staging.pop_many(3, timeout=0)] == [3, 1, 2]


def test_a_buffer_is_stored_once_and_shared_again(stored, session):
    value = np.arange(2**20, dtype=np.float64).reshape(1024, 1024)
    handle = session.put(value)
    (turned,) = session.run([ts.keep(ts.ops.transpose(handle))]).outputs
    rows = session.tensor_array("float64", 1024)
    rows.scatter(range(1024), handle)
    session.staging_map(shared_name="copies").put_many(dict.fromkeys(range(10), handle))
    assert session.stats().held_bytes == value.nbytes

    stored.restart()

    assert (stored.directory / "snapshot.db").stat().st_size < 1.2 * value.nbytes
    assert session.stats().held_bytes == value.nbytes
    np.testing.assert_array_equal(session.get(turned), value.T)
    np.testing.assert_array_equal(rows.stack(), value)


def test_a_snapshot_is_one_cut_while_updates_go_on(stored, session, threads):
    handles = [variable(session, np.zeros(200_000, np.float32)) for _ in range(2)]
    rows, ones = np.int32([0, 199_999]), np.ones(2, np.float32)
    first = add(session, "ResourceScatterAdd", handles[0], rows, ones)
    second = add(session, "ResourceScatterAdd", handles[1], rows, ones)
    saving = threads.submit(lambda: [session.snapshot() for _ in range(5)])
    while not saving.done():
        session.run([], targets=[first, second])
    saving.result()

    stored.crash()

    assert told_of_a_crash(session)
    assert len({float(read(session, handle)[row]) for handle in handles for row in rows}) == 1


def test_tensorflow_sessions_are_aborted_but_their_variables_stay(stored):
    def call(name, request):
        with grpc.insecure_channel(stored.target, [("grpc.enable_http_proxy", 0)]) as channel:
            reply = channel.unary_unary(f"/tensorflow.MasterService/{name}")(request.SerializeToString())
        return getattr(tensorflow_master_pb2, f"Master{name}Response").FromString(reply)

    nodes = const("c", 4.0), node("v", "VarHandleOp", shared_name="v"), node("set", "AssignVariableOp", "v", "c")
    create = tensorflow_master_pb2.MasterCreateSessionRequest(graph_def=graph_pb2.GraphDef.FromString(graph(*nodes)))
    step = tensorflow_master_pb2.MasterRunStepRequest(session_handle=call("CreateSession", create).session_handle)
    step.target.append("set")
    call("RunStep", step)

    stored.restart()

    with pytest.raises(grpc.RpcError) as failure:
        call("RunStep", step)
    assert failure.value.code() == grpc.StatusCode.ABORTED
    with ts.connect(stored.target) as session:
        assert read(session, add(session, "VarHandleOp", shared_name="v")) == 4


def test_tenants_come_back_apart(tmp_path):
    tokens = {"red": "r" * 32, "blue": "b" * 32}
    (tmp_path / "tokens").write_text("".join(f"{tenant} {token}\n" for tenant, token in tokens.items()))
    flags = "--token-file", tmp_path / "tokens"
    server = StoringServer(tmp_path / "state", *flags)
    try:
        for number, token in enumerate(tokens.values()):
            with ts.connect(server.target, token=token) as session:
                session.staging_map(shared_name="d", durable=True).put(0, np.int32(number))
                variable(session, np.int32(number), "v")
        server.restart(*flags)
        for number, token in enumerate(tokens.values()):
            with ts.connect(server.target, token=token) as session:
                assert session.staging_map(shared_name="d").pop(timeout=0) == (0, number)
                assert read(session, add(session, "VarHandleOp", shared_name="v")) == number
    finally:
        server.stop()


@pytest.mark.skipif(psutil.virtual_memory().available < 8 * 2**30, reason="it needs 8 GiB of free memory")
@pytest.mark.long
@pytest.mark.timeout(600)
def test_a_tensor_of_over_2_gib(stored, session):
    size = 2**28 + 1000
    handle = add(session, "VarHandleOp", shared_name="large")
    do(session, "AssignVariableOp", handle, add(session, "Range", np.int64(0), np.int64(size), np.int64(1)))
    session.snapshot()

    stored.crash()
    shutil.rmtree(stored.directory)

    assert told_of_a_crash(session)
    places = np.int64([0, 2**17, 2**28 - 1, 2**28, size - 1])
    gathered = add(session, "ResourceGather", handle, places)
    assert session.run([gathered]).outputs[0].tolist() == places.tolist()
    stored.kill()


def test_the_asyncio_client_takes_snapshots_and_opens_durable_maps(stored):
    async def use():
        async with await tensorsession.aio.connect(stored.target) as session:
            await (await session.staging_map(shared_name="plain")).put(1, np.int32(1))
            await session.snapshot()
            await (await session.staging_map(shared_name="kept", durable=True)).put(1, np.int32(1))

    asyncio.run(use())
    stored.crash()
    with ts.connect(stored.target) as session:
        assert {found.shared_name: found.size for found in session.stats().maps} == {"plain": 1, "kept": 1}


def test_without_a_state_directory_the_flag_is_named(server):
    with ts.connect(server.target) as session:
        with pytest.raises(errors.FailedPrecondition, match="--state-dir"):
            session.snapshot()
        with pytest.raises(errors.FailedPrecondition, match="--state-dir"):
            session.staging_map(shared_name="refused", durable=True)
        assert session.stats().maps == ()


def test_a_snapshot_writes_only_what_is_new_and_gives_dead_space_back(stored, session):
    size = lambda: (stored.directory / "snapshot.db").stat().st_size  # noqa: E731
    staging, kept = session.staging_map(shared_name="frames"), session.put(np.ones(2**20, np.uint8))
    for _ in range(4):
        staging.put_batch(np.ones((1024, 1024), np.uint8))
    session.snapshot()
    first, before = size(), (stored.directory / "snapshot.db").stat().st_ino
    stored.restart()
    staging.pop()
    staging.put_batch(np.ones((100, 1024), np.uint8))
    session.snapshot()
    assert 100 * 1024 < size() - first < 120 * 1024 and (stored.directory / "snapshot.db").stat().st_ino == before
    staging.clear()
    session.snapshot()
    assert size() < 1.1 * 2**20
    stored.crash()
    assert told_of_a_crash(session) and session.get(kept).sum() == 2**20


@pytest.mark.parametrize("durable", [False, True])
def test_items_that_share_a_tensor_come_back_under_the_same_limit(stored, session, durable):
    stored.restart("--max-memory", "4MiB")
    staging = session.staging_map(shared_name="work", durable=durable)
    with session.put(np.ones(2**20, np.uint8)) as shared:
        for key in range(100):
            staging.put(key, shared)
    session.snapshot()
    stored.crash("--max-memory", "4MiB")
    assert told_of_a_crash(session)
    assert (staging.size(), session.stats().held_bytes, staging.pop(99)[1].sum()) == (100, 2**20, 2**20)
