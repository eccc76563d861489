"""Recurrent networks: unrolled, in a loop of Switch and Merge, and in a loop of functions."""

import tensorflow.compat.v1 as tf

from programs.parts import Step, classifier, dense, program


def lstm_cell(x, memory, output, name):
    gates = dense(tf.concat([x, output], 1), 4 * output.shape[-1], name)
    admit, candidate, forget, emit = tf.split(gates, 4, axis=1)
    memory = memory * tf.sigmoid(forget + 1) + tf.sigmoid(admit) * tf.tanh(candidate)
    return memory, tf.tanh(memory) * tf.sigmoid(emit)


@program(classic=True)
def unrolled_lstm():
    def logits(images):
        memory = output = tf.zeros([tf.shape(images)[0], 128])
        for row in tf.unstack(images, axis=1):
            memory, output = lstm_cell(row, memory, output, "cell")
        return dense(output, 10, "output")

    return classifier(logits, [28, 28], 128, tf.train.GradientDescentOptimizer(0.001))


@program(classic=True)
def dynamic_lstm():
    """A language model over sequences of several lengths, with clipped gradients."""
    words, lengths = tf.placeholder(tf.int32, [None, 20]), tf.placeholder(tf.int32, [20])
    steps = tf.shape(words)[0] - 1
    vectors = tf.nn.embedding_lookup(tf.get_variable("embedding", [1000, 128]), words[:-1])
    inputs = tf.TensorArray(tf.float32, steps).unstack(vectors)

    def advance(time, memory, output, outputs):
        new = lstm_cell(inputs.read(time), memory, output, "cell")
        memory, output = (tf.where(time < lengths, *pair) for pair in zip(new, (memory, output), strict=True))
        return time + 1, memory, output, outputs.write(time, output)

    first = 0, tf.zeros([20, 128]), tf.zeros([20, 128]), tf.TensorArray(tf.float32, steps)
    outputs = tf.while_loop(lambda time, *_: time < steps, advance, first)[-1].stack()
    logits = dense(tf.reshape(outputs, [-1, 128]), 1000, "output")
    loss = tf.losses.sparse_softmax_cross_entropy(tf.reshape(words[1:], [-1]), logits)
    variables = tf.trainable_variables()
    gradients, _ = tf.clip_by_global_norm(tf.gradients(loss, variables), 5)
    update = tf.train.GradientDescentOptimizer(1).apply_gradients(zip(gradients, variables, strict=True))

    def feeds(random):
        return {words: random.integers(1000, size=(36, 20)), lengths: random.integers(20, 36, 20)}

    return Step(loss, update, feeds)


@program()
def scanned_rnn():
    def logits(sequences):
        def advance(state, x):
            return tf.tanh(x @ entry + state @ recurrence + bias)

        entry, recurrence = tf.get_variable("entry", [16, 64]), tf.get_variable("recurrence", [64, 64])
        bias = tf.get_variable("bias", [64])
        states = tf.scan(advance, tf.transpose(sequences, [1, 0, 2]), tf.zeros([tf.shape(sequences)[0], 64]))
        return dense(states[-1], 10, "output")

    return classifier(logits, [50, 16], 32, tf.train.AdamOptimizer())
