"""Commits with outputs, consumer groups, takes by field, whole groups, and bad and stale items."""

import asyncio
import collections
import dataclasses
import pickle
import threading

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors

HERE = "{pipeline}"


@pytest.fixture
def open_map(session):
    return lambda name, **settings: session.staging_map(shared_name=name, container=HERE, **settings)


def drained(staging):
    return dict(staging.pop_many(staging.size())) if staging.size() else {}


def fail(staging, count=1, **options):
    with pytest.raises(ZeroDivisionError), staging.take(count, timeout=0, **options) as items:
        raise ZeroDivisionError("bad \udc80 item")
    return [key for key, _ in items], items.attempts


def move(source, target, count=1, copies=1, ready=lambda: None, **options):
    with source.take(count, **options) as items:
        for _, item in items * copies:
            items.put(target, None, item)
        ready()


def test_outputs_come_with_the_commit_and_not_without_it(open_map, session):
    source, target, audit = open_map("in"), open_map("out"), open_map("audit")
    source.put_batch({"x": np.arange(4)})
    buffer = np.zeros(100_000)
    for fails in (True, False):
        try:
            with source.take(4) as items:
                assert items.attempts == [2 - fails] * 4 and isinstance(items, list)
                for key, item in items:
                    buffer[:] = item["x"]
                    items.put(target, key, {"large": buffer}, fields=["large", "small"])
                items.put_batch(audit, {"key": [key for key, _ in items]})
                assert (target.incomplete_size(), audit.size()) == (0, 0)
                if fails:
                    raise KeyError
        except KeyError:
            assert (source.size(), target.incomplete_size(), audit.size()) == (4, 0, 0)
    for key in range(4):
        target.put(key, {"small": 1}, fields=["large", "small"])
    assert {key: item["large"][-1] for key, item in drained(target).items()} == {0: 0, 1: 1, 2: 2, 3: 3}
    assert audit.pop_batch(4).data["key"].tolist() == [0, 1, 2, 3]
    assert session.stats().held_bytes == 0
    with pytest.raises(errors.Aborted, match="has ended"):
        items.put(audit, None, 1)
    assert [key for key, _ in pickle.loads(pickle.dumps(items))] == [0, 1, 2, 3]


@pytest.mark.parametrize("fault", ["exists", "twice", "closed", "too many", "timeout"])
def test_one_refused_output_refuses_the_whole_commit(open_map, session, fault):
    source, good, bad = open_map("in"), open_map("good"), open_map("bad", capacity=3)
    source.put(0, 0)
    bad.put(7, 0)
    keys, error = {
        "exists": ([7], errors.AlreadyExists),
        "twice": ([1, 1], errors.AlreadyExists),
        "closed": ([1], errors.FailedPrecondition),
        "too many": ([1, 2, 3, 4], errors.InvalidArgument),
        "timeout": ([1, 2, 3], errors.DeadlineExceeded),
    }[fault]
    if fault == "closed":
        bad.close()
    before = session.stats().held_bytes
    with pytest.raises(error, match="bad"), source.take() as items:
        items.put(good, None, np.ones(5))
        for key in keys:
            items.put(bad, key, 1, timeout=0.01)
    assert (source.size(), good.size(), bad.keys(), session.stats().held_bytes) == (1, 0, [7], before)


def test_a_full_map_holds_the_commit_back_and_the_take_does_not_lapse(open_map, threads, wait_until, park):
    source, target, clock = open_map("in"), open_map("out", capacity=1), open_map("clock", expire_after=1.2)
    source.put(0, 5)
    target.put(0, 0)
    producer = park(target.put, 99, 0)
    moving = threads.submit(move, source, target, give_back_after=1)
    wait_until(lambda: target.stats().waiting_producers == 2)
    clock.put(0, 0)
    wait_until(lambda: clock.stats().total_expired)
    assert source.stats().taken == 1
    assert [target.pop()[1], target.pop()[1], target.pop()[0]] == [0, 5, 99]
    moving.result(30), producer.result(30)
    assert (source.size(), source.stats().taken) == (0, 0)


