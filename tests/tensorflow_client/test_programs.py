"""Ordinary TensorFlow 1 programs, in which only the address differs from a run in one process."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
keras = pytest.importorskip("keras")

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(16, 4)).astype(np.float32)
TARGETS = FEATURES @ np.float32([1, -2, 3, 0])


def regression():
    weights = tf.get_variable("weights", [4], initializer=tf.zeros_initializer())
    return weights, tf.losses.mean_squared_error(TARGETS, tf.tensordot(FEATURES, weights, 1))


def trains_as_tensorflow_does(remote, loss, optimizer=None, steps=3):
    """Starts TensorFlow from the weights that the server drew, and takes the same steps on both."""
    optimizer = optimizer or tf.train.MomentumOptimizer(0.05, 0.9)
    with tf.control_dependencies([loss]):
        train = optimizer.minimize(loss)
    variables = tf.global_variables()
    remote.run(tf.global_variables_initializer())
    start = remote.run(variables)
    with tf.Session() as local:
        local.run(
            [v.initializer for v in variables],
            {v.initializer.inputs[1]: s for v, s in zip(variables, start, strict=True)},
        )
        for _ in range(steps):
            np.testing.assert_allclose(remote.run([loss, train])[0], local.run([loss, train])[0], rtol=1e-3)
        ends = remote.run(variables)
        for variable, got, want in zip(variables, ends, local.run(variables), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, err_msg=variable.name)
    assert any((end != first).any() for end, first in zip(ends, start, strict=True))


def test_a_monitored_training_session_with_hooks_and_summaries(address, fresh_graph, tmp_path):
    weights, loss = regression()
    step = tf.train.get_or_create_global_step()
    rate = tf.train.exponential_decay(0.2, step, 100, 0.9)
    train = tf.train.GradientDescentOptimizer(rate).minimize(loss, step)
    tf.summary.scalar("loss", loss)
    tf.summary.histogram("weights", weights)
    final = tf.train.FinalOpsHook(weights)
    hooks = [tf.train.StopAtStepHook(100), tf.train.NanTensorHook(loss), final]

    with tf.train.MonitoredTrainingSession(
        address, hooks=hooks, summary_dir=str(tmp_path), save_summaries_steps=50
    ) as s:
        while not s.should_stop():
            s.run(train)

    np.testing.assert_allclose(final.final_ops_values, [1, -2, 3, 0], atol=0.01)
    (log,) = tmp_path.glob("events.*")
    values = [value for event in tf.train.summary_iterator(str(log)) for value in event.summary.value]
    losses = [value.simple_value for value in values if value.tag == "loss"]
    assert losses[0] > 1 > losses[-1]


def test_summaries_are_tensorflows(remote):
    tf.summary.scalar("scalar", tf.constant(3, tf.int64))
    tf.summary.histogram("spread", np.append(RANDOM.normal(size=500) * 100, [0, 0, 1e-30, -1e30]))
    tf.summary.histogram("empty", tf.zeros([0]))
    tf.summary.text("text", tf.constant(["a", "é"]))
    tf.summary.tensor_summary("tensor", tf.range(4.0))
    several = tf.raw_ops.ScalarSummary(tags=["a", "b"], values=[1e300, np.float64(2)])
    merged = tf.summary.merge([tf.summary.merge_all(), several])

    with tf.Session() as local:
        got, want = (tf.Summary.FromString(session.run(merged)).value for session in (remote, local))

    assert len(got) == len(want) == 7
    for ours, theirs in zip(got, want, strict=True):
        for field in ("sum", "sum_squares"):
            assert getattr(ours.histo, field) == pytest.approx(getattr(theirs.histo, field))
        if theirs.HasField("histo"):
            ours.histo.sum, ours.histo.sum_squares = theirs.histo.sum, theirs.histo.sum_squares
        if theirs.HasField("tensor"):
            assert tf.make_ndarray(ours.tensor).tolist() == tf.make_ndarray(theirs.tensor).tolist()
            ours.tensor.CopyFrom(theirs.tensor)
        assert ours == theirs


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: tf.summary.histogram("h", [np.nan]), "NaN or an infinity"),
        (lambda: tf.summary.scalar("s", tf.placeholder_with_default([1.0, 2.0], None)), "same shape"),
        (lambda: tf.summary.merge([tf.summary.scalar("s", 1.0)] * 2), "twice"),
        (lambda: tf.summary.merge([tf.constant(b"\xff")]), "not a serialized Summary"),
    ],
)
def test_a_bad_summary_is_refused(remote, build, words):
    with pytest.raises(tf.errors.InvalidArgumentError, match=words):
        remote.run(build())


@pytest.mark.parametrize("use_resource", [False, True])
@pytest.mark.parametrize("name", ["GradientDescent", "Adam", "Adagrad", "RMSProp", "Adadelta"])
def test_an_embedding_trains(remote, name, use_resource):
    table = tf.get_variable("table", [10, 4], use_resource=use_resource)
    logits = tf.nn.embedding_lookup(table, [1, 3, 3, 7]) + tf.get_variable("bias", [4], use_resource=use_resource)
    loss = tf.losses.sparse_softmax_cross_entropy([0, 1, 2, 3], logits)

    trains_as_tensorflow_does(remote, loss, getattr(tf.train, f"{name}Optimizer")(0.1))


class Cell:
    """TensorFlow's own RNN cells are not available beside Keras 3."""

    state_size = output_size = 5

    def __init__(self):
        self.kernel = tf.get_variable("kernel", [9, 5], initializer=tf.orthogonal_initializer())

    def get_initial_state(self, inputs, batch_size, dtype):
        return tf.zeros([batch_size, 5], dtype)

    def __call__(self, inputs, state):
        output = tf.tanh(tf.concat([inputs, state], 1) @ self.kernel)
        return output, output


