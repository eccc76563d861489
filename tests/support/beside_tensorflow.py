"""Runs the same tensors on the server and in TensorFlow's own process, and requires the same outcome."""

import contextlib

import numpy as np
import tensorflow.compat.v1 as tf


class Beside:
    def __init__(self, remote, local):
        self.remote, self.local = remote, local

    def run(self, operations, feeds=None):
        self.local.run(operations, feeds)
        self.remote.run(operations, feeds)

    def same(self, *fetches, feeds=None):
        """TensorFlow's values, which the server must give too. Sparse and ragged tensors may be among them."""
        flat = tf.nest.flatten(fetches, expand_composites=True)
        want = self.local.run(flat, feeds)
        for fetch, ours, theirs in zip(flat, self.remote.run(flat, feeds), want, strict=True):
            ours, theirs = (np.array(value, object if isinstance(value, bytes) else None) for value in (ours, theirs))
            if theirs.dtype.kind in "fc":
                np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True, err_msg=fetch.name)
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=fetch.name)
        return want

    def refused(self, *fetches):
        """Each fails in TensorFlow, and on the server with the same status."""
        for fetch in fetches:
            flat = tf.nest.flatten(fetch, expand_composites=True)
            ours, theirs = (_error_of(session, flat) for session in (self.remote, self.local))
            assert theirs is not None, f"TensorFlow runs {flat}"
            assert type(ours) is type(theirs), f"{flat} gave {ours!r}, but in TensorFlow {theirs!r}"


def _error_of(session, fetches):
    try:
        session.run(fetches)
    except tf.OpError as error:
        return error
    return None


@contextlib.contextmanager
def beside(remote):
    config = tf.ConfigProto()  # TensorFlow's rewrites would skip some of its kernels' checks
    config.graph_options.optimizer_options.opt_level = -1
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=config) as local:
        yield Beside(remote, local)


def hidden(value, dtype=None):
    """A tensor whose shape and value the client cannot check beforehand."""
    return tf.placeholder_with_default(value if tf.is_tensor(value) else tf.constant(value, dtype), None)
