"""Seeded random programs give the same values and status codes on the server as in TensorFlow's own process."""

import random

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

SHAPES = [(), (1,), (3,), (3,), (0,), (2, 3), (2, 3), (3, 3), (3, 1), (0, 3), (2, 1, 3)]


class Both:
    """One graph in two sessions."""

    def __init__(self, remote, local):
        self.sessions = remote, local
        self.successes = 0

    def run(self, fetches, feeds=None, feeds_of_each=None):
        """TensorFlow's results, or None if both failed alike."""
        got, want = outcomes = list(map(_outcome, self.sessions, [fetches] * 2, feeds_of_each or [feeds] * 2))
        if any(isinstance(outcome, tf.OpError) for outcome in outcomes):
            assert type(got) is type(want), f"{fetches} gave {got}, but in TensorFlow {want}"
            return None
        for ours, theirs in zip(got, want, strict=True):
            if theirs is not None and np.asarray(theirs).dtype.kind == "f":
                np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-4, strict=True, err_msg=str(fetches))
            else:
                np.testing.assert_array_equal(ours, theirs, strict=True, err_msg=str(fetches))
        self.successes += 1
        return want


def _outcome(session, fetches, feeds):
    try:
        return session.run(fetches, feeds)
    except tf.OpError as error:
        return error


@pytest.fixture
def both(remote):
    config = tf.ConfigProto()  # TensorFlow's rewrites would skip some of its kernels' checks
    config.graph_options.optimizer_options.opt_level = -1
    config.graph_options.rewrite_options.disable_meta_optimizer = True
    with tf.Session(config=config) as local:
        pair = Both(remote, local)
        yield pair
    assert pair.successes


def hidden(value, dtype=None):
    """A tensor whose shape and value the client cannot check beforehand."""
    return tf.placeholder_with_default(value if tf.is_tensor(value) else tf.constant(value, dtype), None)


def random_array(rng, dtype, shape):
    """Small multiples of a half, whose sums and products are exact in any order."""
    numbers = np.reshape([rng.randint(-6, 6) for _ in range(int(np.prod(shape)))], shape)
    return (numbers / 2 if np.dtype(dtype).kind == "f" else numbers).astype(dtype)


def random_op(rng, x, y):
    """A tensor made from `x` and `y`, and whether it is exact, and so fit to build on."""

    def small(count=None, low=-2, high=3):
        numbers = [rng.randint(low, high) for _ in range(1 if count is None else count)]
        return hidden(numbers[0] if count is None else numbers, tf.int32)

    def pick(names):
        return getattr(tf.math, rng.choice(names.split()))

    def loop():
        return tf.while_loop(lambda i, _: i < 3, lambda i, total: (i + 1, hidden(total + y)), [small(), x])[1]

    exact = [
        lambda: pick("add subtract multiply maximum minimum squared_difference floormod")(x, y),
        lambda: pick("negative abs sign square")(x),
        lambda: tf.cast(pick("less greater_equal equal not_equal")(x, y), x.dtype),
        lambda: pick("reduce_sum reduce_max reduce_min")(x, small(), keepdims=rng.random() < 0.5),
        lambda: tf.cumsum(x, small(), exclusive=rng.random() < 0.5, reverse=rng.random() < 0.5),
        lambda: tf.cast(tf.cast(x, tf.int32), x.dtype),
        lambda: tf.where_v2(x > 0, x, y),
        lambda: tf.raw_ops.MatMul(a=x, b=y, transpose_b=rng.random() < 0.5),
        lambda: tf.reshape(x, small(rng.randint(1, 2), -1)),
        lambda: tf.transpose(x),
        lambda: tf.expand_dims(x, small()),
        lambda: tf.concat([x, y], small(None, -1, 1)),
        lambda: tf.stack([x, y], rng.randint(-1, 1)),
        lambda: tf.tile(x, small(rng.randint(1, 2), 0, 2)),
        lambda: tf.gather(x, small(2, -1, 2)),
        lambda: tf.reverse(x, small(1)),
        lambda: x[rng.randint(-3, 3) : rng.randint(-3, 3) : rng.choice([1, 2, -1])],
        lambda: x[..., rng.randint(-3, 3)],
        lambda: tf.pad(x, tf.reshape(small(2 * rng.randint(1, 2), 0, 2), [-1, 2])),
        lambda: tf.unsorted_segment_sum(x, small(3, -1, 2), 3),
        lambda: tf.nn.top_k(x, small(None, 0))[0],
        lambda: tf.cond(small() > 0, lambda: x + y, lambda: -x),
        loop,
    ]
    inexact = [
        lambda: pick("exp log sqrt tanh sigmoid softplus reciprocal")(x),
        lambda: tf.raw_ops.Softmax(logits=x),
        lambda: tf.reduce_mean(x, small()),
        lambda: x / y,
        lambda: tf.gradients(tf.tanh(x * y), x)[0],
        lambda: tf.gradients(loop(), y)[0],
    ]
    build = rng.choice(exact + inexact if x.dtype.is_floating else exact)
    return build(), build in exact


