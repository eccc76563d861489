"""Cancellations, Ctrl-C and signal handlers, wherever they land."""

import asyncio
import contextlib
import gc
import itertools
import signal
import sys

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors

CLIENT = ts.__path__[0]
ONE = np.ones(3)


@pytest.fixture(params=["local", "tcp", "stream", "unary"])
def transport(request):
    return request.param


@pytest.fixture
def jobs(session):
    return session.staging_map(shared_name="jobs")


def at_each_point(action, interruption):
    """Runs `action` once for each point in the client at which Python could run a signal handler. Yields each outcome.

    Those are the start of a function, and the return from a built-in one.
    """
    for point in itertools.count():
        left = point

        def count(frame, event, _):
            nonlocal left
            if event in ("call", "c_return") and frame.f_code.co_filename.startswith(CLIENT):
                left -= 1
                if left == -1:
                    sys.setprofile(None)
                    interruption()

        try:
            gc.disable()  # or the point could be in closing the generator of an earlier round
            sys.setprofile(count)
            outcome = action()
        except BaseException as error:
            outcome = type(error)
        finally:
            sys.setprofile(None)
            gc.enable()
        if left >= 0:
            assert point > 10
            return
        yield outcome


def ctrl_c():
    raise KeyboardInterrupt


def alarm():
    raise TimeoutError  # which is an OSError, like a socket's


@pytest.mark.parametrize("interruption", [ctrl_c, alarm])
@pytest.mark.parametrize("size", [3, 100_000])
def test_an_interrupted_pop_leaves_its_item_in_its_place(jobs, interruption, size):
    jobs.put_many({key: np.full(size, key) for key in range(2)})
    for outcome in at_each_point(jobs.pop, interruption):
        assert outcome in (KeyboardInterrupt, TimeoutError)
        assert jobs.size() == 2
    key, item = jobs.pop()
    assert (key, set(item), jobs.stats().total_popped) == (1, {1}, 2)


@pytest.mark.parametrize("size", [3, 2**19 + 1])
def test_an_interrupted_put_makes_no_handle(session, size):
    for outcome in at_each_point(lambda: session.put(np.ones(size)), ctrl_c):
        assert outcome is KeyboardInterrupt
    assert session.stats().handles == 0


def test_an_interrupted_take_strands_nothing_and_spares_another(session, jobs):
    def take():
        with jobs.take(2) as items:
            done.append(items)

    held = session.staging_map()
    held.put(0, ONE)
    with held.take():  # whose commit would fail, had an interruption ended it
        jobs.put_many([(None, ONE)] * 2)
        done = []
        for outcome in at_each_point(take, ctrl_c):
            assert outcome is KeyboardInterrupt
            stats = jobs.stats()
            assert stats.taken == 0 and (stats.size == 2 or (done and stats.size == 0))
            done.clear()
            jobs.put_many([(None, ONE)] * (2 - stats.size))


def test_an_interrupted_loop_gives_back_what_it_has_not_yielded(jobs):
    def consume():
        with contextlib.closing(jobs.items(prefetch=2)) as items:
            for key, _ in items:
                seen.append(key)

    def refill():
        jobs.clear()
        jobs.put_many(dict.fromkeys(range(3), ONE))
        jobs.close()
        seen.clear()

    seen = []
    refill()
    for outcome in at_each_point(consume, ctrl_c):
        assert outcome is KeyboardInterrupt
        assert sorted(seen + [key for key, _ in jobs.items()]) == [0, 1, 2]
        refill()


def test_an_interrupted_submit_leaves_the_session_usable(session, jobs):
    for outcome in at_each_point(lambda: session.submit(jobs.put, 0, ONE, replace=True).result(), ctrl_c):
        assert outcome is KeyboardInterrupt
        assert session.submit(jobs.size).result(30) <= 1


def test_dropping_things_runs_no_code_that_could_swallow_ctrl_c(session):
    large = np.ones(40 * 2**20, np.uint8)
    things = [handle := session.put(large), session.get(handle), session.tensor_array("int8")]
    del handle
    ran = []
    sys.setprofile(lambda frame, event, _: event == "call" and ran.append(frame.f_code))
    things.clear()
    sys.setprofile(None)
    assert ran == []


