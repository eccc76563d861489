"""Each test runs with a client that calls the shards itself, and with one whose calls a shard passes on."""

import queue

import numpy as np
import pytest

import tensorsession as ts
from support.raw import Raw
from support.shards import keys_on
from tensorsession._protocol.placement import Placement


@pytest.fixture
def spread(session):
    return session.staging_map(shared_name="spread", partitioned=True)


def sizes_by_shard(shards):
    sizes = []
    for running in shards.servers:
        with Raw(running.target) as raw:
            sizes.append(sum(stats.size for stats in raw.GetStats(this_shard=True).maps))
    return sizes


def test_items_lie_on_every_shard_and_are_found_by_key_by_a_client_that_states_nothing(shards, spread, other):
    for key in range(-3, 3):
        assert spread.put(key, {"value": key}) == key
    assert spread.put_many([(key, np.int64(key)) for key in range(3, 30)]) == list(range(3, 30))  # as a stack
    large = {key: np.full(20_000, key) for key in range(30, 36)}  # as payloads
    assert spread.put_many(large) == list(large)
    assert sizes_by_shard(shards) == [13, 13, 13]

    same = other.staging_map(shared_name="spread")
    stats = same.stats()
    assert (stats.partitioned, stats.size, stats.total_put) == (True, 39, 39)
    assert [(each.shared_name, each.size) for each in other.stats().maps] == [("spread", 39)]
    assert [same.pop(key)[1]["value"] for key in range(-3, 3)] == list(range(-3, 3))
    assert [same.peek(key)[1] for key in range(3, 30)] == list(range(3, 30))
    assert all(np.array_equal(same.pop(key)[1], value) for key, value in large.items())
    assert other.map_clear(shared_name="spread") == ts.MapClearResult(found=True, dropped_items=27, dropped_bytes=216)
    assert other.stats().held_bytes == 0


def test_chosen_keys_are_distinct_and_found_again(shards, spread):
    keys = [spread.put(None, serial) for serial in range(30)]
    keys += spread.put_many([(None, 30), (1000, 31), (None, 32), (1001, 33)])
    assert len(set(keys)) == 34 and min(sizes_by_shard(shards)) >= 10
    assert [spread.pop(key)[1] for key in keys] == list(range(34))


@pytest.mark.parametrize("shard", range(3))
def test_a_pop_of_any_key_finds_an_item_wherever_it_is_or_comes(session, spread, shard, wait_until):
    first, second = keys_on(shard, 2)
    spread.put(first, 1.0)
    assert spread.pop(timeout=0) == (first, 1.0)
    with pytest.raises(ts.errors.DeadlineExceeded, match="no item"):
        spread.pop(timeout=0.05)
    waiting = session.submit(spread.pop)
    wait_until(lambda: session.stats().waiters == 3)
    assert spread.stats().waiting_consumers == 1
    spread.put(second, 2.0)
    assert waiting.result() == (second, 2.0)
    wait_until(lambda: session.stats().waiters == 0)


def test_each_shards_items_come_in_their_order(session):
    ordered = session.staging_map(shared_name="spread", partitioned=True, ordered=True)
    ordered.put_many([(key, key) for key in reversed(range(30))])
    popped = [ordered.pop()[0] for _ in range(30)]
    for shard in range(3):
        assert [key for key in popped if key in keys_on(shard, 10)] == keys_on(shard, 10)


@pytest.mark.parametrize("length", [1, 10_000])
def test_a_batch_is_gathered_from_several_shards_and_holds_nothing_while_it_waits(session, spread, length, wait_until):
    spread.put_many([(key, np.full(length, key)) for key in range(8)])
    batch = session.submit(spread.pop_many, 9)
    wait_until(lambda: session.stats().waiters == 3)
    assert (spread.size(), spread.stats().taken) == (8, 0)
    spread.put(8, np.full(length, 8))
    assert sorted((key, item.sum()) for key, item in batch.result()) == [(key, key * length) for key in range(9)]
    assert (spread.stats().total_popped, session.stats().held_bytes) == (9, 0)


def test_a_take_from_several_shards_goes_back_or_is_committed(spread):
    spread.put_many([(key, key) for key in range(6)])
    with pytest.raises(ZeroDivisionError), spread.take(6):
        assert (spread.size(), spread.stats().taken) == (0, 6)
        raise ZeroDivisionError
    with spread.take(5, timeout=0) as items:
        assert len(items) == 5
    assert {key for key, _ in items} | {spread.pop()[0]} == set(range(6))


def test_a_take_goes_back_when_its_session_ends_or_its_time_passes(shards, spread, transport, wait_until):
    spread.put_many([(key, key) for key in range(6)])
    with pytest.raises(ts.errors.Aborted) as raised, spread.take(6, give_back_after=0.2):
        wait_until(lambda: spread.size() == 6)
    assert raised.value.reason == "TAKE_ENDED"
    leaver = ts.connect(shards.servers[1].target, transport=transport)
    taking = leaver.staging_map(shared_name="spread").take(6)
    taking.__enter__()
    leaver.close()
    wait_until(lambda: spread.size() == 6)