def test_a_take_can_go_back_into_its_own_full_map_under_its_own_key(open_map):
    states = open_map("states", capacity=2)
    states.put_many([(0, 10), (1, 20)])
    with states.take() as items:
        items.put(states, items[0][0], items[0][1] + 1)
    assert drained(states) == {1: 20, 0: 11}


def test_a_cycle_of_full_maps_turns_if_it_can(open_map, threads):
    left, right = open_map("left", capacity=1), open_map("right", capacity=1)
    left.put(None, 1), right.put(None, 2)
    both = threading.Barrier(2)
    for moving in [threads.submit(move, *pair, ready=both.wait) for pair in ((left, right), (right, left))]:
        moving.result(30)
    assert (list(drained(left).values()), list(drained(right).values())) == ([2], [1])


def test_one_item_goes_back_and_the_rest_are_committed(open_map):
    source = open_map("in")
    source.put_batch(np.arange(40))
    with source.take_batch(30) as batch:
        batch.give_back(batch.keys[batch.data % 10 == 3])
        with pytest.raises(errors.InvalidArgument, match="key 35 is not among"):
            batch.give_back(35)
    assert type(pickle.loads(pickle.dumps(batch))) is ts.Batch
    with source.take(4) as items:
        assert ([key for key, _ in items], items.attempts) == ([3, 13, 23, 30], [2, 2, 2, 1])
        items.give_back(13)
    assert source.keys()[:2] == [13, 31]


def test_each_consumer_group_gets_each_item_once_and_it_is_stored_once(open_map, session, other):
    staging = open_map("m", consumer_groups=["a", "b"])
    staging.put_batch(np.arange(1000.0).reshape(10, 100))
    theirs = other.staging_map(shared_name="m", container=HERE)
    with staging.take(4, consumer_group="a") as first, theirs.take_batch(6, consumer_group="a") as second:
        assert [key for key, _ in first] + second.keys.tolist() == list(range(10))
        with theirs.take(3, consumer_group="b") as same:
            assert [item[0] for _, item in same] == [0, 100, 200]
        groups = staging.stats().consumer_groups
        assert [(each.backlog, each.taken, each.oldest_wait > 0) for each in groups.values()] == [(0, 10, 0), (7, 0, 1)]
        assert session.stats().held_bytes == 8000
    assert (staging.size(), staging.stats().total_popped) == (7, 3)
    with pytest.raises(errors.DeadlineExceeded, match="no backlog"), staging.take(consumer_group="a", timeout=0):
        pass
    staging.close()
    assert [key for key, _ in staging.items(consumer_group="b", prefetch=2)] == list(range(3, 10))
    assert session.stats().held_bytes == 0


def test_consumers_of_a_map_with_groups_must_name_one_of_them(open_map, park):
    staging = open_map("m")
    early = park(staging.pop)
    open_map("m", consumer_groups=["b", "a"])
    open_map("m", consumer_groups=("a", "b")).put(0, 0)
    for call in (early.result, staging.pop, lambda: staging.pop(0), lambda: move(staging, staging)):
        with pytest.raises(errors.FailedPrecondition, match=r"'a', 'b'.*consumer_group"):
            call()
    with pytest.raises(errors.InvalidArgument, match="'c' is no consumer group"):
        move(staging, staging, consumer_group="c")
    with pytest.raises(errors.FailedPrecondition, match="consumer_groups="):
        open_map("m", consumer_groups=["a"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"consumer_groups": "train"}, "list of names"),
        ({"consumer_groups": ["a", "a"]}, "different names"),
        ({"max_attempts": 3}, "stated together"),
        ({"dead_letter": "failed"}, "stated together"),
        ({"max_attempts": 3, "dead_letter": "m"}, "another map"),
        ({"expire_after": 0}, "more than 0"),
    ],
)
def test_bad_settings_make_no_map(open_map, session, settings, message):
    with pytest.raises(errors.InvalidArgument, match=message):
        open_map("m", **settings)
    assert not session.stats().maps


