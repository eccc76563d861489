"""Small models in the manner of GPT-2 and BERT."""

import math

import tensorflow.compat.v1 as tf

from programs.parts import Step, dense, program

WIDTH, HEADS, LAYERS, WORDS = 128, 4, 2, 1000


def layer_norm(x, name):
    gain = tf.get_variable(f"{name}/gain", [WIDTH], initializer=tf.ones_initializer())
    bias = tf.get_variable(f"{name}/bias", [WIDTH], initializer=tf.zeros_initializer())
    mean, variance = tf.nn.moments(x, [-1], keep_dims=True)
    return tf.nn.batch_normalization(x, mean, variance, bias, gain, 1e-5)


def gelu(x):
    return 0.5 * x * (1 + tf.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * tf.pow(x, 3))))


def project(x, units, name, activation=tf.identity):
    flat = dense(tf.reshape(x, [-1, x.shape[-1]]), units, name, activation)
    return tf.reshape(flat, [tf.shape(x)[0], tf.shape(x)[1], units])


def block(x, name, mask, past=None, drop=tf.identity):
    """Gives the block's output, and its keys and values."""
    batch, length = tf.shape(x)[0], tf.shape(x)[1]
    query, key, value = (
        tf.transpose(tf.reshape(part, [batch, length, HEADS, WIDTH // HEADS]), [0, 2, 1, 3])
        for part in tf.split(project(layer_norm(x, f"{name}/first"), 3 * WIDTH, f"{name}/inputs"), 3, 2)
    )
    if past is not None:
        key, value = (tf.concat(pair, 2) for pair in zip(tf.unstack(past, 2), (key, value), strict=True))
    scores = tf.matmul(query, key, transpose_b=True) / math.sqrt(WIDTH // HEADS)
    attended = drop(tf.nn.softmax(scores * mask - 1e4 * (1 - mask))) @ value
    x += drop(project(tf.reshape(tf.transpose(attended, [0, 2, 1, 3]), [batch, length, WIDTH]), WIDTH, f"{name}/mix"))
    hidden = project(layer_norm(x, f"{name}/second"), 4 * WIDTH, f"{name}/up", gelu)
    return x + drop(project(hidden, WIDTH, f"{name}/down")), tf.stack([key, value])


def transformer(words, mask, start=0, past=(None,) * LAYERS, drop=tf.identity):
    """Gives the last layer's output, the embedding, and every layer's keys and values."""
    with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
        embedding, positions = tf.get_variable("words", [WORDS, WIDTH]), tf.get_variable("positions", [64, WIDTH])
        x = tf.gather(embedding, words) + tf.gather(positions, start + tf.range(tf.shape(words)[1]))
        presents = []
        for layer in range(LAYERS):
            x, present = block(x, f"layer{layer}", mask, past[layer], drop)
            presents.append(present)
        return layer_norm(x, "last"), embedding, tf.stack(presents)


def causal(length):
    return tf.cast(tf.range(length)[:, None] >= tf.range(length), tf.float32)


@program(classic=True)
def gpt_training():
    words = tf.placeholder(tf.int32, [8, None])
    x, embedding, _ = transformer(words[:, :-1], causal(tf.shape(words)[1] - 1))
    logits = tf.matmul(tf.reshape(x, [-1, WIDTH]), embedding, transpose_b=True)
    loss = tf.losses.sparse_softmax_cross_entropy(tf.reshape(words[:, 1:], [-1]), logits)
    update = tf.train.AdamOptimizer(1e-4).minimize(loss)
    return Step(loss, update, lambda random: {words: random.integers(WORDS, size=(8, 65))})


@program(classic=True)
def gpt_sampling():
    """Draws 20 words from the likeliest 40, and keeps the keys and values of those before."""

    def draw(x, embedding):
        logits = tf.matmul(x[:, -1], embedding, transpose_b=True)
        least = tf.nn.top_k(logits, 40).values[:, -1:]
        return tf.multinomial(tf.where(logits < least, tf.ones_like(logits) * -1e10, logits), 1, output_dtype=tf.int32)

    def advance(past, words):
        x, embedding, presents = transformer(words[:, -1:], 1.0, tf.shape(past)[-2], tf.unstack(past, LAYERS))
        return tf.concat([past, presents[..., -1:, :]], -2), tf.concat([words, draw(x, embedding)], 1)

    prompt = tf.placeholder(tf.int32, [1, None])
    x, embedding, past = transformer(prompt, causal(tf.shape(prompt)[1]))
    shapes = tf.TensorShape([LAYERS, 2, None, HEADS, None, WIDTH // HEADS]), tf.TensorShape([None, None])
    first = past, tf.concat([prompt, draw(x, embedding)], 1)
    _, words = tf.while_loop(lambda *_: True, advance, first, shapes, back_prop=False, maximum_iterations=19)
    return Step(words, feeds=lambda random: {prompt: random.integers(WORDS, size=(1, 8))})


@program(classic=True)
def bert_training():
    """Predicts masked words, with dropout, a decaying rate, and Adam with weight decay written out as assignments."""
    words, present = tf.placeholder(tf.int32, [8, 64]), tf.placeholder(tf.float32, [8, 64])
    places, answers = tf.placeholder(tf.int32, [80]), tf.placeholder(tf.int32, [80])
    x, embedding, _ = transformer(words, present[:, None, None], drop=lambda x: tf.nn.dropout(x, rate=0.1))
    hidden = dense(tf.gather(tf.reshape(x, [-1, WIDTH]), places), WIDTH, "head", gelu)
    chances = tf.nn.log_softmax(tf.matmul(hidden, embedding, transpose_b=True))
    loss = -tf.reduce_mean(tf.reduce_sum(chances * tf.one_hot(answers, WORDS), -1))

    step, variables = tf.train.get_or_create_global_step(), tf.trainable_variables()
    rate = tf.train.polynomial_decay(1e-3, step, 1000, 0.0)
    updates = []
    for variable, gradient in zip(variables, tf.clip_by_global_norm(tf.gradients(loss, variables), 1)[0], strict=True):
        first, second = (tf.Variable(tf.zeros(variable.shape), False) for _ in range(2))
        mean, square = 0.9 * first + tf.multiply(0.1, gradient), 0.999 * second + 0.001 * tf.square(gradient)
        change = mean / (tf.sqrt(square) + 1e-6) + 0.01 * variable
        updates += [variable.assign(variable - rate * change), first.assign(mean), second.assign(square)]

    def feeds(random):
        return {
            words: random.integers(WORDS, size=(8, 64)),
            present: random.random((8, 64)) < 0.9,
            places: random.integers(8 * 64, size=80),
            answers: random.integers(WORDS, size=80),
        }

    return Step(loss, tf.group(*updates, step.assign(step + 1)), feeds)
