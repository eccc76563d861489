"""Each limit refuses at once, names its flag, and leaves the server serving."""

import dataclasses
import itertools
import os
import sys
from pathlib import Path

import numpy as np
import pytest

import tensorsession as ts
from support.control_flow import const, counted_frame
from support.graphs import graph, node
from support.raw import Raw, RawStream, ints, tensor
from support.servers import run_cli
from tensorsession import errors, ops
from tensorsession.v1.tensor_pb2 import DT_STRING
from tensorsession_server.limits import Limits

MIB = 2**20


def hold_too_much(session):
    session.put(np.zeros(5 * MIB, np.uint8))


def wait_twice(session):
    jobs = session.staging_map()
    session.submit(jobs.pop)
    jobs.pop()


def nest_loops(session):
    nested = [*counted_frame("outer", "two", {}), *counted_frame("inner", "outer/i", {})]
    nested[2].input[0] = "inner/i/exit"
    session.extend(graph(const("two", 2), *nested))
    session.run(["outer/i/exit"])


def run_for_ever(session):
    session.extend(graph(const("many", 2**31 - 1), *counted_frame("loop", "many", {})))
    session.run(["loop/i/exit"], timeout=3600)


# For each limit: a low value, a call that passes it, and the error's reason.
CASES = {
    "max_memory": ("4MiB", hold_too_much, "MEMORY_LIMIT"),
    "max_tenant_memory": ("4MiB", hold_too_much, "MEMORY_LIMIT"),
    "max_session_memory": ("4MiB", hold_too_much, "MEMORY_LIMIT"),
    "max_sessions": (1, lambda session: ts.connect(session.target), "SESSION_LIMIT"),
    "max_waiters": (1, wait_twice, "WAITER_LIMIT"),
    "max_resources": (1, lambda session: [session.staging_map(shared_name=name) for name in "ab"], "RESOURCE_LIMIT"),
    "max_graph_nodes": (2, lambda session: session.extend(graph(*(node(n, "NoOp") for n in "abc"))), "GRAPH_LIMIT"),
    "max_graph_size": ("4KiB", lambda session: session.extend(graph(const("c", np.zeros(2000)))), "GRAPH_LIMIT"),
    "max_strings": (3, lambda session: session.put([b"a"] * 4), "COUNT_LIMIT"),
    "max_batch_items": (9, lambda session: session.staging_map().put_batch(np.zeros(10)), "COUNT_LIMIT"),
    "max_rank": (2, lambda session: session.staging_map().put(None, np.zeros((1, 1, 1))), "RANK_LIMIT"),
    "max_nesting": (1, nest_loops, "NESTING_LIMIT"),
    "max_message_size": ("8KiB", lambda session: session.put(np.zeros(2000)), "MESSAGE_LIMIT"),
    "max_run_time": ("100ms", run_for_ever, "RUN_TIME_LIMIT"),
}


def flag_of(name):
    return "--" + name.replace("_", "-")


def peak_memory(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])


def test_every_limit_is_tested_and_in_the_help():
    names = {field.name for field in dataclasses.fields(Limits)}
    # The reply that is not kept is in tests/protocol/test_call_ids.py, and the model in tests/models/test_guards.py.
    # The bound on spill is in tests/durability/test_spill.py.
    assert names == {*CASES, "max_kept_replies", "max_model_memory", "max_spill", "idle_session_timeout"}
    shown = run_cli("serve", "--help").stdout
    assert all(flag_of(name) in shown for name in names)


@pytest.mark.parametrize("name", CASES)
def test_a_limit_refuses_and_names_its_flag(start_server, name):
    value, pass_it, reason = CASES[name]
    with ts.connect(start_server(flag_of(name), value).target) as session:
        with pytest.raises((errors.ResourceExhausted, errors.InvalidArgument, errors.DeadlineExceeded)) as caught:
            pass_it(session)
        assert flag_of(name) in caught.value.message
        assert caught.value.reason == reason
        assert session.get(session.put([1, 2])).tolist() == [1, 2]


def test_a_session_that_states_no_lease_gets_the_idle_timeout(start_server):
    with Raw(start_server("--idle-session-timeout", "5m").target) as raw:
        assert raw.CreateSession().lease.seconds == 300


def test_tensors_in_chunks_are_not_bound_by_the_message_size(start_server):
    target, large = start_server("--max-message-size", "64KiB").target, np.arange(MIB)
    for transport in ("auto", "stream"):
        with ts.connect(target, transport=transport) as session:
            jobs = session.staging_map()
            for value in [large, *[large[:20_000]] * 3]:
                jobs.put(None, value)
                np.testing.assert_array_equal(jobs.pop()[1], value)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the server's peak memory from /proc")
