"""The sparse ops, their gradients, and the libraries that are built on them give TensorFlow's results."""

import itertools

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402


def random_sparse(seed, shape, dtype=np.float32, density=0.4, shuffled=False):
    rng = np.random.default_rng(seed)
    indices = np.argwhere(rng.random(shape) < density)
    values = rng.integers(0, 6, len(indices))
    values = values.astype("S").astype(object) if dtype is bytes else values.astype(dtype)
    if values.dtype.kind in "fc":
        values = values - 2.5 + (values[::-1] * 1j if values.dtype.kind == "c" else 0)
    indices = rng.permutation(indices) if shuffled else indices
    return tf.SparseTensor(indices, tf.constant(values, tf.string if dtype is bytes else None), shape)


def with_gradients(result, *inputs):
    values = getattr(result, "values", result)
    weights = tf.reshape(tf.sin(tf.range(tf.size(values), dtype=tf.float32)), tf.shape(values))
    gradients = tf.gradients(values * weights, [getattr(each, "values", each) for each in inputs])
    return result, list(map(tf.convert_to_tensor, gradients))


@pytest.mark.parametrize("density", [0, 0.4])
def test_rearranging(both, density):
    x, y = (random_sparse(seed, (4, 5, 3), density=density) for seed in (0, 1))
    jumbled, words = (random_sparse(2, (9, 3), dtype, density / 2, shuffled=True) for dtype in (np.float32, bytes))
    default = tf.constant(7.0)
    filled, was_empty = tf.sparse.fill_empty_rows(jumbled, default)
    both.same(
        with_gradients(tf.sparse.reorder(jumbled), jumbled),
        with_gradients(filled, jumbled, default),
        was_empty,
        tf.sparse.fill_empty_rows(words, "none"),
        tf.sparse.transpose(x, [2, 0, 1]),
        [tf.sparse.reshape(x, hidden(shape, tf.int64)) for shape in ([-1], [6, -1, 2], [4, 5, 3])],
        [tf.sparse.concat(axis, [x, y, x]) for axis in (0, 1, -1)],
        tf.sparse.concat(1, [x, random_sparse(3, (2, 2, 2))], expand_nonconcat_dim=True),
        [tf.sparse.split(sp_input=x, num_split=count, axis=axis) for count in (1, 3) for axis in (1, -1)],
        with_gradients(tf.sparse.slice(x, [1, 0, 1], [2, 9, 1]), x),
        tf.sparse.slice(x, [7, 0, 0], [2, 2, 2]),
        tf.sparse.retain(x, x.values > 0),
        tf.sparse.expand_dims(x, 1),
        tf.sparse.reset_shape(x),
        with_gradients(tf.sparse.to_dense(x), x),
        tf.sparse.to_indicator(random_sparse(4, (3, 4), np.int64), 6),
    )


@pytest.mark.parametrize("density", [0, 0.4])
def test_arithmetic(both, density):
    x, y = random_sparse(0, (4, 5, 3), density=density), random_sparse(1, (4, 5, 3))
    dense = tf.constant(np.random.default_rng(2).uniform(1, 2, (4, 5, 3)), tf.float32)
    row = dense[0, :, :1]
    both.same(
        [with_gradients(tf.sparse.add(x, y, threshold), x, y) for threshold in (0, 1.5)],
        with_gradients(tf.sparse.add(x, dense), x, dense),
        [with_gradients(result, y, row) for result in (y * row, y / row)],
        x * 2.0,
        tf.sparse.maximum(x, y),
        tf.sparse.minimum(x, y),
        with_gradients(tf.sparse.softmax(y), y),
        tf.sparse.softmax(x),
        with_gradients(tf.sparse.reduce_sum(y, 1), y),
        [
            reduce(x, axis, keepdims)
            for reduce in (
                tf.sparse.reduce_sum,
                tf.sparse.reduce_max,
                tf.sparse.reduce_sum_sparse,
                tf.sparse.reduce_max_sparse,
            )
            for axis in (None, 0, [-1, 0])
            for keepdims in (False, True)
        ],
    )


