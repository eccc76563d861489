"""Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), and distributions over it.

Each distribution spends the generator's words as TensorFlow's CPU kernel does, so that equal seeds give equal numbers.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession_server.kernels.arithmetic import float_format
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64
from tensorsession_server.kernels.registry import Array
from tensorsession_server.kernels.threads import cut
from tensorsession_server.resources import fields
from tensorsession_server.resources.registry import Document, Resource, Source, Usage

_MULTIPLIERS = np.array(0xD2511F53, np.uint64), np.array(0xCD9E8D57, np.uint64)
_LOW_HALF = np.array(0xFFFFFFFF, np.uint64)
_KEY_STEPS = np.arange(10, dtype=np.uint32)[:, None, None] * np.array([[0x9E3779B9], [0xBB67AE85]], np.uint32)
# So many values are made at a time: their temporaries stay in the processor's cache, however large the draw.
_PIECE = 49152
_FEW_WORDS = 32


@dataclass(frozen=True)
class Philox(Resource, kind="generator"):
    """A place in a stream of blocks, each of four 32-bit words."""

    key: int  # 64 bits
    counter: int  # 128 bits

    def usage(self) -> Usage:
        return Usage(0, 0)

    def capture(self) -> Document:
        return {"key": self.key, "counter": self.counter}

    @classmethod
    def restore(cls, document: Document, source: Source) -> Philox:
        return cls(fields.count(document["key"]), fields.between(0, 2**128)(document["counter"]))

    def destroy(self) -> None:
        """It holds no tensor."""

    def skip(self, blocks: int) -> Philox:
        return Philox(self.key, (self.counter + blocks) % 2**128)

    def blocks_at(self, offsets: Array) -> Array:
        """A row of words for each uint64 offset from here."""
        high, low = map(np.uint64, divmod(self.counter, 2**64))
        # Words 0 and 2 are kept as uint64, so that their products have room. Words 1 and 3 are the low halves of the
        # last products, and are read where they lie.
        even, product, last = np.empty((3, 2, len(offsets)), np.uint64)
        np.add(offsets, low, even[0])
        np.add(even[0] < low, high, even[1])
        np.right_shift(even, 32, last)
        even &= _LOW_HALF
        words = even.reshape(-1).view(np.uint32)[:-1]
        for key in (np.array([[self.key % 2**32], [self.key >> 32]], np.uint32) + _KEY_STEPS).astype(np.uint64):
            np.multiply(even[1], _MULTIPLIERS[1], product[0])
            np.multiply(even[0], _MULTIPLIERS[0], product[1])
            np.bitwise_xor(product.reshape(-1).view(np.uint32)[1:], last.reshape(-1).view(np.uint32)[:-1], words)
            even ^= key
            even &= _LOW_HALF
            product, last = last, product
        last <<= 32
        blocks = np.empty((len(offsets), 2), np.uint64)
        np.bitwise_or(even, last, blocks.T)
        return blocks.view(np.uint32)

    def _block(self, offset: int) -> tuple[int, int, int, int]:
        """The same for one block, which Python's integers make sooner than NumPy can begin."""
        counter, key0, key1 = self.counter + offset, self.key, self.key >> 32
        a, b, c, d = (counter >> shift & 0xFFFFFFFF for shift in (0, 32, 64, 96))
        for _ in range(10):
            left, right = c * 0xCD9E8D57, a * 0xD2511F53
            a, b, c, d = (left >> 32 ^ b ^ key0) & 0xFFFFFFFF, left, (right >> 32 ^ d ^ key1) & 0xFFFFFFFF, right
            key0, key1 = key0 + 0x9E3779B9, key1 + 0xBB67AE85
        return a, b & 0xFFFFFFFF, c, d & 0xFFFFFFFF

    def words(self, count: int) -> Array:
        if count <= _FEW_WORDS:
            return np.array([word for at in range(-(-count // 4)) for word in self._block(at)], np.uint32)[:count]
        return self.blocks_at(np.arange(-(-count // 4), dtype=np.uint64)).reshape(-1)[:count]


def _per_block(dtype: DType) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _in_pieces(count: int, dtype: DType, make: Callable[[int, int], Array]) -> Array:
    """Joins the values of `make(first, blocks)`, where a block's worth of values is the unit of both."""
    per_block = _per_block(dtype)
    if 0 < count <= _PIECE:
        return make(0, -(-count // per_block))[:count].astype(dtype)
    values = np.empty(count, dtype)
    for part in cut(count, -(-count // _PIECE), per_block):
        piece = values[part]
        piece[:] = make(part.start // per_block, -(-len(piece) // per_block))[: len(piece)]
    return values


def _fill(generator: Philox, count: int, dtype: DType, convert: Callable[[Array, DType], Array]) -> Array:
    return _in_pieces(count, dtype, lambda first, blocks: convert(generator.skip(first).words(4 * blocks), dtype))


def to_uniform(words: Array, dtype: DType) -> Array:
    """Random bits as the mantissa of a number in [1, 2), less 1."""
    if dtype == FLOAT64:
        words = words[0::2].astype(np.uint64) << 32 | words[1::2]
    mantissa_bits = float_format(dtype).nmant
    fraction: Array = (words & 2**mantissa_bits - 1).astype(FLOAT64 if dtype == FLOAT64 else FLOAT32)
    fraction *= 2.0**-mantissa_bits
    return fraction


def to_normal(words: Array, dtype: DType) -> Array:
    """The Box-Muller transform, in float32 or float64."""
    values = to_uniform(words, FLOAT64 if dtype == FLOAT64 else FLOAT32)
    radius = np.sqrt(-2 * np.log(np.maximum(values[0::2], 1e-7)))
    angle = (2 * math.pi * values[1::2].astype(FLOAT64)).astype(values.dtype)
    values[0::2], values[1::2] = radius * np.sin(angle), radius * np.cos(angle)
    return values


def uniform(generator: Philox, count: int, dtype: DType) -> Array:
    return _fill(generator, count, dtype, to_uniform)


def normal(generator: Philox, count: int, dtype: DType) -> Array:
    return _fill(generator, count, dtype, to_normal)


def in_advance(generator: Philox, draws: int, stride: int, count: int, dtype: DType, is_normal: bool) -> Array:
    """A row for each of several `uniform` or `normal` draws, whose places in the stream are `stride` blocks apart."""
    blocks = np.arange(-(-count // _per_block(dtype)), dtype=np.uint64)
    words = generator.blocks_at((np.arange(draws, dtype=np.uint64)[:, None] * stride + blocks).reshape(-1))
    values = (to_normal if is_normal else to_uniform)(words.reshape(-1), dtype)
    return values.reshape(draws, -1)[:, :count].astype(dtype, copy=False)


def bits(generator: Philox, count: int, dtype: DType) -> Array:
    """Integers of 32 or 64 bits, over their whole range."""
    return _fill(generator, count, dtype, np.ndarray.view)


def truncated_normal(generator: Philox, count: int, dtype: DType) -> Array:
    """Values within two standard deviations. Each block's worth has a stretch of the stream, in which it retries."""
    per_block = _per_block(dtype)
    stretch = 64 * per_block

    def make(first: int, groups: int) -> Array:
        values = np.empty((groups, per_block), FLOAT64 if dtype == FLOAT64 else FLOAT32)
        pending = np.arange(groups)
        filled = np.zeros(groups, np.intp)
        source = generator.skip(first * stretch)
        while pending.size:
            words = source.blocks_at(pending.astype(np.uint64) * stretch)
            for candidates in to_normal(words.reshape(-1), dtype).reshape(-1, per_block).T:
                taken = np.flatnonzero((np.abs(candidates) < 2) & (filled < per_block))
                values[pending[taken], filled[taken]] = candidates[taken]
                filled[taken] += 1
            pending, filled, source = pending[filled < per_block], filled[filled < per_block], source.skip(1)
        return values.reshape(-1)

    return _in_pieces(count, dtype, make)


def permutation(generator: Philox, count: int) -> Array:
    """A Fisher-Yates shuffle of `range(count)`."""
    order = np.arange(count)
    partners = order + bits(generator, count, np.dtype(np.uint32)) % (count - order)
    slots = order.data  # several times faster than NumPy for single elements
    for here, there in enumerate(partners.data):
        slots[here], slots[there] = slots[there], slots[here]
    return order
