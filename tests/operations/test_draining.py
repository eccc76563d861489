"""What SIGTERM does to calls, to health and to the log."""

import json
import os

import grpc
import numpy as np
import pytest

import tensorsession as ts
from support.access import fetch, unary
from support.control_flow import calling, const, function, library_graph
from support.graphs import graph, node
from support.servers import run_cli
from tensorsession.v1.listing_pb2 import ListResourcesRequest
from tensorsession.v1.staging_map_pb2 import MapPopRequest

TRANSPORTS = ["local", "stream", "unary"]


def spin_while_gate_is_empty():
    """A loop that computes, and never blocks, until the map "gate" has an item."""
    size = node("size", "MapSize", dtypes=[np.dtype("int64")], shared_name="gate")
    empty = function(
        "empty", ["x"], ["is:z:0"], size, const("zero", 0), node("is", "Equal", "size:size:0", "zero:output:0")
    )
    same = function("same", ["x"], ["x"])
    return library_graph([empty, same], const("x", 42), calling("spin", "While", "x", cond="empty", body="same"))


def calls_in_progress(server):
    return sum(session.calls for session in unary(server, ListResourcesRequest()).sessions)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_computing_call_finishes_while_blocked_and_new_ones_are_turned_away(
    start_server, threads, wait_until, transport
):
    server = start_server("--drain-timeout", "5m", "--metrics-listen", "0")
    with ts.connect(server.target, transport=transport, reconnect_timeout=0) as session:
        session.extend(spin_while_gate_is_empty())
        gate = session.staging_map(shared_name="gate")
        gate.put(0, np.int64(0))
        blocked = threads.submit(unary, server, MapPopRequest(map={"shared_name": "idle"}))
        wait_until(lambda: session.stats().waiters == 1)
        with pytest.raises(InterruptedError), gate.take():
            computing = session.submit(session.run, ["spin"])
            wait_until(lambda: calls_in_progress(server) == 1)
            assert fetch(server, "healthz").status == 200

            server.process.terminate()

            assert blocked.exception(30).code() == grpc.StatusCode.UNAVAILABLE
            assert fetch(server, "healthz").status == 503
            assert "The server is stopping" in fetch(server).text
            assert "tensorsession_server_draining 1.0" in fetch(server, "metrics").text
            health = run_cli("health", "--server", server.target, "--json")
            assert (health.returncode, health.stdout) == (1, '{"serving": false}\n') and "stopping" in health.stderr
            with pytest.raises(grpc.RpcError, match="the server is stopping"):
                unary(server, ListResourcesRequest())
            assert not computing.done()
            raise InterruptedError  # gives the item back, which ends the loop
        assert computing.result(30).outputs == [42]
        assert server.process.wait(30) == 0


def test_the_drain_timeout_ends_a_run_that_never_would(start_server, wait_until):
    server = start_server("--drain-timeout", "100ms")
    with ts.connect(server.target, reconnect_timeout=0) as session:
        session.extend(spin_while_gate_is_empty())
        computing = session.submit(session.run, ["spin"])
        wait_until(lambda: calls_in_progress(server) == 1)
        server.process.terminate()
        assert server.process.wait(30) == 0
        assert isinstance(computing.exception(30), ts.errors.Unavailable)
    assert "--drain-timeout" in server.log()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_blocked_call_goes_to_the_next_server_as_a_new_call(start_server, wait_until, transport):
    first = start_server()
    with ts.connect(first.target, transport=transport, reconnect_timeout=60) as session:
        blocked = session.submit(session.staging_map(shared_name="jobs").pop)
        wait_until(lambda: session.stats().waiters == 1)
        first.stop()
        start_server(listen=first.target)
        # Not Aborted, "may or may not have run": it ran on the second server, which has no such session.
        assert isinstance(blocked.exception(60), ts.errors.NotFound)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_a_blocked_run_is_not_sent_again_as_it_may_have_had_effect(start_server, wait_until, transport):
    server, types = start_server(), [np.dtype("int64")]
    with ts.connect(server.target, transport=transport, reconnect_timeout=60) as session:
        queue = node("queue", "FIFOQueueV2", component_types=types)
        session.extend(graph(queue, node("next", "QueueDequeueV2", "queue", component_types=types)))
        blocked = session.submit(session.run, ["next"])
        wait_until(lambda: session.stats().waiters == 1)
        server.stop()
        assert (type(blocked.exception(30)), blocked.exception().reason) == (ts.errors.Unavailable, "CALL_INTERRUPTED")


def test_every_line_of_a_json_log_is_an_event(start_server, wait_until):
    server = start_server(env=os.environ | {"TENSORSESSION_LOG_FORMAT": "JSON"})
    session = ts.connect(server.target, lease=0.5, close_on_exit=False)
    with session:
        pass
    wait_until(lambda: "LEASE_EXPIRED" in server.log())
    server.process.terminate()
    server.process.wait()
    serving, expired, *rest = map(json.loads, server.log().splitlines())
    assert (serving["level"], serving["message"], serving["listening"]) == ("info", "serving", server.target)
    assert (expired["level"], expired["tenant"], expired["session"]) == ("warning", "default", session.id[-8:])
    assert [event["message"] for event in rest] == ["stopping", "stopped"]
    assert session.id not in server.log()


def test_the_log_level_silences_what_is_below_it(start_server):
    server = start_server("--log-level", "warning")
    server.process.terminate()
    assert (server.process.wait(), server.log()) == (0, "")
