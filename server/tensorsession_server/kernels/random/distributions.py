"""Distributions with parameters: gamma, Poisson, binomial and the bounded normal.

The first three spend the generator as TensorFlow's CPU kernels do, so that equal seeds give equal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import broadcast_shape
from tensorsession_server.kernels.arrays import FLOAT64, INT64, empty, expect_loop, shape_operand
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.math import special
from tensorsession_server.kernels.random.draws import (
    BLOCKS_PER_VALUE,
    from_seed,
    from_state,
    require_dtype,
    with_generator,
)
from tensorsession_server.kernels.random.philox import Philox
from tensorsession_server.kernels.random.streams import Lanes
from tensorsession_server.kernels.registry import FLOAT, INDEX, AnyArray, Array, DType, Index, kernel

# From a generator, each value's place in the order of drawing, and each value's parameters.
Sampler: TypeAlias = Callable[..., Array]

_COUNTS = FLOAT | INDEX
_PIECE = 16384
# From this mean on, a count is drawn by Hörmann's transformed rejection, and not event by event.
_LARGE_MEAN = 10
# Beyond this, rounding swamps the test that accepts a count.
_LARGEST_MEAN = 2.0**53
_BLOCKS_PER_SMALL_BINOMIAL = 42
# Beyond so many deviations, the normal's tail is too small for a float64.
_FAR_TAIL = 35


def _sample(sampler: Sampler, generator: Philox, shape: Sequence[int], dtype: DType, *parameters: Array) -> Array:
    """The parameters broadcast to the last axes of `shape`. All the values of one set of them are drawn in a row."""
    batch: tuple[int, ...] | None = ()
    for parameter in parameters:
        batch = None if batch is None else broadcast_shape(batch, parameter.shape)
    if batch is None or tuple(shape[len(shape) - len(batch) :]) != batch:
        raise InvalidArgument(
            f"shape {tuple(shape)} must end with the shape that the parameters broadcast to, but they have shapes "
            + " and ".join(str(parameter.shape) for parameter in parameters)
        )
    result = empty(shape, dtype)
    values, sets = result.reshape(-1), math.prod(batch)
    expect_loop(128, values.size)
    for start in range(0, values.size, _PIECE):
        turn, which = np.divmod(np.arange(start, min(start + _PIECE, values.size)), sets)
        own = [np.broadcast_to(parameter, batch).flat[which].astype(FLOAT64) for parameter in parameters]
        drawn = sampler(generator, which * (values.size // sets) + turn, *own)
        largest = np.iinfo(dtype).max if dtype in INDEX else np.inf
        if dtype in INDEX and not (drawn < largest).all():
            raise InvalidArgument(f"a draw is NaN or too large for {dtype_name(dtype)}; draw float64 instead")
        values[start : start + _PIECE] = drawn
    return result


def _gamma(generator: Philox, places: Array, alpha: Array) -> Array:
    """The method of Marsaglia and Tsang. A shape under 1 is raised by 1, and the draw scaled back."""
    lanes, values = Lanes(generator, places * BLOCKS_PER_VALUE), np.where(alpha == np.inf, np.inf, np.nan)
    exponential = np.flatnonzero(alpha == 1)
    values[exponential] = -np.log1p(-lanes.uniform(exponential))
    middle = alpha + np.where(alpha < 1, 2 / 3, -1 / 3)
    pending = np.flatnonzero((alpha >= 0) & (alpha != 1) & (alpha < np.inf))
    small = pending[alpha[pending] < 1]
    while pending.size:
        normal = lanes.normal(pending)
        cube = (1 + normal / (3 * np.sqrt(middle[pending]))) ** 3
        tried, normal, cube = pending[cube > 0], normal[cube > 0], cube[cube > 0]
        uniform = lanes.uniform(tried)
        taken = uniform < 1 - 0.0331 * normal**4
        taken |= np.log(uniform) < normal**2 / 2 + middle[tried] * (1 - cube + np.log(cube))
        values[tried[taken]] = (middle[tried] * cube)[taken]
        pending = pending[np.isnan(values[pending])]
    values[small] *= lanes.uniform(small) ** (1 / alpha[small])
    return values


def _poisson(generator: Philox, places: Array, rate: Array) -> Array:
    lanes, counts = Lanes(generator, places * BLOCKS_PER_VALUE), np.where(rate < _LARGE_MEAN, 0, rate)
    pending, product = np.flatnonzero(rate < _LARGE_MEAN), np.ones_like(rate)
    while pending.size:
        product[pending] *= lanes.uniform(pending)
        pending = pending[product[pending] > np.exp(-rate[pending])]
        counts[pending] += 1
    pending = np.flatnonzero((rate >= _LARGE_MEAN) & (rate < np.inf))
    while pending.size:
        mean = rate[pending]
        b = 0.931 + 2.53 * np.sqrt(mean)
        a = -0.059 + 0.02483 * b
        u, v = lanes.uniform(pending) - 0.5, lanes.uniform(pending)
        edge = 0.5 - np.abs(u)
        count = counts[pending] = np.floor((2 * a / edge + b) * u + mean + 0.43)
        height = np.log(v * (1.1239 + 1.1328 / (b - 3.4)) / (a / edge**2 + b))
        taken = height <= -mean + count * np.log(mean) - special.log_gamma(count + 1)
        taken &= (count >= 0) & ((edge >= 0.013) | (v <= edge))
        pending = pending[~(taken | ((edge >= 0.07) & (v <= 0.9277 - 3.6224 / (b - 2))))]
    return counts


def _binomial(generator: Philox, places: Array, trials: Array, chance: Array) -> Array:
    rarer = np.minimum(chance, 1 - chance)
    # TensorFlow compares the mean in the parameters' own precision, in which 100 * 0.1 is not under 10.
    large = (trials * rarer).astype(np.float32) >= _LARGE_MEAN
    if (trials >= _LARGEST_MEAN).any():
        raise InvalidArgument("counts must be under 2**53")
    lanes = Lanes(generator, places * np.where(large, BLOCKS_PER_VALUE, _BLOCKS_PER_SMALL_BINOMIAL))
    counts, uncertain = np.where(np.isnan(trials + chance), np.nan, 0), (trials > 0) & (rarer > 0)
    pending, used = np.flatnonzero(uncertain & ~large), np.zeros_like(trials)
    while pending.size:  # the gaps between successes are geometric
        used[pending] += np.ceil(np.log(lanes.uniform(pending)) / np.log1p(-rarer[pending]))
        pending = pending[used[pending] <= trials[pending]]
        counts[pending] += 1
    pending = np.flatnonzero(uncertain & large)
    while pending.size:
        n, p = trials[pending], rarer[pending]
        deviation, mode = np.sqrt(n * p * (1 - p)), np.floor((n + 1) * p)
        b = 1.15 + 2.53 * deviation
        a = -0.0873 + 0.0248 * b + 0.01 * p
        u, v = lanes.uniform(pending) - 0.5, lanes.uniform(pending)
        edge = 0.5 - np.abs(u)
        count = counts[pending] = np.floor((2 * a / edge + b) * u + n * p + 0.5)
        factorials = special.log_gamma(np.stack([mode, n - mode, count, n - count]) + 1)
        odds = (count - mode) * np.log(p / (1 - p)) + factorials[:2].sum(0) - factorials[2:].sum(0)
        taken = (np.log(v * (2.83 + 5.1 / b) * deviation / (a / edge**2 + b)) <= odds) & (count >= 0) & (count <= n)
        pending = pending[~(taken | ((edge >= 0.07) & (v <= 0.92 - 4.2 / b)))]
    return np.where(chance > 0.5, np.maximum(trials, 0) - counts, counts)


def _bounded_normal(generator: Philox, places: Array, mean: Array, deviation: Array, low: Array, high: Array) -> Array:
    """By the inverse of the distribution function, worked on the side of the mean where its tail keeps its digits."""
    if not ((deviation > 0) & (low < high) & (np.isfinite(low) | np.isfinite(high))).all():
        raise InvalidArgument("each deviation must be positive, each minval under its maxval, and one of those finite")
    share = Lanes(generator, places).uniform(np.arange(len(places))) + 2.0**-53
    signed = np.where(low + high > 2 * mean, deviation, -deviation)
    near, far = np.sort([(low - mean) / signed, (high - mean) / signed], axis=0)
    near_tail, far_tail = special.erfc(near / math.sqrt(2)) / 2, special.erfc(far / math.sqrt(2)) / 2
    distant = np.sqrt(near**2 - 2 * np.log1p(share * np.expm1((near - far) * (near + far) / 2)))
    standard = np.where(near < _FAR_TAIL, -special.ndtri(near_tail + share * (far_tail - near_tail)), distant)
    values: Array = np.clip(mean + signed * standard, low, high)
    return values


async def _for_each_parameter(
    sampler: Sampler, context: Context, node: tuple[str, int, int], shape: Array, parameter: Array, dtype: DType
) -> Array:
    sizes = shape_operand(shape, "shape") + parameter.shape
    count = math.prod(sizes)
    return await with_generator(
        context,
        *node,
        lambda generator: _sample(sampler, generator, sizes, dtype, parameter),
        size=count,
        blocks=count * BLOCKS_PER_VALUE,
    )


@kernel("RandomGamma", dtypes=FLOAT, blocks=False)
async def gamma(
    context: Context, shape: Index, alpha: Array, *, node_name: str, seed: int = 0, seed2: int = 0
) -> Array:
    return await _for_each_parameter(_gamma, context, (node_name, seed, seed2), shape, alpha, alpha.dtype)


@kernel("StatelessRandomGammaV2")
def gamma_from_seed(shape: Index, seed: Index, alpha: AnyArray) -> Array:
    require_dtype(alpha.dtype, FLOAT)
    return _sample(_gamma, from_seed(seed), shape_operand(shape, "shape"), alpha.dtype, alpha)


@kernel("StatelessRandomGammaV3", dtypes=FLOAT)
def gamma_from_state(shape: Index, key: AnyArray, counter: AnyArray, alg: Index, alpha: Array) -> Array:
    return _sample(_gamma, from_state(key, counter, alg), shape_operand(shape, "shape"), alpha.dtype, alpha)


@kernel("RandomPoisson", "RandomPoissonV2", dtypes=_COUNTS, blocks=False)
async def poisson(
    context: Context, shape: Index, rate: Array, *, node_name: str, dtype: DType = INT64, seed: int = 0, seed2: int = 0
) -> Array:
    require_dtype(dtype, _COUNTS)
    return await _for_each_parameter(_poisson, context, (node_name, seed, seed2), shape, rate, dtype)


@kernel("StatelessRandomPoisson")
def poisson_from_seed(shape: Index, seed: Index, lam: AnyArray, *, dtype: DType) -> Array:
    require_dtype(lam.dtype, _COUNTS)
    require_dtype(dtype, _COUNTS)
    return _sample(_poisson, from_seed(seed), shape_operand(shape, "shape"), dtype, lam)


@kernel("StatelessRandomBinomial", dtypes=_COUNTS)
def binomial_from_seed(shape: Index, seed: Index, counts: Array, probs: Array, *, dtype: DType = INT64) -> Array:
    require_dtype(dtype, _COUNTS)
    return _sample(_binomial, from_seed(seed), shape_operand(shape, "shape"), dtype, counts, probs)


@kernel("StatelessParameterizedTruncatedNormal", dtypes=FLOAT)
def bounded_normal_from_seed(
    shape: Index, seed: Index, means: Array, stddevs: Array, minvals: Array, maxvals: Array
) -> Array:
    sizes = shape_operand(shape, "shape")
    return _sample(_bounded_normal, from_seed(seed), sizes, means.dtype, means, stddevs, minvals, maxvals)


@kernel("ParameterizedTruncatedNormal", blocks=False)
async def bounded_normal(
    context: Context,
    shape: Index,
    means: AnyArray,
    stdevs: AnyArray,
    minvals: AnyArray,
    maxvals: AnyArray,
    *,
    node_name: str,
    seed: int = 0,
    seed2: int = 0,
) -> Array:
    """Here a parameter is one number, or one for each place along the first axis."""
    sizes = shape_operand(shape, "shape")
    for parameter in (means, stdevs, minvals, maxvals):
        require_dtype(parameter.dtype, FLOAT)
        if not sizes or parameter.shape not in ((), (1,), sizes[:1]):
            raise InvalidArgument(f"a parameter of shape {parameter.shape} does not match the first axis of {sizes}")

    def make(generator: Philox) -> Array:
        each = [np.broadcast_to(parameter, sizes[:1]) for parameter in (means, stdevs, minvals, maxvals)]
        return np.moveaxis(_sample(_bounded_normal, generator, (*sizes[1:], sizes[0]), means.dtype, *each), -1, 0)

    count = math.prod(sizes)
    return await with_generator(context, node_name, seed, seed2, make, size=count, blocks=count)