@pytest.mark.parametrize("count", [3, 600])
def test_a_take_waits_for_the_fields_that_another_group_adds(open_map, threads, wait_until, count):
    staging = open_map("m", consumer_groups=["reward", "train"], python_types=True)
    for key in range(count):
        staging.put(key, {"prompt": f"p{key}", "tokens": np.arange(key % 5), "info": {"step": key}})
    staging.close()

    def train():
        with staging.take_batch(count, consumer_group="train", fields=["info", "tokens", "reward"], pad=-1) as batch:
            return batch

    training = threads.submit(train)
    wait_until(lambda: staging.stats().consumer_groups["train"].waiting_consumers)
    for _ in range(3):
        with staging.take(count // 3, consumer_group="reward", fields=["prompt"]) as items:
            for key, item in items:
                assert item == {"prompt": f"p{key}"}
                items.add_fields(key, {"reward": key / 2})
                items.add_fields(key, {"info": {"judge": "length"}})
    batch = training.result(30)
    assert batch.data["info"] == {"step": list(range(count)), "judge": ["length"] * count}
    assert batch.data["reward"] == [key / 2 for key in range(count)] and "prompt" not in batch.data
    assert batch.lengths["tokens"].tolist() == [key % 5 for key in range(count)]
    with pytest.raises(errors.OutOfRange):
        train()


def test_fields_are_added_once_and_only_where_someone_can_read_them(open_map):
    staging = open_map("m", consumer_groups=["a", "b"])
    staging.put_batch({"x": np.arange(20), "deep": {"y": np.arange(20)}})
    for clash in ({"x": np.zeros(20)}, {"deep": np.zeros(20)}, {"x": {"z": np.zeros(20)}}, (np.zeros(20),)):
        with pytest.raises(errors.InvalidArgument, match="item 0"), staging.take_batch(20, consumer_group="a") as batch:
            batch.add_fields({"fine": np.ones(20)})
            batch.add_fields(clash)
    with staging.take_batch(20, consumer_group="a") as batch:
        assert list(batch.data) == ["x", "deep"] and set(batch.attempts) == {5}
        batch.add_fields(batch.keys[::-1], {"z": np.arange(20)})
        batch.give_back(4)
    with staging.take_batch(20, min_count=1, consumer_group="b", fields=["z"]) as batch:
        assert (batch.keys + batch.data["z"]).tolist() == [19] * 19
    plain = open_map("plain")
    plain.put(0, {"x": 0})
    with pytest.raises(errors.InvalidArgument, match="consumer_groups"), plain.take() as items:
        items.add_fields(0, {"y": 1})


def test_a_group_can_take_an_item_in_parts_once_it_has_the_fields(open_map, session):
    staging = open_map("m", consumer_groups=["generate", "train"])
    names = ["prompt", "response", "label"]
    staging.put(5, {"prompt": [1]}, fields=names)
    with staging.take(consumer_group="generate", fields=["prompt"], timeout=0) as items:
        items.add_fields(5, {"response": [2], "seconds": 3})
    with pytest.raises(errors.DeadlineExceeded, match="missing from 1 item"):
        move(staging, staging, consumer_group="train", timeout=0)
    staging.put(5, {"label": 4}, fields=names)
    with staging.take(consumer_group="train", timeout=0) as items:
        assert items == [(5, {"prompt": 1, "response": 2, "label": 4, "seconds": 3})]
    assert session.stats().held_bytes == 0


def test_fields_are_chosen_from_any_nest_and_others_wait(open_map):
    @dataclasses.dataclass
    class Step:
        obs: object
        done: object

    staging = open_map("m")
    pair = collections.namedtuple("Pair", "obs other")
    staging.put_many(enumerate([{"other": 0}, Step({"a": 1, "b": None}, 0), pair((2, 3), 0), {"obs": 4, "a/b": 5}]))
    with staging.take(3, fields=["obs"]) as items:
        assert [item for _, item in items] == [{"obs": {"a": 1, "b": None}}, {"obs": pytest.approx([2, 3])}, {"obs": 4}]
    assert staging.keys() == [0]


def test_only_whole_groups_are_handed_out_in_whatever_order_their_items_came(open_map):
    staging = open_map("m")
    order = np.random.default_rng(0).permutation(np.repeat(np.arange(100), 4))[:-1]
    staging.put_batch({"id": [f"p{each}" for each in order[:50]], "tokens": np.ones((50, 1), int)})
    staging.put_many([(None, {"id": f"p{each}", "tokens": np.ones(each % 3, int)}) for each in order[50:]])
    staging.close()
    seen = []
    with pytest.raises(errors.InvalidArgument, match="all of a group"):  # noqa: SIM117
        with staging.take(8, group_by="id", group_size=4) as items:
            items.give_back(items[0][0])
    with pytest.raises(errors.OutOfRange, match="incomplete groups hold 3 items"):
        while True:
            with staging.take_batch(40, group_by="id", group_size=4, pad=0) as batch:
                ids = batch.data["id"].reshape(-1, 4)
                assert (ids == ids[:, :1]).all() and batch.data["tokens"].sum() == batch.lengths["tokens"].sum()
                seen += ids[:, 0].tolist()
    assert len(set(seen)) == len(seen) == 99
    with pytest.raises(errors.InvalidArgument, match="multiples of group_size"):
        move(staging, staging, 6, group_by="id", group_size=4)


@pytest.mark.parametrize("groups", [None, ["train"]])
def test_incomplete_groups_that_fill_the_map_are_reported(open_map, threads, wait_until, groups):
    staging = open_map("m", capacity=6, consumer_groups=groups)
    staging.put_batch({"id": [0, 0, 1, 1, 2]})
    taking = threads.submit(move, staging, staging, 3, consumer_group=groups and "train", group_by="id", group_size=3)
    wait_until(lambda: staging.stats().waiting_consumers)
    staging.put(None, {"id": 3})
    with pytest.raises(errors.ResourceExhausted, match="incomplete groups hold 6 items, such as 'id'=0 with 2 of 3"):
        taking.result(30)
    assert staging.size() == 6


@pytest.mark.parametrize("max_attempts", [1, 3, 5])
@pytest.mark.parametrize("group", [None, "score"])
def test_only_the_bad_item_of_a_batch_is_condemned(open_map, max_attempts, group):
    groups = group and [group]
    staging = open_map("m", max_attempts=max_attempts, dead_letter="failed", consumer_groups=groups)
    staging.put_batch({"x": np.arange(-5, 11)})
    good, attempts = [], []
    while staging.size():
        try:
            with staging.take_batch(8, consumer_group=group, timeout=0) as batch:
                attempts += batch.attempts[batch.data["x"] == 0].tolist()
                inverses = [1 / x for x in batch.data["x"].tolist()]
            good += inverses
        except ZeroDivisionError:
            pass
    assert sorted(good) == sorted(1 / x for x in range(-5, 11) if x)
    assert attempts == list(range(1, max(2, max_attempts) + 1))
    letter = {"item": {"x": 0}, "key": 5, "attempts": attempts[-1], "consumer_group": group or ""}
    letter["error"] = "ZeroDivisionError: division by zero"
    assert drained(open_map("failed", python_types=True)) == {5: letter}
    assert staging.stats().total_dead_lettered == 1


def test_every_way_to_fail_counts_and_says_why(open_map, server, transport, wait_until):
    staging, failed = open_map("m", max_attempts=1, dead_letter="failed"), open_map("failed", python_types=True)
    staging.put_many([(0, None), (1, (1, "a")), (2, 2), (3, 3), (4, 4), (5, 5)])
    fail(staging)
    with staging.take(2) as items:
        items.give_back(1, ValueError("no reward"))
    with pytest.raises(errors.Aborted), staging.take(give_back_after=0) as items:
        wait_until(lambda: failed.size() == 3)
        items.put(failed, 100, 0)
    with ts.connect(server.target, transport=transport) as dying:
        taking = dying.staging_map(shared_name="m", container=HERE).take()
        taking.__enter__()
    wait_until(lambda: failed.size() == 4)
    letters = drained(failed)
    assert [(key, each["item"]) for key, each in letters.items()] == [(0, None), (1, (1, "a")), (3, 3), (4, 4)]
    assert [letters[key]["error"] for key in (0, 1)] == ["ZeroDivisionError: bad \\udc80 item", "ValueError: no reward"]
    assert "its consumer" in letters[3]["error"] and "its consumer" in letters[4]["error"]


def test_what_a_loop_fetched_ahead_is_no_attempt(open_map):
    staging = open_map("m", max_attempts=1, dead_letter="failed")
    staging.put_batch(np.arange(6))
    for _ in staging.items(prefetch=2):
        break
    assert fail(staging, 5) == ([1, 2, 3, 4, 5], [1] * 5)


def test_old_items_and_abandoned_parts_expire_but_not_while_they_are_taken(open_map, session, wait_until):
    staging = open_map("m")
    staging.put_batch({"x": np.arange(20)})
    staging.put(50, {"x": 0}, fields=["x", "y"])
    with staging.take(2) as items:
        open_map("m", expire_after=0.05)
        staging.put(60, {"x": 1})
        wait_until(lambda: staging.stats().total_expired == 20)
        items.give_back(1)
    stats = staging.stats()
    assert (stats.total_expired, stats.total_popped, stats.size, session.stats().held_bytes) == (21, 1, 0, 0)


def test_drop_below_drops_an_old_policys_items_wherever_they_are(open_map, park):
    staging = open_map("m", capacity=321)
    staging.put_batch({"policy": np.arange(20) % 4})
    staging.put_many([(None, {"policy": np.float16(key % 4), "x": np.zeros(key % 3)}) for key in range(300)])
    staging.put(1000, {"other": 0})
    staging.put(1001, {"policy": 0}, fields=["policy", "x"])
    blocked = park(staging.put, 2000, {"policy": 9})
    with staging.take(2) as items:
        items.give_back(0)
        assert staging.drop_below("policy", 1.0001) == 161
    blocked.result(30)
    assert (staging.stats().total_dropped, staging.size(), staging.incomplete_size()) == (161, 162, 0)
    staging.put(None, {"policy": "new"})
    with pytest.raises(errors.InvalidArgument, match=r"one real number.*nothing was dropped"):
        staging.drop_below("policy", 100)
    assert staging.size() == 163


def test_a_live_consumer_can_ask_for_more_time(open_map, wait_until):
    staging, clock = open_map("m"), open_map("clock", expire_after=1.2)
    staging.put_batch(np.arange(2))
    with staging.take(give_back_after=1) as items:
        items.renew(60)
        clock.put(0, 0)
        wait_until(lambda: clock.stats().total_expired)
    with pytest.raises(errors.Aborted), staging.take(give_back_after=60) as items:
        items.renew(0)
        wait_until(staging.size)
        items.renew()
    assert staging.keys() == [1]


def test_with_asyncio_a_cancelled_commit_leaves_nothing(server, transport):
    async def main():
        async with ts.aio.connect(server.target, transport=transport) as session:
            source = await session.staging_map(shared_name="in", container=HERE, consumer_groups=["a"])
            target = await session.staging_map(shared_name="out", container=HERE, capacity=1)
            await source.put(0, {"x": 1}), await target.put(0, 0)

            async def stage():
                async with source.take_batch(1, consumer_group="a", fields=["x"]) as batch:
                    await batch.renew(60)
                    batch.put_batch(target, batch.data["x"] + 1)

            task = asyncio.create_task(stage())
            while not (await target.stats()).waiting_producers:
                await asyncio.sleep(0.005)
            task.cancel()
            while (await target.stats()).waiting_producers or (await source.stats()).consumer_groups["a"].taken:
                await asyncio.sleep(0.005)
            await target.pop()
            assert (await source.size(), await target.size()) == (1, 0)
            await stage()
            assert (await source.drop_below("x", 5), (await target.pop())[1]) == (0, 2)

    asyncio.run(main())
