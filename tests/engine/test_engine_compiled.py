"""Compiled code gives what the dataflow executor gives, also when what it has assumed stops being true."""

import random

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1
from tensorflow.python.ops import list_ops  # noqa: E402

TRACED = tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE)
# Enough for a plan to be compiled, and to run so twice.
RUNS = 8


@pytest.fixture
def remote(server):
    config = tf.ConfigProto(isolate_session_state=True)
    with tf.Graph().as_default(), tf.Session(f"grpc://{server.target}", config=config) as session:
        yield session


@pytest.fixture(params=["frames", "functions"])
def control_flow(request):
    if request.param == "frames":
        tf.disable_control_flow_v2()
    yield
    tf.enable_control_flow_v2()


def agreed(session, fetches, feeds, runs=RUNS):
    expected = session.run(fetches, feeds, TRACED)
    for _ in range(runs):
        for got, wanted in zip(session.run(fetches, feeds), expected, strict=True):
            np.testing.assert_array_equal(got, wanted, strict=True)
    return expected


def noise(*shape):
    return np.random.default_rng(shape).normal(0, 0.3, shape).astype(np.float32)


def test_a_recurrent_network_and_its_gradients_agree_as_its_sizes_change(remote, control_flow):
    sequences, weights = tf.placeholder(tf.float32, [None, None, 4]), tf.Variable(noise(8, 8))

    def advance(state, x):
        gates = tf.concat([x, state], 1) @ weights
        state = tf.sigmoid(gates[:, :4]) * state + tf.tanh(gates[:, 4:])
        return tf.cond(tf.reduce_sum(x) > 0, lambda: state * 0.5, lambda: state)

    loss = tf.reduce_sum(tf.scan(advance, sequences, tf.zeros_like(sequences[0])) ** 2)
    fetches = [loss, *tf.gradients(loss, [weights, sequences])]
    remote.run(weights.initializer)

    with tf.Session() as local:
        local.run(weights.initializer)
        for length, batch in [(33, 2), (70, 2), (1, 2), (32, 3), (5, 1), (5, 4), (5, 5), (33, 2)]:
            feeds = {sequences: noise(length, batch, 4)}
            for ours, theirs in zip(agreed(remote, fetches, feeds, 2), local.run(fetches, feeds), strict=True):
                np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4)


def test_a_branch_a_shape_and_an_integer_may_change_after_many_runs(remote, control_flow):
    x, scale, rows = tf.placeholder(tf.float32, [6]), tf.placeholder(tf.bool, []), tf.placeholder(tf.int32, [])
    y = tf.exp(x) + 1  # compiled code writes over this
    chosen = tf.cond(scale, lambda: y * 2, lambda: -y)
    fetches = [tf.reduce_sum(tf.reshape(chosen, [rows, -1]), 0), tf.boolean_mask(y, x > 0) * 3, chosen + y]
    feeds = {x: noise(6), scale: True, rows: 2}

    for change in ({}, {scale: False}, {rows: 3}, {x: np.ones(6)}):
        feeds.update(change)
        agreed(remote, fetches, feeds, 3 * RUNS)


@pytest.mark.parametrize(
    ("guarded", "bad"),
    [
        (lambda x: tf.check_numerics(x, "x"), np.nan),
        (lambda x: tf.gather(x, tf.cast(x, tf.int32)), 7),
        (lambda x: tf.histogram_fixed_width(x, [0.0, 1.0]), np.nan),
        (lambda x: tf.assert_less(x, 5.0), 7),
    ],
    ids=["CheckNumerics", "Gather", "Histogram", "Assert"],
)
def test_a_step_that_only_an_edge_waits_for_still_fails_before_a_write(remote, guarded, bad):
    x, count = tf.placeholder(tf.float32, [2]), tf.Variable(0)
    with tf.control_dependencies([guarded(x)]):
        update = count.assign_add(1).op
    remote.run(count.initializer)
    for _ in range(RUNS):
        remote.run(update, {x: [0, 1]})

    with pytest.raises(tf.errors.InvalidArgumentError):
        remote.run(update, {x: [0, bad]})

    remote.run(update, {x: [0, 1]})
    assert remote.run(count) == RUNS + 1


