"""A producer and a consumer, in two processes, share a MapStagingArea.

    python share_staging_area.py grpc://localhost:8470

The producer stages batches of scikit-learn's UCI digits, and waits whenever eight are staged. The consumer trains on
them inside the server, so no batch travels to it.
"""

import argparse
import subprocess
import sys
import time

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits
from tensorflow.python.ops.data_flow_ops import MapStagingArea

BATCHES, BATCH = 500, 32
# So that neither waits for ever if the other dies.
CONFIG = tf.ConfigProto(operation_timeout_in_ms=90_000)


def load():
    """The pixels and labels, and the rows for testing and for training."""
    pixels, labels = load_digits(return_X_y=True)
    return (pixels / 16).astype(np.float32), labels, *np.split(np.random.default_rng(0).permutation(len(labels)), [360])


def staging_area():
    return MapStagingArea([tf.float32, tf.int64], [[BATCH, 64], [BATCH]], capacity=8, shared_name="digits")


def produce(target):
    pixels, labels, _, train = load()
    random = np.random.default_rng(0)
    with tf.Graph().as_default(), tf.Session(target, config=CONFIG) as session:
        key, x, y = tf.placeholder(tf.int64, []), tf.placeholder(tf.float32), tf.placeholder(tf.int64)
        put = staging_area().put(key, [x, y], [0, 1])
        for number in range(BATCHES):
            batch = random.choice(train, BATCH)
            session.run(put, {key: number, x: pixels[batch], y: labels[batch]})


def main(target):
    pixels, labels, test, _ = load()
    with tf.Graph().as_default(), tf.Session(target, config=CONFIG) as session:
        area = staging_area()
        key = tf.placeholder(tf.int64, [])
        _, (x, y) = area.get(key)
        weights = tf.get_variable("digit_weights", [64, 10], initializer=tf.zeros_initializer())
        update = tf.train.GradientDescentOptimizer(0.5).minimize(tf.losses.sparse_softmax_cross_entropy(y, x @ weights))
        session.run([weights.initializer, area.clear()])  # the map outlives sessions, so it may hold old items

        producer = subprocess.Popen([sys.executable, __file__, target, "--produce"])
        try:
            session.run(update, {key: 0})  # waits while the producer imports TensorFlow
            start = time.perf_counter()
            for number in range(1, BATCHES):
                session.run(update, {key: number})
            score = np.mean((pixels[test] @ session.run(weights)).argmax(1) == labels[test])
            seconds = time.perf_counter() - start
            producer.wait()
        finally:
            producer.kill()
        print(f"{BATCHES} batches came from process {producer.pid}, and {session.run(area.size())} are left")
    print(f"test accuracy {score:.3f} after {seconds:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="grpc://HOST:PORT")
    parser.add_argument("--produce", action="store_true", help="be the producer, which the consumer starts by itself")
    arguments = parser.parse_args()
    (produce if arguments.produce else main)(arguments.target)
