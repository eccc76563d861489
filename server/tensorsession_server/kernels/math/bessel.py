"""Bessel functions of orders 0 and 1: from their integrals for a small argument, and Hankel's series for a large."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from tensorsession_server.kernels.arrays import expect_loop
from tensorsession_server.kernels.math.special import in_pieces, polynomial
from tensorsession_server.kernels.registry import FLOAT, Array, kernel

_LARGE = 20
_HANKEL_TERMS = 24
_POWER_TERMS = 40
_NODES = 160


def _hankel_series(order: int, inverse: Array) -> Array:
    ratios = [(4 * order**2 - (2 * k - 1) ** 2) / (8 * k) for k in range(1, _HANKEL_TERMS)]
    return polynomial(inverse, np.cumprod([1, *ratios]).tolist())


def _scaled_i(order: int, x: Array) -> Array:
    size = np.abs(x)
    coefficients = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_POWER_TERMS)]
    small = polynomial(x * x / 4, coefficients) * (size / 2) ** order * np.exp(-size)
    large = _hankel_series(order, -1 / size) / np.sqrt(2 * math.pi * size)
    value: Array = np.where(size < _LARGE, small, large) * np.sign(x) ** order
    return value


@cache
def _gauss_rule() -> tuple[Array, Array]:
    return np.polynomial.legendre.leggauss(_NODES)


def _integral(function: Callable[[Array], Array], end: Array | float) -> Array:
    """From 0 to `end`, by Gauss's rule."""
    nodes, weights = _gauss_rule()
    total: Array = (weights / 2) @ function((nodes[:, None] + 1) / 2 * end) * end
    return total


def _scaled_k(order: int, x: Array) -> Array:
    small = _integral(lambda t: np.exp(-2 * x * np.sinh(t / 2) ** 2) * np.cosh(order * t), np.arccosh(1 + 40 / x))
    large = _hankel_series(order, 1 / x) * np.sqrt(math.pi / (2 * x))
    return np.where(x <= 0, np.inf, np.where(x < _LARGE, small, large))


def _wave(order: int, x: Array) -> Array:
    """J as the real part and Y as the imaginary, for a large `x`."""
    turn = np.exp(1j * x) * np.exp(-0.25j * math.pi * (2 * order + 1))
    return np.where(x == np.inf, 0, _hankel_series(order, 1j / x) * turn * np.sqrt(2 / (math.pi * x)))


def _j(order: int, x: Array) -> Array:
    part = np.sin if order else np.cos
    small = _integral(lambda t: np.sin(t) ** order * part(x * np.sin(t)), math.pi) / math.pi
    return np.where(np.abs(x) < _LARGE, small, _wave(order, np.abs(x)).real * np.sign(x) ** order)


def _y(order: int, x: Array) -> Array:
    swing = _integral(lambda t: np.sin(x * np.sin(t) - order * t), math.pi)
    decay = _integral(lambda t: 2 * np.sinh(t) ** order * np.exp(-x * np.sinh(t)), np.arcsinh(40 / x))
    value = np.where(x < _LARGE, (swing - decay) / math.pi, _wave(order, x).imag)
    return np.where(x <= 0, -np.inf, value)


def _register(name: str, function: Callable[[int, Array], Array]) -> None:
    def register(order: int) -> None:
        @kernel(f"Bessel{name[0]}{order}{name[1:]}", dtypes=FLOAT)
        def apply(x: Array) -> Array:
            expect_loop(_NODES, 8 * x.size)
            return in_pieces(partial(function, order), x)

    register(0)
    register(1)


_register("Ie", _scaled_i)
_register("I", lambda order, x: _scaled_i(order, x) * np.exp(np.abs(x)))
_register("Ke", _scaled_k)
_register("K", lambda order, x: _scaled_k(order, x) * np.exp(-x))
_register("J", _j)
_register("Y", _y)