def test_dynamic_rnn_trains(remote, control_flow):
    outputs, state = tf.nn.dynamic_rnn(Cell(), FEATURES.reshape(4, 4, 4), [4, 2, 3, 1], dtype=tf.float32)

    trains_as_tensorflow_does(remote, tf.reduce_mean(outputs**2) + tf.reduce_sum(state))


@pytest.mark.parametrize(
    ("shape", "layers"),
    [
        ((4, 4, 1), lambda k: [k.Conv2D(3, 2), k.BatchNormalization(), k.ReLU(), k.MaxPooling2D(2), k.Flatten()]),
        ((4, 4), lambda k: [k.Bidirectional(k.LSTM(3, return_sequences=True)), k.GRU(3)]),
        ((4, 4), lambda k: [k.Conv1D(4, 2), k.LayerNormalization(), k.Dense(3, "gelu"), k.GlobalAveragePooling1D()]),
    ],
    ids=["convolutional", "recurrent", "normalized"],
)
def test_keras_layers_train(remote, shape, layers):
    x = tf.constant(FEATURES.reshape(4, *shape))
    for layer in [*layers(keras.layers), keras.layers.Dense(1)]:
        x = layer(x, training=True)

    trains_as_tensorflow_does(remote, tf.reduce_mean((x - 1) ** 2))


def test_dropout_drops_its_share_and_scales_the_rest(remote):
    training = tf.placeholder_with_default(True, [])
    ones = tf.ones([100, 100])
    dropped = tf.cond(training, lambda: tf.nn.dropout(ones, rate=0.2, seed=1), lambda: ones)

    first, second = remote.run(dropped), remote.run(dropped)

    assert np.unique(first).tolist() == [0, 1.25]
    assert np.mean(first == 0) == pytest.approx(0.2, abs=0.02)
    assert (first != second).any()
    assert remote.run(dropped, {training: False}).min() == 1


def test_printing_changes_no_result_and_stays_out_of_the_servers_log(remote, server):
    x = tf.constant([1.5, 2.0])
    with tf.control_dependencies([tf.print("unheard", x, {"x": x})]):
        y = tf.Print(x, [x], "unheard") * 2

    assert remote.run(y).tolist() == [3, 4]
    assert "unheard" not in server.log()


