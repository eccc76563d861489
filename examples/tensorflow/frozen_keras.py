"""Freezes Keras's MobileNetV2, runs it on the server, and compares its outputs with Keras's own.

    python frozen_keras.py grpc://localhost:8470

The weights are random, so nothing is downloaded. The images are scikit-learn's UCI digits, enlarged.
"""

import argparse
import functools
import time

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

BATCHES, BATCH, SIDE = 10, 8, 96


@functools.cache
def prepare():
    """The frozen function, batches of images, and Keras's logits for them."""
    digits = load_digits().images[: BATCHES * BATCH, ..., None] / 8 - 1
    images = np.tile(tf.image.resize(digits, [SIDE, SIDE]), 3).reshape(BATCHES, BATCH, SIDE, SIDE, 3)
    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2((SIDE, SIDE, 3), weights=None, classifier_activation=None)
    # With untrained batch statistics the signal dies out, and any two servers would agree on outputs of zero.
    for layer in model.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.0
    model(np.concatenate(images[:4]), training=True)

    function = tf.function(lambda x: model(x, training=False), autograph=False)
    traced = function.get_concrete_function(tf.TensorSpec([None, SIDE, SIDE, 3], name="images"))
    return convert_variables_to_constants_v2(traced), images, np.stack([traced(tf.constant(x)) for x in images])


def main(target):
    frozen, images, expected = prepare()
    graph_def = frozen.graph.as_graph_def()  # its SerializeToString() is a file for `tensorsession check`

    with tf.Graph().as_default():
        tf.import_graph_def(graph_def, name="")
        start = time.perf_counter()
        with tf.compat.v1.Session(target) as session:
            logits = np.stack([session.run(frozen.outputs[0].name, {"images:0": batch}) for batch in images])
        seconds = time.perf_counter() - start

    print(f"{len(graph_def.node)} nodes; the logits vary by {expected.std(axis=(0, 1)).mean():.3f} between images")
    print(f"largest difference {np.abs(logits - expected).max():.6f} after {seconds:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="grpc://HOST:PORT")
    main(parser.parse_args().target)
