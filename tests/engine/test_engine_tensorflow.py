"""Partial runs, references and traces, as the stock TensorFlow client sees them."""

import json

import pytest

tf = pytest.importorskip("tensorflow").compat.v1


@pytest.fixture
def remote(server):
    with tf.Graph().as_default(), tf.Session(f"grpc://{server.target}") as session:
        yield session


def test_a_partial_run_keeps_its_values_between_calls(remote):
    a, b = tf.placeholder(tf.int32), tf.placeholder(tf.int32)
    doubled = tf.while_loop(lambda x, _: x < 100, lambda x, y: (x * 2, y), [a, a])[0]
    total = doubled + b
    handle = remote.partial_run_setup([doubled, total], [a, b])

    assert remote.partial_run(handle, doubled, {a: 3}) == 192
    assert remote.partial_run(handle, total, {b: 8}) == 200


def test_a_partial_run_refuses_a_fetch_whose_feed_is_missing_and_a_second_feed(remote):
    a, b = tf.placeholder(tf.int32), tf.placeholder(tf.int32, name="b")
    minus, total = -a, a + b

    with pytest.raises(tf.errors.InvalidArgumentError, match="needs feed 'b'"):
        remote.partial_run(remote.partial_run_setup([total], [a, b]), total, {a: 1})
    handle = remote.partial_run_setup([minus, total], [a, b])
    assert remote.partial_run(handle, minus, {a: 1}) == -1
    with pytest.raises(tf.errors.InvalidArgumentError, match="was fed already"):
        remote.partial_run(handle, total, {a: 1, b: 2})


def test_a_later_call_of_a_partial_run_releases_a_blocked_op(remote):
    queue = tf.FIFOQueue(1, tf.int32)
    a, b = tf.placeholder(tf.int32), tf.placeholder(tf.int32)
    minus, taken, put = -a, queue.dequeue(), queue.enqueue(b)
    handle = remote.partial_run_setup([minus, taken, put], [a, b])

    assert remote.partial_run(handle, minus, {a: 1}) == -1
    assert remote.partial_run(handle, taken, {b: 5}) == 5


def test_a_reference_variables_snapshot_sees_an_update_that_it_follows(remote):
    count = tf.Variable(0, use_resource=False)
    with tf.control_dependencies([count.assign_add(1)]):
        tenfold = count * 10
    remote.run(count.initializer)

    assert [remote.run(tenfold) for _ in range(4)] == [10, 20, 30, 40]


def test_timeline_renders_a_trace(remote):
    from tensorflow.python.client import timeline

    x = tf.placeholder(tf.float32)
    y = tf.while_loop(lambda i, _: i < 3, lambda i, y: (i + 1, tf.square(y)), [0, x])[1]
    metadata = tf.RunMetadata()

    assert remote.run(y, {x: 2}, tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), metadata) == 256

    chrome = timeline.Timeline(metadata.step_stats).generate_chrome_trace_format(show_memory=True)
    assert [event["name"] for event in json.loads(chrome)["traceEvents"]].count("Square") == 3