@pytest.mark.parametrize("seed", range(8))
def test_random_graphs(both, control_flow, seed):
    rng = random.Random(seed)
    dtype = ["float32", "int32", "float64", "int64"][seed % 4]
    pool = [tf.placeholder(dtype) for _ in range(6)]
    feeds = {x: random_array(rng, dtype, rng.choice(SHAPES)) for x in pool}
    for _ in range(40):
        result, exact = random_op(rng, rng.choice(pool), rng.choice(pool))
        values = both.run([result], feeds)
        if exact and values and np.size(values[0]) < 100 and np.all((values[0] > -100) & (values[0] < 100)):
            pool.append(hidden(result))
    for _ in range(4):  # the server compiles a plan that is run often
        assert both.run(pool, feeds)


@pytest.mark.parametrize("seed", range(6))
def test_random_map_operations(both, seed):
    rng = random.Random(seed)
    prefix, dtypes = "OrderedMap" if seed % 2 else "Map", [tf.float32, tf.int64, tf.float32]
    # Only so that no op blocks: by key, the components that are there.
    complete, incomplete = {}, {}

    def run(op, components=(0, 1, 2), **inputs):
        made = getattr(tf.raw_ops, prefix + op)(dtypes=[dtypes[c] for c in components], shared_name="map", **inputs)
        return both.run(tf.nest.flatten(made))

    def stage(key, indices, components):
        values = [random_array(rng, dtypes[c].as_numpy_dtype, rng.choice(SHAPES)) for c in components]
        return run("Stage", key=hidden(key, tf.int64), indices=hidden(indices, tf.int32), values=values)

    for _ in range(60):
        key, choice = rng.randrange(-1, 4), rng.random()
        components = sorted(rng.sample(range(3), rng.randint(1, 3)))
        if choice < 0.05:
            run("Clear")
            complete, incomplete = {}, {}
        elif choice < 0.15:
            stage(*rng.choice([(key, [1, 0], [1, 0]), (key, [0, 0], [0, 0]), ([key, key], [0, 1, 2], [0, 1, 2])]))
        elif choice < 0.55 or not complete:
            if len(components) < 3 and (present := incomplete.get(key, set()) & {*components}):
                components = [min(present)]  # TensorFlow keeps the components that come before a bad one
            if stage(key, components, components) is None:
                continue
            if len(components) < 3:
                incomplete[key] = incomplete.get(key, set()) | {*components}
            if len(components) == 3 or (len(incomplete[key]) == 3 and incomplete.pop(key)):
                complete.setdefault(key, {0, 1, 2})
        else:
            op = rng.choice(["Peek", "Unstage", "UnstageNoKey" if seed % 2 or len(complete) == 1 else "Unstage"])
            key = min(complete) if op == "UnstageNoKey" else rng.choice(sorted(complete))
            if gone := {*components} - complete[key]:
                components = [min(gone)]  # and it loses them
            named = {} if op == "UnstageNoKey" else {"key": tf.constant(key, tf.int64)}
            if run(op, components, indices=components, **named) and op != "Peek":
                complete[key] -= {*components}
                complete = {key: left for key, left in complete.items() if left}
        assert run("Size") == [len(complete)]
        assert run("IncompleteSize") == [len(incomplete)]