def test_a_cancelled_wait_leaves_nothing(session, spread, wait_until):
    waiting = session.submit(spread.pop_many, 2)
    wait_until(lambda: session.stats().waiters == 3)
    assert waiting.cancel()
    wait_until(lambda: session.stats().waiters == 0)
    spread.put_many([(0, 0), (1, 1)])
    assert spread.size() == 2


def test_competing_consumers_share_the_items_and_stop_when_the_map_is_closed(shards, session, transport, threads):
    spread = session.staging_map(shared_name="spread", partitioned=True, capacity=8)

    def consume(shard, way):
        got = []
        with ts.connect(shards.servers[shard].target, transport=transport) as own:
            staging = own.staging_map(shared_name="spread")
            if way == "iterate":
                return [key for key, _ in staging]
            with pytest.raises(ts.errors.OutOfRange):
                while True:
                    got += [key for key, _ in (staging.pop_many(7) if way == "batch" else [staging.pop()])]
        return got

    consumers = [threads.submit(consume, n % 3, way) for n, way in enumerate(["batch", "batch", "one", "iterate"])]
    for key in range(400):
        spread.put(key, key)
    spread.close()
    assert sorted(key for consumer in consumers for key in consumer.result()) == list(range(400))


def test_limits_hold_on_each_shard(session):
    bounded = session.staging_map(shared_name="spread", partitioned=True, capacity=2)
    *fitting, extra = keys_on(1, 3)
    bounded.put_many([(key, 0) for key in (*fitting, *keys_on(2, 1))])
    with pytest.raises(ts.errors.DeadlineExceeded, match=r"no room.*1 of the 2 items went to other shards"):
        bounded.put_many([(extra, 0), (keys_on(0, 1)[0], 0)], timeout=0)
    assert (bounded.stats().capacity, bounded.size()) == (2, 4)
    with pytest.raises(ts.errors.InvalidArgument, match="capacity is 2"):
        bounded.pop_many(3)


def test_a_batch_that_a_full_partition_keeps_from_forming_is_an_error(session):
    small = session.staging_map(shared_name="spread", partitioned=True, memory_limit=16)
    *fitting, extra = keys_on(1, 3)
    small.put_many([(key, 0) for key in fitting])
    blocked = session.submit(small.put, extra, 0)
    with pytest.raises(ts.errors.ResourceExhausted, match="cannot gather 3"):
        small.pop_many(3)
    small.pop()
    assert blocked.result() == extra


def test_a_consumer_may_start_before_anyone_partitions_the_map(session, other, wait_until):
    early = other.staging_map(shared_name="spread", capacity=5)
    waits = [other.submit(early.pop, key) for key in range(3)]
    wait_until(lambda: session.stats().waiters == 3)
    spread = session.staging_map(shared_name="spread", partitioned=True)
    spread.put_many([(key, -key) for key in range(4)])
    assert [wait.result() for wait in waits] == [(0, 0), (1, -1), (2, -2)]
    assert (early.pop(), spread.stats().capacity) == ((3, -3), 5)


def test_partitioning_is_a_setting_that_must_agree(session, other):
    whole = session.staging_map(shared_name="spread")
    whole.put(1, 1)
    with pytest.raises(ts.errors.FailedPrecondition, match="before the first put"):
        other.staging_map(shared_name="spread", partitioned=True)
    assert whole.pop() == (1, 1)
    other.staging_map(shared_name="spread", partitioned=True).put_many([(key, key) for key in range(3)])
    with pytest.raises(ts.errors.FailedPrecondition, match="partitioned=False") as raised:
        session.staging_map(shared_name="spread", partitioned=False)
    assert (raised.value.reason, whole.size()) == ("MAP_SETTINGS_DIFFER", 3)
    with pytest.raises(ts.errors.InvalidArgument, match="shared_name"):
        session.staging_map(partitioned=True)

    whole.delete()
    assert session.stats().maps == ()
    whole.put_many([(key, key) for key in range(3)])
    assert [(each.partitioned, each.size) for each in session.stats().maps] == [(False, 3)]


def test_handles_parts_and_versions_reach_their_shards(session, spread):
    handle = session.put(np.arange(10_000))
    for key in range(3):
        spread.put(key, {"a": handle}, fields=["a", "b"])
        assert spread.incomplete_size() == 1
        spread.put(key, {"b": key}, fields=["a", "b"])
        seen = spread.peek_newer(key)
        assert (seen.item["a"].sum(), seen.item["b"]) == (49_995_000, key)
        newer = session.submit(spread.peek_newer, key, seen.version)
        spread.put(key, 7, replace=True)
        assert newer.result().item == 7


