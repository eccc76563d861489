"""ListResources: what is held, and why each blocked call is blocked."""

import socket
import subprocess
import sys

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.access import unary
from support.graphs import const, graph, node, shape
from tensorsession.v1.listing_pb2 import ListResourcesRequest
from tensorsession.v1.session_pb2 import ClientInfo, CreateSessionRequest
from tensorsession.v1.staging_map_pb2 import MapPopRequest


@pytest.fixture
def waits(server, wait_until):
    """The listed waits, once there are this many."""

    def listed(count):
        wait_until(lambda: unary(server, ListResourcesRequest()).wait_count == count)
        return unary(server, ListResourcesRequest()).waits

    return listed


def test_sizes_are_listed_and_no_whole_id(server, session):
    small, large = session.put(np.zeros(3, np.int8)), session.put(np.zeros((1000, 100), np.float32))
    array = session.tensor_array("float64", size=4)
    array.write(0, np.zeros(5))
    session.staging_map().put(1, np.zeros(2))
    listing, label = unary(server, ListResourcesRequest(tensors=True)), session.id[-8:]
    handles = [(each.dtype, each.shape, each.held_bytes) for each in listing.handles if each.session == label]
    assert handles == [("float32", [1000, 100], 400_000), ("int8", [3], 3)]
    assert [(each.size, each.held_bytes) for each in listing.tensor_arrays if each.session == label] == [(4, 40)]
    assert [each.stats.held_bytes for each in listing.maps if each.session == label] == [16]
    assert [each.held_bytes for each in listing.sessions if each.label == label] == [400_059]
    for secret in (session.id, session.id[-12:], small.export(), large.export()):
        assert secret.encode() not in listing.SerializeToString()


def test_a_session_says_who_it_is_even_after_a_crash(start_server, tmp_path):
    first = start_server("--state-dir", tmp_path)
    program = """
import os, sys, tensorsession as ts
ts.connect(sys.argv[1], name="é", close_on_exit=False)
print(os.getpid())
"""
    (tmp_path / "act.py").write_text(program, "utf-8")
    pid = int(subprocess.check_output([sys.executable, tmp_path / "act.py", first.target, "--password=hush"]))
    first.kill()
    (listed,) = unary(start_server("--state-dir", tmp_path), ListResourcesRequest()).sessions
    assert listed.client == ClientInfo(name="é", host=socket.gethostname(), pid=pid, program="act.py")


def test_a_name_that_is_too_long_or_is_for_a_joined_session_is_refused(server, session):
    for options in ({"name": "x" * 257}, {"name": 7}, {"name": "again", "session_id": session.id}):
        with pytest.raises(ts.errors.InvalidArgument, match="name"):
            ts.connect(server.target, **options)
    with pytest.raises(grpc.RpcError, match="256 characters"):
        unary(server, CreateSessionRequest(client={"host": "x" * 257}))


def test_every_kind_of_resource_is_listed(server, session):
    variable = node("v", "VariableV2", dtype=np.float32, shape=shape(3), shared_name="v")
    session.extend(graph(variable, const("ones", [1, 1, 1], np.float32), node("set", "Assign", "v", "ones")))
    session.run([], targets=["set"])
    (listed,) = unary(server, ListResourcesRequest(tensors=True)).resources
    assert (listed.kind, listed.name, listed.size, listed.held_bytes) == ("variable", "v", 3, 12)


def test_a_listing_is_bounded_and_says_what_it_left_out(server, session):
    for number in range(1100):
        session.staging_map(shared_name=f"{number}" + "\N{ROCKET}" * 1000)
    assert len(unary(server, ListResourcesRequest()).maps) == 100
    most = unary(server, ListResourcesRequest(limit=10**6))  # within gRPC's default limit on a reply
    assert 100 < len(most.maps) < 1000 and most.map_count == 1100
    for number in range(1100):
        session.staging_map(shared_name=f"{number}" + "\N{ROCKET}" * 1000).delete()


def test_a_producer_is_told_who_holds_the_room(session, other, waits):
    jobs = session.staging_map(shared_name="jobs", capacity=1)
    jobs.put(0, np.zeros(1))
    with other.staging_map(shared_name="jobs").take():
        session.submit(jobs.put, 1, np.zeros(1))
        (wait,) = waits(1)
    assert (wait.session, wait.producer, wait.kind, wait.name) == (session.id[-8:], True, "map", "jobs")
    assert (
        wait.cause == f"the map has no room, at 1 of 1 item; session {other.id[-8:]} took 1 item and has not committed"
    )


def test_each_consumer_is_told_why_it_waits(session, waits):
    typo, jammed, parts, short = (session.staging_map(shared_name=name, capacity=2) for name in "abcd")
    jammed.put_many({1: np.zeros(1), 2: np.zeros(1)})
    parts.put(5, {"x": np.zeros(1)}, fields=["x", "y"])
    short.put(1, np.zeros(1))
    calls = (typo.pop,), (jammed.put, 0, np.zeros(1)), (jammed.pop, 0), (parts.peek, 5), (short.pop_many, 2)
    calls += ((short.peek_newer, 1, short.peek_newer(1).version),)
    for count, call in enumerate(calls, start=1):
        session.submit(*call)
        waits(count)
    assert [wait.cause for wait in waits(6)] == [
        "nothing has ever been put in this map; check its name, and that a producer is running",
        "the map has no room, at 2 of 2 items; nothing has ever been popped from it",
        "there is no item 0, and it cannot come while other items fill the map",
        "item 5 lacks some of its fields",
        "it wants 2 items, and the map has 1",
        "it waits for a newer version of item 1",
    ]


def test_waits_in_graphs_and_without_a_session_have_the_right_owner(server, session, other, threads, waits):
    types = [np.dtype("int64")]
    queue = node("queue", "FIFOQueueV2", component_types=types)
    unstage = node("item", "MapUnstageNoKey", "first", dtypes=types, shared_name="jobs")
    session.extend(graph(queue, node("next", "QueueDequeueV2", "queue", component_types=types)))
    other.extend(graph(const("first", [0], "int32"), unstage, node("staged", "Unstage", dtypes=types)))
    session.submit(session.run, ["next"])
    other.submit(other.run, ["item:1", "staged"])
    threads.submit(unary, server, MapPopRequest(map={"shared_name": "jobs"}))
    mine, theirs = session.id[-8:], other.id[-8:]
    owners = {(wait.session, wait.kind) for wait in waits(4)}
    assert owners == {(mine, "queue"), (theirs, "map"), (theirs, "staging area"), ("", "map")}
