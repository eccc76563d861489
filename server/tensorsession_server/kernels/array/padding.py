"""Ops that add a border to a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import full, require_rank, require_shape, reserve_result, zeros
from tensorsession_server.kernels.registry import NUMERIC, PLAIN, Array, Index, kernel

Pairs: TypeAlias = Sequence[tuple[int, int]]
Mirror: TypeAlias = Literal["REFLECT", "SYMMETRIC"]


def padding_pairs(paddings: Array, rank: int, name: str = "paddings") -> Pairs:
    """For each axis, the widths before and after."""
    require_shape(paddings, (rank, 2), name)
    pairs = [(before, after) for before, after in paddings.tolist()]
    if any(min(pair) < 0 for pair in pairs):
        raise InvalidArgument(f"{name} cannot be negative, but are {paddings.tolist()}")
    return pairs


def _padded_shape(shape: Sequence[int], pairs: Pairs) -> tuple[int, ...]:
    return tuple(size + before + after for size, (before, after) in zip(shape, pairs, strict=True))


def interior(padded: Array, pairs: Pairs) -> Array:
    """The view of `padded` that leaves out its border."""
    return padded[tuple(slice(before, size - after) for size, (before, after) in zip(padded.shape, pairs, strict=True))]


def pad_with(value: Array, pairs: Pairs, filler: Array) -> Array:
    shape = _padded_shape(value.shape, pairs)
    if shape == value.shape:
        return value
    result = full(shape, filler)
    interior(result, pairs)[...] = value
    return result


@kernel("Pad", dtypes=PLAIN)
def pad(value: Array, paddings: Index) -> Array:
    return pad_with(value, padding_pairs(paddings, value.ndim), zeros((), value.dtype))


@kernel("PadV2", dtypes=PLAIN)
def pad_v2(value: Array, paddings: Index, constant_values: Array) -> Array:
    require_rank(constant_values, 0, "constant_values")
    return pad_with(value, padding_pairs(paddings, value.ndim), constant_values)


def _mirror_offset(shape: Sequence[int], pairs: Pairs, mode: Mirror) -> int:
    """How many elements at the edge the mirror leaves out. Checks that the rest are enough."""
    offset = 1 if mode == "REFLECT" else 0
    for axis, (size, pair) in enumerate(zip(shape, pairs, strict=True)):
        if max(pair) > size - offset:
            raise InvalidArgument(f"axis {axis} has size {size}, which is too small for {mode} paddings of {pair}")
    return offset


@kernel("MirrorPad", dtypes=PLAIN)
def mirror_pad(value: Array, paddings: Index, *, mode: Mirror) -> Array:
    pairs = padding_pairs(paddings, value.ndim)
    _mirror_offset(value.shape, pairs, mode)
    shape = _padded_shape(value.shape, pairs)
    if shape == value.shape:
        return value
    reserve_result(shape, value.dtype)
    return np.pad(value, pairs, "reflect" if mode == "REFLECT" else "symmetric")


@kernel("MirrorPadGrad", dtypes=NUMERIC)
def mirror_pad_grad(grad: Array, paddings: Index, *, mode: Mirror) -> Array:
    """Folds the border back onto the elements that it mirrors."""
    pairs = padding_pairs(paddings, grad.ndim)
    shape = [size - before - after for size, (before, after) in zip(grad.shape, pairs, strict=True)]
    offset = _mirror_offset(shape, pairs, mode)
    for axis, (size, (before, after)) in enumerate(zip(shape, pairs, strict=True)):
        if before or after:
            padded = grad.swapaxes(0, axis)
            folded = padded[before : before + size].copy(order="K")
            folded[offset : offset + before] += padded[:before][::-1]
            folded[size - offset - after : size - offset] += padded[before + size :][::-1]
            grad = folded.swapaxes(0, axis)
    return grad