def test_a_write_is_made_once_when_a_later_assumption_fails(remote):
    x, count = tf.placeholder(tf.float32, [3]), tf.Variable(0.0)
    kept = tf.boolean_mask(x * count.assign_add(1), x > 0) + 1
    remote.run(count.initializer)

    for run in range(1, 3 * RUNS):
        values = [1, 1, -1] if run < RUNS else [1, 1, 1]
        assert remote.run(kept, {x: values}).tolist() == [run + 1] * values.count(1)


def test_a_stored_value_is_not_written_over(remote):
    x, stored = tf.placeholder(tf.float32, [8]), tf.Variable(tf.zeros([8]))
    y = x + 1
    with tf.control_dependencies([stored.assign(y)]):
        doubled = y * 2
    remote.run(stored.initializer)

    for run in range(RUNS):
        assert remote.run(doubled, {x: np.full(8, run)}).tolist() == [2 * run + 2] * 8
        assert remote.run(stored).tolist() == [run + 1] * 8


def pushing(count, element_of, first):
    def advance(index, items):
        return index + 1, list_ops.tensor_list_push_back(items, element_of(index))

    return tf.while_loop(lambda index, _: index < count, advance, [0, first])[1]


def popping(count, items):
    """The sum of the last `count` elements, each times its turn."""

    def advance(turn, total, items):
        items, element = list_ops.tensor_list_pop_back(items, tf.int32)
        return turn + 1, total + turn * tf.reduce_sum(element), items

    return tf.while_loop(lambda turn, *_: turn <= count, advance, [1, 0, items])[1]


@pytest.mark.parametrize("unset", [0, 5])
def test_a_loop_pops_what_another_has_pushed(remote, unset):
    pushes, pops = tf.placeholder(tf.int32, []), tf.placeholder(tf.int32, [])
    items = pushing(pushes, lambda index: index + 1, list_ops.tensor_list_reserve([], unset, tf.int32))
    fetches = [list_ops.tensor_list_stack(items, tf.int32), popping(pops, items)]

    for pushed, popped in [(0, 0), (1, 1), (32, 32), (33, 2), (1100, 1100 + unset)]:
        elements = [0] * unset + list(range(1, pushed + 1))
        stacked, total = remote.run(fetches, {pushes: pushed, pops: popped})
        assert stacked.tolist() == elements
        assert total == sum(turn * element for turn, element in enumerate(elements[::-1][:popped], 1))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"TensorListPopBack.*empty list"):
        remote.run(fetches, {pushes: 40, pops: 41 + unset})


def test_a_loop_cannot_push_what_a_list_refuses(remote):
    width = tf.placeholder(tf.int32, [])
    full = pushing(10**9, lambda index: index, list_ops.empty_tensor_list([], tf.int32, max_num_elements=40))
    misfit = pushing(3, lambda index: tf.fill([width], index), list_ops.empty_tensor_list([2], tf.int32))

    for items, cause in ((full, "is full"), (misfit, "does not fit")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=f"TensorListPushBack.*{cause}"):
            remote.run(list_ops.tensor_list_length(items), {width: 3})


def test_a_loop_that_pushes_without_end_meets_the_memory_limit(start_server):
    with (
        tf.Graph().as_default(),
        tf.Session(f"grpc://{start_server('--max-session-memory', '32MiB').target}") as remote,
    ):
        for width in (1000, 100_000):
            first = list_ops.empty_tensor_list([width], tf.int32)
            items = pushing(10**9, lambda index, width=width: tf.fill([width], index), first)
            with pytest.raises(tf.errors.ResourceExhaustedError, match="--max-session-memory"):
                remote.run(list_ops.tensor_list_length(items))


def test_a_loop_does_not_compute_a_variable_that_nothing_reads(remote):
    x = tf.placeholder(tf.float32, [3])
    total, picked = tf.while_loop(
        lambda index, *_: index < 5,
        lambda index, total, _: (index + 1, total + x, tf.gather(x, index)),
        [0, x, 0.0],
    )[1:]

    assert remote.run(total, {x: [1, 2, 3]}).tolist() == [6, 12, 18]
    with pytest.raises(tf.errors.InvalidArgumentError):
        remote.run(picked, {x: [1, 2, 3]})


