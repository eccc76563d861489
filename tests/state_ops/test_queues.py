"""Queues and staging areas: shuffling, blocking, cancellation, sharing and the ledger."""

import numpy as np
import pytest

import tensorsession as ts
from support.graphs import shape
from support.state_ops import INT32, add, do, fetch, unique_name
from tensorsession import errors

I32 = np.int32


def new_queue(session, op="FIFOQueueV2", shapes=((),), **attributes):
    return add(session, op, component_types=[INT32], shapes=[shape(each) for each in shapes], **attributes)


def put(session, queue, values, **options):
    do(session, "QueueEnqueueManyV2", queue, I32(values), **options)


def take(session, queue, count, op="QueueDequeueManyV2", **options):
    return fetch(session, op, queue, count, component_types=[INT32], **options)


def shuffled(session, **seeds):
    queue = new_queue(session, "RandomShuffleQueueV2", **seeds)
    put(session, queue, range(50))
    return take(session, queue, 50)


def test_a_shuffle_queue_gives_each_element_once_in_the_order_of_its_seed(session):
    order = shuffled(session, seed=3)
    assert order != sorted(order) == list(range(50))
    assert shuffled(session, seed=3) == order
    assert shuffled(session, seed=4) != order
    assert shuffled(session) != shuffled(session)


def test_a_shuffle_queue_keeps_its_minimum_until_it_is_closed(session):
    queue = new_queue(session, "RandomShuffleQueueV2", capacity=10, min_after_dequeue=3)
    put(session, queue, range(5))
    first = take(session, queue, 2)
    with pytest.raises(errors.DeadlineExceeded):
        take(session, queue, 1, timeout=0.05)

    do(session, "QueueCloseV2", queue)

    assert sorted(first + take(session, queue, 9, "QueueDequeueUpToV2")) == [0, 1, 2, 3, 4]
    with pytest.raises(errors.OutOfRange, match="is closed"):
        take(session, queue, 1)


def test_a_dequeue_that_times_out_loses_nothing(session):
    queue = new_queue(session)
    put(session, queue, [1, 2])
    with pytest.raises(errors.DeadlineExceeded):
        take(session, queue, 3, timeout=0.05)
    put(session, queue, [3])
    assert take(session, queue, 3) == [1, 2, 3]


def test_an_enqueue_that_times_out_holds_only_what_went_in(session):
    before = session.stats().held_bytes
    queue = new_queue(session, capacity=2)
    with pytest.raises(errors.DeadlineExceeded):
        put(session, queue, range(5), timeout=0.05)
    assert session.stats().held_bytes == before + 8
    assert take(session, queue, 2) == [0, 1]
    assert session.stats().held_bytes == before


def test_a_batch_may_exceed_the_capacity_and_come_from_another_session(server, session, threads):
    name = unique_name()
    batch = threads.submit(take, session, new_queue(session, capacity=2, shared_name=name), 7)
    with ts.connect(server.target) as producer:
        put(producer, new_queue(producer, capacity=2, shared_name=name), range(9))
        with pytest.raises(errors.InvalidArgument, match="capacity 2, but this node asks for 3"):
            put(producer, new_queue(producer, capacity=3, shared_name=name), [0])
    assert batch.result(timeout=10) == list(range(7))


def test_a_close_can_cancel_a_blocked_enqueue(session, threads, wait_until):
    queue = new_queue(session, capacity=1)
    blocked = threads.submit(put, session, queue, [1, 2])
    wait_until(lambda: fetch(session, "QueueSizeV2", queue) == 1)

    do(session, "QueueCloseV2", queue, cancel_pending_enqueues=True)

    with pytest.raises(errors.Cancelled, match="is closed"):
        blocked.result(timeout=10)
    assert take(session, queue, 2, "QueueDequeueUpToV2") == [1]


def test_a_plain_close_waits_for_a_blocked_enqueue(session, threads, wait_until):
    queue = new_queue(session, capacity=1)
    blocked = threads.submit(put, session, queue, [1, 2, 3])
    wait_until(lambda: fetch(session, "QueueSizeV2", queue) == 1)
    closing = threads.submit(do, session, "QueueCloseV2", queue)

    assert take(session, queue, 9, "QueueDequeueUpToV2") == [1, 2, 3]

    assert (blocked.result(timeout=10), closing.result(timeout=10)) == (None, None)


def test_a_queue_with_no_shared_name_ends_with_its_session(server, session):
    before = session.stats().held_bytes
    with ts.connect(server.target) as other:
        put(other, new_queue(other), range(10))
        assert session.stats().held_bytes == before + 40
    assert session.stats().held_bytes == before


def test_a_padded_batch_that_is_too_large_stays_in_the_queue(session):
    queue = new_queue(session, "PaddingFIFOQueueV2", shapes=[(None, None)])
    for sizes in [(2**24, 0), (0, 2**24)]:
        do(session, "QueueEnqueueV2", queue, np.zeros(sizes, I32))
    with pytest.raises(errors.ResourceExhausted):
        take(session, queue, 2)
    assert fetch(session, "QueueSizeV2", queue) == 2


def test_a_staging_area_keeps_its_limit_and_loses_nothing_to_a_timeout(session, threads):
    before = session.stats().held_bytes
    area = {"shared_name": unique_name(), "memory_limit": 8, "dtypes": [INT32]}
    with pytest.raises(errors.DeadlineExceeded):
        fetch(session, "Unstage", timeout=0.05, **area)
    with pytest.raises(errors.ResourceExhausted, match="12 bytes can never fit"):
        do(session, "Stage", I32([1, 2, 3]), **area)
    do(session, "Stage", I32([1, 2]), **area)
    with pytest.raises(errors.DeadlineExceeded):
        do(session, "Stage", I32([3]), timeout=0.05, **area)
    later = threads.submit(do, session, "Stage", I32([4]), **area)

    assert fetch(session, "Unstage", **area) == [1, 2]
    assert fetch(session, "StagePeek", 0, **area) == [4]

    later.result(timeout=10)
    do(session, "StageClear", **area)
    assert session.stats().held_bytes == before
