"""What staging maps hold, and in what order."""

import numpy as np
import pytest

import tensorsession as ts


def plain(item):
    if isinstance(item, dict):
        return {name: plain(value) for name, value in item.items()}
    return tuple(map(plain, item)) if isinstance(item, tuple) else (item.dtype.name, item.tolist())


ITEMS = [
    np.arange(3),
    np.array(2.5),
    (np.ones(1),),
    (np.arange(2), np.array(b"x\0", object)),
    {"z": np.arange(2), "a": {"c": np.array(True), "b": {"deep": np.ones((1, 0))}}, "0": np.ones(2, np.float16)},
]


def test_an_item_comes_back_in_its_form(session):
    staging = session.staging_map()
    for item in ITEMS:
        key = staging.put(None, item)
        assert plain(staging.peek(key)[1]) == plain(item)
        got_key, got = staging.pop()
        assert (got_key, plain(got)) == (key, plain(item))
    assert list(got) == ["z", "a", "0"]


def test_batches_keep_their_forms_whether_alike_or_not(session):
    staging = session.staging_map()
    for batch in (ITEMS, *([item] * 3 for item in ITEMS), [np.ones(20_000), np.zeros(20_000)]):
        keys = staging.put_many([(None, item) for item in batch])
        popped = staging.pop_many(len(batch))
        assert [(key, plain(item)) for key, item in popped] == list(zip(keys, map(plain, batch), strict=True))
    assert staging.put_many({9: np.ones(1), -3: np.ones(1)}) == [9, -3]
    assert staging.put_many([]) == [] and session.stats().held_bytes == 16


@pytest.mark.parametrize(("ordered", "order"), [(None, [5, 0, 2**63 - 1, -7]), (True, [-7, 0, 5, 2**63 - 1])])
def test_pop_any_gives_the_oldest_or_the_least(session, ordered, order):
    staging = session.staging_map(ordered=ordered)
    for key in (5, 0, 3, 2**63 - 1, -7):
        staging.put(key, key)
    assert staging.pop(3) == (3, 3)
    assert [staging.pop() for _ in range(4)] == [(key, key) for key in order]


def test_a_present_key_is_refused_and_a_batch_is_all_or_nothing(session):
    staging = session.staging_map()
    staging.put(1, 10)
    for attempt in (
        lambda: staging.put(1, 11),
        lambda: staging.put_many({2: 0, 1: 0}),
        lambda: staging.put_many([(3, 0)] * 2),
    ):
        with pytest.raises(ts.errors.AlreadyExists):
            attempt()
    assert (staging.size(), staging.put(None, 0), staging.pop(1), session.stats().held_bytes) == (1, 2, (1, 10), 8)


def test_an_item_put_in_parts_appears_when_it_is_whole(session, other):
    mine, theirs = (each.staging_map(shared_name="parts", capacity=1) for each in (session, other))
    mine.put(0, 0.0)
    mine.put(4, {"reward": 1.0}, fields=["obs", "reward"], timeout=0)  # parts do not wait for capacity
    assert (mine.size(), mine.incomplete_size()) == (1, 1)
    with pytest.raises(ts.errors.InvalidArgument, match="'reward' of item 4 has been put"):
        theirs.put(4, {"reward": 2.0}, fields=["obs", "reward"])
    with pytest.raises(ts.errors.InvalidArgument, match="disagree"):
        theirs.put(4, {"obs": 2.0}, fields=["obs", "done"])
    theirs.put(4, {"obs": [3]}, fields=["reward", "obs"])
    assert plain(mine.pop(4)[1]) == {"obs": ("int64", [3]), "reward": ("float64", 1.0)}


def test_a_shared_map_outlives_its_session_and_a_private_one_does_not(server, session, transport):
    with ts.connect(server.target, transport=transport) as first:
        first.staging_map(shared_name="m", container="box").put(1, np.int8(1))
        first.staging_map().put(1, np.ones(10))
        assert session.staging_map().size() == session.staging_map(shared_name="m").size() == 0
    assert session.stats().held_bytes == 1
    assert session.staging_map(shared_name="m", container="box").pop() == (1, 1)


