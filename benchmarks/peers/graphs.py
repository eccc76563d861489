"""The graphs that TensorFlow's server and ours both run."""

from __future__ import annotations

from typing import Any

from peers.base import CHAIN_NODES


def tensorflow() -> Any:
    import tensorflow as tf

    return tf.compat.v1


def build_graphs() -> Any:
    """Each has a placeholder NAME/in and an output NAME/out. Their inputs are fed, so nothing can be folded."""
    tf = tensorflow()
    with tf.Graph().as_default() as graph:
        tf.add(tf.placeholder(tf.float32, (4,), "small/in"), 1.0, "small/out")

        # Adds alone would be merged into one by TensorFlow's optimizer.
        value = tf.placeholder(tf.float32, (4,), "chain/in")
        one, zero = tf.constant(1.0), tf.constant(0.0)
        for _ in range(CHAIN_NODES // 2):
            value = tf.maximum(value + one, zero)
        tf.identity(value, "chain/out")

        steps = tf.placeholder(tf.int32, (), "loop/in")
        (count,) = tf.while_loop(lambda i: i < steps, lambda i: [i + 1], [tf.constant(0)], return_same_structure=True)
        tf.identity(count, "loop/out")
    return graph