def test_products(both):
    rng = np.random.default_rng(0)
    cases = itertools.product([(0.5, 9), (0.01, 300), (0.5, 1), (0, 2)], [False, True], [False, True])
    for (density, width), adjoint_a, adjoint_b in cases:
        a = random_sparse(1, (150, 90) if adjoint_a else (90, 150), density=density, shuffled=True)
        b = tf.constant(rng.integers(-2, 3, (width, 150) if adjoint_b else (150, width)) / 64, tf.float32)
        product = tf.sparse.sparse_dense_matmul(a, b, adjoint_a, adjoint_b)
        both.same(product, tf.gradients(tf.square(product), [a.values, b]))
    square = tf.constant(rng.normal(size=(4, 4)), tf.float32)
    both.same(
        tf.sparse.sparse_dense_matmul(random_sparse(2, (3, 4), np.complex128), np.ones((9, 3)) * 1j, True, True),
        tf.sparse.sparse_dense_matmul(random_sparse(2, (3, 4)), tf.fill([4, 9], np.inf)),
        with_gradients(tf.matmul(square, square, transpose_b=True, a_is_sparse=True), square),
    )


def test_crosses_are_tensorflows_bit_for_bit(both):
    words, numbers = random_sparse(0, (6, 4), bytes, 0.6), random_sparse(1, (6, 3), np.int64, 0.7)
    numbers = numbers.with_values(numbers.values * 2**31 - 5)
    dense = [tf.constant([["a", "b"]] * 6), tf.constant(np.arange(-3, 3)[:, None])]
    ragged = tf.RaggedTensor.from_row_lengths(list("abcdefg"), [1, 0, 3, 1, 1, 1])

    def hashed(dense, strong):
        sparse = {"indices": [words.indices, numbers.indices], "values": [words.values, numbers.values]}
        shapes = [words.dense_shape, numbers.dense_shape]
        return tf.raw_ops.SparseCrossHashed(
            **sparse, shapes=shapes, dense_inputs=dense, num_buckets=1000, strong_hash=strong, salt=[3, 4]
        )

    both.same(
        tf.sparse.cross([words, numbers, *dense]),
        tf.sparse.cross([words, words], separator="+"),
        [tf.sparse.cross_hashed([words, numbers, *dense], *options) for options in [(), (100,), (0, 12345)]],
        tf.sparse.cross_hashed([numbers]),
        hashed(dense, False),
        hashed(dense[:1], True),
        tf.ragged.cross([dense[1], ragged, words, ragged]),
        tf.ragged.cross_hashed([numbers, ragged, dense[0]], 50),
    )


@pytest.mark.parametrize("dtype", [np.int32, bytes])
def test_sets_and_edit_distance(both, dtype):
    a, b = random_sparse(0, (3, 4, 5), dtype), random_sparse(1, (3, 4, 7), dtype, 0.25)
    dense_a, dense_b = (tf.sparse.to_dense(each) for each in (a, b))
    both.same(
        [
            [
                tf.sets.union(*pair),
                tf.sets.intersection(*pair),
                *(tf.sets.difference(*pair, way) for way in (True, False)),
            ]
            for pair in [(a, b), (dense_a, b), (dense_a, dense_b), (a, random_sparse(0, (3, 4, 1), dtype, 0))]
        ],
        tf.sets.size(b),
        [tf.edit_distance(*pair, normalize) for pair in [(a, b), (b, a)] for normalize in (False, True)],
    )


def test_counting(both):
    ids = random_sparse(0, (5, 6), np.int64)
    weights = ids.with_values(tf.sin(tf.cast(ids.values, tf.float32)))
    ragged = tf.RaggedTensor.from_row_lengths([1, 1, 4, 0, 2, 2, 2], [3, 0, 4])
    dense = tf.sparse.to_dense(ids)
    options = [{}, {"maxlength": 3}, {"minlength": 9}, {"binary_output": True}]
    both.same(
        [tf.compat.v2.math.bincount(x, axis=-1, **option) for x in (ids, ragged) for option in options],
        [tf.sparse.bincount(x, axis=-1, **option) for x in (ids, ragged, dense, dense[0]) for option in options],
        tf.compat.v2.math.bincount(ids, weights, axis=-1),
        tf.sparse.bincount(ids, weights, axis=-1),
    )


@pytest.mark.parametrize("dtype", [np.float32, bytes])
def test_serializing(both, dtype):
    x, y = random_sparse(0, (4, 3, 2), dtype, 0.2), random_sparse(1, (2, 5, 2), dtype)
    for form in (tf.string, tf.variant):
        one, other = (tf.io.serialize_sparse(each, out_type=form) for each in (x, y))
        rows = tf.io.serialize_many_sparse(x, out_type=form)
        both.same(
            [
                tf.raw_ops.DeserializeSparse(serialized_sparse=given, dtype=x.dtype)
                for given in (one, rows, tf.stack([one, other]), tf.reshape(rows, [2, 2, 3]))
            ]
        )
    rows = tf.io.serialize_many_sparse(x)
    for writer, reader in itertools.permutations([both.local, both.remote]):
        read = reader.run(tf.io.deserialize_many_sparse(writer.run(rows), x.dtype))
        np.testing.assert_equal(tuple(read), tuple(both.local.run(x)))


