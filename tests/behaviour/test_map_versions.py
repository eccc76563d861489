"""Items that are replaced, and peeks that wait for a newer version."""

import asyncio

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors


def filled(size, value=0):
    return np.full(size, value, np.uint8)


def test_a_replace_swaps_the_whole_item_and_keeps_its_place(session):
    staging = session.staging_map()
    assert staging.put(5, {"old": filled(100)}, replace=True) == 5
    staging.put(1, filled(1))
    staging.put(2, {"a": filled(10)}, fields=["a", "b"])

    assert staging.put_many({2: (filled(2),), 5: {"new": filled(3, 7)}}, replace=True) == [2, 5]

    assert (staging.incomplete_size(), staging.stats().held_bytes, session.stats().held_bytes) == (0, 6, 6)
    assert staging.peek_newer(2).version == staging.peek_newer(5).version > staging.peek_newer(1).version
    items = dict(staging.pop_many(3, timeout=0))
    assert (list(items), list(items[5]), items[5]["new"].tolist()) == ([5, 1, 2], ["new"], [7, 7, 7])


def test_a_replace_does_not_make_the_next_plain_put_one(session):
    staging = session.staging_map(capacity=1)
    for value in range(5):  # enough to go as express calls
        staging.put(0, filled(4, value), replace=True, timeout=0)
        with pytest.raises(errors.AlreadyExists):
            staging.put(0, filled(4, 99))
        assert staging.peek(0)[1][0] == value
    with pytest.raises(errors.InvalidArgument, match="needs the key"):
        staging.put(None, filled(4), replace=True)


def test_every_waiter_gets_the_newer_item_and_holds_up_no_pop(session, park):
    weights = session.staging_map(shared_name="weights")
    first = park(weights.peek_newer, 0)
    weights.put(0, 1.0)
    seen = first.result(10)
    assert (seen.key, seen.item) == (0, 1.0)
    with pytest.raises(errors.DeadlineExceeded, match=f"newer than version {seen.version}"):
        weights.peek_newer(0, seen.version, timeout=0.01)
    actors = [park(weights.peek_newer, 0, seen.version) for _ in range(3)]

    with weights.take(), pytest.raises(errors.DeadlineExceeded):
        weights.peek_newer(0, timeout=0)
    weights.put(1, 0.0, replace=True)
    assert session.stats().waiters == 3
    weights.put(0, 2.0, replace=True)

    assert [actor.result(10).item for actor in actors] == [2.0] * 3
    waiting = park(weights.peek_newer, 0, actors[0].result().version)
    with pytest.raises(KeyError), weights.take(2):
        popping = park(weights.pop, 0)
        raise KeyError
    assert popping.result(10) == (0, 2.0)
    assert waiting.cancel()


@pytest.mark.parametrize("remove", [lambda each: each.pop(0), ts.StagingMap.clear, ts.StagingMap.delete])
def test_versions_rise_though_the_item_went_meanwhile(session, remove):
    weights = session.staging_map(shared_name="weights")
    weights.put(0, 1.0)
    seen = weights.peek_newer(0)
    remove(weights)
    weights.put(0, 2.0)
    newer = weights.peek_newer(0, seen.version, timeout=0)
    assert newer.item == 2.0 and seen.version < newer.version < 2**53


def test_a_version_that_the_server_never_gave_holds_nothing_up_or_changes_it(session):
    weights = session.staging_map()
    weights.put(0, 1.0)
    seen = weights.peek_newer(0, 2**63 - 1, timeout=0)
    weights.put(0, 2.0, replace=True)
    assert seen.version < weights.peek_newer(0, seen.version, timeout=0).version < 2**53


def test_closing_ends_the_wait_once_the_last_version_is_seen(session, park):
    weights = session.staging_map()
    weights.put(0, 1.0)
    old = weights.peek_newer(0)
    weights.put(0, 2.0, replace=True)
    waiting = park(weights.peek_newer, 0, weights.peek_newer(0).version)

    weights.close()

    with pytest.raises(errors.OutOfRange):
        waiting.result(10)
    with pytest.raises(errors.FailedPrecondition):
        weights.put(0, 3.0, replace=True)
    assert weights.peek_newer(0, old.version).item == 2.0


