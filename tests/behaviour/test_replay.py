"""Replay buffers, on every transport and through a cluster."""

import asyncio
import collections
import pickle

import numpy as np
import pytest

import tensorsession as ts
from tensorsession import errors

Step = collections.namedtuple("Step", "obs action")


def numbered(start, stop):
    numbers = np.arange(start, stop)
    return {"n": numbers, "frame": numbers[:, None].repeat(300, 1).astype(np.float32)}


def test_any_nest_comes_back_as_columns(session):
    replay = session.replay_buffer("r", sampler="fifo", python_types=True)
    item = {"step": Step(np.eye(2, dtype="float16"), 3), "text": "é", "none": None, "done": True, 7: np.zeros((0, 2))}
    first = replay.add(item)
    second = replay.add(dict(reversed((item | {"text": "longer", "done": False}).items())))
    sample = replay.sample(2)
    assert sample.keys.tolist() == [first, second] and len(sample) == 2
    data = sample.data
    assert (data["text"], data["done"], data["none"], data["step"].action) == (
        ["é", "longer"],
        [True, False],
        None,
        [3, 3],
    )
    np.testing.assert_array_equal(data["step"].obs, np.stack([item["step"].obs] * 2), strict=True)
    assert data[7].shape == (2, 0, 2)
    data["step"].obs[:] = sample.keys[:] = sample.weights[:] = 0
    assert replay.sample(1).data["step"].obs.any()


@pytest.mark.parametrize(
    ("item", "named"),
    [
        ({"n": 1}, "lacks field 'frame'"),
        ({"n": 1, "frame": np.zeros(300, "f4"), "x": 1}, "has field 'x'"),
        ({"n": 1, "frame": np.zeros(299, "f4")}, r"field 'frame' is float32 \(299,\)"),
        ({"n": 0.5, "frame": np.zeros(300, "f4")}, "field 'n' is float"),
    ],
)
def test_an_item_that_does_not_match_is_refused_by_name(session, item, named):
    replay = session.replay_buffer("r")
    replay.add_batch(numbered(0, 2))
    with pytest.raises(errors.InvalidArgument, match=named):
        replay.add(item)
    with replay.writer() as writer, pytest.raises(errors.InvalidArgument, match=named):
        writer.append(item)
    assert replay.clear().dropped_items == 2
    assert replay.add(item) == 2


def test_settings_are_unset_until_stated_and_then_fixed(session, other):
    actor = other.replay_buffer("r")
    actor.add_batch(numbered(0, 10))
    learner = session.replay_buffer("r", capacity=4, sampler=" LIFO", memory_limit="1 mib")
    assert learner.sample(4).data["n"].tolist() == [9, 8, 7, 6]
    stats = actor.stats()
    assert (stats.capacity, stats.sampler, stats.evict, stats.size, stats.total_evicted) == (4, "lifo", None, 4, 6)
    assert stats.fields["frame"].shape == (300,) and stats.held_bytes == 4 * 1208
    with pytest.raises(errors.FailedPrecondition, match=r"capacity=4.*capacity=5"):
        other.replay_buffer("r", capacity=5)


def test_bad_priorities_refuse_the_whole_call(session):
    replay = session.replay_buffer("r", sampler="prioritized", priority_exponent=1, capacity=2)
    keys = replay.add_batch(numbered(0, 3), [9, 1, 3])
    for bad in (-1, np.nan, np.inf):
        with pytest.raises(errors.InvalidArgument, match="priority 1 is"):
            replay.set_priorities(keys[1:], [5, bad])
        with pytest.raises(errors.InvalidArgument, match="priority 1 is"):
            replay.add_batch(numbered(0, 2), [5, bad])
    replay.set_priorities([keys[0], -1, 10**12], 100)
    sample = replay.sample(50, beta=0.5)
    np.testing.assert_allclose(sample.probabilities, np.where(sample.keys == keys[1], 0.25, 0.75))
    np.testing.assert_allclose(sample.weights, np.where(sample.keys == keys[1], 1, 3**-0.5))
    newest = replay.add({"n": 3, "frame": np.zeros(300, "f4")})
    sample = replay.sample(50)
    np.testing.assert_allclose(sample.probabilities, np.where(sample.keys == newest, 0.75, 0.25))


def test_samplers_wait_for_min_size_and_stats_say_so(session, park):
    replay = session.replay_buffer("r", min_size=3)
    replay.add_batch(numbered(0, 2))
    with pytest.raises(errors.DeadlineExceeded, match="has 2 items, and min_size is 3"):
        replay.sample(1, timeout=0)
    waiting = park(replay.sample, 8)
    assert (replay.stats().waiting_samplers, replay.stats().total_sampled) == (1, 0)
    assert "min_size" in replay.stats().waiting_for
    replay.add_batch(numbered(2, 3))
    assert len(waiting.result()) == 8