def test_sparse_tensors_pass_through_a_batching_queue(both):
    batches = [
        tf.train.batch([random_sparse(0, (3, 4))], 2),
        tf.train.batch([random_sparse(1, (3, 4), bytes)], 4, enqueue_many=True),
    ]
    for runner in tf.get_collection(tf.GraphKeys.QUEUE_RUNNERS) * 4:
        both.run(runner.enqueue_ops)
    both.same(batches)
    both.same(batches)


def test_embeddings_and_their_gradients(both):
    table = tf.constant(np.random.default_rng(0).normal(size=(6, 3)), tf.float32)
    ids = random_sparse(1, (7, 3), np.int64, 0.3)
    weights = ids.with_values(tf.cast(ids.values, tf.float32) + 1)
    ragged = tf.RaggedTensor.from_row_lengths(tf.constant([1, 5, -1, 0], tf.int64), [2, 0, 1, 1])
    both.same(
        [
            with_gradients(lookup(table, ids, given, combiner=combiner), table)
            for lookup in (tf.nn.embedding_lookup_sparse, tf.nn.safe_embedding_lookup_sparse)
            for given in (None, weights)
            for combiner in ("sum", "mean", "sqrtn")
        ],
        with_gradients(tf.nn.safe_embedding_lookup_sparse(table, ragged, default_id=2), table),
    )


def test_metrics(both):
    scores = tf.constant(np.random.default_rng(0).random((5, 6)), tf.float32)
    labels = random_sparse(1, (5, 3), np.int64, 0.7)
    metrics = [
        tf.metrics.precision_at_k(labels, scores, 2),
        tf.metrics.recall_at_k(labels, scores, 3, class_id=1),
        tf.metrics.average_precision_at_k(labels, scores, 3),
        tf.metrics.mean_iou(tf.constant([0, 1, 2, 2]), tf.constant([0, 2, 2, 1]), 3),
        tf.metrics.auc(scores > 0.4, scores[::-1]),
    ]
    both.run(tf.local_variables_initializer())
    both.same([update for _, update in metrics])
    both.same([value for value, _ in metrics])


def test_malformed_sparse_tensors_are_refused(both):
    good = random_sparse(0, (3, 4))
    outside = tf.SparseTensor(hidden([[0, 9], [7, 0]], tf.int64), [1.0, 2.0], hidden([3, 4], tf.int64))
    short = tf.SparseTensor(good.indices, hidden([1.0]), good.dense_shape)
    jumbled = random_sparse(1, (3, 4), np.int32, shuffled=True)
    both.refused(
        tf.sparse.sparse_dense_matmul(outside, tf.ones([4, 2])),
        tf.sparse.sparse_dense_matmul(good, hidden(tf.ones([5, 2]))),
        tf.sparse.add(outside, tf.ones([3, 4])),
        tf.sparse.add(good, short),
        outside * tf.ones([3, 4]),
        tf.sparse.fill_empty_rows(outside, 0.0),
        tf.sparse.reshape(good, hidden([5, -1], tf.int64)),
        tf.sparse.split(sp_input=good, num_split=4, axis=0),
        tf.sparse.reduce_sum(good, hidden(2)),
        tf.sets.size(jumbled),
        tf.io.deserialize_many_sparse([["a", "b", "c"]], tf.float32),
        tf.io.deserialize_many_sparse(tf.io.serialize_many_sparse(good), tf.int32),
        tf.raw_ops.TakeManySparseFromTensorsMap(sparse_handles=[5], dtype=tf.float32, shared_name="empty"),
    )
    vast = tf.SparseTensor([[0, 0]], [1.0], hidden([2**40, 2], tf.int64))
    wide = tf.ones([1, 1000], tf.int64)
    for result in (
        tf.sparse.fill_empty_rows(vast, 0.0),
        tf.sparse.reduce_sum(vast, 1),
        tf.io.serialize_many_sparse(vast),
        tf.sparse.cross_hashed([wide] * 4),
    ):
        with pytest.raises(tf.errors.ResourceExhaustedError):
            both.remote.run(result)
