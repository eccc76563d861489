"""Random ops. A stateful one keeps a generator for each node; a stateless one is a pure function of its seed."""

from __future__ import annotations

import math
import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import numpy as np

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, INT64, reserve_result, scalar_int, shape_operand
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.random import philox
from tensorsession_server.kernels.random.philox import Philox
from tensorsession_server.kernels.registry import FLOAT, INDEX, AnyArray, Array, Index, kernel
from tensorsession_server.kernels.stateful.resources import at_end_of_run
from tensorsession_server.kernels.work import compute, reserve

Distribution: TypeAlias = Callable[[Philox, int, DType], Array]

T = TypeVar("T")

_UINT64: DType = np.dtype("uint64")
_FULL_INTEGER = INDEX | {np.dtype("uint32"), _UINT64}
_PHILOX_ALGORITHM, _THREEFRY_ALGORITHM, _ANY_ALGORITHM = 1, 2, 3
_SCRAMBLING_KEY = 0x02461E29_3EC8F720
# A stateful node moves on by this many blocks for each value, which leaves room for retries.
BLOCKS_PER_VALUE = 256
# A value takes about as long to draw as these bytes take to add.
_WORK_PER_VALUE = 32
_MOST_STOCKED = 32768
_ROW_OVERHEAD = 128


@dataclass(frozen=True, slots=True)
class _Draw:
    """A checked request, ready for a generator."""

    make: Callable[[Philox], Array]
    # How many values it draws or looks at.
    size: int
    # How far a stateful node's generator moves on.
    blocks: int


def require_dtype(dtype: DType, allowed: Collection[DType]) -> None:
    if dtype not in allowed:
        names = ", ".join(sorted(map(dtype_name, allowed)))
        raise InvalidArgument(f"the op cannot draw {dtype_name(dtype)}, only {names}")


def _tensor(distribution: Distribution, shape: Array, dtype: DType, allowed: Collection[DType]) -> _Draw:
    require_dtype(dtype, allowed)
    sizes = shape_operand(shape, "shape")
    count = math.prod(sizes)

    def make(generator: Philox) -> Array:
        reserve_result(sizes, dtype)
        return distribution(generator, count, dtype).reshape(sizes)

    return _Draw(make, count, count * BLOCKS_PER_VALUE)


def _integers(shape: Array, minval: Array, maxval: Array) -> _Draw:
    if minval.dtype != maxval.dtype:
        raise InvalidArgument(f"minval is {dtype_name(minval.dtype)}, but maxval is {dtype_name(maxval.dtype)}")
    low, high = scalar_int(minval, "minval"), scalar_int(maxval, "maxval")

    def distribution(generator: Philox, count: int, dtype: DType) -> Array:
        values = philox.bits(generator, count, np.dtype(f"u{dtype.itemsize}"))
        if count:
            values %= high - low
            values += low % 2 ** (8 * dtype.itemsize)
        return values.view(dtype)

    draw = _tensor(distribution, shape, minval.dtype, INDEX)
    if draw.size and low >= high:
        raise InvalidArgument(f"minval must be less than maxval, but they are {low} and {high}")
    return draw


