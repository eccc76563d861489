"""Seeded inputs and gradients, for the numeric families that are compared with TensorFlow."""

import numpy as np
import tensorflow.compat.v1 as tf


def noise(*shape, dtype="float32", seed=0):
    rng = np.random.default_rng([seed, *shape])
    values = rng.normal(size=shape)
    return (values + 1j * rng.normal(size=shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def fractions(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).random(shape).astype(dtype)


def with_gradients(function, *arrays):
    """The function's results, then the gradients of a weighted sum of them."""
    inputs = [tf.constant(array) for array in arrays]
    results = tf.nest.flatten(function(*inputs))
    smooth = [result for result in results if result.dtype.is_floating or result.dtype.is_complex]
    weights = [tf.reshape(tf.cos(tf.range(tf.size(y), dtype=tf.float32)), tf.shape(y)) for y in smooth]
    gradients = tf.gradients(smooth, inputs, [tf.cast(w, y.dtype) for w, y in zip(weights, smooth, strict=True)])
    assert any(gradient is not None for gradient in gradients)
    return results + [tf.convert_to_tensor(gradient) for gradient in gradients if gradient is not None]
