"""Requests with so many parts that the server reads, plans or answers them off its event loop."""

from itertools import pairwise

import numpy as np
import pytest

from support.control_flow import const
from support.graphs import graph, node
from tensorsession import errors

MANY = 5000


def words(count):
    lengths = np.random.default_rng(0).choice([0, 1, 5, 127, 128, 300], count, p=[0.3, 0.3, 0.397, 0.001, 0.001, 0.001])
    return np.array([bytes([number % 256]) * length for number, length in enumerate(lengths)], object)


def chain(prefix, source, length):
    names = [source, *(f"{prefix}{number}" for number in range(length))]
    return [node(name, "Neg", before) for before, name in pairwise(names)]


def test_many_strings_come_back_exact_and_are_counted(session):
    strings = words(100_000).reshape(1000, 100)
    handle = session.put(strings)
    assert session.stats().held_bytes == sum(map(len, strings.flat))
    assert session.get(handle).tolist() == strings.tolist()
    session.delete_session_tensor(handle)
    assert session.stats().held_bytes == 0


@pytest.mark.parametrize("ordered", [False, True])
def test_many_unlike_items_keep_their_keys_order_and_values(session, ordered):
    keys = np.random.default_rng(0).permutation(MANY).tolist()
    values = [{"text": b"x" * (key % 5)} if key % 3 else np.full(key % 7 + 9000 * (key == 30), key) for key in keys]
    staging = session.staging_map(ordered=ordered)
    staging.put_many(list(zip(keys, values, strict=True)))
    wanted = dict(zip(keys, values, strict=True))
    assert len(staging.peek_many(keys)) == MANY
    popped = staging.pop_many(MANY)
    assert [key for key, _ in popped] == (sorted(keys) if ordered else keys)
    for key, value in popped:
        np.testing.assert_equal(value, wanted[key])
    assert staging.stats().held_bytes == 0


def test_a_large_batch_with_one_key_that_is_there_is_refused_whole(session):
    staging = session.staging_map()
    staging.put_batch(np.zeros(MANY), keys=np.arange(MANY) * 2)
    staging.put(-5, 0)
    staging.pop(10)
    odd = (np.arange(MANY) * 2 + 1).tolist()
    for there in (-5, 12, odd[7]):
        with pytest.raises(errors.AlreadyExists, match=f"key {there} "):
            staging.put_many([(key, np.zeros(key % 3)) for key in [*odd, there]])
    assert staging.size() == MANY
    staging.put_many([(key, np.zeros(key % 3)) for key in [*odd, 10]])
    assert staging.size() == 2 * MANY + 1


def test_runs_of_a_large_graph_take_turns_to_plan(session):
    session.extend(graph(const("one", 1), *chain("a", "one", 3001)))
    runs = [session.submit(session.run, [f"a{number}"]) for number in (3000, 2999, 3000, 3000, 3000)]
    assert [run.result().outputs[0] for run in runs] == [-1, 1, -1, -1, -1]


def test_a_session_that_closes_while_it_plans_leaves_nothing(session, other, wait_until):
    before = other.stats().used_bytes
    session.extend(graph(const("one", 1), *chain("a", "one", 5000)))
    assert other.stats().used_bytes > before + 5000 * 800
    for number in (4999, 4998):
        session.submit(session.run, [f"a{number}"])
    session.close()
    wait_until(lambda: other.stats().used_bytes < before)


def test_a_large_graph_with_a_fault_adds_nothing(session):
    session.extend(graph(const("one", 1)))
    with pytest.raises(errors.InvalidArgument, match="missing"):
        session.extend(graph(*chain("a", "one", 1000), node("last", "Neg", "missing")))
    assert session.stats().graph_nodes == 1
