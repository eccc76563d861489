"""Inputs that are large enough for kernels to cut them up, share them among threads or make them in advance."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1


def whole(*shape, most=3):
    """Small whole numbers, whose sums are exact in any order."""
    values = np.random.default_rng(shape).integers(-most, most + 1, shape).astype(np.float32)
    return tf.constant(values)


def with_gradients(output, *inputs):
    return output, *tf.gradients(output, inputs, whole(*output.shape.as_list(), most=1))


@pytest.mark.parametrize(
    ("x", "y"),
    [
        ((301, 200), (200, 250)),
        ((90, 300), (300, 707)),
        ((5, 100, 130), (5, 130, 210)),
        ((1, 9, 99, 130), (3, 1, 130, 70)),
    ],
)
def test_products(both, x, y):
    x, y = whole(*x), whole(*y)
    both.same(with_gradients(x @ y, x, y))


@pytest.mark.parametrize("shape", [(70, 33, 5), (5000, 3, 2), (3, 5000, 2), (90, 90, 1, 4)])
def test_sums_over_any_axes(both, shape):
    x = whole(*shape)
    axes = [[axis for axis in range(len(shape)) if bits >> axis & 1] for bits in range(2 ** len(shape))]
    both.same([tf.reduce_sum(each, some) for some in axes for each in (x, tf.transpose(x))])


@pytest.mark.parametrize(
    ("size", "stride", "padding"), [(1, 1, "SAME"), (3, 1, "SAME"), (4, 1, "VALID"), (3, 2, "SAME")]
)
def test_convolutions_and_pooling(both, size, stride, padding):
    image, strides = whole(3, 72, 60, 24), [1, stride, stride, 1]
    dense, depthwise = whole(size, size, 24, 40), whole(size, size, 24, 1)
    both.same(
        with_gradients(tf.nn.conv2d(image, dense, strides, padding), image, dense),
        with_gradients(tf.nn.depthwise_conv2d(image, depthwise, strides, padding), image, depthwise),
        with_gradients(tf.nn.max_pool2d(image, size, size, padding), image),
        with_gradients(tf.nn.max_pool2d(image, size, stride, padding), image),
    )


def test_choices_rankings_and_rows(both):
    x, ids = whole(300, 150, most=200), tf.cast(whole(300, most=20) + 20, tf.int32)
    distinct = tf.reshape(tf.math.mod(tf.range(1010) * 37, 1013), [2, 505])
    both.same(
        tf.where(x > 0, x, x / 0),
        tf.where_v2(x > 0, 7, ids[:150]),
        tf.nn.top_k(x, 9),
        tf.nn.top_k(distinct, 9),
        tf.unique(tf.reshape(x, [-1])),
        tf.unsorted_segment_sum(x, ids, 45),
        [tf.pow(x / 8, exponent) for exponent in (1.0, 2.0, 3.0, 4.0)],
    )


@pytest.mark.parametrize("draw", [tf.random_uniform, tf.random_normal])
def test_a_loop_draws_tensorflows_numbers_as_its_size_changes(both, draw):
    def advance(turn, drawn):
        return turn + 1, tf.concat([drawn, draw([3 + turn // 30], seed=5)], 0)

    shapes = [tf.TensorShape([]), tf.TensorShape([None])]
    drawn = tf.while_loop(lambda turn, _: turn < 70, advance, [0, tf.zeros([0])], shapes, parallel_iterations=1)[1]

    first, second = (both.same(drawn)[0] for _ in range(2))

    assert len(np.unique([first, second])) > len(first)


@pytest.mark.parametrize(("draw", "mean", "deviation"), [(tf.random_uniform, 0.5, 12**-0.5), (tf.random_normal, 0, 1)])
def test_a_large_draw_with_no_seed_is_new_each_time(remote, draw, mean, deviation):
    values = draw([500, 400])

    first, second = remote.run(values), remote.run(values)

    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=0.02)
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 0.02
