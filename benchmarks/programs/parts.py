"""What the programs share. Their data is random, and their weights come from seeded initializers."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import tensorflow.compat.v1 as tf

PROGRAMS = {}


@dataclass
class Step:
    # The tensor that is compared with a local session's.
    result: object
    # The ops that run with it.
    updates: object = ()
    # Takes a NumPy generator, and gives one step's feeds.
    feeds: Callable = lambda random: {}
    # Takes the session and a folder that it may write to. The first runs before all steps, the second after each.
    prepare: Callable = lambda session, folder: None
    finish: Callable = lambda session, folder: None


def program(*, classic=False):
    """A `classic` program has TensorFlow 1's reference variables, and loops made of Switch and Merge."""

    def register(build):
        PROGRAMS[build.__name__] = build, classic
        return build

    return register


def floats(random, *shape):
    return random.random(shape, np.float32)


def dense(x, units, name, activation=tf.identity):
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        kernel = tf.get_variable("kernel", [x.shape[-1], units])
        bias = tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
    return activation(tf.nn.bias_add(tf.matmul(x, kernel), bias))


def convolution(x, size, channels, name, stride=1):
    kernel = tf.get_variable(f"{name}/kernel", [size, size, x.shape[-1], channels])
    bias = tf.get_variable(f"{name}/bias", [channels], initializer=tf.zeros_initializer())
    return tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, stride, "SAME"), bias))


def train(loss, optimizer, feeds=Step.feeds, variables=None):
    """The update waits for the loss, which would otherwise race with it for the weights."""
    gradients = optimizer.compute_gradients(loss, variables)
    with tf.control_dependencies([loss]):
        return Step(loss, optimizer.apply_gradients(gradients), feeds)


def classifier(logits_of, shape, batch, optimizer, classes=10):
    x, labels = tf.placeholder(tf.float32, [None, *shape]), tf.placeholder(tf.int64, [None])
    loss = tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits_v2(tf.one_hot(labels, classes), logits_of(x)))
    return train(
        loss, optimizer, lambda random: {x: floats(random, batch, *shape), labels: random.integers(classes, size=batch)}
    )