def test_a_replace_in_a_full_map_passes_blocked_producers(session, park):
    staging = session.staging_map(capacity=1, memory_limit=100)
    staging.put(0, filled(60))
    blocked = park(staging.put, 1, filled(1))
    for size in (60, 100, 100, 100, 100, 1):
        staging.put(0, filled(size), replace=True, timeout=0)
    with pytest.raises(errors.DeadlineExceeded):
        staging.put(2, filled(1), replace=True, timeout=0)
    with pytest.raises(errors.ResourceExhausted, match="can never fit"):
        staging.put(0, filled(101), replace=True)
    assert (staging.pop()[1].size, blocked.result(10)) == (1, 1)


def test_a_blocked_replace_passes_once_its_key_is_there(session, park):
    staging = session.staging_map(capacity=1)
    staging.put(9, 0.0)
    first, other = park(staging.put, 0, 1.0, replace=True), park(staging.put, 1, 0.0)
    later = [park(staging.put, 0, value, replace=True) for value in (2.0, 3.0)]

    staging.pop(9)

    assert [each.result(10) for each in (first, *later)] == [0, 0, 0]
    assert (staging.pop(), other.result(10)) == ((0, 3.0), 1)


def test_replaces_of_one_key_keep_their_order_and_a_smaller_item_makes_room(session, park):
    staging = session.staging_map(memory_limit=100)
    staging.put_many({0: filled(40), 1: filled(60)})
    puts = [park(staging.put, 0, item, replace=True) for item in (filled(50, 1), filled(10, 2))]

    staging.put(1, filled(50), replace=True, timeout=0)

    assert [each.result(10) for each in puts] == [0, 0]
    assert (staging.peek(0)[1].tolist(), session.stats().held_bytes) == ([2] * 10, 60)


@pytest.mark.parametrize("ending", [(None, None, None), (KeyError, KeyError(), None)], ids=["commit", "give back"])
def test_the_end_of_a_take_leaves_the_item_that_replaced_it(session, ending):
    staging = session.staging_map(capacity=1)
    staging.put(0, filled(10))
    block = staging.take()
    block.__enter__()
    staging.put(0, filled(1, 2), replace=True, timeout=0)
    block.__exit__(*ending)
    assert (staging.stats().taken, staging.pop(timeout=0)[1].tolist(), session.stats().held_bytes) == (0, [2], 0)


def test_a_refused_replace_leaves_the_old_item(session):
    staging = session.staging_map()
    staging.put(0, 1.0)
    for error, text, call in [
        (errors.InvalidArgument, "in parts", lambda: staging.put(0, {"a": 2.0}, fields=["a", "b"], replace=True)),
        (errors.InvalidArgument, "needs the key", lambda: staging.put_many([(0, 2.0), (None, 2.0)], replace=True)),
        (errors.AlreadyExists, "twice", lambda: staging.put_many([(0, 2.0), (0, 3.0)], replace=True)),
        (errors.InvalidArgument, "version must be from 0", lambda: staging.peek_newer(0, -1)),
        (errors.InvalidArgument, "version must be an integer", lambda: staging.peek_newer(0, staging.peek_newer(0))),
    ]:
        with pytest.raises(error, match=text):
            call()
    assert (staging.pop(timeout=0), session.stats().held_bytes) == ((0, 1.0), 0)


def test_a_reader_sees_whole_items_in_order_and_the_last_one(server, transport):
    async def publish(weights):
        for step in range(30):
            await weights.put(0, {"large": filled(300_000, step), "step": step}, replace=True)
        await weights.close()

    async def follow(weights):
        version, steps = 0, []
        with pytest.raises(errors.OutOfRange):
            while True:
                latest = await weights.peek_newer(0, version)
                assert (latest.item["large"] == latest.item["step"]).all()
                version, steps = latest.version, [*steps, int(latest.item["step"])]
        assert steps == sorted(set(steps)) and steps[-1] == 29

    async def main():
        async with ts.aio.connect(server.target, transport=transport) as session:
            weights = await session.staging_map(capacity=1)
            await asyncio.gather(follow(weights), follow(weights), publish(weights))

    asyncio.run(main())
