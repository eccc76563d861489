"""The less common array ops give TensorFlow's results."""

import time

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from support.beside_tensorflow import hidden  # noqa: E402

raw = tf.raw_ops


def random_floats(seed, *shape):
    return tf.constant(np.random.default_rng(seed).normal(size=shape) * 3, tf.float32)


def with_gradients(result, *inputs):
    return result, tf.gradients(tf.sin(result), inputs)


def test_binning_and_ranking(both):
    x = random_floats(0, 5, 8)
    whole = tf.cast(x, tf.int64)
    both.same(
        [raw.Bucketize(input=each, boundaries=[-2, 0, 0, 0.1, 3]) for each in (x, whole, np.float64(0.1), np.nan)],
        tf.histogram_fixed_width(x, [-2.0, 4.0], 7),
        tf.histogram_fixed_width(whole, tf.constant([-3, 3], tf.int64), 4, tf.int64),
        [with_gradients(raw.NthElement(input=x, n=2, reverse=reverse), x) for reverse in (False, True)],
    )
    both.refused(
        raw.Bucketize(input=x, boundaries=[1, 0]),
        tf.histogram_fixed_width(x, hidden([1.0, 1.0])),
        raw.NthElement(input=x, n=hidden(8)),
    )


def test_layouts_and_rearranging(both):
    image = random_floats(1, 2, 4, 5, 3)
    batch = tf.space_to_batch(image, [[0, 2], [1, 0]], 2)
    both.same(
        [tf.unravel_index(indices, [2, 3, 4]) for indices in (23, [0, 7, 13])],
        raw.DataFormatDimMap(x=[[0, -1], [2, 1]]),
        [raw.DataFormatVecPermute(x=x) for x in ([1, 2, 3, 4], [1, 2], np.arange(8).reshape(4, 2))],
        with_gradients(raw.SpaceToBatch(input=image, paddings=[[0, 2], [1, 0]], block_size=2), image),
        with_gradients(tf.batch_to_space(batch, [[1, 0], [0, 1]], 2), image),
        raw.Reverse(tensor=image, dims=[False, True, False, True]),
        tf.parallel_stack([image, image * 2]),
        [
            op(x=raw.DeepCopy(x=image), i=[1, -2, 3], v=random_floats(2, 3, 4, 5, 3))
            for op in (raw.InplaceAdd, raw.InplaceSub)
        ],
        raw.InplaceUpdate(x=raw.DeepCopy(x=[1, 2, 3]), i=[2], v=[9]),
        raw.ScatterNdNonAliasingAdd(input=[1, 2, 3], indices=[[0], [0]], updates=[4, 5]),
        tf.guarantee_const(image),
        raw.DeviceIndex(device_names=["GPU", "CPU"]),
    )
    both.refused(tf.unravel_index(hidden(24), [2, 3, 4]), raw.DataFormatVecPermute(x=hidden([1, 2, 3])))


def test_timestamp(remote):
    now = tf.timestamp()
    for _ in range(4):  # a plan that is run often has its constants folded
        before = time.time()
        assert before <= remote.run(now) <= time.time()


@pytest.mark.parametrize("options", [{}, {"num_bits": 3, "narrow_range": True}])
def test_fake_quantization(both, options):
    x, quantization = random_floats(3, 20, 4), tf.quantization
    lows, highs = tf.constant([-2.0, 0.5, -4.0, 0.0]), tf.constant([3.1, 2.0, -1.0, 1.0])
    low, high = lows[0], highs[0]
    both.same(
        with_gradients(quantization.fake_quant_with_min_max_args(x, -1.3, 4.0, **options), x),
        with_gradients(quantization.fake_quant_with_min_max_vars(x, low, high, **options), x, low, high),
        with_gradients(quantization.fake_quant_with_min_max_vars(x, 0.0, 0.0, **options), x),
        with_gradients(
            quantization.fake_quant_with_min_max_vars_per_channel(x, lows, highs, **options), x, lows, highs
        ),
        [
            with_gradients(
                quantization.quantize_and_dequantize_v2(x, low, high, signed, range_given=given, **options), x
            )
            for signed in (False, True)
            for given in (False, True)
        ],
        raw.QuantizeAndDequantizeV3(input=x, input_min=lows, input_max=highs, num_bits=4, range_given=False, axis=1),
        quantization.quantize_and_dequantize(x, low, high, round_mode="HALF_UP", **options),
        raw.QuantizeAndDequantizeV3(input=x, input_min=low, input_max=high, num_bits=5),
        raw.QuantizeAndDequantizeV3(input=x, input_min=lows, input_max=highs, num_bits=5, axis=1),
    )
