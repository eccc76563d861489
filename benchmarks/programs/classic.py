"""The models of introductory collections, at MNIST's sizes."""

import tensorflow.compat.v1 as tf

from programs.parts import Step, classifier, convolution, dense, floats, program, train


@program(classic=True)
def linear_regression():
    x, y = tf.placeholder(tf.float32), tf.placeholder(tf.float32)
    slope, intercept = tf.Variable(0.3), tf.Variable(-0.2)
    loss = tf.reduce_sum(tf.pow(x * slope + intercept - y, 2)) / 34
    optimizer = tf.train.GradientDescentOptimizer(0.01)
    return train(loss, optimizer, lambda random: {x: floats(random, 17), y: floats(random, 17)})


@program(classic=True)
def logistic_regression():
    return classifier(lambda x: dense(x, 10, "output"), [784], 100, tf.train.GradientDescentOptimizer(0.01))


@program(classic=True)
def perceptron():
    def logits(x):
        return dense(dense(dense(x, 256, "first", tf.nn.relu), 256, "second", tf.nn.relu), 10, "output")

    return classifier(logits, [784], 128, tf.train.AdamOptimizer())


@program()
def convnet():
    def logits(x):
        for layer, channels in enumerate([32, 64]):
            x = tf.nn.max_pool2d(convolution(x, 5, channels, f"layer{layer}"), 2, 2, "SAME")
        hidden = dense(tf.reshape(x, [-1, 7 * 7 * 64]), 256, "hidden", tf.nn.relu)
        return dense(tf.nn.dropout(hidden, rate=0.25), 10, "output")

    return classifier(logits, [28, 28, 1], 64, tf.train.MomentumOptimizer(0.01, 0.9))


@program(classic=True)
def autoencoder():
    x = decoded = tf.placeholder(tf.float32, [None, 784])
    for layer, units in enumerate([256, 128, 256, 784]):
        decoded = dense(decoded, units, f"layer{layer}", tf.sigmoid)
    loss = tf.reduce_mean(tf.pow(x - decoded, 2))
    return train(loss, tf.train.RMSPropOptimizer(0.01), lambda random: {x: floats(random, 256, 784)})


@program()
def variational_autoencoder():
    x = tf.placeholder(tf.float32, [None, 784])
    hidden = dense(x, 512, "encoder", tf.tanh)
    mean, log_variance = dense(hidden, 2, "mean"), dense(hidden, 2, "variance")
    code = mean + tf.exp(log_variance / 2) * tf.random_normal(tf.shape(mean))
    decoded = dense(dense(code, 512, "decoder", tf.tanh), 784, "output", tf.sigmoid)
    likelihood = tf.reduce_sum(x * tf.log(1e-10 + decoded) + (1 - x) * tf.log(1e-10 + 1 - decoded), 1)
    divergence = -0.5 * tf.reduce_sum(1 + log_variance - tf.square(mean) - tf.exp(log_variance), 1)
    loss = tf.reduce_mean(divergence - likelihood)
    return train(loss, tf.train.RMSPropOptimizer(0.001), lambda random: {x: floats(random, 64, 784)})


@program()
def gan():
    def judge(images):
        return dense(dense(images, 256, "judge/hidden", tf.nn.relu), 1, "judge/output", tf.sigmoid)

    real, noise = tf.placeholder(tf.float32, [None, 784]), tf.placeholder(tf.float32, [None, 100])
    fake = judge(dense(dense(noise, 256, "forger/hidden", tf.nn.relu), 784, "forger/output", tf.sigmoid))
    losses = {"forger": -tf.reduce_mean(tf.log(fake)), "judge": -tf.reduce_mean(tf.log(judge(real)) + tf.log(1 - fake))}
    updates = [
        tf.train.AdamOptimizer(2e-4).minimize(loss, var_list=tf.trainable_variables(scope))
        for scope, loss in losses.items()
    ]
    return Step(
        losses["judge"], updates, lambda random: {real: floats(random, 128, 784), noise: floats(random, 128, 100)}
    )


@program()
def k_means():
    points = tf.placeholder(tf.float32, [None, 32])
    centres = tf.Variable(tf.random_uniform([25, 32]))
    distances = tf.reduce_sum(tf.squared_difference(points[:, None], centres[None]), 2)
    nearest = tf.argmin(distances, 1)
    totals = tf.unsorted_segment_sum(points, nearest, 25)
    counts = tf.unsorted_segment_sum(tf.ones_like(points), nearest, 25)
    update = centres.assign(totals / tf.maximum(counts, 1)).op
    return Step(tf.reduce_mean(tf.reduce_min(distances, 1)), update, lambda random: {points: floats(random, 1000, 32)})


@program(classic=True)
def word2vec():
    words, contexts = tf.placeholder(tf.int32, [None]), tf.placeholder(tf.int64, [None, 1])
    embedding, weights = (tf.get_variable(name, [50_000, 200]) for name in ("embedding", "weights"))
    vectors = tf.nn.embedding_lookup(embedding, words)
    loss = tf.reduce_mean(tf.nn.nce_loss(weights, tf.Variable(tf.zeros([50_000])), contexts, vectors, 64, 50_000))

    def feeds(random):
        return {words: random.zipf(1.2, 128) % 50_000, contexts: random.zipf(1.2, (128, 1)) % 50_000}

    return train(loss, tf.train.GradientDescentOptimizer(0.1), feeds)
