"""A connection that breaks under a call, which then takes effect exactly once."""

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import const, graph, node
from support.proxy import Proxy
from tensorsession import errors

ONE = np.ones(3, np.float32)


@pytest.fixture(params=["tcp", "stream", "unary"])
def link(request):
    return request.param


@pytest.fixture
def proxy(server):
    with Proxy(server.target, direct=server.announcement["direct"]) as made:
        yield made


@pytest.fixture
def flaky(proxy, link):
    with ts.connect(proxy.target, transport=link) as connected:
        yield connected


@pytest.fixture
def jobs(flaky):
    return flaky.staging_map(shared_name="jobs")


@pytest.fixture
def seen(other):
    """The same map, by a sound connection."""
    return other.staging_map(shared_name="jobs")


@pytest.fixture
def lose_reply(proxy, threads, wait_until):
    """Makes a call, and cuts the connection once it has had its effect, before the client can know."""

    def make(call, took_effect):
        proxy.swallow_replies = True
        future = threads.submit(call)
        wait_until(took_effect)
        assert not future.done()
        proxy.cut()
        return future.result(30)

    return make


@pytest.mark.parametrize("earlier", [0, 4])
@pytest.mark.parametrize("size", [3, 10_000])
def test_a_put_and_a_pop_are_applied_once(jobs, seen, lose_reply, earlier, size):
    for _ in range(earlier):
        jobs.put(None, np.zeros(size, np.float32))
        jobs.pop()
    key = lose_reply(lambda: jobs.put(None, np.ones(size, np.float32)), lambda: seen.size() == 1)
    seen.put(None, ONE)
    popped, value = lose_reply(jobs.pop, lambda: seen.size() == 1)
    assert popped == key
    np.testing.assert_array_equal(value, np.ones(size))
    assert (seen.stats().total_put, seen.stats().total_popped) == (earlier + 2, earlier + 1)


@pytest.mark.parametrize("earlier", [0, 4])
def test_a_retried_replace_does_not_undo_a_later_one(jobs, seen, lose_reply, earlier):
    for _ in range(earlier):
        jobs.put(0, 0 * ONE, replace=True)

    def overtaken():
        return seen.stats().total_put > earlier and seen.put(0, 2 * ONE, replace=True) == 0

    assert lose_reply(lambda: jobs.put(0, ONE, replace=True), overtaken) == 0
    assert (seen.peek(0)[1].tolist(), seen.stats().total_put) == ([2, 2, 2], earlier + 2)


def test_a_stateful_run_is_applied_once(flaky, other, lose_reply):
    variable = node("v", "VarHandleOp", dtype=np.int64, shared_name="counter")
    nodes = graph(
        variable,
        const("one", 1),
        node("start", "AssignVariableOp", "v", "one"),
        node("add", "AssignAddVariableOp", "v", "one"),
        node("added", "ReadVariableOp", "v", "^add", dtype=np.int64),
        node("now", "ReadVariableOp", "v", dtype=np.int64),
    )
    for session in (flaky, other):
        session.extend(nodes)
    other.run([], targets=["start"])
    for expected in range(2, 6):
        assert flaky.run(["added"]).outputs[0] == expected
    result = lose_reply(
        lambda: flaky.run(["added"], targets=["add"]), lambda: other.run(["now"]).outputs[0] == expected + 1
    )
    assert result.outputs[0] == other.run(["now"]).outputs[0] == expected + 1


def test_a_stored_tensor_gets_one_handle(flaky, other, lose_reply):
    before = other.stats().held_bytes
    handle = lose_reply(lambda: flaky.put(ONE), lambda: other.stats().held_bytes > before)
    assert flaky.stats().handles == 1
    np.testing.assert_array_equal(flaky.get(handle), ONE)


def test_a_blocked_pop_waits_on_across_a_break(jobs, seen, proxy, threads, wait_until):
    pop = threads.submit(jobs.pop)
    wait_until(lambda: seen.stats().waiting_consumers == 1)
    proxy.cut()
    seen.put_many([(1, ONE), (2, ONE)])
    assert pop.result(30)[0] == 1
    assert seen.size() == 1


def test_a_large_put_that_is_cut_half_way_arrives_whole_and_once(jobs, seen, proxy):
    large = np.arange(2**20)
    proxy.cut_after_request_bytes = large.nbytes // 2
    jobs.put(None, large)
    assert proxy.cut_after_request_bytes is None
    np.testing.assert_array_equal(seen.pop()[1], large)
    assert seen.size() == 0


def test_items_taken_before_a_break_go_back_and_the_commit_says_so(jobs, seen, proxy, wait_until):
    seen.put(1, ONE)
    with pytest.raises(errors.Aborted) as caught, jobs.take():
        proxy.cut()
        wait_until(lambda: seen.size() == 1)
    assert caught.value.reason == "TAKE_ENDED"
    assert jobs.pop()[0] == 1


def test_a_restart_is_told_apart_from_a_break(start_server, link, threads, wait_until):
    first, second = start_server(), start_server()
    with (
        Proxy(first.target, direct=first.announcement["direct"]) as proxy,
        ts.connect(proxy.target, transport=link) as session,
    ):
        jobs, handle = session.staging_map(shared_name="jobs"), session.put(ONE)
        proxy.cut()
        np.testing.assert_array_equal(session.get(handle), ONE)

        pop = threads.submit(jobs.pop)
        wait_until(lambda: session.stats().waiters == 1)
        proxy.upstream = second.target
        proxy.add_direct(second.announcement["direct"])
        first.kill()
        with pytest.raises(errors.Aborted, match="may or may not") as under_way:
            pop.result(30)
        with pytest.raises(errors.NotFound, match="--state-dir") as later:
            session.get(handle)
        assert under_way.value.reason == later.value.reason == "SERVER_RESTARTED"


def test_a_call_gives_up_after_reconnect_timeout_and_a_later_one_tries_again(proxy, link):
    with ts.connect(proxy.target, transport=link, reconnect_timeout=0.2) as session:
        handle = session.put(ONE)
        proxy.refuse = True
        proxy.cut()
        with pytest.raises(errors.Unavailable, match=proxy.target) as caught:
            session.get(handle)
        assert caught.value.reason == "CONNECTION_LOST"
        proxy.refuse = False
        np.testing.assert_array_equal(session.get(handle), ONE)