def test_a_signal_handler_can_make_calls_wherever_it_lands(jobs):
    def round_trip():
        return jobs.pop(jobs.put(None, ONE))[1].tolist()

    sizes = []
    for outcome in at_each_point(round_trip, lambda: sizes.append(jobs.size())):
        assert outcome == [1, 1, 1]
    assert set(sizes) == {0, 1}


def test_a_signal_handler_can_serve_the_call_that_it_interrupts(jobs, threads, wait_until, other):
    seen = other.staging_map(shared_name="jobs")
    earlier = signal.signal(signal.SIGUSR1, lambda *_: jobs.put(7, ONE))
    try:
        threads.submit(
            lambda: (wait_until(lambda: seen.stats().waiting_consumers), signal.raise_signal(signal.SIGUSR1))
        )
        assert jobs.pop()[0] == 7
    finally:
        signal.signal(signal.SIGUSR1, earlier)


async def cancel_once_served(consuming, served):
    """The loop is held from the request until the server has answered, so the cancellation comes too late."""
    task = asyncio.ensure_future(consuming)
    await asyncio.sleep(0)
    served()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task


@pytest.mark.parametrize("size", [3, 2**20])
def test_a_pop_that_is_cancelled_too_late_is_undone_even_if_no_reply_is_kept(start_server, transport, wait_until, size):
    target = start_server("--max-kept-replies", "1").target

    async def main():
        async with ts.aio.connect(target, transport=transport) as session:
            jobs = await session.staging_map(shared_name="jobs")
            await cancel_once_served(jobs.pop_many(2), lambda: wait_until(lambda: seen.size() == 1))
            return [(key, set(item)) async for key, item in jobs]

    with ts.connect(target) as other:
        seen = other.staging_map(shared_name="jobs", capacity=3)
        seen.put_many({key: np.full(size, key) for key in range(3)})
        seen.close()
        assert asyncio.run(main()) == [(0, {0}), (1, {1}), (2, {2})]


def test_a_cancelled_pop_is_undone_after_its_loop_has_ended_and_once_its_key_is_free(
    server, transport, jobs, wait_until
):
    def replace_it():
        wait_until(lambda: jobs.size() == 0)
        jobs.put(0, 2 * ONE)

    async def connect():
        session = await ts.aio.connect(server.target, transport=transport)
        return session, await session.staging_map(shared_name="jobs")

    async def main():
        await theirs.size()  # which connects this loop
        await cancel_once_served(theirs.pop(), replace_it)

    jobs.put(0, ONE)
    session, theirs = asyncio.run(connect())
    asyncio.run(main())
    assert [jobs.pop(timeout=30)[1][0] for _ in range(2)] == [2, 1]
    asyncio.run(session.close())


@pytest.mark.parametrize("way", ["auto", "unary"])
@pytest.mark.parametrize("partitioned", [False, True])
def test_waits_that_time_out_lose_nothing_in_a_cluster(shards, way, partitioned):
    async def main():
        async with ts.aio.connect(shards.target, transport=way) as session:
            jobs, keys = await session.staging_map(shared_name="jobs", partitioned=partitioned), []
            await jobs.put_many(dict.fromkeys(range(60), ONE))
            for turn in itertools.count():
                with contextlib.suppress(asyncio.TimeoutError):
                    batch = await asyncio.wait_for(jobs.pop_many(min(15, 60 - len(keys))), 0.0002 * turn)
                    keys += [key for key, _ in batch]
                if len(keys) == 60:
                    return keys, await jobs.stats()

    keys, stats = asyncio.run(main())
    assert (sorted(keys), stats.size, stats.taken) == (list(range(60)), 0, 0)


def test_a_future_that_is_cancelled_loses_no_item(session, jobs):
    keys = []
    for key in range(200):
        popping = session.submit(jobs.pop)
        jobs.put(key, ONE)
        keys.append(jobs.pop(timeout=30)[0] if popping.cancel() else popping.result()[0])
    assert keys == list(range(200))
    with pytest.raises(errors.DeadlineExceeded):
        jobs.pop(timeout=0)


def test_a_callback_of_a_future_can_make_calls_and_wait_for_others(session, jobs, threads):
    got = threads.submit(jobs.pop, 2)
    popping = session.submit(jobs.pop, 1)
    popping.add_done_callback(lambda _: jobs.put(session.submit(jobs.put, 3, ONE).result() - 1, ONE))
    jobs.put(1, ONE)
    assert got.result(30)[0] == 2