def test_floods_and_huge_intermediates_are_refused_and_the_server_lives(start_server):
    limit = 32 * MIB
    server = start_server("--max-memory", limit)
    at_start = peak_memory(server)
    for transport, size in [("auto", 0), ("auto", MIB), ("auto", 5 * MIB), ("stream", MIB), ("unary", MIB)]:
        with ts.connect(server.target, transport=transport) as session:
            jobs, item = session.staging_map(), np.ones(size, np.uint8)
            with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
                for count in itertools.count():
                    if size:
                        jobs.put(None, item)
                    else:
                        jobs.put_batch(np.ones((10_000, 0), np.uint8))
                    assert count < 2000
            assert limit // 2 < session.stats().used_bytes <= limit
            assert jobs.pop()[1].size == size

    with ts.connect(server.target) as session:
        x = ts.placeholder("float32")
        each_fits = [ops.exp(x + step) for step in range(40)]
        for fetches, size in [([ops.sum(x[:, None] * x)], 10**6), ([x[:, None] @ x[None]], 10**5), (each_fits, MIB)]:
            with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
                session.run(fetches, {x: np.ones(size, np.float32)})
        assert session.run([ops.sum(x[:, None] * x)], {x: np.ones(10, np.float32)}).outputs[0] == 100
        assert session.stats().held_bytes == 0
    assert peak_memory(server) - at_start < 4 * limit


def test_waiters_count_toward_the_memory_limit_but_a_full_server_can_be_waited_on(start_server, wait_until):
    with ts.connect(start_server("--max-memory", "4MiB").target) as session:
        jobs, idle = session.staging_map(), session.stats().used_bytes
        pops = [session.submit(jobs.pop, key) for key in range(1000)]
        with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
            pops[-1].result()
        assert 256 < session.stats().waiters < 512
        for pop in pops:
            pop.cancel()
        wait_until(lambda: session.stats().used_bytes < idle + MIB)

        with pytest.raises(errors.ResourceExhausted):
            while True:
                jobs.put(None, np.zeros(1000))
        with pytest.raises(errors.DeadlineExceeded):
            jobs.pop(-1, timeout=0.01)


def test_decoded_strings_count_before_they_are_made(start_server):
    target = start_server("--max-memory", "16MiB").target
    for transport in ("auto", "stream", "unary"):
        with ts.connect(target, transport=transport) as session:
            with pytest.raises(errors.ResourceExhausted, match="--max-memory"):
                session.run([x := ts.placeholder("string")], {x: np.full(500_000, b"", object)})
            assert session.stats().used_bytes < MIB


def test_a_unary_reply_whose_copies_would_not_fit_is_refused_and_the_stream_has_it(start_server):
    target = start_server("--max-memory", "64MiB").target
    x, value = ts.placeholder("uint8"), np.ones(20 * MIB, np.uint8)
    with ts.connect(target, transport="unary") as session, pytest.raises(errors.ResourceExhausted, match="Stream"):
        session.run([x] * 3, {x: session.put(value)})
    with ts.connect(target, transport="stream") as session:
        assert len(session.run([x] * 3, {x: session.put(value)}).outputs) == 3


def test_calls_start_in_order_behind_one_that_is_decoded_off_the_loop(server):
    words = tensor(DT_STRING, 200_000, string_val=[b"a"] * 200_000)
    with Raw(server.target) as raw, RawStream(raw) as stream:
        ref = {"shared_name": "in order"}
        stream.send(id=1, map_put={"map": ref, "item": {"fields": [{"tensor": words}]}})
        for number in (2, 3):
            stream.send(id=number, map_put={"map": ref, "item": {"fields": [{"tensor": ints(number)}]}})
        assert [(reply.id, reply.map_put.key) for reply in [stream.receive() for _ in range(3)]] == [
            (1, 0),
            (2, 1),
            (3, 2),
        ]


def test_a_tenants_run_passes_the_backlog_of_another(start_server, tmp_path):
    (tokens := tmp_path / "tokens").write_text(f"busy {'a' * 20}\nquiet {'b' * 20}\n")
    target, x = start_server("--token-file", tokens).target, ts.placeholder("float32", (None, None))
    total = ops.sum(x @ x)
    with ts.connect(target, token="a" * 20) as busy, ts.connect(target, token="b" * 20) as quiet:
        large, small = busy.put(np.ones((1500, 1500), np.float32)), quiet.put(np.ones((400, 400), np.float32))
        backlog = [busy.submit(busy.run, [total], {x: large}) for _ in range(100 * os.cpu_count())]
        busy.submit(busy.stats).result()
        assert quiet.run([total], {x: small}).outputs[0] == 400**3
        assert sum(run.done() for run in backlog) < len(backlog) / 2
