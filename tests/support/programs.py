"""Runs a whole program twice, with only the session's target changed, and requires the same numbers."""

import tempfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow.compat.v1 as tf


def program(function):
    """Makes a test of `function(target, folder)`, which returns a nest of what it computed."""

    def outcome(target, server):
        keras.utils.clear_session(free_memory=False)
        keras.utils.set_random_seed(0)
        with tf.Graph().as_default():
            tf.set_random_seed(0)
            return function(target, Path(tempfile.mkdtemp(dir=server.directory)))

    @pytest.mark.long
    def test(files_server):
        target = f"grpc://{files_server.target}"
        tf.Session.reset(target)
        theirs, ours = (tf.nest.flatten(outcome(each, files_server)) for each in ("", target))
        assert theirs
        for place, (got, want) in enumerate(zip(ours, theirs, strict=True)):
            got, want = np.asarray(got), np.asarray(want)
            if want.dtype.kind in "fc":
                assert np.isfinite(want).all()
                np.testing.assert_allclose(got, want, rtol=2e-3, atol=2e-4, strict=True, err_msg=f"result {place}")
            else:
                np.testing.assert_array_equal(got, want, strict=True, err_msg=f"result {place}")

    return test


def started(target):
    session = tf.Session(target)
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer(), tf.tables_initializer()])
    return session


def trained(target, loss, optimizer=None, feeds=None, then=(), steps=4):
    """The loss at each step, and the values of `then` afterwards."""
    with tf.control_dependencies([loss]):
        step = (optimizer or tf.train.MomentumOptimizer(0.05, 0.9)).minimize(loss)
    with started(target) as session:
        return [session.run([loss, step], feeds)[0] for _ in range(steps)], session.run(then, feeds)


def to_the_end(session, fetches, feeds=None):
    results = []
    try:
        while True:
            results.append(session.run(fetches, feeds))
    except tf.errors.OutOfRangeError:
        return results


def dense(x, units, name, activation=tf.identity):
    with tf.variable_scope(name, reuse=tf.AUTO_REUSE):
        kernel = tf.get_variable("kernel", [x.shape[-1], units])
        return activation(
            tf.tensordot(x, kernel, 1) + tf.get_variable("bias", [units], initializer=tf.zeros_initializer())
        )


def integers(below, *shape):
    return np.random.default_rng([below, *shape]).integers(below, size=shape, dtype=np.int32)


def example(**values):
    features = {}
    for name, value in values.items():
        items = np.ravel(np.array(value, object if isinstance(value, bytes) else None)).tolist()
        kind = {bytes: "bytes_list", int: "int64_list", float: "float_list"}[type(items[0])]
        features[name] = {kind: {"value": items}}
    return tf.train.Example(features={"feature": features}).SerializeToString()


def write_records(path, records, compression=None):
    with tf.io.TFRecordWriter(str(path), compression) as writer:
        for record in records:
            writer.write(record)
    return str(path)
