"""Ops that put a tensor's elements in another order."""

from __future__ import annotations

import math
from typing import Literal

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.array.padding import pad_with, padding_pairs
from tensorsession_server.kernels.arrays import (
    axis_in,
    per_axis,
    require_min_rank,
    require_rank,
    require_shape,
    reshaped,
    zeros,
)
from tensorsession_server.kernels.registry import INDEX, PLAIN, Array, Index, Mask, kernel


@kernel("Transpose", constant_time=True)
def transpose(x: Array, perm: Index) -> Array:
    require_shape(perm, (x.ndim,), "perm")
    axes = [axis + x.ndim if axis < 0 else axis for axis in perm.tolist()]
    if sorted(axes) != list(range(x.ndim)):
        raise InvalidArgument(f"perm must name each axis of shape {x.shape} once, but is {perm.tolist()}")
    return x.transpose(axes)


@kernel("ConjugateTranspose")
def conjugate_transpose(x: Array, perm: Index) -> Array:
    return transpose(x.conjugate() if x.dtype.kind == "c" else x, perm)


@kernel("InvertPermutation", dtypes=INDEX)
def invert_permutation(x: Array) -> Array:
    require_rank(x, 1, "x")
    check_indices(x, len(x), "x")
    inverse = np.full(len(x), -1, x.dtype)
    inverse[x] = np.arange(len(x))
    if (missing := np.flatnonzero(inverse < 0)).size:
        raise InvalidArgument(f"x is not a permutation: it lacks {missing[0]}, and repeats another number")
    return inverse


@kernel("ReverseV2", constant_time=True)
def reverse(tensor: Array, axis: Index) -> Array:
    axes = [axis_in(each, tensor.ndim) for each in per_axis(axis, "axis")]
    if len(set(axes)) < len(axes):
        raise InvalidArgument(f"axis may name each axis once, but is {axis.tolist()}")
    return np.flip(tensor, tuple(axes)) if axes else tensor


@kernel("Reverse", constant_time=True)
def reverse_where(tensor: Array, dims: Mask) -> Array:
    require_shape(dims, (tensor.ndim,), "dims")
    return reverse(tensor, np.flatnonzero(dims))


@kernel("ReverseSequence")
def reverse_sequence(value: Array, seq_lengths: Index, *, seq_dim: int, batch_dim: int = 0) -> Array:
    if seq_dim == batch_dim or not (0 <= seq_dim < value.ndim and 0 <= batch_dim < value.ndim):
        raise InvalidArgument(
            f"seq_dim and batch_dim must be two axes of shape {value.shape}, but are {seq_dim} and {batch_dim}"
        )
    require_shape(seq_lengths, (value.shape[batch_dim],), "seq_lengths")
    check_indices(seq_lengths, value.shape[seq_dim] + 1, "seq_lengths")
    if not value.size:
        return value
    steps, lengths = np.arange(value.shape[seq_dim]), seq_lengths[:, None]
    sources = np.where(steps < lengths, lengths - 1 - steps, steps)
    sequences = np.moveaxis(value, (batch_dim, seq_dim), (0, 1))
    return np.moveaxis(sequences[np.arange(len(sources))[:, None], sources], (0, 1), (batch_dim, seq_dim))


@kernel("Roll")
def roll(value: Array, shift: Index, axis: Index) -> Array:
    require_min_rank(value, 1, "input")
    if shift.ndim > 1 or shift.shape != axis.shape:
        raise InvalidArgument(
            f"shift and axis must be two scalars or two equal vectors, but have shapes {shift.shape} and {axis.shape}"
        )
    totals = [0] * value.ndim
    for places, along in zip(shift.reshape(-1).tolist(), axis.reshape(-1).tolist(), strict=True):
        totals[axis_in(along, value.ndim)] += places
    for along, places in enumerate(totals):
        if value.size and (places := places % value.shape[along]):
            value = np.roll(value, places, along)
    return value


def _block_sizes(value: Array, block_shape: Array) -> list[int]:
    blocks = per_axis(block_shape, "block_shape")
    require_min_rank(value, len(blocks) + 1, "input")
    if min(blocks, default=1) < 1:
        raise InvalidArgument(f"block_shape must be positive, but is {blocks}")
    return blocks


