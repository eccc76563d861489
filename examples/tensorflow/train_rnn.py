"""Trains a character-level GRU through a while loop.

    python train_rnn.py grpc://localhost:8470

The text is the language reference that Python ships for help(). Guessing by letter frequency alone has a loss over 3.
"""

import argparse
import time
from pydoc_data.topics import topics

import numpy as np
import tensorflow.compat.v1 as tf

STEPS, BATCH, LENGTH, UNITS, ALPHABET = 150, 32, 24, 64, 128


def next_character_logits(characters):
    """`characters` is [time, batch], and the loop runs for as long as the fed batch is."""
    inputs = tf.nn.embedding_lookup(tf.get_variable("embedding", [ALPHABET, UNITS]), characters)
    gates = tf.get_variable("gates", [2 * UNITS, 2 * UNITS])
    candidate = tf.get_variable("candidate", [2 * UNITS, UNITS])
    length = tf.shape(characters)[0]
    inputs = tf.TensorArray(tf.float32, length).unstack(inputs)

    def advance(position, state, outputs):
        x = inputs.read(position)
        reset, keep = tf.split(tf.sigmoid(tf.concat([x, state], 1) @ gates), 2, axis=1)
        state = keep * state + (1 - keep) * tf.tanh(tf.concat([x, reset * state], 1) @ candidate)
        return position + 1, state, outputs.write(position, state)

    first = 0, tf.zeros([BATCH, UNITS]), tf.TensorArray(tf.float32, length)
    *_, outputs = tf.while_loop(lambda position, *_: position < length, advance, first)
    return tf.tensordot(outputs.stack(), tf.get_variable("output", [UNITS, ALPHABET]), 1)


def main(target):
    words = " ".join(sorted(set(topics.values()))).split()
    text = np.frombuffer(" ".join(words).encode("ascii", "ignore"), np.uint8).astype(np.int32)
    test, train = np.split(text, [len(text) // 10])
    random = np.random.default_rng(0)

    def sample(part, length):
        return part[np.arange(length + 1)[:, None] + random.integers(len(part) - length, size=BATCH)]

    with tf.Graph().as_default(), tf.container("rnn"):
        tf.set_random_seed(0)
        characters = tf.placeholder(tf.int32, [None, BATCH])
        loss = tf.losses.sparse_softmax_cross_entropy(characters[1:], next_character_logits(characters[:-1]))
        update = tf.train.AdamOptimizer(0.01).minimize(loss)
        initialize = tf.global_variables_initializer()

        start = time.perf_counter()
        with tf.Session(target) as session:
            session.run(initialize)
            for step in range(STEPS):
                batch_loss, _ = session.run([loss, update], {characters: sample(train, LENGTH)})
                if step % 50 == 0:
                    print(f"step {step}: loss {batch_loss:.3f}")
            score = session.run(loss, {characters: sample(test, 4 * LENGTH)})
    print(f"test loss {score:.3f} after {time.perf_counter() - start:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("target", help="grpc://HOST:PORT")
    main(parser.parse_args().target)
