"""Programs in the style of TensorFlow 1's tutorials."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
from support.numeric import fractions, noise  # noqa: E402
from support.programs import dense, integers, program, started, trained  # noqa: E402


@program
def test_word_vectors(target, folder):
    table = tf.Variable(tf.random_uniform([50, 8], -1, 1))
    weights, biases = tf.Variable(tf.truncated_normal([50, 8], stddev=0.3)), tf.Variable(tf.zeros([50]))
    inputs = tf.nn.embedding_lookup(table, integers(50, 16), max_norm=2.0)
    labels = integers(49, 16, 1).astype(np.int64)
    loss = tf.nn.nce_loss(weights, biases, labels, inputs, 5, 50)
    loss += tf.nn.sampled_softmax_loss(weights, biases, labels, inputs, 5, 50)
    unit = tf.nn.l2_normalize(table, 1)
    nearest = tf.argsort(-tf.matmul(unit[:4], unit, transpose_b=True))[:, 1:4]
    return trained(target, tf.reduce_mean(loss), tf.train.AdagradOptimizer(0.5), then=nearest)


@program
def test_k_means(target, folder):
    points = tf.constant(noise(60, 2))
    centres = tf.Variable(tf.slice(tf.random_shuffle(points), [0, 0], [3, -1]))
    nearest = tf.argmin(tf.reduce_sum(tf.squared_difference(points[None], centres[:, None]), 2), 0)
    groups = tf.dynamic_partition(points, tf.cast(nearest, tf.int32), 3)
    update = centres.assign(tf.stack([tf.reduce_mean(group, 0) for group in groups]))
    with started(target) as session:
        return [session.run(update) for _ in range(4)], session.run(tf.unique_with_counts(nearest))


@program
def test_principal_components_and_whitening(target, folder):
    x = tf.placeholder(tf.float32, [None, 6])
    centred = x - tf.reduce_mean(x, 0)
    values, _, directions = tf.svd(centred)
    variances, axes = tf.self_adjoint_eig(tf.matmul(centred, centred, transpose_a=True) / 39)
    with tf.Session(target) as session:
        return session.run([values, centred @ directions[:, :2], centred @ axes / variances**0.5], {x: noise(40, 6)})


@program
def test_a_gaussian_process(target, folder):
    x, y = noise(12, 1, dtype="float64"), noise(12, 1, dtype="float64", seed=1)
    scale, jitter = (tf.nn.softplus(tf.Variable(0.5, dtype=tf.float64)) for _ in range(2))
    covariance = tf.exp(-((x - x.T) ** 2) / scale) + jitter * tf.eye(12, dtype=tf.float64)
    weights = tf.cholesky_solve(tf.cholesky(covariance), y)
    loss = tf.reduce_sum(y * weights) + tf.linalg.logdet(covariance)
    return trained(target, loss, then=[tf.linalg.pinv(covariance), tf.linalg.expm(-covariance), tf.linalg.lstsq(x, y)])


@program
def test_a_variational_autoencoder_with_distributions(target, folder):
    pixels, distributions = (fractions(8, 20) > 0.5).astype(np.float32), tf.distributions
    mean, spread = tf.split(dense(dense(tf.constant(pixels), 12, "in", tf.nn.elu), 6, "code"), 2, 1)
    code = distributions.Normal(mean, tf.nn.softplus(spread))
    likelihood = distributions.Bernoulli(dense(code.sample(), 20, "out")).log_prob(pixels)
    loss = tf.reduce_mean(distributions.kl_divergence(code, distributions.Normal(0.0, 1.0))) - tf.reduce_mean(
        likelihood
    )
    others = [distributions.Beta(2.0, 3.0), distributions.StudentT(4.0, 0.0, 1.0), distributions.Dirichlet([1.0, 2.0])]
    return trained(target, loss, then=[(each.sample(3), each.entropy()) for each in others])


@program
def test_an_adversarial_network_with_a_gradient_penalty(target, folder):
    def critic(images):
        with tf.variable_scope("critic", reuse=tf.AUTO_REUSE):
            hidden = tf.nn.leaky_relu(tf.nn.conv2d(images, tf.get_variable("filter", [3, 3, 1, 4]), 2, "SAME"))
            return dense(tf.reshape(tf.nn.avg_pool(hidden, 2, 2, "VALID"), [4, 16]), 1, "score")

    with tf.variable_scope("maker"):
        seeds = tf.reshape(dense(tf.random_normal([4, 5]), 48, "seeds", tf.nn.relu), [4, 4, 4, 3])
        fakes = tf.tanh(tf.nn.conv2d_transpose(seeds, tf.get_variable("filter", [3, 3, 1, 3]), [4, 8, 8, 1], 2))
    real = noise(4, 8, 8, 1)
    mixed = fakes + tf.random_uniform([4, 1, 1, 1]) * (real - fakes)
    slopes = tf.norm(tf.reshape(tf.gradients(critic(mixed), mixed)[0], [4, -1]), axis=1)
    losses = {"maker": -tf.reduce_mean(critic(fakes))}
    losses["critic"] = tf.reduce_mean((slopes - 1) ** 2) - tf.reduce_mean(critic(tf.constant(real))) - losses["maker"]
    steps = [tf.train.RMSPropOptimizer(0.01).minimize(v, var_list=tf.trainable_variables(k)) for k, v in losses.items()]
    with started(target) as session:
        return [(session.run(step), session.run(losses))[1] for step in steps * 2]


@program
def test_policy_gradients(target, folder):
    states, rewards = tf.placeholder(tf.float32, [None, 4]), tf.placeholder(tf.float32, [None])
    hidden = dense(states, 8, "hidden", tf.tanh)
    policy, value = tf.distributions.Categorical(dense(hidden, 3, "policy")), dense(hidden, 1, "value")[:, 0]
    actions = tf.stop_gradient(policy.sample())
    returns = tf.scan(lambda later, now: now + 0.9 * later, rewards, reverse=True)
    loss = tf.losses.huber_loss(returns, value) - 0.01 * tf.reduce_mean(policy.entropy())
    loss -= tf.reduce_mean(policy.log_prob(actions) * tf.stop_gradient(returns - value))
    variables, step = tf.trainable_variables(), tf.train.get_or_create_global_step()
    gradients, norm = tf.clip_by_global_norm(tf.gradients(loss, variables), 0.5)
    optimizer = tf.train.AdamOptimizer(tf.train.piecewise_constant(step, [np.int64(1)], [0.01, 0.005]))
    train = optimizer.apply_gradients(zip(gradients, variables, strict=True), step)
    with started(target) as session:
        return [session.run([actions, norm, train], {states: noise(64, 4), rewards: noise(64)})[:2] for _ in range(3)]


@program
def test_style_transfer_and_image_metrics(target, folder):
    wanted, image = tf.constant(fractions(1, 24, 24, 3)), tf.Variable(fractions(1, 24, 24, 3, seed=1))

    def gram(x):
        features = tf.nn.lrn(tf.nn.relu(tf.nn.atrous_conv2d(x, noise(3, 3, 3, 4), 2, "SAME")))
        return tf.einsum("bijc,bijd->bcd", features, features) / 576

    loss = tf.nn.l2_loss(gram(image) - gram(wanted)) + 1e-3 * tf.image.total_variation(image)[0]
    loss += tf.reduce_mean(tf.abs(tf.image.sobel_edges(image))) - tf.image.ssim(image, wanted, 1.0)[0]
    small = tf.image.resize_images(tf.image.rgb_to_yuv(image), [7, 9], tf.image.ResizeMethod.BICUBIC)
    return trained(target, loss, then=[small, tf.image.psnr(image, wanted, 1.0), tf.image.rot90(image)])


@program
def test_an_object_detector(target, folder):
    features = tf.nn.conv2d(noise(1, 8, 8, 3), tf.get_variable("filter", [3, 3, 3, 5]), 1, "SAME")
    rows, columns = tf.meshgrid(tf.linspace(0.1, 0.9, 8), tf.linspace(0.1, 0.9, 8), indexing="ij")
    centres, flat = tf.reshape(tf.stack([rows, columns], -1), [-1, 2]), tf.reshape(features, [-1, 5])
    centres += 0.1 * tf.tanh(flat[:, :2])
    halves, scores = 0.2 * tf.sigmoid(flat[:, 2:4]), tf.sigmoid(flat[:, 4])
    boxes = tf.clip_by_value(tf.concat([centres - halves, centres + halves], 1), 0, 1)
    boxes, scores = tf.boolean_mask(boxes, scores > 0.4), tf.boolean_mask(scores, scores > 0.4)
    kept = tf.image.non_max_suppression(boxes, scores, 5, 0.3)
    crops = tf.image.crop_and_resize(features, tf.gather(boxes, kept), tf.zeros_like(kept), [3, 3])
    combined = tf.image.combined_non_max_suppression(boxes[None, :, None], scores[None, :, None], 4, 4)
    padded = tf.image.non_max_suppression_padded(boxes, scores, 5, pad_to_max_output_size=True)
    return trained(target, tf.reduce_mean(crops**2), then=[kept, combined, padded], steps=2)


@program
def test_speech_recognition(target, folder):
    spectrum = tf.abs(tf.signal.stft(noise(2, 800), 128, 64)) @ tf.signal.linear_to_mel_weight_matrix(10, 65)
    features = tf.signal.mfccs_from_log_mel_spectrograms(tf.log(spectrum + 1e-3))
    logits = tf.transpose(dense(features * 0.1, 5, "logits"), [1, 0, 2])
    labels = tf.sparse.from_dense(tf.constant([[1, 2, 3], [2, 1, 0]]))
    loss = tf.nn.ctc_loss(labels, logits, [11, 9]) + tf.nn.ctc_loss_v2([[1, 2], [3, 1]], logits, [2, 2], [11, 9])
    (decoded,), _ = tf.nn.ctc_beam_search_decoder(logits, [11, 9], 4)
    return trained(target, tf.reduce_mean(loss), then=tf.edit_distance(tf.cast(decoded, tf.int32), labels), steps=2)


@program
def test_a_graph_network(target, folder):
    edges = np.argwhere(fractions(12, 12) > 0.7)
    adjacency = tf.sparse_placeholder(tf.float32, [12, 12])
    hidden = dense(tf.nn.dropout(noise(12, 5), rate=0.2), 4, "first")
    hidden = tf.nn.relu(tf.sparse_tensor_dense_matmul(tf.sparse_softmax(adjacency), hidden))
    messages = tf.unsorted_segment_max(tf.gather(hidden, edges[:, 0]), edges[:, 1], 12)
    logits = dense(tf.maximum(messages, 0), 3, "second")
    loss = tf.losses.softmax_cross_entropy(tf.one_hot(integers(3, 12), 3), logits, label_smoothing=0.1)
    feeds = {adjacency: tf.SparseTensorValue(edges, noise(len(edges)), [12, 12])}
    return trained(target, loss, feeds=feeds, then=tf.confusion_matrix(integers(3, 12), tf.argmax(logits, 1)))


@program
def test_a_language_model_that_trains_and_samples(target, folder):
    def logits_of(tokens):
        with tf.variable_scope("model", reuse=tf.AUTO_REUSE):
            table, length = tf.get_variable("words", [20, 8]), tf.shape(tokens)[1]
            x = tf.gather(table, tokens) + tf.get_variable("places", [12, 8])[:length]
            q, k, v = tf.unstack(tf.reshape(dense(x, 24, "qkv"), [2, length, 3, 2, 4]), axis=2)
            future = 1 - tf.matrix_band_part(tf.ones([length, length]), -1, 0)
            weights = tf.nn.softmax(tf.einsum("bqhd,bkhd->bhqk", q, k) / 2 - 1e9 * future)
            x += tf.reshape(tf.einsum("bhqk,bkhd->bqhd", weights, v), [2, length, 8])
            mean, variance = tf.nn.moments(x, -1, keep_dims=True)
            x += dense(dense((x - mean) * tf.rsqrt(variance + 1e-5), 16, "up", tf.nn.swish), 8, "down")
            return tf.matmul(x, table, transpose_b=True)

    def longer(tokens):
        last = logits_of(tokens)[:, -1]
        ranked = tf.sort(last, direction="DESCENDING")
        kept = tf.reduce_sum(tf.cast(tf.cumsum(tf.nn.softmax(ranked), 1, exclusive=True) < 0.8, tf.int32), 1)
        last = tf.where_v2(last < tf.gather(ranked, kept[:, None] - 1, batch_dims=1), -1e9, last)
        return [tf.concat([tokens, tf.random.categorical(last, 1, tf.int32)], 1)]

    text = integers(20, 2, 7)
    loss = tf.losses.sparse_softmax_cross_entropy(text[:, 1:], logits_of(text[:, :-1]))
    loose = [tf.TensorShape([2, None])]
    sampled = tf.while_loop(lambda _: True, longer, [tf.constant(text[:, :2])], loose, maximum_iterations=6)
    return trained(target, loss, then=sampled)


@program
def test_second_derivatives_and_vectorized_maps(target, folder):
    x, weights = tf.constant(noise(5, 3)), tf.Variable(noise(3))

    def gradient_of(row):
        with tf.GradientTape() as tape:
            loss = tf.reduce_logsumexp(tf.sin(row * weights))
        return tape.gradient(loss, weights)

    with tf.GradientTape() as tape:
        outputs = tf.nn.softmax(tf.recompute_grad(tf.tanh)(x * weights))
    energy = tf.foldl(lambda total, row: total * 0.5 + tf.reduce_prod(row), outputs, 0.0)
    fetches = [tf.vectorized_map(gradient_of, x), tape.jacobian(outputs, weights), tf.gradients(energy, weights)]
    with started(target) as session:
        return session.run([fetches, tf.hessians(tf.reduce_sum(tf.cos(x * weights)), weights)])


@program
def test_loss_scaling_with_averages_and_streaming_metrics(target, folder):
    labels = tf.constant(integers(2, 32))
    logits = tf.cast(tf.cast(noise(32, 4), tf.float16) @ tf.cast(tf.Variable(noise(4, 2)), tf.float16), tf.float32)
    loss, chances = tf.losses.sparse_softmax_cross_entropy(labels, logits), tf.nn.softmax(logits)[:, 1]
    optimizer = tf.mixed_precision.MixedPrecisionLossScaleOptimizer(tf.train.GradientDescentOptimizer(0.1), "dynamic")
    averages = tf.train.ExponentialMovingAverage(0.9, zero_debias=True)
    with tf.control_dependencies([optimizer.minimize(loss)]):
        step = averages.apply([loss])
    metrics = [tf.metrics.auc(labels, chances), tf.metrics.mean_iou(labels, tf.argmax(logits, 1), 2)]
    metrics += [
        tf.metrics.precision_at_k(tf.cast(labels, tf.int64), logits, 1),
        tf.metrics.recall(labels, chances > 0.5),
    ]
    with started(target) as session:
        for _ in range(3):
            session.run([update for _, update in metrics])
            session.run(step)
        return session.run([[value for value, _ in metrics], averages.average(loss)])


@program
def test_a_simulation_with_functions_and_a_generator(target, folder):
    generator = tf.random.Generator.from_seed(1)
    wave = tf.Variable(noise(8, 8))

    @tf.function(jit_compile=True)
    def diffuse(u):
        return u + 0.1 * (tf.roll(u, 1, 0) + tf.roll(u, 1, 1) - 2 * u)

    @tf.function
    def advance(steps):
        energies = tf.TensorArray(tf.float32, 0, dynamic_size=True, element_shape=[])
        for step in tf.range(steps):
            wave.assign(diffuse(wave) + 0.1 * generator.normal([8, 8]))
            if step % 2 == 0:
                energies = energies.write(energies.size(), tf.reduce_sum(tf.abs(tf.fft2d(tf.complex(wave, 0.0)))))
        tf.debugging.assert_all_finite(wave, "diverged")
        return energies.stack()

    energies = advance(5)
    with started(target) as session:
        session.run(generator.state.initializer)
        return session.run(energies)
