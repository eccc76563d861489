"""tf.data's transformations give TensorFlow's elements, errors and cardinalities."""

import random

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.datasets import assert_same  # noqa: E402

Dataset, experimental = tf.data.Dataset, tf.data.experimental
PIXELS = np.arange(66, dtype=np.float32).reshape(11, 2, 3)
WORDS = [b"a", b"", b"bc\0", b"d", b"a", b"e", b"f", b"g", b"d", b"i", b"j"]


def slices():
    return Dataset.from_tensor_slices({"pixels": PIXELS, "word": WORDS, "label": np.arange(11)})


def growing(count=7):
    return Dataset.range(count).map(lambda n: (tf.range(n), n))


def failing():
    return Dataset.range(8).map(lambda n: tf.gather(np.arange(8), tf.where(tf.equal(n % 3, 1), n + 99, n)))


def arithmetic(row):
    pixels, label = row["pixels"], tf.cast(row["label"], tf.float32)
    chosen = tf.where_v2(pixels > 9, label, [1.0, 2.0, 3.0])
    return pixels / 4 - label, chosen, label * PIXELS[:4], tf.one_hot(row["label"], 5), tf.constant("same")


def rearranged(row):
    pixels, word = row["pixels"], row["word"]
    joined = tf.concat([pixels[::-1, 1:], tf.ones([2, 1]), tf.transpose(tf.reshape(pixels, [-1, 2]))], 1)
    return joined, tf.stack([word, "x"])[0], tf.unstack(pixels)[1], tf.split(pixels, 3, 1)[2], tf.expand_dims(word, 0)


def tuned():
    options = tf.data.Options()
    options.threading.private_threadpool_size = 2
    options.threading.max_intra_op_parallelism = 1
    return slices().prefetch(tf.data.AUTOTUNE).with_options(options)


def interleaved(**options):
    return Dataset.range(9).interleave(lambda n: Dataset.from_tensors(n).repeat(n % 4), **options)


