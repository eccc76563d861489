"""A graph that cannot finish hurts only its own run. tests/engine/ has the graphs that TensorFlow will not build."""

import pytest

tf = pytest.importorskip("tensorflow").compat.v1


def test_another_session_goes_on_beside_a_loop_that_never_ends(address, remote, threads, wait_until):
    turns = tf.Variable(0, dtype=tf.int64)
    forever = tf.while_loop(lambda _: True, lambda _: turns.assign_add(1).read_value(), [tf.constant(0, tf.int64)])
    remote.run(turns.initializer)
    with tf.Session(address) as looping:
        running = threads.submit(looping.run, forever)

        wait_until(lambda: remote.run(turns) > 100)
        assert not running.done()

    with pytest.raises(tf.errors.CancelledError):
        running.result(timeout=30)
    with pytest.raises(tf.errors.DeadlineExceededError):
        remote.run(forever, options=tf.RunOptions(timeout_in_ms=100))
    assert remote.run(turns) > 100


def test_a_fill_of_a_terabyte_is_refused(remote):
    size = tf.placeholder(tf.int64, [])
    total = tf.reduce_sum(tf.fill([size], 1.0))

    with pytest.raises(tf.errors.ResourceExhaustedError, match="1 TiB"):
        remote.run(total, {size: 2**38})
    assert remote.run(total, {size: 3}) == 3
