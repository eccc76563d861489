"""The incomplete gamma and beta functions, zeta and polygamma. They are worked in float64."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import reserve_broadcast
from tensorsession_server.kernels.arrays import expect_loop
from tensorsession_server.kernels.math.special import BERNOULLI, digamma, in_pieces, log_gamma
from tensorsession_server.kernels.registry import FLOAT, Array, kernel

# Near its mean, a distribution of shape `a` takes about 8 * sqrt(a) terms. A value that needs more is NaN.
_MOST_TERMS = 20_000
_PRECISION = 1e-15
_TINY = 1e-300
# The imaginary step by which a derivative is taken. Nothing is subtracted, so it can be as small as this.
_STEP = 1e-30
_ZETA_TERMS = 20


def _until_settled(advance: Callable[..., tuple[Array, ...]], *state: Array) -> Array:
    """Repeats `state = advance(step, *state)` for each element, until the first part of its state stops changing."""
    results, pending = np.full_like(state[0], np.nan), np.arange(len(state[0]))
    for step in range(1, _MOST_TERMS):
        if not pending.size:
            break
        expect_loop(3 * step, pending.size)
        before, state = state[0], advance(step, *state)
        moving = np.abs(state[0] - before) > _PRECISION * np.abs(before)
        if before.dtype.kind == "c":
            moving |= np.abs((state[0] - before).imag) > _PRECISION * np.abs(before.imag) * 8
        if not moving.all():
            results[pending[~moving]] = state[0][~moving]
            pending, state = pending[moving], tuple(part[moving] for part in state)
    return results


def _lentz(value: Array, c: Array, d: Array, numerator: Array, denominator: Array | float) -> tuple[Array, ...]:
    """One more level of a continued fraction."""
    c, d = denominator + numerator / c, denominator + numerator * d
    c, d = np.where(c == 0, _TINY, c), 1 / np.where(d == 0, _TINY, d)
    return value * c * d, c, d


def _gamma_tail(a: Array, x: Array) -> tuple[Array, Array]:
    """Where the smaller tail is the upper one, and that tail's size over `x**a * exp(-x) / gamma(a)`."""

    def series(step: int, total: Array, term: Array, a: Array, x: Array) -> tuple[Array, ...]:
        term = term * x / (a + step)
        return total + term, term, a, x

    def fraction(step: int, value: Array, c: Array, d: Array, a: Array, x: Array) -> tuple[Array, ...]:
        return *_lentz(value, c, d, step * (a - step), x + 2 * step + 1 - a), a, x

    valid = (a.real > 0) & (x >= 0)
    upper, tail = x > a.real + 1, np.full_like(a, np.nan * (1 + 1j) if a.dtype.kind == "c" else np.nan)
    low, high = valid & ~upper, valid & upper
    tail[low] = _until_settled(series, 1 / a[low], 1 / a[low], a[low], x[low])
    first = x[high] + 1 - a[high]
    tail[high] = 1 / _until_settled(fraction, first, first, np.zeros_like(first), a[high], x[high])
    return upper, tail


def _gamma_factor(a: Array, x: Array) -> Array:
    factor: Array = np.exp(a * np.log(x) - x - log_gamma(a))
    return factor


def _incomplete_gamma(a: Array, x: Array, *, complement: bool) -> Array:
    upper, tail = _gamma_tail(a, x)
    tail = np.where((x == np.inf) & (a > 0), 0, tail * _gamma_factor(a, x))
    return np.where(upper == complement, tail, 1 - tail)


def _slope_over_factor(a: Array, x: Array) -> Array:
    """How the lower tail changes with `a`, over `x**a * exp(-x) / gamma(a)`."""
    upper, tail = _gamma_tail(a + 1j * _STEP, x)
    slope = tail.imag / _STEP + tail.real * (np.log(x) - digamma(a))
    return np.where(x == 0, 0, np.where(upper, -slope, slope))