def test_tensors_are_formatted_as_in_tensorflow(remote):
    values = [3, True, "a\n", ['"é\n\0', ""], np.arange(70).reshape(2, 5, 7)]
    values += [np.array([1 / 3, 0.1, 1e20, -np.inf, np.nan], dtype) for dtype in (np.float32, np.float64)]
    texts = [tf.strings.format("<{}>", [tf.constant(value)], summarize=edge) for value in values for edge in (-1, 2)]

    with tf.Session() as local:
        assert remote.run(texts) == local.run(texts)


def test_device_scopes_all_mean_the_one_device(remote):
    with tf.device(tf.train.replica_device_setter(ps_tasks=2, worker_device="/job:worker/task:1")):
        weights, loss = regression()
        with tf.device("/gpu:0"):
            train = tf.train.GradientDescentOptimizer(0.2).minimize(loss)
    remote.run(weights.initializer)

    for _ in range(100):
        remote.run(train)

    np.testing.assert_allclose(remote.run(weights), [1, -2, 3, 0], atol=0.01)


def test_queue_runners_feed_batches_until_the_epochs_end(address, fresh_graph):
    (number,) = tf.train.slice_input_producer([tf.range(10)], num_epochs=2)
    batch = tf.train.shuffle_batch([number], 4, capacity=10, min_after_dequeue=2, num_threads=2)
    seen = []

    with tf.train.MonitoredTrainingSession(address) as monitored:
        while not monitored.should_stop():
            seen += monitored.run(batch).tolist()

    assert sorted(seen) == sorted([*range(10)] * 2)


def test_metrics_and_moving_averages(remote):
    labels, scores = tf.constant(TARGETS > 0), tf.sigmoid(FEATURES[:, 2])
    level = tf.Variable(4.0)
    averages = tf.train.ExponentialMovingAverage(0.5, zero_debias=True)
    metrics = [tf.metrics.accuracy(labels, scores > 0.5), tf.metrics.auc(labels, scores)]
    metrics.append(tf.metrics.mean_iou(labels, scores > 0.5, 2))
    updates = [averages.apply([level]), *(update for _, update in metrics)]
    results = []

    with tf.Session() as local:
        for session in (remote, local):
            session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
            session.run(updates)
            results.append(session.run([averages.average(level), *(value for value, _ in metrics)]))

    np.testing.assert_allclose(*results, rtol=1e-5)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda _: tf.py_func(lambda: 1, [], tf.int64), "PyFunc.*client's code"),
        (lambda path: tf.print(1, output_stream=f"file://{path}"), "PrintV2.*write the server's files"),
        (lambda path: tf.raw_ops.Save(filename=path, tensor_names=["a"], data=[1]), "Save.*V1 checkpoints"),
    ],
)
def test_an_op_that_reaches_outside_is_refused_with_the_reason(remote, tmp_path, build, words):
    with pytest.raises(tf.errors.UnimplementedError, match=words):
        remote.run(build(str(tmp_path / "file")))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_linear_algebra_is_tensorflows(remote, dtype):
    values = np.random.default_rng(0).normal(size=(2, 3, 4, 2)) @ [1, 1j]
    wide = tf.constant((values if dtype is np.complex128 else values.real).astype(dtype))
    square, tall = wide[..., :3], tf.linalg.matrix_transpose(wide)
    results = [tf.linalg.det(square), tf.linalg.inv(square, adjoint=True), tf.linalg.solve(square, wide)]
    results += [tf.linalg.triangular_solve(square[0], wide, lower, adjoint=lower) for lower in (False, True)]
    results += [*tf.linalg.qr(wide), *tf.linalg.qr(tall), *tf.linalg.qr(tall, full_matrices=True)]
    results += [tf.linalg.inv(square[:0]), tf.linalg.det(square[:, :0, :0]), *tf.linalg.qr(tall[:0])]

    with tf.Session() as local:
        for got, want in zip(remote.run(results), local.run(results), strict=True):
            np.testing.assert_allclose(got, want, rtol=1e-3, atol=1e-4, strict=True)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not invertible"):
        remote.run(tf.linalg.inv(square * 0))
