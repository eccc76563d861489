"""Each sampler against its formula, with seeds; on one server, and over the partitions of a cluster."""

import numpy as np
import pytest
from scipy import stats

import tensorsession as ts
from tensorsession import errors

COUNT, DRAWS = 60, 30_000
PRIORITIES = np.random.default_rng(0).lognormal(size=COUNT) * (np.arange(COUNT) % 10 > 0)


@pytest.fixture(params=["whole", "partitioned", "partitioned by unary calls"])
def open_buffer(request):
    spread = request.param != "whole"
    target = request.getfixturevalue("shards" if spread else "server").target
    with ts.connect(target, transport="unary" if "unary" in request.param else "auto") as session:
        yield lambda name="r", **settings: session.replay_buffer(name, seed=1, partitioned=spread, **settings)


def fill(replay):
    """In unequal batches, so that shards get unequal parts."""
    return np.concatenate([replay.add_batch(part, PRIORITIES[part]) for part in np.split(np.arange(COUNT), [3, 15])])


def assert_drawn_by(sample, chances):
    np.testing.assert_allclose(sample.probabilities, chances[sample.data])
    counts = np.bincount(sample.data, minlength=len(chances))
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], len(sample) * chances[chances > 0]).pvalue > 0.001


def test_uniform(open_buffer):
    fill(replay := open_buffer())
    sample = replay.sample(DRAWS)
    assert_drawn_by(sample, np.full(COUNT, 1 / COUNT))
    np.testing.assert_allclose(sample.weights, 1)
    assert sample.times_sampled.max() == np.bincount(sample.data).max()


@pytest.mark.parametrize("alpha", [0, 0.6, 1])
def test_prioritized(open_buffer, alpha):
    keys, priorities = fill(replay := open_buffer(sampler="prioritized", priority_exponent=alpha)), PRIORITIES
    for _ in range(2):
        chances = priorities**alpha * (priorities > 0)
        chances /= chances.sum()
        assert_drawn_by(sample := replay.sample(DRAWS, beta=0.4), chances)
        weights = (COUNT * chances[chances > 0]) ** -0.4
        np.testing.assert_allclose(sample.weights, (COUNT * sample.probabilities) ** -0.4 / weights.max())
        replay.set_priorities(keys, priorities := priorities[::-1])
    replay.set_priorities(keys, 0)
    assert_drawn_by(replay.sample(DRAWS), np.full(COUNT, 1 / COUNT))


def test_shuffle_gives_each_item_once_a_pass(open_buffer):
    fill(replay := open_buffer(sampler="shuffle"))
    passes = np.concatenate([replay.sample(count).data for count in [7] * 30 + [150]]).reshape(-1, COUNT)
    assert (np.sort(passes) == np.arange(COUNT)).all()
    assert len({tuple(order) for order in passes.tolist()}) == 6


@pytest.mark.parametrize("sampler", ["uniform", "prioritized", "shuffle"])
def test_no_item_is_drawn_more_than_max_times_sampled(open_buffer, sampler):
    fill(replay := open_buffer(sampler=sampler, max_times_sampled=3))
    samples = [replay.sample(count, timeout=0) for count in (100, 79, 1)]
    drawn = [pair for each in samples for pair in zip(each.data.tolist(), each.times_sampled.tolist(), strict=True)]
    assert sorted(drawn) == [(item, times) for item in range(COUNT) for times in (1, 2, 3)]
    assert (replay.size(), replay.stats().total_retired) == (0, COUNT)


def test_the_same_calls_give_the_same_samples(open_buffer):
    def samples():
        fill(replay := open_buffer(sampler="prioritized", evict="random", capacity=10))
        drawn = [replay.sample(9).data.tolist() for _ in range(3)]
        replay.delete()
        return drawn

    first = samples()
    assert samples() == first and first[0] != first[1]


def test_the_rate_limit_and_windows_hold_over_all_shards(open_buffer, threads):
    replay = open_buffer(min_size=30, samples_per_insert=1, tolerance=10)
    waiting = threads.submit(replay.sample, 10, window=10)
    with replay.writer() as writer:
        for step in range(30):
            writer.append(step)
            if step % 10 == 9:
                writer.end_episode()
    assert set(waiting.result().data[:, 0].tolist()) <= {0, 10, 20}
    with pytest.raises(errors.DeadlineExceeded, match="holds samplers back"):
        replay.sample(1, timeout=0)
    replay.add_batch(np.arange(20))
    with pytest.raises(errors.DeadlineExceeded, match="holds inserters back"):
        replay.add(0, timeout=0)
    assert replay.clear().dropped_items == 50


def test_a_partitioned_buffer_is_on_every_shard_and_others_find_it(shards):
    with ts.connect(shards.target) as learner, ts.connect(shards.target) as actor:
        early = actor.replay_buffer("r")
        waiting = actor.submit(early.sample, 1)
        replay = learner.replay_buffer("r", partitioned=True, capacity=5)
        for _ in range(3):
            early.add_batch(np.arange(9))
        assert replay.size() == 15 and len(waiting.result()) == 1
        with pytest.raises(errors.InvalidArgument, match="order"):
            learner.replay_buffer("r", sampler="fifo")


@pytest.mark.parametrize(
    ("sampler", "order"),
    [
        ("fifo", np.arange(COUNT)),
        ("lifo", np.arange(COUNT)[::-1]),
        ("max_priority", np.argsort(-PRIORITIES, kind="stable")),
        ("min_priority", np.argsort(PRIORITIES, kind="stable")),
    ],
)
def test_samplers_that_go_by_an_order(session, sampler, order):
    fill(replay := session.replay_buffer("r", sampler=sampler, max_times_sampled=2))
    assert [replay.sample(20).data.tolist() for _ in range(6)] == order.reshape(3, 20).repeat(2, 0).tolist()


def test_eviction(session):
    def kept(name, **settings):
        fill(replay := session.replay_buffer(name, sampler="fifo", **settings))
        return replay.sample(replay.size()).data

    assert kept("oldest", capacity=20).tolist() == kept("bytes", memory_limit=167).tolist() == list(range(40, 60))
    assert kept("least", capacity=20, evict="min_priority").tolist() == sorted(np.argsort(PRIORITIES)[40:].tolist())
    survivors = [kept(f"random {seed}", capacity=15, evict="random", seed=seed) for seed in range(100)]
    assert stats.chisquare(np.bincount(np.concatenate(survivors))).pvalue > 0.001


def test_deep_trees_keep_exact_sums_through_huge_and_tiny_priorities(session):
    count, random = 600_000, np.random.default_rng(0)
    replay = session.replay_buffer("r", sampler="prioritized", priority_exponent=1, seed=0)
    keys, few = replay.add_batch(np.arange(count), np.zeros(count)), random.choice(count, 5, replace=False)
    for _ in range(20):
        replay.set_priorities(some := random.choice(keys, 5000), 10.0 ** random.uniform(-200, 200, 5000))
        replay.sample(1)
        replay.set_priorities(some, 0)
    replay.set_priorities(keys[few], np.arange(1, 6) * 2.0**-900)
    chances = np.zeros(count)
    chances[few] = np.arange(1, 6) / 15
    assert_drawn_by(replay.sample(DRAWS), chances)
