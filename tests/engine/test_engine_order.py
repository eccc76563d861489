"""Steps that no edge orders run in one order, however the plan is run."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

TRACED = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
# Enough for a plan to be interpreted, put in order, watched and compiled.
RUNS = 8


def isolated(server):
    return tf.Session(f"grpc://{server.target}", config=tf.ConfigProto(isolate_session_state=True))


@pytest.fixture(autouse=True)
def fresh_graph():
    with tf.Graph().as_default():
        yield


@pytest.mark.parametrize("use_resource", [False, True], ids=["reference", "resource"])
def test_two_unordered_optimizers_give_the_same_losses_each_time(server, use_resource):
    random = np.random.default_rng(0)
    # The first is large enough for the thread pool, whose timing must not matter.
    forger, judge = (
        tf.Variable(random.normal(0, 0.05, shape), dtype=tf.float32, use_resource=use_resource)
        for shape in ([400, 400], [400, 1])
    )
    verdict = tf.sigmoid(tf.tanh(random.random((32, 400), np.float32) @ forger) @ judge)
    losses = [-tf.reduce_mean(tf.log(verdict)), -tf.reduce_mean(tf.log(1 - verdict))]
    updates = [
        tf.train.GradientDescentOptimizer(0.1).minimize(loss, var_list=[weights])
        for loss, weights in zip(losses, (forger, judge), strict=True)
    ]
    histories = []

    for options in (None, TRACED, None):
        with isolated(server) as session:
            session.run(tf.global_variables_initializer())
            first = session.run(losses)
            histories.append([session.run([losses, updates], options=options)[0] for _ in range(RUNS)])

    assert histories[0] == histories[1] == histories[2]
    assert histories[0][0] == first != histories[0][1]


# The rates are those that TensorFlow 2.22 gives in most runs.
@pytest.mark.parametrize(
    ("use_resource", "dtype", "rates"),
    [
        (False, "int64", {"assign last": 0.99, "assign first": 0.99, "assign_add last": 0.99}),
        (False, "int32", {"assign last": 0.99, "assign first": 1, "assign_add last": 1}),
        (True, "int64", {"assign last": 0.99, "assign first": 1, "assign_add last": 1}),
    ],
)
def test_a_step_counter_races_its_schedule_as_in_tensorflow(server, use_resource, dtype, rates):
    for form, expected in rates.items():
        total, step = (tf.Variable(0, dtype=each, use_resource=use_resource) for each in ("float32", dtype))
        first = step.assign(step + 1) if form == "assign first" else None
        update = total.assign(total + tf.train.polynomial_decay(1.0, step, 100, 0.0))
        last = step.assign_add(1) if form == "assign_add last" else step.assign(step + 1)
        both = tf.group(update, last if first is None else first)

        with isolated(server) as session:
            for _ in range(RUNS):
                session.run([total.initializer, step.initializer])
                session.run(both)
                assert session.run([total, step]) == [pytest.approx(expected), 1], form


@pytest.mark.parametrize("use_resource", [False, True], ids=["reference", "resource"])
def test_what_does_not_wait_for_a_write_sees_the_value_before_it(server, use_resource):
    a, b = (tf.Variable([value], use_resource=use_resource) for value in (1, 10))
    swap = tf.group(a.assign(b + 0), b.assign(a + 0))
    doubled = a * 2

    with isolated(server) as session:
        session.run(tf.global_variables_initializer())
        seen = [session.run([swap, doubled])[1].item() for _ in range(RUNS)]

    assert seen == [2, 20] * (RUNS // 2)