CASES = {
    "sources": lambda: [
        slices(),
        Dataset.from_tensors((PIXELS, "text")),
        Dataset.from_tensor_slices(tf.transpose(PIXELS)).batch(2),
        Dataset.from_tensor_slices(np.zeros((0, 3))).repeat(),
        Dataset.range(9, -4, -5),
        Dataset.range(3, output_type=tf.float32),
        Dataset.range(5, 2),
        experimental.from_list([(1, "a"), (2, "b")]),
        tf.data.experimental.Counter(3, 2).take(3),
        Dataset.random(seed=4).take(3).repeat(2),
        Dataset.random(seed=4, rerandomize_each_iteration=True).take(3).repeat(2),
    ],
    "choosing": lambda: [
        slices().skip(2).take(5),
        slices().take(-1).skip(9),
        slices().skip(-1),
        slices().shard(4, 3).repeat(2).batch(3),
        slices().repeat(0),
        slices().enumerate(5).take(3),
        Dataset.zip((slices(), Dataset.from_tensor_slices(PIXELS[:7]))).shuffle(4, 1).batch(3),
        Dataset.zip((growing(), slices().repeat())),
        slices().take(2).concatenate(slices().skip(9)),
        Dataset.from_tensor_slices(WORDS).unique(),
        tuned(),
    ],
    "shuffling": lambda: [
        slices().shuffle(100, seed=3).repeat().batch(4).take(12),
        slices().shuffle(4, seed=3, reshuffle_each_iteration=False).repeat(2).batch(5),
        growing().repeat(3).shuffle(5, seed=0),
        Dataset.range(9).shuffle(3, seed=1).repeat(2).repeat(2),
        Dataset.range(9).shuffle(3, seed=1).batch(4).repeat(2).repeat(2),
        Dataset.range(9).shuffle(experimental.UNKNOWN_CARDINALITY, seed=2),
        Dataset.range(9).apply(experimental.shuffle_and_repeat(4, 3, seed=5)),
        Dataset.range(3).flat_map(lambda _: Dataset.range(5).shuffle(5, seed=1)),
        Dataset.from_tensor_slices(np.arange(20_000)).shuffle(9000, seed=7).repeat(2).batch(7000),
    ],
    "mapping": lambda: [
        slices().map(lambda row: (row["pixels"] * 2 + tf.constant(PIXELS[0]), row["word"])),
        growing().map(lambda steps, n: tf.cond(n > 3, lambda: steps, lambda: -steps), num_parallel_calls=3),
        growing().filter(lambda _, n: tf.equal(n % 2, 1)),
        Dataset.range(9).take_while(lambda n: n < 4),
        Dataset.range(6).scan((np.int64(0), 1.0), lambda state, n: ((state[0] + n, state[1] * 2), state)),
        Dataset.range(3).map(lambda _: tf.random.uniform([2], seed=5)).repeat(2),
        Dataset.range(7).apply(experimental.map_and_batch(lambda n: n * n, 3)),
        tf.compat.v2.data.Dataset.range(4).map(lambda n: n + 1),
    ],
    "mapping many at once": lambda: [
        dataset.batch(4)
        for dataset in (
            slices().map(arithmetic),
            slices().map(rearranged),
            slices().map(lambda row: tf.one_hot([row["label"], 1], 3, axis=0)),
            slices().map(lambda row: tf.gather(PIXELS, row["label"])),
            slices().map(lambda row: tf.raw_ops.Equal(x=row["pixels"], y=[1.0, 2.0], incompatible_shape_error=False)),
            slices().map(lambda row: 12 // (row["label"] - 6)).ignore_errors(),
            growing().map(lambda steps, n: tf.size(steps * n)),
        )
    ],
    "batching": lambda: [
        slices().batch(4),
        slices().batch(4, drop_remainder=True).batch(2),
        slices().map(lambda row: row).batch(3, num_parallel_calls=2),
        slices().batch(4).unbatch(),
        growing().padded_batch(3),
        growing().padded_batch(2, ([5], []), (np.int64(-1), np.int64(0))),
        slices().padded_batch(4, {"pixels": [3, None], "word": [], "label": []}, drop_remainder=True),
        growing().map(lambda steps, _: tf.sparse.from_dense(steps)).batch(3).unbatch().batch(2),
        growing().ragged_batch(3),
        slices().batch(4).rebatch(3),
        slices().batch(5).rebatch([2, 3], drop_remainder=True),
        growing().map(lambda steps, _: steps).sparse_batch(3, [9]),
    ],
    "interleaving": lambda: [
        growing().flat_map(lambda steps, _: Dataset.from_tensor_slices(steps)),
        interleaved(cycle_length=3, block_length=2),
        interleaved(cycle_length=20),
        interleaved(),
        interleaved(cycle_length=3, block_length=2, num_parallel_calls=2),
        interleaved(num_parallel_calls=tf.data.AUTOTUNE),
        Dataset.range(9).apply(experimental.parallel_interleave(lambda n: Dataset.from_tensors(n).repeat(n % 4), 3, 2)),
        Dataset.choose_from_datasets([Dataset.range(2), Dataset.range(5, 9)], Dataset.range(2).repeat()),
        Dataset.sample_from_datasets([Dataset.range(4), Dataset.range(5, 9)], [0.3, 0.7], seed=1),
    ],
    "grouping": lambda: [
        Dataset.range(9).window(3, 2).flat_map(lambda window: window.batch(3)),
        Dataset.range(19).window(2, 5, 2, drop_remainder=True).flat_map(lambda window: window.batch(3)),
        slices().window(4, 1, drop_remainder=True).flat_map(lambda window: Dataset.zip(window).batch(4)),
        Dataset.range(14).group_by_window(lambda n: 2 - n % 3, lambda _, group: group.batch(9), 3),
        growing(9).bucket_by_sequence_length(lambda steps, _: tf.shape(steps)[0], [3, 6], [2, 3, 2]),
        Dataset.range(9).apply(
            experimental.group_by_reducer(
                lambda n: -(n % 3), experimental.Reducer(lambda key: key, lambda sum, n: sum + n, lambda sum: sum * 2)
            )
        ),
    ],
    "caching": lambda: [
        slices().shuffle(11, seed=1).cache().repeat(2).batch(6),
        Dataset.range(3).map(lambda _: tf.random.uniform([], seed=2)).cache().repeat(3),
        Dataset.range(4).map(lambda _: tf.random.uniform([], seed=2)).cache().take(2).repeat(2),
        Dataset.range(4).shuffle(4, seed=1).cache().take(4).repeat(2),
    ],
    "errors": lambda: [
        failing(),
        failing().batch(2),
        failing().shuffle(3, seed=1),
        failing().ignore_errors(),
        Dataset.zip((failing(), Dataset.range(9))),
        Dataset.range(3).flat_map(lambda _: failing().take(3)),
        growing().batch(2),
        Dataset.range(3).apply(experimental.assert_cardinality(3)),
        Dataset.range(3).apply(experimental.assert_cardinality(2)),
    ],
}


@pytest.mark.parametrize("family", CASES)
def test_the_elements_are_tensorflows(remote, family):
    assert_same(remote, *CASES[family](), passes=2 if family in ("shuffling", "mapping", "caching") else 1)


def test_the_graphs_seed_decides_a_shuffle(remote):
    tf.set_random_seed(11)
    assert len(assert_same(remote, Dataset.range(9).shuffle(9).repeat(2))) == 19


def test_a_shuffle_with_no_seed_differs_each_time(remote):
    iterator = tf.data.make_initializable_iterator(Dataset.range(50).shuffle(50).batch(50))
    element, orders = iterator.get_next(), []
    for _ in range(2):
        remote.run(iterator.initializer)
        orders.append(remote.run(element).tolist())
    assert orders[0] != orders[1] and sorted(orders[0]) == list(range(50))


def random_pipeline(draw):
    count, seed = draw.randrange(14), draw.randrange(99)
    dataset = draw.choice([Dataset.range(count), Dataset.from_tensor_slices(np.arange(count))])
    for _ in range(draw.randint(2, 6)):
        a, b = draw.randint(1, 5), draw.randint(1, 3)
        dataset = draw.choice(
            [
                lambda d, a, b: d.shuffle(2 * a, seed, reshuffle_each_iteration=b > 1),
                lambda d, a, b: d.shuffle(a, seed),
                lambda d, a, b: d.repeat(b),
                lambda d, a, b: d.repeat().take(4 * a),
                lambda d, a, b: d.take(3 * a),
                lambda d, a, b: d.skip(b),
                lambda d, a, b: d.shard(b, a % b),
                lambda d, a, b: d.cache(),
                lambda d, a, b: d.prefetch(a),
                lambda d, a, b: d.concatenate(Dataset.range(a)),
                lambda d, a, b: d.filter(lambda n: n % (a + 1) > 0),
                lambda d, a, b: d.batch(a, drop_remainder=b > 2).map(tf.reduce_sum),
                lambda d, a, b: d.window(a, b).flat_map(lambda window: window),
                lambda d, a, b: d.interleave(lambda n: Dataset.range(n % 4), a, b, num_parallel_calls=a % 2 or None),
            ]
        )(dataset, a, b)
    return dataset.take(200).batch(25)


@pytest.mark.parametrize("seed", range(2))
def test_random_pipelines(remote, seed):
    draw = random.Random(seed)
    assert_same(remote, *(random_pipeline(draw) for _ in range(10)))
