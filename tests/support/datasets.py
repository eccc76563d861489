"""Goes through a dataset on the server and in TensorFlow's own process, and requires the same elements and errors."""

import numpy as np
import tensorflow.compat.v1 as tf


def outcomes(session, fetches, most=60, feeds=None):
    """What each run gives: its tensors, or the class of its error. It stops after the end of the dataset."""
    flat, results = tf.nest.flatten(fetches, expand_composites=True), []
    while len(results) < most and results[-1:] != [tf.errors.OutOfRangeError]:
        try:
            values = session.run(flat, feeds)
            results.append([described(value) for value in values])
        except tf.OpError as error:
            assert not isinstance(error, tf.errors.UnimplementedError), error.message
            results.append(type(error))
    return results


def described(value):
    value = np.array(value, object if isinstance(value, bytes) else None)
    return f"{value.dtype}{list(value.shape)} {value.tolist()}"


def assert_same(remote, *datasets, most=60, passes=1):
    """Returns the outcomes of the last pass through the last dataset."""
    iterators = [tf.data.make_initializable_iterator(dataset) for dataset in datasets]
    fetches = [
        (it.get_next(), tf.data.experimental.cardinality(ds)) for it, ds in zip(iterators, datasets, strict=True)
    ]
    differences = []
    with tf.Session() as local:
        for place, (iterator, (element, cardinality)) in enumerate(zip(iterators, fetches, strict=True)):
            for _ in range(passes):
                ours, theirs = [
                    (session.run(cardinality), session.run(iterator.initializer), outcomes(session, element, most))
                    for session in (remote, local)
                ]
                if ours != theirs:
                    differences.append(f"dataset {place} gives\n{ours}\nbut in TensorFlow\n{theirs}")
    assert not differences, "\n".join(differences)
    return ours[-1]