def _classes(logits: Array, num_samples: Array, dtype: DType) -> _Draw:
    require_dtype(dtype, INDEX)
    samples = scalar_int(num_samples, "num_samples")
    if logits.ndim != 2 or not logits.shape[1]:
        raise InvalidArgument(f"logits must be a matrix with at least one column, but has shape {logits.shape}")
    if samples < 0:
        raise InvalidArgument(f"num_samples is {samples}, but cannot be negative")
    rows = len(logits)

    def make(generator: Philox) -> Array:
        reserve((2, rows, samples), FLOAT64)
        finite = np.where(np.isfinite(logits), logits.astype(FLOAT64), -np.inf)
        largest = finite.max(axis=1, keepdims=True, initial=np.finfo(FLOAT64).min)
        totals = np.exp(finite - largest).cumsum(axis=1)
        targets = philox.uniform(generator, rows * samples, FLOAT64).reshape(rows, samples)
        targets *= totals[:, -1:]
        classes = np.empty((rows, samples), dtype)
        for row in range(rows):
            classes[row] = totals[row].searchsorted(targets[row], "right")
        return classes

    return _Draw(make, logits.size + rows * samples, rows * -(-samples // 4) * 8 * BLOCKS_PER_VALUE)


def _shuffle(value: Array) -> _Draw:
    if value.size <= 1:
        return _Draw(lambda _: value, 0, 0)

    def make(generator: Philox) -> Array:
        reserve((3, len(value)), INT64)
        return value.take(philox.permutation(generator, len(value)), 0)

    return _Draw(make, value.size, (len(value) + 2) // 4)


def _take(context: Context, node_name: str, seed: int, seed2: int, blocks: int) -> Philox:
    """The node's generator, which then moves on, so that concurrent runs get different numbers."""
    generators = context.session.private
    generator = generators.get(node_name)
    if not isinstance(generator, Philox):
        if seed == seed2 == 0:
            seed, seed2 = secrets.randbits(64), secrets.randbits(64)
        generator = Philox(seed % 2**64, seed2 % 2**64 << 64)
    generators[node_name] = generator.skip(blocks)
    return generator


async def with_generator(
    context: Context, node_name: str, seed: int, seed2: int, make: Callable[[Philox], T], *, size: int, blocks: int
) -> T:
    """Calls `make` with the node's generator, which moves on by `blocks`. The work is that of `size` plain draws."""
    generator = _take(context, node_name, seed, seed2, blocks)
    return await compute(context.session.account, size * _WORK_PER_VALUE, lambda: make(generator))


async def _advance(context: Context, node_name: str, seed: int, seed2: int, draw: _Draw) -> Array:
    return await with_generator(context, node_name, seed, seed2, draw.make, size=draw.size, blocks=draw.blocks)


class _Stock:
    """The next draws of a node that draws a few numbers again and again in one run, as in a loop.

    They are the numbers that it would have drawn one call at a time, for a small part of the cost.
    """

    def __init__(self, context: Context, key: str) -> None:
        account, private = context.session.account, context.session.private
        self._rows: list[Array] = []
        self._next: tuple[int, int, int] | None = None
        self._draws = 1
        self._charged = 0

        def drop() -> None:
            private.pop(key, None)
            account.refund(self._charged)

        at_end_of_run(context, drop)
        private[key] = self

    def draw(self, context: Context, generator: Philox, count: int, dtype: DType, is_normal: bool) -> Array:
        stride = count * BLOCKS_PER_VALUE
        if (generator.key, generator.counter, count) != self._next:
            self._rows, self._draws = [], 1
        if not self._rows:
            size = self._draws * (count * dtype.itemsize + _ROW_OVERHEAD)
            context.session.account.charge(size - self._charged)
            self._charged = size
            self._rows = list(philox.in_advance(generator, self._draws, stride, count, dtype, is_normal)[::-1])
            self._draws = min(3 * self._draws, _MOST_STOCKED // max(count, _ROW_OVERHEAD))
        self._next = generator.key, generator.counter + stride, count
        return self._rows.pop().copy()


def _from_numpy(distribution: Distribution) -> Distribution:
    """Where no seed is given, any numbers will do, and NumPy's own generator makes many several times as quickly."""

    def draw(generator: Philox, count: int, dtype: DType) -> Array:
        source = np.random.Generator(np.random.SFC64([generator.key, generator.counter]))
        values: Array = (source.standard_normal if distribution is philox.normal else source.random)(count, dtype)
        return values

    return draw


def from_seed(seed: Array) -> Philox:
    """Scrambles a seed, so that near seeds give unrelated streams."""
    if seed.shape != (2,) or seed.dtype not in _FULL_INTEGER:
        raise InvalidArgument(f"the seed must be two integers, but is {dtype_name(seed.dtype)} of shape {seed.shape}")
    low, high = (part % 2**64 for part in seed.tolist())
    key, stream = Philox(_SCRAMBLING_KEY, high << 64 | low).words(4).view(_UINT64).tolist()
    return Philox(key, stream << 64)


def from_state(key: Array, counter: Array, algorithm: Array) -> Philox:
    if scalar_int(algorithm, "alg") not in (_PHILOX_ALGORITHM, _ANY_ALGORITHM):
        error = Unimplemented if algorithm == _THREEFRY_ALGORITHM else InvalidArgument
        raise error(f"alg is {algorithm}, but the only algorithm is Philox, {_PHILOX_ALGORITHM}")
    if not key.dtype == counter.dtype == _UINT64 or key.shape != (1,) or counter.ndim != 1 or len(counter) < 2:
        raise InvalidArgument(
            f"key and counter must be vectors of 1 and 2 uint64, but are {dtype_name(key.dtype)} of shape {key.shape} "
            f"and {dtype_name(counter.dtype)} of shape {counter.shape}"
        )
    return Philox(int(key[0]), int(counter[1]) << 64 | int(counter[0]))


def _register_stateful(op: str, distribution: Distribution) -> None:
    @kernel(op, blocks=False)
    async def draw(
        context: Context, shape: Index, *, node_name: str, dtype: DType, seed: int = 0, seed2: int = 0
    ) -> Array:
        sizes, chosen = shape_operand(shape, "shape"), distribution
        if distribution is not philox.truncated_normal and dtype in FLOAT:
            if 0 < (count := math.prod(sizes)) <= _MOST_STOCKED // 4:
                key = f"{node_name} stock"  # no node's name has a space
                stock = context.session.private.get(key) or _Stock(context, key)
                generator = _take(context, node_name, seed, seed2, count * BLOCKS_PER_VALUE)
                return stock.draw(context, generator, count, dtype, distribution is philox.normal).reshape(sizes)
            if seed == seed2 == 0 and dtype in (FLOAT32, FLOAT64):
                chosen = _from_numpy(distribution)
        return await _advance(context, node_name, seed, seed2, _tensor(chosen, shape, dtype, FLOAT))


def _register_stateless(op: str, distribution: Distribution, allowed: Collection[DType], default: DType) -> None:
    @kernel(op)
    def draw_from_seed(shape: Index, seed: AnyArray, *, dtype: DType = default) -> Array:
        return _tensor(distribution, shape, dtype, allowed).make(from_seed(seed))

    @kernel(f"{op}V2")
    def draw_from_state(shape: Index, key: AnyArray, counter: AnyArray, alg: Index, *, dtype: DType = default) -> Array:
        return _tensor(distribution, shape, dtype, allowed).make(from_state(key, counter, alg))


_register_stateful("RandomUniform", philox.uniform)
_register_stateful("RandomStandardNormal", philox.normal)
_register_stateful("TruncatedNormal", philox.truncated_normal)
_register_stateless("StatelessRandomUniform", philox.uniform, FLOAT, FLOAT32)
_register_stateless("StatelessRandomNormal", philox.normal, FLOAT, FLOAT32)
_register_stateless("StatelessTruncatedNormal", philox.truncated_normal, FLOAT, FLOAT32)
_register_stateless("StatelessRandomUniformFullInt", philox.bits, _FULL_INTEGER, _UINT64)


@kernel("RandomUniformInt", blocks=False)
async def random_integers(
    context: Context, shape: Index, minval: Index, maxval: Index, *, node_name: str, seed: int = 0, seed2: int = 0
) -> Array:
    return await _advance(context, node_name, seed, seed2, _integers(shape, minval, maxval))


@kernel("StatelessRandomUniformInt")
def integers_from_seed(shape: Index, seed: Index, minval: Index, maxval: Index) -> Array:
    return _integers(shape, minval, maxval).make(from_seed(seed))


@kernel("StatelessRandomUniformIntV2")
def integers_from_state(
    shape: Index, key: AnyArray, counter: AnyArray, alg: Index, minval: Index, maxval: Index
) -> Array:
    return _integers(shape, minval, maxval).make(from_state(key, counter, alg))


@kernel("Multinomial", dtypes=FLOAT, blocks=False)
async def multinomial(
    context: Context,
    logits: Array,
    num_samples: Index,
    *,
    node_name: str,
    output_dtype: DType = INT64,
    seed: int = 0,
    seed2: int = 0,
) -> Array:
    return await _advance(context, node_name, seed, seed2, _classes(logits, num_samples, output_dtype))


@kernel("StatelessMultinomial", dtypes=FLOAT)
def multinomial_from_seed(logits: Array, num_samples: Index, seed: Index, *, output_dtype: DType = INT64) -> Array:
    return _classes(logits, num_samples, output_dtype).make(from_seed(seed))


@kernel("RandomShuffle", blocks=False)
async def random_shuffle(context: Context, value: Array, *, node_name: str, seed: int = 0, seed2: int = 0) -> Array:
    return await _advance(context, node_name, seed, seed2, _shuffle(value))


@kernel("StatelessShuffle")
def shuffle_from_state(value: Array, key: AnyArray, counter: AnyArray, alg: Index) -> Array:
    return _shuffle(value).make(from_state(key, counter, alg))


@kernel("StatelessRandomGetKeyCounter", output_names=("key", "counter"))
def key_and_counter(seed: Index) -> tuple[Array, Array]:
    generator = from_seed(seed)
    return np.array([generator.key], _UINT64), np.array([0, generator.counter >> 64], _UINT64)


@kernel("StatelessRandomGetAlg")
def algorithm() -> Array:
    return np.array(_PHILOX_ALGORITHM, np.int32)


@kernel("StatelessRandomGetKeyCounterAlg", output_names=("key", "counter", "alg"))
def key_counter_and_algorithm(seed: Index) -> tuple[Array, Array, Array]:
    return *key_and_counter(seed), algorithm()
