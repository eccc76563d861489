"""Trains a convolutional classifier of handwritten digits with Adam.

    python train_convnet.py grpc://localhost:8470

The data is scikit-learn's copy of the UCI digits: 1,797 images of 8 by 8 pixels.
"""

import argparse
import time

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_digits

STEPS, BATCH = 300, 64


def convolution(x, channels, name):
    kernel = tf.get_variable(f"{name}/kernel", [3, 3, x.shape[-1], channels])
    bias = tf.get_variable(f"{name}/bias", [channels], initializer=tf.zeros_initializer())
    return tf.nn.max_pool2d(tf.nn.relu(tf.nn.bias_add(tf.nn.conv2d(x, kernel, 1, "SAME"), bias)), 2, 2, "VALID")


def main(target):
    digits = load_digits()
    pixels = (digits.images[..., None] / 16).astype(np.float32)
    random = np.random.default_rng(0)
    test, train = np.split(random.permutation(len(pixels)), [360])

    # A server's sessions share variables by name, so each program keeps to a container of its own.
    with tf.Graph().as_default(), tf.container("convnet"):
        tf.set_random_seed(0)
        images = tf.placeholder(tf.float32, [None, 8, 8, 1])
        labels = tf.placeholder(tf.int64, [None])
        drop_rate = tf.placeholder_with_default(0.0, [])
        features = tf.reshape(convolution(convolution(images, 16, "first"), 32, "second"), [-1, 128])
        logits = tf.nn.dropout(features, rate=drop_rate) @ tf.get_variable("output", [128, 10])
        loss = tf.losses.sparse_softmax_cross_entropy(labels, logits)
        update = tf.train.AdamOptimizer(0.01).minimize(loss)
        accuracy = tf.reduce_mean(tf.cast(tf.equal(tf.argmax(logits, 1), labels), tf.float32))
        initialize = tf.global_variables_initializer()

        start = time.perf_counter()
        with tf.Session(target) as session:
            session.run(initialize)
            for step in range(STEPS):
                batch = random.choice(train, BATCH)
                feeds = {images: pixels[batch], labels: digits.target[batch], drop_rate: 0.1}
                batch_loss, _ = session.run([loss, update], feeds)
                if step % 100 == 0:
                    print(f"step {step}: loss {batch_loss:.3f}")
            score = session.run(accuracy, {images: pixels[test], labels: digits.target[test]})
    print(f"test accuracy {score:.3f} after {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="grpc://HOST:PORT")
    main(parser.parse_args().target)