def test_the_side_that_is_ahead_waits(session, park):
    replay = session.replay_buffer("r", min_size=10, samples_per_insert=2, tolerance=6)
    replay.add_batch(numbered(0, 13))
    adding = park(replay.add_batch, numbered(13, 15))
    assert "holds inserters back" in replay.stats().waiting_for
    replay.sample(3)
    assert replay.size() == 13
    replay.sample(1)
    assert adding.result().tolist() == [13, 14]
    replay.sample(12)
    sampling = park(replay.sample, 2)
    replay.add_batch(numbered(15, 16))
    assert len(sampling.result()) == 2


def test_what_must_deadlock_is_refused(session, park):
    for settings in (
        {"min_size": 11, "capacity": 10},
        {"samples_per_insert": 4, "tolerance": 3},
        {"samples_per_insert": 2, "max_times_sampled": 1},
    ):
        with pytest.raises(errors.InvalidArgument, match="for ever"):
            session.replay_buffer("r", **settings)
    replay = session.replay_buffer("r", capacity=50, samples_per_insert=1, tolerance=5, max_times_sampled=9)
    replay.add_batch(numbered(0, 1))
    for never in (
        lambda: replay.sample(11),
        lambda: replay.add_batch(numbered(0, 11)),
        lambda: replay.sample(1, window=51),
    ):
        with pytest.raises(errors.InvalidArgument, match="for ever"):
            never()
    sampling = park(replay.sample, 8)
    with pytest.raises(errors.InvalidArgument, match="8 items beside a sample of 8"):
        replay.add_batch(numbered(0, 8))
    replay.add_batch(numbered(0, 3))
    assert len(sampling.result()) == 8


def test_a_cancelled_wait_takes_and_leaves_nothing(session, park, wait_until):
    replay = session.replay_buffer("r", samples_per_insert=1, tolerance=2, max_times_sampled=1)
    assert park(replay.sample, 1).cancel()
    wait_until(lambda: not session.stats().waiters)
    replay.add_batch(numbered(0, 3))
    assert park(replay.add_batch, numbered(3, 5)).cancel()
    wait_until(lambda: not session.stats().waiters)
    assert (replay.size(), session.stats().held_bytes) == (3, 3 * 1208)


def test_a_closed_buffer_gives_what_it_has_and_then_ends(session, park):
    replay = session.replay_buffer("r", sampler="fifo", max_times_sampled=1)
    replay.add_batch(numbered(0, 5))
    replay.close()
    with pytest.raises(errors.FailedPrecondition, match="closed"):
        replay.add_batch(numbered(0, 1))
    assert [sample.data["n"].tolist() for sample in replay.batches(2, prefetch=0)] == [[0, 1], [2, 3], [4]]
    replay.clear()
    waiting = park(replay.sample, 1)
    replay.delete()
    with pytest.raises(errors.Aborted, match="deleted"):
        waiting.result()


@pytest.mark.parametrize("compression", ["none", "lz4"])
def test_windows_keep_to_one_episode_of_one_writer(session, compression):
    replay = session.replay_buffer("r", compression=compression, seed=0)
    with replay.writer() as one, replay.writer() as two:
        for step in range(12):
            for who, writer in enumerate((one, two)):
                writer.append({"at": 100 * who + step, "frame": np.full(2000, step, np.uint8)})
                writer.flush()
            if step == 6:
                one.end_episode()
    clips = replay.sample(200, window=5)
    assert (
        clips.data["frame"].shape == (200, 5, 2000) and (clips.data["frame"][..., -1] == clips.data["at"] % 100).all()
    )
    assert (np.diff(clips.data["at"]) == 1).all()
    assert set(clips.data["at"][:, 0].tolist()) == {0, 1, 2, 7, *range(100, 108)}
    np.testing.assert_allclose(clips.probabilities, 1 / 12)
    assert (replay.stats().held_bytes < 24 * 200) == (compression == "lz4")
    with pytest.raises(errors.DeadlineExceeded, match="no episode has 13"):
        replay.sample(1, window=13, timeout=0)


def test_a_writer_fits_its_batches_to_the_rate_limit(session, threads):
    replay = session.replay_buffer("r", samples_per_insert=2, tolerance=8, min_size=4)

    def write():
        with replay.writer() as writer:
            for step in range(100):
                writer.append(step)
        replay.close()

    writing = threads.submit(write)
    assert sum(map(len, replay.batches(4, window=2))) == 2 * (100 - 4) + 8
    writing.result()


def test_asyncio_and_a_pickle(session, server, transport):
    async def use():
        async with ts.aio.connect(server.target, transport=transport) as own:
            replay = await own.replay_buffer("r", sampler="shuffle", max_times_sampled=1)
            async with replay.writer() as writer:
                for step in range(6):
                    await writer.append(step)
            await replay.set_priorities([await replay.add(6)], [2])
            await replay.close()
            return [number async for sample in replay.batches(3) for number in sample.data.tolist()]

    copy = pickle.loads(pickle.dumps(session.replay_buffer("r")))
    assert sorted(asyncio.run(use())) == list(range(7))
    assert copy.stats().total_retired == 7
