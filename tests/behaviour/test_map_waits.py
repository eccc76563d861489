"""Who waits on a map, who goes first, and what a wait that ends early leaves behind."""

import concurrent.futures

import numpy as np
import psutil
import pytest

import tensorsession as ts


def test_a_wait_that_times_out_leaves_nothing(session):
    staging = session.staging_map(capacity=1)
    for wait in (
        staging.pop,
        lambda **timeout: staging.pop(1, **timeout),
        lambda **timeout: staging.peek(1, **timeout),
    ):
        for timeout in (0, 0.02):
            with pytest.raises(ts.errors.DeadlineExceeded):
                wait(timeout=timeout)
    staging.put(1, 1.0, timeout=0)
    with pytest.raises(ts.errors.DeadlineExceeded, match="no room"):
        staging.put(2, np.ones(100_000), timeout=0.02)
    assert (session.stats().held_bytes, session.stats().waiters, staging.pop(timeout=0)) == (8, 0, (1, 1.0))


def test_a_cancelled_wait_leaves_nothing(session, park, wait_until):
    full, empty = session.staging_map(capacity=1), session.staging_map(shared_name="empty")
    full.put(1, 1.0)
    waits = [park(full.put, 2, np.ones(1000)), park(empty.pop), park(empty.pop, 1)]
    assert session.stats().held_bytes == 8008  # a parked put is on the ledger
    assert all(wait.cancel() for wait in waits) and not concurrent.futures.wait(waits, 0).not_done
    wait_until(lambda: session.stats().waiters == 0)
    empty.put(1, 1.0)
    assert (full.pop(), full.size(), empty.size(), session.stats().held_bytes) == ((1, 1.0), 0, 1, 8)


def test_consumers_are_served_in_order_but_a_key_goes_first(session, park):
    staging = session.staging_map()
    first, second, peek, keyed = park(staging.pop), park(staging.pop), park(staging.peek, 1), park(staging.pop, 1)
    for key in (1, 2, 3):
        staging.put(key, key)
    assert [wait.result(30)[0] for wait in (first, second, peek, keyed)] == [2, 3, 1, 1]


def test_a_large_item_is_not_starved_by_small_ones(session, park):
    staging = session.staging_map(memory_limit=100)
    staging.put(0, np.zeros(50, np.uint8))
    large, small = park(staging.put, 1, np.zeros(100, np.uint8)), park(staging.put, 2, np.zeros(1, np.uint8))
    assert [staging.pop(timeout=30)[0] for _ in range(3)] == [0, large.result(30), small.result(30)] == [0, 1, 2]


def test_clear_admits_producers_and_leaves_consumers_waiting(session, park):
    staging = session.staging_map(shared_name="frames", capacity=1)
    staging.put(1, 1)
    producer, consumer = park(staging.put, 2, 2), park(staging.pop, 3)
    session.map_clear(shared_name="frames")
    assert (producer.result(30), staging.pop(), consumer.done()) == (2, (2, 2), False)
    staging.put(3, 3)
    assert consumer.result(30) == (3, 3)


def test_a_thousand_waiters_hold_no_thread_and_delay_nobody(server, session, wait_until):
    staging = session.staging_map()
    threads_before = psutil.Process(server.process.pid).num_threads()
    waits = [session.submit(staging.pop, key) for key in range(1000)]
    wait_until(lambda: staging.stats().waiting_consumers == 1000)
    assert psutil.Process(server.process.pid).num_threads() < threads_before + 20
    assert session.get(session.put([1])).tolist() == [1]
    staging.put_many({key: np.array(-key) for key in range(1000)})
    assert [wait.result(30) for wait in waits] == [(key, -key) for key in range(1000)]


def test_taken_items_go_back_in_order_unless_the_block_completes(session):
    staging = session.staging_map(capacity=3)
    staging.put_many({5: 5, 4: 4, 6: 6})
    with pytest.raises(KeyError), staging.take(count=2) as items:
        assert (items, staging.size(), staging.stats().taken) == ([(5, 5), (4, 4)], 1, 2)
        with pytest.raises(ts.errors.DeadlineExceeded):  # they keep their room
            staging.put(7, 7, timeout=0)
        with pytest.raises(ts.errors.AlreadyExists):  # and their keys
            staging.put(5, 0)
        raise KeyError
    with staging.take(count=2) as items:
        assert items == [(5, 5), (4, 4)]
    assert (staging.pop(), session.stats().held_bytes) == ((6, 6), 0)


def test_a_consumer_that_hangs_loses_its_items_and_is_told(session, other):
    staging = session.staging_map(shared_name="jobs")
    staging.put(1, 1)
    with pytest.raises(ts.errors.Aborted) as raised, staging.take(give_back_after=0.05):
        assert other.staging_map(shared_name="jobs").pop(timeout=30) == (1, 1)
    assert raised.value.reason == "TAKE_ENDED"


def test_a_closed_map_drains_then_stops_and_a_clear_reopens_it(session, park):
    staging = session.staging_map(capacity=3)
    staging.put_many({1: 1, 2: 2, 3: 3})
    producer, keyed = park(staging.put, 4, 4), park(staging.pop, 9)
    staging.close()
    assert (type(producer.exception(30)), type(keyed.exception(30))) == (
        ts.errors.FailedPrecondition,
        ts.errors.OutOfRange,
    )
    assert len(staging.pop_many(2)) == 2
    with pytest.raises(KeyError), staging.take(count=2) as items:
        last = park(staging.pop)  # it waits, since the taken item may come back
        raise KeyError
    assert items == [last.result(30)] == [(3, 3)]
    with pytest.raises(ts.errors.OutOfRange):
        staging.pop()
    staging.clear()
    assert staging.put(1, 1) == 1


def test_deleting_a_map_or_closing_a_session_ends_its_waits(server, session, park, transport):
    staging = session.staging_map(shared_name="m")
    consumer = park(staging.pop)
    staging.delete()
    assert consumer.exception(30).reason == "MAP_DELETED"
    with ts.connect(server.target, transport=transport) as owner:
        guest = ts.connect(server.target, session_id=owner.id, transport=transport)
        consumer = park(guest.staging_map().pop)
    assert isinstance(consumer.exception(30), ts.errors.Cancelled)
    guest.close()


def test_iterating_gives_back_what_it_did_not_hand_out(session):
    staging = session.staging_map()
    staging.put_many([(key, key) for key in range(20)])
    seen = []
    for key, _ in staging.items(prefetch=4):
        seen.append(key)
        if key == 5:
            break
    assert (seen, staging.size(), staging.stats().taken) == ([0, 1, 2, 3, 4, 5], 14, 0)
    staging.close()
    assert [key for key, _ in staging] == list(range(6, 20))
    assert session.stats().held_bytes == 0


def test_iterating_keeps_up_with_a_producer_through_a_map_of_one(session, other, threads):
    def produce(staging):
        for key in range(50):
            staging.put(key, key)
        staging.close()

    threads.submit(produce, other.staging_map(shared_name="narrow", capacity=1))
    assert list(session.staging_map(shared_name="narrow").items(timeout=30)) == [(key, key) for key in range(50)]


def test_a_run_that_times_out_names_the_map_that_it_waited_on(session):
    attrs = {"dtypes": [np.dtype("float32")], "shared_name": "rollouts"}
    unstage = ts.ops.raw("MapUnstage", np.int64(1), np.array([0], np.int32), attrs=attrs)
    for _ in range(4):  # a plan is compiled once it has been used
        with pytest.raises(ts.errors.DeadlineExceeded, match="while it waited on map 'rollouts'"):
            session.run([unstage], timeout=0.05)
