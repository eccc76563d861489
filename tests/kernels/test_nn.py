"""Neural-network ops, where the conformance cases leave off: judged by plain definitions and by calculus."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16
from numpy import nan
from numpy.testing import assert_allclose, assert_array_equal

from support.graphs import run_op
from tensorsession import errors

F32, I32 = np.float32, np.int32
IMAGE = np.ones((1, 4, 4, 2), F32)
UNIT = [1, 1, 1, 1]


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def convolve_tap_by_tap(image, weights, strides, dilations, borders):
    padded = np.pad(image, [(0, 0), *borders, (0, 0)])
    *taps, group_inputs, _ = weights.shape
    groups = image.shape[-1] // group_inputs
    total = 0
    for tap in itertools.product(*map(range, taps)):
        window = [
            slice(at * gap, size - (count - 1 - at) * gap, stride)
            for at, count, size, stride, gap in zip(tap, taps, padded.shape[1:-1], strides, dilations, strict=True)
        ]
        parts = zip(
            np.split(padded[(slice(None), *window)], groups, -1), np.split(weights[tap], groups, -1), strict=True
        )
        total = total + np.concatenate([inputs @ matrix for inputs, matrix in parts], -1)
    return total


def assert_is_gradient(function, x, dy, dx):
    """Compares `dx` with a central difference along one random direction."""
    step = 1e-6 * noise(*x.shape, 1)[..., 0]
    assert dx.shape == x.shape
    assert_allclose(np.vdot(dx, step), np.vdot(dy, function(x + step) - function(x - step)) / 2, rtol=1e-5)


@pytest.mark.parametrize("data_format", ["NHWC", "NCHW"])
@pytest.mark.parametrize(
    ("op", "image_shape", "filter_shape", "strides", "dilations"),
    [
        pytest.param("Conv2D", (2, 7, 8, 3), (3, 2, 3, 4), (2, 1), (1, 3), id="dilated"),
        pytest.param("Conv2D", (2, 7, 8, 6), (2, 3, 2, 9), (1, 2), (2, 1), id="grouped"),
        pytest.param("Conv2D", (2, 7, 20, 1), (3, 3, 1, 2), (1, 1), (1, 1), id="one channel"),
        pytest.param("Conv2D", (2, 70, 64, 8), (3, 3, 8, 2), (1, 1), (1, 1), id="blocks of rows"),
        pytest.param("Conv2D", (25, 20, 20, 4), (3, 3, 4, 2), (1, 1), (1, 1), id="blocks of images"),
        pytest.param("DepthwiseConv2dNative", (2, 70, 64, 8), (3, 3, 8, 1), (1, 1), (2, 2), id="depthwise"),
        pytest.param("DepthwiseConv2dNative", (2, 7, 8, 3), (2, 3, 3, 2), (2, 2), (1, 1), id="multiplier"),
    ],
)
def test_convolution_and_its_gradients(session, op, image_shape, filter_shape, strides, dilations, data_format):
    order = ["NHWC".index(axis) for axis in data_format]
    borders = [(1, 2), (0, 1)]
    attrs = {
        "strides": [(1, *strides, 1)[axis] for axis in order],
        "dilations": [(1, *dilations, 1)[axis] for axis in order],
        "padding": "EXPLICIT",
        "explicit_paddings": [width for axis in order for width in [(0, 0), *borders, (0, 0)][axis]],
        "data_format": data_format,
    }

    def reference(x, w):
        grouped = w if op == "Conv2D" else w.reshape(*w.shape[:2], 1, -1)
        return convolve_tap_by_tap(x.transpose(np.argsort(order)), grouped, strides, dilations, borders).transpose(
            order
        )

    x, w = noise(*image_shape).transpose(order), noise(*filter_shape)
    y = run_op(session, op, x, w, **attrs)
    assert_allclose(y, reference(x, w), atol=1e-12)

    dy = noise(*y.shape)
    dx = run_op(session, f"{op}BackpropInput", I32(x.shape), w, dy, **attrs)
    dw = run_op(session, f"{op}BackpropFilter", x, I32(w.shape), dy, **attrs)
    assert_is_gradient(lambda x: reference(x, w), x, dy, dx)
    assert_is_gradient(lambda w: reference(x, w), w, dy, dw)


def test_convolution_in_three_dimensions(session):
    def reference(x, w):
        return convolve_tap_by_tap(x, w, (1, 2, 1), (1, 1, 1), [(0, 1), (1, 1), (1, 1)])

    attrs = {"strides": [1, 1, 2, 1, 1], "padding": "SAME"}
    x, w, dy = noise(2, 4, 5, 3, 2), noise(2, 3, 3, 2, 3), noise(2, 4, 3, 3, 3)

    assert_allclose(run_op(session, "Conv3D", x, w, **attrs), reference(x, w), atol=1e-12)
    dx = run_op(session, "Conv3DBackpropInputV2", I32(x.shape), w, dy, **attrs)
    dw = run_op(session, "Conv3DBackpropFilterV2", x, I32(w.shape), dy, **attrs)
    assert_is_gradient(lambda x: reference(x, w), x, dy, dx)
    assert_is_gradient(lambda w: reference(x, w), w, dy, dw)


@pytest.mark.parametrize(("op", "reduce"), [("MaxPool3D", np.nanmax), ("AvgPool3D", np.nanmean)])
def test_pooling_leaves_padding_out(session, op, reduce):
    def reference(x):
        padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 1), (0, 1)], constant_values=nan)
        windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 2, 3), (2, 3, 4))
        return reduce(windows[:, :, :, ::2, ::2], axis=(5, 6, 7))

    attrs = {"ksize": [1, 1, 3, 2, 3], "strides": [1, 1, 1, 2, 2], "padding": "SAME", "data_format": "NCDHW"}
    x = noise(2, 2, 4, 5, 6)

    y = run_op(session, op, x, **attrs)
    assert_allclose(y, reference(x))

    dy = noise(*y.shape)
    forward = [x, y] if op == "MaxPool3D" else [I32(x.shape)]
    assert_is_gradient(reference, x, dy, run_op(session, f"{op}Grad", *forward, dy, **attrs))


def test_the_first_of_equal_maxima_gets_the_gradient(session):
    x, window = F32([0, 5, 5, 5]).reshape(1, 2, 2, 1), I32([1, 2, 2, 1])
    y = run_op(session, "MaxPoolV2", x, window, window, padding="VALID")

    dx = run_op(session, "MaxPoolGradV2", x, y, np.full_like(y, np.inf), window, window, padding="VALID")

    assert (y.item(), dx.ravel().tolist()) == (5, [0, np.inf, 0, 0])


def test_a_window_far_wider_than_its_input_is_quick(session):
    pooled = run_op(session, "AvgPool", IMAGE, ksize=[1, 2**31 - 1, 2**31 - 1, 1], strides=UNIT, padding="SAME")

    assert_array_equal(pooled, IMAGE)


@pytest.mark.parametrize(
    ("op", "takes_output"), [("Elu", True), ("Selu", True), ("Softplus", False), ("Softsign", False)]
)
def test_activation_gradient(session, op, takes_output):
    x, dy = noise(3, 4), noise(4, 3).T

    dx = run_op(session, f"{op}Grad", dy, run_op(session, op, x) if takes_output else x)

    assert_is_gradient(lambda x: run_op(session, op, x), x, dy, dx)


def test_activation_values(session):
    assert_allclose(run_op(session, "Selu", F32([-100, 0, 1])), [-1.7580993, 0, 1.050701], rtol=1e-6)
    assert_array_equal(run_op(session, "Softsign", F32([-3, 1])), [-0.75, 0.5])
    assert_array_equal(run_op(session, "Softplus", F32([-1000, 1000, nan])), [0, 1000, nan])


def test_sums_of_bfloat16_do_not_stall(session):
    assert run_op(session, "BiasAddGrad", np.ones((1024, 2), bfloat16)).tolist() == [1024, 1024]


def test_local_response_normalization(session):
    attrs = {"depth_radius": 1, "bias": 2.0, "alpha": 0.5, "beta": 0.75}
    x, dy = noise(1, 2, 1, 4), noise(1, 1, 2, 4).swapaxes(1, 2)
    near = abs(np.subtract.outer(range(4), range(4))) <= 1

    y = run_op(session, "LRN", x, **attrs)

    assert_allclose(y, x / (2 + 0.5 * x**2 @ near) ** 0.75)
    assert_is_gradient(
        lambda x: run_op(session, "LRN", x, **attrs), x, dy, run_op(session, "LRNGrad", dy, x, y, **attrs)
    )


def test_the_first_batch_norm_op_and_its_gradient(session):
    x, dy = F32([1, 3, 1, 3]).reshape(4, 1, 1, 1), F32([1, 0, 0, 0]).reshape(4, 1, 1, 1)

    y, mean, variance, *saved = run_op(
        session, "FusedBatchNorm", x, F32([2]), F32([5]), F32([]), F32([]), outputs=5, epsilon=0.0
    )
    dx, dscale, doffset = run_op(session, "FusedBatchNormGrad", dy, x, F32([2]), *saved, outputs=3, epsilon=0.0)

    assert_allclose([*y.ravel(), *mean, *variance], [3, 7, 3, 7, 2, 4 / 3])
    assert_allclose([*dx.ravel(), *dscale, *doffset], [1, 0, -1, 0, -1, 1])


@pytest.mark.parametrize(
    ("op", "attrs", "expected"),
    [
        ("ResizeBilinear", {}, [0, 6, 12, 12]),
        ("ResizeBilinear", {"align_corners": True}, [0, 4, 8, 12]),
        ("ResizeBilinear", {"half_pixel_centers": True}, [0, 3, 9, 12]),
        ("ResizeNearestNeighbor", {}, [0, 0, 12, 12]),
    ],
)
def test_resizing_and_its_gradient(session, op, attrs, expected):
    x, dy = F32([0, 12]).reshape(1, 1, 2, 1), F32(noise(1, 3, 4, 1))

    y = run_op(session, op, x, I32([3, 4]), **attrs)
    dx = run_op(session, f"{op}Grad", dy, x if op == "ResizeBilinear" else I32([1, 2]), **attrs)

    assert_allclose(y[0, :, :, 0], [expected] * 3, rtol=1e-6)
    assert_allclose([np.vdot(dx, x), dx.sum()], [np.vdot(dy, y), dy.sum()], rtol=1e-5)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "error", "message"),
    [
        ("Conv2D", [IMAGE, np.ones((9, 1, 2, 1), F32)], {}, errors.InvalidArgument, "spans 9 does not fit"),
        ("Conv2D", [IMAGE, np.ones((1, 1, 3, 1), F32)], {}, errors.InvalidArgument, "2 channels do not make whole"),
        ("Conv2D", [IMAGE, np.ones((1, 1, 2, 1), F32)], {"strides": [2, 1, 1, 1]}, errors.Unimplemented, "the batch"),
        ("MaxPool", [IMAGE], {"ksize": [1, 0, 1, 1]}, errors.InvalidArgument, "ksize must be positive"),
        ("AvgPoolGrad", [I32([1, 5, 5, 2]), IMAGE], {"ksize": UNIT}, errors.InvalidArgument, r"shape \(1, 5, 5, 2\)"),
        (
            "Conv2D",
            [IMAGE, np.ones((1, 1, 2, 1), F32)],
            {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 2**20, 0, 2**20, 0, 0, 0]},
            errors.ResourceExhausted,
            "TiB",
        ),
    ],
)
def test_a_bad_window_is_named(session, op, inputs, attrs, error, message):
    with pytest.raises(error, match=message):
        run_op(session, op, *inputs, **{"strides": UNIT, "padding": "VALID"} | attrs)


def test_resizing_to_terabytes_is_refused(session):
    with pytest.raises(errors.ResourceExhausted, match="TiB"):
        run_op(session, "ResizeBilinear", IMAGE, I32([2**20, 2**20]))
