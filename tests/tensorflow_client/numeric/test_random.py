"""Candidate samplers and distributions with parameters give TensorFlow's draws for a seed."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from scipy import stats  # noqa: E402

from support.beside_tensorflow import hidden  # noqa: E402
from support.numeric import fractions, noise, with_gradients  # noqa: E402

TRUE_CLASSES = np.array([[0, 3], [7, 7], [19, 2]])


@pytest.mark.parametrize("unique", [True, False])
def test_samplers_draw_tensorflows_candidates(both, unique):
    nn, weights = tf.nn, (fractions(20) ** 4 + 0.01).tolist()
    fixed = {"distortion": 0.75, "num_reserved_ids": 3, "seed": 4}
    samplers = [
        [
            sampler(TRUE_CLASSES, 2, count, unique, classes, seed=1)
            for sampler in (nn.uniform_candidate_sampler, nn.log_uniform_candidate_sampler)
            for count, classes in [(20, 20), (8, 32), (64, 50_000), (8, 3 * 2**61)]
        ],
        nn.learned_unigram_candidate_sampler(TRUE_CLASSES, 2, 12, unique, 21, seed=2),
        nn.fixed_unigram_candidate_sampler(TRUE_CLASSES, 2, 15, unique, 20, unigrams=weights, seed=3),
        nn.fixed_unigram_candidate_sampler(TRUE_CLASSES, 2, 5, unique, 23, unigrams=weights, **fixed),
        nn.fixed_unigram_candidate_sampler(
            TRUE_CLASSES, 2, 5, unique, 21, unigrams=weights * 2, num_shards=2, shard=1, **fixed
        ),
        nn.all_candidate_sampler(TRUE_CLASSES, 2, 20, unique),
        nn.compute_accidental_hits(TRUE_CLASSES, [7, 1, 0, 7, 2], 2),
    ]
    for _ in range(4):
        both.same(samplers)


def test_a_fixed_sampler_skips_the_words_that_tensorflow_skips(both):
    # Of so many draws over so many classes, a few fall on a word that would be biased.
    weights = (fractions(100_003) + 0.5).tolist()
    both.same(tf.nn.fixed_unigram_candidate_sampler([[0]], 1, 200_000, False, 100_003, unigrams=weights, seed=1))


@pytest.mark.parametrize("loss", ["nce_loss", "sampled_softmax_loss"])
def test_word_vectors_train_as_in_a_local_session(both, loss):
    tf.set_random_seed(5)
    vectors, weights = (tf.Variable(noise(300, 8, seed=seed) / 4) for seed in (0, 1))
    words = np.arange(16) * 7 % 300
    inputs = tf.nn.embedding_lookup(vectors, words)
    cost = tf.reduce_mean(
        getattr(tf.nn, loss)(weights, tf.Variable(tf.zeros(300)), words[:, None] // 9, inputs, 20, 300)
    )
    train = tf.train.GradientDescentOptimizer(0.5).minimize(cost)
    for step in (tf.global_variables_initializer(), train, train, train):
        both.remote.run(step), both.local.run(step)
    both.same(cost, vectors, weights)


def test_bad_requests_for_candidates(both):
    both.refused(
        tf.nn.uniform_candidate_sampler(TRUE_CLASSES, 2, 30, True, 20),
        tf.nn.log_uniform_candidate_sampler(TRUE_CLASSES, 2, 3, True, 10),
        tf.nn.log_uniform_candidate_sampler(hidden(TRUE_CLASSES), 1, 3, True, 20),
        tf.nn.compute_accidental_hits(hidden(TRUE_CLASSES), [1], 1),
    )
    for weights, message in [([1, 0, 0], "above zero"), ([1, 1e-30, 1e-30], "unique=False"), ([1, 1], "2 weights")]:
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            both.remote.run(tf.nn.fixed_unigram_candidate_sampler([[0]], 1, 2, True, 3, unigrams=weights, seed=1))
    with pytest.raises(tf.errors.FailedPreconditionError, match="--files-dir"):
        both.remote.run(tf.nn.fixed_unigram_candidate_sampler([[0]], 1, 2, True, 3, vocab_file="words.csv"))
    with pytest.raises(tf.errors.ResourceExhaustedError):
        both.remote.run(tf.nn.uniform_candidate_sampler([[0]], 1, 2**31 - 1, False, 3))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_gamma_poisson_and_binomial_draws(both, dtype):
    random, seed = tf.random, [3, 4]
    alpha, rate = np.array([[0.2, 1, 1.5], [0.9, 40, 3]], dtype), np.array([0, 0.5, 9.5, 10, 300], dtype)
    trials, chance = np.array([[0], [5], [100], [3000]], dtype), np.array([0, 0.02, 0.1, 0.5, 0.8, 1], dtype)
    draws = [
        with_gradients(lambda a: random.gamma([50], a, dtype=dtype, seed=1), alpha),
        with_gradients(lambda a: random.stateless_gamma([50, 2, 3], seed, a, dtype=dtype), alpha),
        random.poisson(rate, [100], dtype=dtype, seed=2),
        random.stateless_poisson([100, 5], seed, rate, tf.int32),
        random.stateless_binomial([40, 4, 6], seed, trials, chance),
        random.gamma([0], alpha, dtype=dtype),
    ]
    for _ in range(2):
        both.same(draws)
    both.refused(random.stateless_poisson(hidden([3, 4]), seed, rate))


def test_a_generator_object_goes_on_from_its_state(both):
    generator = tf.random.Generator.from_seed(7)
    both.remote.run(generator.state.initializer), both.local.run(generator.state.initializer)
    for draw in (generator.normal([5]), generator.uniform([3], 0, 9, tf.int32), generator.make_seeds(2)):
        both.same(draw)
        both.same(generator.state.read_value())
    assert len(set(both.remote.run(tf.raw_ops.NonDeterministicInts(shape=[9])))) == 9


def test_bounded_normal_draws_have_the_right_distribution(remote):
    low, high = np.array([[-1, 0.5, -np.inf, 6, -60], [3, np.inf, -2, 7, -50]])
    mean, deviation = np.float64(0.5), np.float64(1.25)
    stateless, stateful = remote.run(
        [
            tf.random.stateless_parameterized_truncated_normal([2000, 5], [1, 2], mean, deviation, low, high),
            tf.raw_ops.ParameterizedTruncatedNormal(
                shape=[5, 2000], means=mean, stdevs=deviation, minvals=low, maxvals=high, seed=1
            ),
        ]
    )
    for rows in (stateless.T, stateful):
        for values, bounds in zip(rows, (np.stack([low, high], 1) - mean) / deviation, strict=True):
            assert stats.kstest(values, stats.truncnorm(*bounds, mean, deviation).cdf).pvalue > 0.001
    with pytest.raises(tf.errors.InvalidArgumentError, match="minval under its maxval"):
        remote.run(tf.random.stateless_parameterized_truncated_normal([2], [1, 2], 0.0, 1.0, 2.0, 1.0))