def test_a_long_plan_carries_branches_and_references_between_its_parts(remote, control_flow):
    x, is_long, offset = tf.placeholder(tf.int32, [2]), tf.placeholder(tf.bool, []), tf.Variable(3, use_resource=False)

    def add_many_times():
        total = x
        for _ in range(1100):
            total += offset
        return total

    y = tf.cond(is_long, add_many_times, lambda: -x) + offset
    remote.run(offset.initializer)

    assert agreed(remote, [y], {x: [1, 2], is_long: True})[0].tolist() == [3304, 3305]
    assert agreed(remote, [y], {x: [1, 2], is_long: False})[0].tolist() == [2, 1]


def random_program(rng, x, number, variables):
    """Vectors as long as `x`, from steps that read and write state, branch, loop, change shapes and may fail."""
    values = [x]

    def in_a_loop(a, b):
        total = tf.while_loop(lambda i, _: i < number + 2, lambda i, y: (i + 1, tf.tanh(y * b + a)), [0, a])[1]
        return rng.choice([total, *tf.gradients(total, [a])])

    def after_a_write(a, b):
        with tf.control_dependencies([rng.choice(variables).assign(tf.sin(tf.stack([a[0], b[-1]])))]):
            return a + rng.choice(variables)[0]

    def after_a_check(a, b):
        with tf.control_dependencies([tf.identity(tf.gather(b, number)), tf.stack([a, b]) @ a[:, None]]):
            return tf.identity(a)

    builders = [
        lambda a, b: a + b,
        lambda a, b: tf.sin(a * b) - b,
        lambda a, b: tf.identity(tf.reshape(a[::-1], tf.shape(b))),
        lambda a, b: tf.nn.softmax(a) * tf.cast(number, tf.float32),
        lambda a, b: tf.reduce_sum(tf.tanh(a[:, None] @ b[None]), 0),
        lambda a, b: a + tf.reduce_sum(tf.identity(tf.boolean_mask(b, a > 0))),
        lambda a, b: a * tf.reduce_mean(tf.identity(tf.cast(tf.range(number + 1), tf.float32))),
        lambda a, b: tf.strings.to_number(tf.identity(tf.as_string(a))) + b,
        lambda a, b: tf.gradients(a[1:] * b[:-1], [a])[0],
        lambda a, b: tf.TensorArray(tf.float32, tf.size(a)).unstack(a).read(0) * b,
        lambda a, b: a + tf.random_uniform(tf.shape(b), seed=1),
        lambda a, b: a + tf.reduce_sum(rng.choice(variables)),
        lambda a, b: a + rng.choice(variables).assign_add(b[:2])[1],
        lambda a, b: tf.cond(number > 0, lambda: a * 2, lambda: tf.identity(b)),
        lambda a, b: tf.cond(b[0] > 0, lambda: a - variables[0][0], lambda: a),
        in_a_loop,
        after_a_write,
        after_a_check,
    ]
    for _ in range(14):
        a, b = (
            tf.stop_gradient(each) if rng.random() < 0.3 else each for each in rng.choices(values[-3:] + values, k=2)
        )
        values.append(rng.choice(builders)(a, b))
    return [values[-1], *rng.sample(values, 3)]


def outcome(session, fetches, feeds, options=None):
    try:
        return [value.tobytes() for value in session.run(fetches, feeds, options)]
    except tf.errors.InvalidArgumentError:
        return None


@pytest.mark.parametrize("seed", range(4))
def test_random_programs_agree_as_their_feeds_change(server, remote, control_flow, seed):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    x, number = tf.placeholder(tf.float32, [None]), tf.placeholder(tf.int32, [])
    variables = [tf.Variable([0.5, -1], use_resource=use_resource) for use_resource in (True, False)]
    fetches = random_program(rng, x, number, variables)
    feeds, successes = {x: noise(4), number: 1}, 0

    with tf.Session(f"grpc://{server.target}", config=tf.ConfigProto(isolate_session_state=True)) as traced:
        for session in (remote, traced):
            session.run([variable.initializer for variable in variables])
        for _ in range(60):
            if rng.random() < 0.2:
                length = rng.choice([len(feeds[x]), rng.randint(2, 8)])
                feeds = rng.choice([{**feeds, x: numbers.normal(size=length)}, {**feeds, number: rng.randint(0, 3)}])
            expected = outcome(traced, fetches, feeds, TRACED)
            assert outcome(remote, fetches, feeds) == expected
            assert outcome(remote, variables, {}) == outcome(traced, variables, {})
            successes += expected is not None
    assert successes