@pytest.mark.parametrize("seed", range(12))
def test_random_tensor_array_operations(both, seed):
    rng, ops = random.Random(seed), tf.raw_ops
    options = {name: rng.random() < 0.5 for name in ("dynamic_size", "clear_after_read", "identical_element_shapes")}
    handle, flow = ops.TensorArrayV3(size=rng.randint(2, 5), dtype=tf.float32, **options)
    handles, last, results = [handle], handle.op, []

    def value(*leading):
        return hidden(random_array(rng, "float32", (*leading, *rng.choice([(2,)] * 8 + [(3,), (2, 2)]))))

    def indices():
        return hidden(rng.sample(range(5), 2), tf.int32)

    frequent = [
        lambda **on: ops.TensorArrayWriteV3(index=hidden(rng.randint(-1, 5)), value=value(), **on),
        lambda **on: ops.TensorArrayReadV3(index=hidden(rng.randint(-1, 5)), dtype=tf.float32, **on),
    ]
    steps = [
        *frequent * 3,
        lambda **on: ops.TensorArraySizeV3(**on),
        lambda **on: ops.TensorArrayGatherV3(indices=indices(), dtype=tf.float32, **on),
        lambda **on: ops.TensorArrayScatterV3(indices=indices(), value=value(rng.choice([2, 2, 3])), **on),
        # Never of a gradient array, which can crash TensorFlow.
        lambda **_: ops.TensorArrayConcatV3(handle=handle, flow_in=flow, dtype=tf.float32),
        lambda **on: ops.TensorArraySplitV3(value=value(4), lengths=hidden([2, 2], tf.int64), **on),
        lambda **on: ops.TensorArrayGradV3(source=rng.choice("ab"), **on),
    ]
    # An array lives for one run, so each run does again all the steps that have succeeded, and then a new one.
    for number in range(40):
        with tf.control_dependencies([last]):
            if number > 25 and rng.random() < 0.2:
                made = [ops.TensorArrayCloseV3(handle=rng.choice(handles))]
            else:
                made = tf.nest.flatten(rng.choice(steps)(handle=rng.choice(handles), flow_in=flow))
        op = getattr(made[0], "op", made[0])
        gives_data = op.type[len("TensorArray") : -2] in ("Read", "Size", "Gather", "Concat")
        fetches = [*results, *(made if gives_data else [op])]
        if both.run(fetches) is not None:
            last, results = op, fetches
            handles += made[:1] if op.type == "TensorArrayGradV3" else []


@pytest.mark.parametrize("seed", range(4))
def test_random_handle_operations(both, seed):
    rng = random.Random(seed)
    name = tf.placeholder(tf.string)
    values = {dtype: tf.placeholder(dtype) for dtype in ("float32", "int64")}
    keeps = {dtype: tf.get_session_handle(value) for dtype, value in values.items()}
    reads = [tf.raw_ops.GetSessionTensor(handle=name, dtype=dtype) for dtype in values]
    delete = tf.raw_ops.DeleteSessionTensor(handle=name)
    with tf.control_dependencies(reads[:1]):
        read_then_delete = [reads[0], tf.raw_ops.DeleteSessionTensor(handle=name)]
    pairs = []

    for _ in range(80):
        dtype, choice = rng.choice(list(values)), rng.random()
        if choice < 0.25 or not pairs:
            feeds = {values[dtype]: random_array(rng, dtype, rng.choice(SHAPES))}
            pairs.append([session.run(keeps[dtype], feeds) for session in both.sessions])
            for handle in pairs[-1]:
                handle.get_raw_handle()  # or the client would delete it
            continue
        pair = rng.choice(pairs)
        if choice < 0.45:
            both.run([-values[dtype]], feeds_of_each=[{values[dtype]: handle} for handle in pair])
        else:
            damage = rng.choice([str] * 6 + [str.upper, lambda text: [text, text]])
            fetches = rng.choice([reads[:1], reads[1:], [delete], read_then_delete])
            both.run(fetches, feeds_of_each=[{name: damage(handle.handle)} for handle in pair])