def test_a_single_server_ignores_the_setting(_shared_server):
    with ts.connect(_shared_server.target) as session:
        staging = session.staging_map(shared_name="spread", partitioned=True)
        staging.put(1, 2)
        assert (staging.stats().partitioned, staging.pop()) == (False, (1, 2))
        staging.delete()


def test_a_refused_call_does_not_partition_the_map(session):
    whole = session.staging_map(shared_name="spread", capacity=5)
    with pytest.raises(ts.errors.FailedPrecondition, match="capacity=5"):
        session.staging_map(shared_name="spread", capacity=6, partitioned=True)
    assert not whole.stats().partitioned


def test_a_futures_callback_may_make_a_blocking_call(session, spread):
    sizes = queue.SimpleQueue()
    for key in range(3):
        session.submit(spread.peek, key).add_done_callback(lambda _: sizes.put(spread.size()))
        spread.put(key, key)
        assert sizes.get(timeout=30) == key + 1


@pytest.mark.parametrize(("count", "width"), [(7, 1), (60, 64), (1000, 64), (30, 5000), (12, 2**17)])
def test_batches_of_every_size_spread_and_come_together(spread, count, width):
    assert spread.put_many([(key, np.full(width, key)) for key in range(count)]) == list(range(count))
    stated = np.arange(-1, -count - 1, -1)
    assert spread.put_batch(np.repeat(stated[:, None], width, 1), stated).tolist() == stated.tolist()
    chosen = spread.put_batch(np.zeros((count, width), int)).tolist()
    assert [each.tolist() for _, each in spread.peek_many(chosen)] == [[0] * width] * count
    assert sorted(spread.keys()) == sorted({*range(-count, count), *chosen}) and spread.size() == 3 * count
    assert [key in spread for key in (-1, chosen[-1], -count - 1)] == [True, True, False]
    with spread.take_batch(count) as first:
        rest = spread.pop_batch(2 * count)
    keys, rows = np.concatenate([first.keys, rest.keys]), np.concatenate([first.data, rest.data])
    assert len(set(keys)) == 3 * count and (rows == np.where(np.isin(keys, chosen), 0, keys)[:, None]).all()


def test_a_batch_from_several_shards_is_padded_or_stays(spread):
    spread.put_many({key: {"tokens": np.ones(key + 1)} for key in range(3)})
    with pytest.raises(ts.errors.InvalidArgument, match="field 'tokens'"):
        spread.pop_batch(3)
    assert spread.stats().fields["tokens"].shape == (None,)
    batch = spread.pop_batch(3, pad=0, timeout=30)
    assert batch.data["tokens"].sum(1).tolist() == batch.lengths["tokens"].tolist() == (batch.keys + 1).tolist()


def test_a_consumer_lingers_for_every_shard(session, spread, wait_until):
    spread.put(0, 0)
    popping = session.submit(spread.pop_batch, 6, linger=3600)
    wait_until(lambda: spread.stats().waiting_consumers)
    spread.put_batch(np.arange(1, 8), range(1, 8))
    assert len(popping.result(30)) == 6
    assert len(spread.pop_batch(6, linger=0.01)) == 2


def test_a_consumer_that_has_stopped_waiting_holds_up_no_other(session, other, wait_until):
    """Its watches on the other shards are still there, ahead of the other's."""
    consumers = [(each, each.staging_map(shared_name="spread", partitioned=True)) for each in (session, other)]
    for turn, key in enumerate(keys_on(shard, 1)[0] for shard in (0, 1, 2, 1, 1, 0, 0, 2)):
        client, spread = consumers[turn % 2]
        waiting = client.submit(spread.pop)
        wait_until(lambda: session.stats().waiters)
        consumers[0][1].put(key, turn)
        assert waiting.result(30) == (key, turn)
    wait_until(lambda: not session.stats().waiters)


def test_puts_stay_with_no_shard_whose_partition_is_small(session, wait_until):
    spread = session.staging_map(shared_name="spread", partitioned=True, capacity=1)
    waiting = session.submit(spread.pop)
    wait_until(lambda: session.stats().waiters >= 3)
    spread.put(None, 0)
    waiting.result()
    for number in range(3):
        spread.put(None, number, timeout=0)
    assert spread.size() == 3


def test_puts_go_round_the_shards_while_a_consumer_keeps_up(session, wait_until):
    spread, placement, shards = session.staging_map(shared_name="spread", partitioned=True), Placement(3), []
    for number in range(100):
        waiting = session.submit(spread.pop)
        wait_until(lambda: session.stats().waiters >= 3)
        shards.append(placement.shard_of_key(spread.put(None, number)))
        assert waiting.result()[1] == number
    assert set(shards) == {0, 1, 2} and sum(map(int.__ne__, shards, shards[1:])) < 50