def test_settings_are_unset_until_stated_and_must_then_agree(session, other):
    early = other.staging_map(shared_name="m")
    early.put_many({2: 0, 1: 0})
    session.staging_map(shared_name="m", capacity=2, memory_limit="1 kb", ordered=True)
    stats = early.stats()
    assert (stats.capacity, stats.memory_limit, stats.ordered, early.pop()[0]) == (2, 1000, True, 1)
    for setting, both in (({"capacity": 0}, "capacity=2.*capacity=0"), ({"ordered": False}, "True.*False")):
        with pytest.raises(ts.errors.FailedPrecondition, match=both):
            other.staging_map(shared_name="m", **setting)
    early.delete()
    assert (early.stats().capacity, early.size(), session.stats().held_bytes) == (None, 0, 0)


def test_what_can_never_fit_is_an_error_and_not_a_hang(session):
    staging = session.staging_map(capacity=3, memory_limit=100)
    staging.put(0, np.zeros(100, np.uint8))  # an exact fit
    with pytest.raises(ts.errors.ResourceExhausted, match=r"item 1 \(101 bytes\) can never fit.*100 bytes"):
        staging.put(1, np.zeros(101, np.uint8))
    with pytest.raises(ts.errors.InvalidArgument, match="capacity is 3"):
        staging.pop_many(4)
    blocked = session.submit(staging.put, 1, np.zeros(1))
    with pytest.raises(ts.errors.ResourceExhausted, match="cannot gather 2 items"):
        staging.pop_many(2)
    assert (staging.pop()[0], blocked.result(30)) == (0, 1)


def test_clear_drops_everything_and_makes_no_map(session):
    assert session.map_clear(shared_name="m") == ts.MapClearResult(found=False, dropped_items=0, dropped_bytes=0)
    assert session.stats().maps == ()
    staging = session.staging_map(shared_name="m", capacity=5, ordered=True)
    staging.put_many({1: 1.0, 2: 2.0})
    staging.put(3, {"a": 1.0}, fields=["a", "b"])
    with staging.take():
        cleared = session.map_clear(shared_name="m", capacity=99)
        staging.put(1, 5.0)
    assert (cleared.found, cleared.dropped_items, cleared.dropped_bytes) == (True, 3, 24)
    assert (staging.pop(timeout=0), session.stats().held_bytes) == ((1, 5.0), 0)


def test_graph_ops_and_calls_act_on_the_same_map(session):
    staging, attrs = session.staging_map(shared_name="both"), {"shared_name": "both", "dtypes": [np.int64, np.float64]}
    staging.put(1, {"z": 0.5, "a": 7})
    both = np.int32([0, 1])
    assert session.run(ts.ops.raw("MapUnstage", np.int64(1), both, attrs=attrs, outputs=2)).outputs == [7, 0.5]
    session.run([], targets=[ts.ops.raw("MapStage", np.int64(2), both, 8, 1.5, attrs=attrs)])
    assert staging.peek(2) == (2, (8, 1.5))
    session.run([], targets=[ts.ops.raw("MapClear", attrs=attrs)])
    assert staging.size() == 0


def test_a_large_clear_has_freed_everything_when_it_returns(session):
    staging = session.staging_map()
    staging.put_many([(None, np.zeros(1))] * 5500)
    assert (staging.clear().dropped_items, session.stats().held_bytes) == (5500, 0)


def test_a_large_clear_that_is_cancelled_leaves_nothing_on_the_ledger(session, wait_until):
    staging = session.staging_map()
    staging.put_many([(None, np.zeros(1))] * 30_000)
    clearing = session.submit(staging.clear)
    wait_until(lambda: not staging.size())
    clearing.cancel()
    staging.put(0, np.zeros(2))
    wait_until(lambda: session.stats().held_bytes == 16)