def _incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    def fraction(m: int, value: Array, c: Array, d: Array, a: Array, b: Array, x: Array) -> tuple[Array, ...]:
        value, c, d = _lentz(value, c, d, m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m)), 1)
        return *_lentz(value, c, d, -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1)), 1), a, b, x

    factor = np.exp(a * np.log(x) + b * np.log1p(-x) + log_gamma(a + b) - log_gamma(a) - log_gamma(b))
    x = np.where((a >= 0) & (b >= 0) & (a + b > 0) & (x >= 0) & (x <= 1), x, np.nan)
    # With a shape of zero, all of the mass lies at one end.
    at_an_end = np.where(np.isnan(x), np.nan, np.where(a == 0, x > 0, x == 1))
    is_spread = a * b != 0
    mirrored = x > (a + 1) / (a + b + 2)
    a, b, x = np.where(mirrored, b, a), np.where(mirrored, a, b), np.where(mirrored, 1 - x, x)
    first = 1 - (a + b) * x / (a + 1)
    tail: Array = factor / a / _until_settled(fraction, first, first, np.ones_like(x), a, b, x)
    return np.where(is_spread, np.where(mirrored, 1 - tail, tail), at_an_end)


def _zeta(x: Array, q: Array) -> Array:
    """Hurwitz's, by the Euler-Maclaurin formula. The terms of a negative `q` are the difference of two such sums."""
    whole = np.where(q < 0, np.ceil(-q), 0)
    total = _zeta_of_positive(x, q + whole)
    if whole.any():
        total += np.where(q < 0, (-1.0) ** x * (_zeta_of_positive(x, 1 - q - whole) - _zeta_of_positive(x, 1 - q)), 0)
    pole = (q <= 0) & (q == np.floor(q))
    total = np.where(pole, np.where(x % 2 == 0, np.inf, np.nan), total)
    return np.where(x == 1, np.inf, np.where(x < 1, np.nan, total))


def _zeta_of_positive(x: Array, q: Array) -> Array:
    cut = q + _ZETA_TERMS
    correction, rising = cut / (x - 1) + 0.5, x / cut
    for n, bernoulli in BERNOULLI.items():
        correction += bernoulli / math.factorial(n) * rising
        rising *= (x + n - 1) * (x + n) / (cut * cut)
    total: Array = correction * cut**-x
    for step in reversed(range(_ZETA_TERMS)):
        total += (q + step) ** -x
    return total


def _polygamma(n: Array, x: Array) -> Array:
    derivative = (-1.0) ** (n + 1) * np.exp(log_gamma(n + 1)) * _zeta(n + 1, x)
    return np.where(n == 0, digamma(x), np.where((n > 0) & (n == np.floor(n)), derivative, np.nan))


def _register(op: str, function: Callable[[Array, Array], Array]) -> None:
    @kernel(op, dtypes=FLOAT)
    def apply(a: Array, x: Array) -> Array:
        expect_loop(100, math.prod(reserve_broadcast(a.shape, x.shape, a.dtype)))
        return in_pieces(function, *np.broadcast_arrays(a, x))


_register("Igamma", lambda a, x: np.where(x == 0, 0, _incomplete_gamma(a, x, complement=False)))
_register("Igammac", lambda a, x: _incomplete_gamma(a, x, complement=True))
_register("IgammaGradA", lambda a, x: _slope_over_factor(a, x) * _gamma_factor(a, x))
_register("RandomGammaGrad", lambda alpha, sample: -sample * _slope_over_factor(alpha, sample))
_register("Zeta", _zeta)
_register("Polygamma", _polygamma)


@kernel("Betainc", dtypes=FLOAT)
def incomplete_beta(a: Array, b: Array, x: Array) -> Array:
    if len({operand.shape for operand in (a, b, x) if operand.ndim}) > 1:
        raise InvalidArgument(f"a, b and x must be scalars or have one shape, but have {a.shape}, {b.shape}, {x.shape}")
    expect_loop(100, max(a.size, b.size, x.size))
    return in_pieces(_incomplete_beta, *np.broadcast_arrays(a, b, x))
