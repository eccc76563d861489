"""The ragged ops and their gradients give TensorFlow's results."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402


def random_ragged(seed, ragged_rank, inner=(), splits=tf.int64, rows=5):
    rng, nested = np.random.default_rng(seed), []
    for _ in range(ragged_rank):
        nested.append(rng.integers(0, 4, rows))
        rows = nested[-1].sum()
    values = tf.constant(rng.normal(size=(rows, *inner)), tf.float32)
    lengths = [tf.constant(each, splits) for each in nested]
    return tf.RaggedTensor.from_nested_row_lengths(values, lengths, validate=False)


def with_gradient(result, source):
    values = getattr(result, "flat_values", result)
    return result, tf.convert_to_tensor(tf.gradients(tf.sin(values), source.flat_values)[0])


@pytest.mark.parametrize(
    ("ragged_rank", "inner", "splits", "rows"),
    [(1, (), tf.int64, 5), (2, (2,), tf.int64, 5), (3, (), tf.int32, 5), (1, (2, 3), tf.int64, 0)],
)
def test_conversions_and_gathering(both, ragged_rank, inner, splits, rows):
    x = random_ragged(0, ragged_rank, inner, splits, rows)
    by_ids = tf.RaggedTensor.from_nested_value_rowids(x.flat_values, x.nested_value_rowids(), validate=False)
    chosen = np.array([[4, 0, 0], [2, 1, 4]])[:, :rows]
    both.same(
        with_gradient(x.to_tensor(), x),
        x.to_tensor(tf.fill(inner, 9.0), shape=[7, *[2] * ragged_rank, *inner]),
        x.to_tensor(shape=[2, *[None] * ragged_rank, *inner]),
        by_ids.to_tensor(-1.0),
        tf.strings.as_string(x).to_tensor("none"),
        x.to_sparse(),
        with_gradient(tf.gather(x, chosen[0]), x),
        tf.gather(x, chosen),
        x[1:, :2],
        x[::-1, -1:],
    )


def test_the_ragged_library(both):
    x, y = random_ragged(1, 1), random_ragged(2, 1)
    deep = random_ragged(3, 2)
    both.same(
        tf.ragged.range([3, 0, 2]),
        tf.ragged.range([0, 9, 5], [7, 1, 5], [2, -3, 1], row_splits_dtype=tf.int32),
        tf.ragged.range(tf.constant(2**60, tf.int64), tf.constant(2**60 + 3, tf.int64)),
        tf.ragged.range(0.5, [2.0, -1.0], 0.25),
        [with_gradient(tf.concat([x, y], axis), x) for axis in (0, 1)],
        tf.ragged.stack([x, y], 1),
        tf.tile(x, [2, 2]),
        [tf.reduce_sum(deep, axis) for axis in (0, 1, 2)],
        tf.reduce_max(x, 1),
        x + tf.ones([5, 1]),
        tf.ragged.boolean_mask(x, x > 0),
        tf.reverse(x, [1]),
        tf.RaggedTensor.from_tensor(x.to_tensor(), padding=0.0),
        tf.RaggedTensor.from_sparse(x.to_sparse()),
        tf.ragged.stack_dynamic_partitions([1, 2, 3], [2, 0, 2], 3),
    )


def test_ragged_tensors_in_variants(both):
    x, deep = random_ragged(4, 1, (2,)), random_ragged(5, 2)

    def mapped(function, source, ragged_rank):
        spec = tf.RaggedTensorSpec(None, tf.float32, ragged_rank)
        return with_gradient(tf.map_fn(function, source, fn_output_signature=spec), source)

    rows = random_ragged(6, 2, rows=6)._to_variant(batched_input=True)
    both.same(
        mapped(lambda row: row[1:] * 2, x, 0),
        mapped(lambda row: row * row, deep, 1),
        with_gradient(tf.map_fn(tf.reduce_sum, x, fn_output_signature=tf.float32), x),
        with_gradient(tf.RaggedTensor._from_variant(deep._to_variant(), tf.float32, 2), deep),
        tf.RaggedTensor._from_variant(tf.reshape(rows, [2, 3]), tf.float32, 3, 1),
    )
    both.refused(
        tf.RaggedTensor._from_variant(rows, tf.int32, 2, 1), tf.RaggedTensor._from_variant(rows, tf.float32, 3, 2)
    )


def test_malformed_ragged_tensors_are_refused(both):
    def unchecked(splits):
        return tf.RaggedTensor.from_row_splits([1, 2, 3], hidden(splits, tf.int64), validate=False)

    both.refused(
        tf.gather(unchecked([0, 1, 3]), [2]),
        tf.gather(unchecked([0, 2, 9]), [1]),
        unchecked([0, 2, 1, 3]).to_sparse(),
        tf.ragged.range(0, 3, 0),
        tf.ragged.range(hidden([1, 2]), hidden([1, 2, 3])),
    )
    for result in (tf.ragged.range(hidden([2**40], tf.int64)), unchecked([0, 3]).to_tensor(shape=hidden([2**20] * 2))):
        with pytest.raises(tf.errors.ResourceExhaustedError):
            both.remote.run(result)
