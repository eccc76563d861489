"""The error and gamma functions, which NumPy lacks. They are worked in float64, from series derived on first use."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from tensorsession_server.kernels.registry import FLOAT, Array, kernel

_SLOPE_OF_ERF_AT_0 = 2 / math.sqrt(math.pi)
_GRID_STEPS_PER_UNIT = 512
_ERFC_UNDERFLOWS_AT = 28
_STIRLING_FROM = 10
# A piece and its temporaries stay in the processor's cache.
_PIECE = 8192
# The Bernoulli numbers, by their even index.
BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}


def polynomial(x: Array, rising_coefficients: Sequence[float]) -> Array:
    total = np.full_like(x, rising_coefficients[-1])
    for coefficient in rising_coefficients[-2::-1]:
        total *= x
        total += coefficient
    return total


@cache
def _grid(function: Callable[[float], float]) -> Array:
    points = range(_ERFC_UNDERFLOWS_AT * _GRID_STEPS_PER_UNIT + 1)
    return np.array([function(point / _GRID_STEPS_PER_UNIT) for point in points])


def _from_grid(x: Array, terms: int) -> tuple[Array, Array]:
    """The grid point nearest to each `abs(x)`, and how much erf grows from there, by that many terms of its series."""
    magnitude = np.minimum(np.abs(x), _ERFC_UNDERFLOWS_AT)
    index = np.rint(np.fmax(magnitude, 0) * _GRID_STEPS_PER_UNIT)  # fmax gives a NaN an index
    point = index / _GRID_STEPS_PER_UNIT
    step = magnitude - point
    # The derivatives of exp(-x²) follow the recurrence of the Hermite polynomials.
    linear, square = -2 * point * step, -2 * step * step
    previous, term = np.ones_like(step), linear
    total = 1 + term / 2
    for order in range(2, terms):
        previous, term = term, (linear * term + square * previous) / order
        total += term / (order + 1)
    return index.astype(np.intp), _SLOPE_OF_ERF_AT_0 * np.exp(-point * point) * step * total


def _erf(x: Array) -> Array:
    index, growth = _from_grid(x, terms=5)
    result: Array = np.copysign(_grid(math.erf)[index] + growth, x)
    return result


def erfc(x: Array) -> Array:
    index, growth = _from_grid(x, terms=9)
    tail = _grid(math.erfc)[index] - growth
    return np.where(x < 0, 2 - tail, tail)


def _inverse_erf(value: Array, tail: Array) -> Array:
    """`tail` is `1 - abs(value)`, which the caller may know to more digits."""
    central = tail > 0.5
    magnitude = np.abs(value)
    # Start from an approximation that is good to 1%, and triple the digits in each of Halley's steps.
    log = np.where(central, np.log1p(-magnitude * magnitude), np.log(tail * (2 - tail)))
    middle = 4.33 + log / 2
    root = np.sqrt(np.sqrt(middle * middle - log / 0.147) - middle)
    for _ in range(4):
        miss = np.where(central, _erf(root) - magnitude, tail - erfc(root))
        step = miss / (_SLOPE_OF_ERF_AT_0 * np.exp(-root * root))
        root = root - step / (1 + root * step)
    result: Array = np.copysign(np.where(tail == 0, np.inf, root), value)
    return result


def ndtri(p: Array) -> Array:
    return math.sqrt(2) * _inverse_erf(2 * p - 1, 2 * np.minimum(p, 1 - p))


@cache
def _log_gamma_series_about_2() -> list[float]:
    def zeta_less_1(power: int, cut: int = 20) -> float:  # by the Euler-Maclaurin formula
        terms = [float(n) ** -power for n in range(2, cut)] + [cut ** (1 - power) / (power - 1), cut**-power / 2]
        terms += [b / n * math.comb(power + n - 2, n - 1) * cut ** (1 - power - n) for n, b in BERNOULLI.items()]
        return math.fsum(terms)

    return [0, 1 - np.euler_gamma, *((-1) ** power * zeta_less_1(power) / power for power in range(2, 28))]


def _log_gamma_of_small(x: Array) -> Array:
    """Moves `x` to within a half of 2, where a series keeps the digits of results near zero."""
    nearest = np.rint(x)
    offset = x - nearest
    factor = np.ones_like(x)
    for whole in range(2, _STIRLING_FROM):
        factor *= np.where(whole < nearest, whole + offset, 1)
    shift = np.where(nearest < 2, -np.log1p(offset) - np.where(nearest == 0, np.log(x), 0), np.log(factor))
    result: Array = polynomial(offset, _log_gamma_series_about_2()) + shift
    return result


def log_gamma(x: Array) -> Array:
    positive = np.where(x < 0, 1 - x, x)
    correction = polynomial(1 / (positive * positive), [b / (n * (n - 1)) for n, b in BERNOULLI.items()]) / positive
    result = (positive - 0.5) * (np.log(positive) - 1) + (math.log(2 * math.pi) - 1) / 2 + correction
    small = positive < _STIRLING_FROM
    result[small] = _log_gamma_of_small(positive[small])
    reflected = math.log(math.pi) - np.log(np.abs(np.sin(math.pi * (x - np.rint(x))))) - result
    return np.where(np.isinf(x), np.inf, np.where(x < 0, reflected, result))


def digamma(x: Array) -> Array:
    positive = np.where(x < 0, 1 - x, x)
    large = positive + _STIRLING_FROM
    series = polynomial(1 / (large * large), [0, *(b / n for n, b in BERNOULLI.items())])
    result = np.log(large) - 0.5 / large - series
    for step in reversed(range(_STIRLING_FROM)):
        result -= 1 / (positive + step)
    offset = x - np.rint(x)
    return np.where(x >= 0, result, np.where(offset == 0, np.nan, result - math.pi / np.tan(math.pi * offset)))


def register(op: str, function: Callable[[Array], Array]) -> None:
    @kernel(op, dtypes=FLOAT)
    def apply(x: Array) -> Array:
        return in_pieces(function, x)


def in_pieces(function: Callable[..., Array], *operands: Array) -> Array:
    """Applies a function of float64 vectors to operands of one shape."""
    result = np.empty(operands[0].size, operands[0].dtype)
    sources = [operand.reshape(-1) if operand.flags.c_contiguous else operand.flat for operand in operands]
    for start in range(0, len(result), _PIECE):
        piece = slice(start, start + _PIECE)
        result[piece] = function(*[source[piece].astype(np.float64) for source in sources])
    return result.reshape(operands[0].shape)


register("Erf", _erf)
register("Erfc", erfc)
register("Erfinv", lambda x: _inverse_erf(x, 1 - np.abs(x)))
register("Ndtri", ndtri)
register("Lgamma", log_gamma)
register("Digamma", digamma)
