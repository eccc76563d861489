"""The gamma family and the Bessel functions: beside TensorFlow, and beside SciPy to more digits."""

import numpy as np
import pytest

tf = pytest.importorskip("tensorflow").compat.v1

from scipy import special  # noqa: E402

from support.numeric import fractions, with_gradients  # noqa: E402

BESSEL = ["i0", "i1", "i0e", "i1e", "k0", "k1", "k0e", "k1e", "j0", "j1", "y0", "y1"]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients(both, dtype):
    a, b, x = (fractions(30, dtype=dtype, seed=seed) * 6 + 0.5 for seed in range(3))
    math = tf.math
    both.same(
        [with_gradients(function, a[:5, None], x) for function in (math.igamma, math.igammac)],
        with_gradients(lambda x: math.betainc(a, b, x), x / 7),
        with_gradients(lambda q: math.zeta(a + 1, q), x),
        with_gradients(lambda x: math.polygamma(np.floor(a / 2), x), x),
        with_gradients(math.digamma, x),
        [with_gradients(getattr(math.special, f"bessel_{name}"), x) for name in BESSEL],
    )


def test_edges_of_the_domains(both):
    edges = np.array([-2.5, -1, 0, 1, 2, 3, np.nan])
    both.same(
        [function(edges[:, None], edges) for function in (tf.igamma, tf.igammac, tf.zeta)],
        tf.polygamma(edges[:, None], edges[edges != 0]),
        tf.igamma(edges[3:], np.float64(np.inf)),
        tf.betainc(np.float64(2), np.float64(3), edges),
        tf.betainc(edges, np.float64(3), np.float64(0.5)),
        [getattr(tf.math.special, f"bessel_{name}")(edges) for name in BESSEL],
    )


def test_digits_over_a_wide_range(remote):
    x = np.geomspace(1e-6, 600, 80)
    a, share = x[::4, None], np.linspace(0, 1, 9)[:, None, None]
    pairs = [
        (tf.igamma(a, x), special.gammainc(a, x)),
        (tf.igammac(a[5:], x), special.gammaincc(a[5:], x)),
        (tf.betainc(*np.broadcast_arrays(a, x, share)), special.betainc(a, x, share)),
        (tf.zeta(1 + a[:-4], x), special.zeta(1 + a[:-4], x)),
        *((getattr(tf.math.special, f"bessel_{name}")(x), getattr(special, name)(x)) for name in BESSEL),
    ]
    for ours, (tensor, theirs) in zip(remote.run([tensor for tensor, _ in pairs]), pairs, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-8, atol=1e-300, err_msg=tensor.name)
