"""Ops that join tensors along an axis, or take one apart."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    along,
    axis_in,
    per_axis,
    require_index_dtype,
    require_integers,
    require_one_dtype,
    require_shape,
    reserve_result,
    scalar_int,
    sole_int,
)
from tensorsession_server.kernels.registry import INDEX, AnyArray, Array, Index, kernel


@kernel("Pack")
def pack(first: Array, *rest: Array, axis: int = 0) -> Array:
    shape = first.shape
    axis = axis_in(axis, len(shape) + 1)
    for position, value in enumerate(rest, 1):
        if value.shape != shape:
            raise InvalidArgument(f"input {position} has shape {value.shape}, but input 0 has shape {shape}")
    reserve_result((*shape[:axis], len(rest) + 1, *shape[axis:]), first.dtype)
    with_axis = (*shape[:axis], 1, *shape[axis:])
    return np.concatenate([value.reshape(with_axis) for value in (first, *rest)], axis)


@kernel("Unpack", outputs="num", constant_time=True)
def unpack(value: Array, *, num: int, axis: int = 0) -> list[Array]:
    axis = axis_in(axis, value.ndim)
    if value.shape[axis] != num:
        raise InvalidArgument(f"num is {num}, but axis {axis} of shape {value.shape} has another size")
    return [value[along(axis, position)] for position in range(num)]


def _joined_shape(shapes: Sequence[tuple[int, ...]], axis: int) -> tuple[int, ...]:
    first = shapes[0]
    before, after = first[:axis], first[axis + 1 :]
    total = first[axis]
    for position, shape in enumerate(shapes[1:], 1):
        if len(shape) != len(first) or shape[:axis] != before or shape[axis + 1 :] != after:
            raise InvalidArgument(
                f"input {position} has shape {shape} and input 0 has shape {first}, but only axis {axis} may differ"
            )
        total += shape[axis]
    return (*before, total, *after)


def _concatenate(values: Sequence[Array], axis: Array) -> Array:
    if axis.ndim > 1:
        raise InvalidArgument(f"axis must be a scalar, but has shape {axis.shape}")
    joined = axis_in(sole_int(axis, "axis"), values[0].ndim)
    reserve_result(_joined_shape([value.shape for value in values], joined), values[0].dtype)
    return np.concatenate(values, joined)


@kernel("Concat")
def concat(concat_dim: Index, first: Array, *rest: Array) -> Array:
    return _concatenate((first, *rest), concat_dim)


@kernel("ConcatV2")
def concat_v2(first: Array, second: AnyArray, *rest: AnyArray) -> Array:
    inputs = [first, second, *rest]
    values, axis = inputs[:-1], inputs[-1]
    require_one_dtype(values, "the inputs to join")
    require_index_dtype(axis.dtype, "the last input, the axis,")
    return _concatenate(values, axis)


@kernel("ParallelConcat")
def parallel_concat(first: Array, *rest: Array) -> Array:
    return _concatenate((first, *rest), np.array(0))


@kernel("ConcatOffset", dtypes=INDEX, outputs="N")
def concat_offset(concat_dim: Index, first: Array, *rest: Array) -> list[Array]:
    """Where each input of a concatenation begins in its result."""
    shapes = [tuple(per_axis(shape, "each shape")) for shape in (first, *rest)]
    axis = axis_in(scalar_int(concat_dim, "concat_dim"), len(first), "concat_dim")
    _joined_shape(shapes, axis)
    offsets = np.zeros((len(shapes), len(first)), first.dtype)
    offsets[1:, axis] = np.cumsum([shape[axis] for shape in shapes[:-1]])
    return list(offsets)


def _pieces(value: Array, axis: int, sizes: list[int]) -> list[Array]:
    return [value[along(axis, slice(end - size, end))] for size, end in zip(sizes, accumulate(sizes), strict=True)]


@kernel("Split", outputs="num_split", constant_time=True)
def split(split_dim: Index, value: Array, *, num_split: int) -> list[Array]:
    axis = axis_in(scalar_int(split_dim, "split_dim"), value.ndim, "split_dim")
    if num_split < 1 or value.shape[axis] % num_split:
        raise InvalidArgument(f"axis {axis} of shape {value.shape} does not split into {num_split} equal parts")
    return _pieces(value, axis, [value.shape[axis] // num_split] * num_split)


@kernel("SplitV", outputs="num_split", constant_time=True)
def split_v(value: Array, size_splits: AnyArray, split_dim: Index, *, num_split: int) -> list[Array]:
    axis = axis_in(sole_int(split_dim, "split_dim"), value.ndim, "split_dim")
    require_integers(size_splits, "size_splits")
    require_shape(size_splits, (num_split,), "size_splits")
    sizes: list[int] = size_splits.tolist()
    if num_split > 1 and sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = value.shape[axis] - (sum(sizes) + 1)
    if min(sizes, default=-1) < 0 or sum(sizes) != value.shape[axis]:
        raise InvalidArgument(
            f"size_splits must add up to {value.shape[axis]}, the size of axis {axis}, and one of several may be -1, "
            f"but they are {np.array2string(size_splits, threshold=20)}"
        )
    return _pieces(value, axis, sizes)