@kernel("SpaceToBatchND", dtypes=PLAIN)
def space_to_batch(value: Array, block_shape: Index, paddings: Index) -> Array:
    blocks = _block_sizes(value, block_shape)
    rank = len(blocks)
    rest = value.shape[rank + 1 :]
    pairs = [(0, 0), *padding_pairs(paddings, rank), *[(0, 0)] * len(rest)]
    padded = pad_with(value, pairs, zeros((), value.dtype))
    space = padded.shape[1 : rank + 1]
    if any(size % block for size, block in zip(space, blocks, strict=True)):
        raise InvalidArgument(f"the padded sizes {space} must be multiples of block_shape, {blocks}")
    counts = [size // block for size, block in zip(space, blocks, strict=True)]
    shape = (len(value) * math.prod(blocks), *counts, *rest)
    if not padded.size:
        return reshaped(padded, shape)
    split = reshaped(
        padded, (len(value), *(n for pair in zip(counts, blocks, strict=True) for n in pair), math.prod(rest))
    )
    return split.transpose(*range(2, 2 * rank + 1, 2), 0, *range(1, 2 * rank + 2, 2)).reshape(shape)


@kernel("BatchToSpaceND", dtypes=PLAIN)
def batch_to_space(value: Array, block_shape: Index, crops: Index) -> Array:
    blocks = _block_sizes(value, block_shape)
    rank = len(blocks)
    batch, left_over = divmod(len(value), math.prod(blocks))
    if left_over:
        raise InvalidArgument(
            f"the batch size, {len(value)}, must be a multiple of the product of block_shape, {blocks}"
        )
    counts, rest = value.shape[1 : rank + 1], value.shape[rank + 1 :]
    space = [count * block for count, block in zip(counts, blocks, strict=True)]
    window = [slice(None)]
    for size, (before, after) in zip(space, padding_pairs(crops, rank, "crops"), strict=True):
        if before + after > size:
            raise InvalidArgument(f"crops of {before} and {after} do not fit in an axis of size {size}")
        window.append(slice(before, size - after))
    if value.size:
        paired = [axis for block in range(rank) for axis in (rank + 1 + block, block)]
        value = reshaped(value, (*blocks, batch, *counts, math.prod(rest))).transpose(rank, *paired, -1)
    return reshaped(value, (batch, *space, *rest))[tuple(window)]


def _square_block(value: Array, block_size: int) -> Array:
    _channels_last_image(value, block_size, "NHWC")
    return np.array([block_size] * 2)


@kernel("SpaceToBatch", dtypes=PLAIN)
def image_to_batch(value: Array, paddings: Index, *, block_size: int) -> Array:
    return space_to_batch(value, _square_block(value, block_size), paddings)


@kernel("BatchToSpace", dtypes=PLAIN)
def batch_to_image(value: Array, crops: Index, *, block_size: int) -> Array:
    return batch_to_space(value, _square_block(value, block_size), crops)


def _channels_last_image(value: Array, block_size: int, data_format: str) -> Array:
    require_rank(value, 4, "input")
    if block_size < 2:
        raise InvalidArgument(f"block_size must be 2 or more, but is {block_size}")
    return value if data_format == "NHWC" else value.transpose(0, 2, 3, 1)


@kernel("SpaceToDepth")
def space_to_depth(value: Array, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    image = _channels_last_image(value, block_size, data_format)
    batch, height, width, depth = image.shape
    if height % block_size or width % block_size:
        raise InvalidArgument(f"the height and width, {height} and {width}, must be multiples of {block_size}")
    rows, columns = height // block_size, width // block_size
    blocks = reshaped(image, (batch, rows, block_size, columns, block_size, depth)).swapaxes(2, 3)
    result = blocks.reshape(batch, rows, columns, depth * block_size**2)
    return result if data_format == "NHWC" else result.transpose(0, 3, 1, 2)


@kernel("DepthToSpace")
def depth_to_space(value: Array, *, block_size: int, data_format: Literal["NHWC", "NCHW"] = "NHWC") -> Array:
    image = _channels_last_image(value, block_size, data_format)
    batch, rows, columns, depth = image.shape
    channels, left_over = divmod(depth, block_size**2)
    if left_over:
        raise InvalidArgument(f"the depth, {depth}, must be a multiple of the square of block_size, {block_size}")
    blocks = reshaped(image, (batch, rows, columns, block_size, block_size, channels)).swapaxes(2, 3)
    result = blocks.reshape(batch, rows * block_size, columns * block_size, channels)
    return result if data_format == "NHWC" else result.transpose(0, 3, 1, 2)
