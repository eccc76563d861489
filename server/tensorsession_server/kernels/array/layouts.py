"""Ops that translate positions from one layout of a tensor to another."""

from __future__ import annotations

import math

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import empty, per_axis
from tensorsession_server.kernels.registry import INDEX, Array, kernel


@kernel("UnravelIndex", dtypes=INDEX)
def unravel_index(indices: Array, dims: Array) -> Array:
    shape = per_axis(dims, "dims")
    if indices.ndim > 1 or min(shape, default=0) < 1 or math.prod(shape) > np.iinfo(dims.dtype).max:
        raise InvalidArgument(
            f"indices must be a scalar or a vector, and dims positive with a product that fits {dims.dtype}; but "
            f"indices has shape {indices.shape} and dims is {shape}"
        )
    check_indices(indices, math.prod(shape))
    coordinates = empty((len(shape), *indices.shape), dims.dtype)
    for axis in reversed(range(len(shape))):
        indices, coordinates[axis] = np.divmod(indices, shape[axis])
    return coordinates


def _require_permutation(source: str, target: str) -> None:
    if len(source) not in (4, 5) or len(set(source)) != len(source) or sorted(source) != sorted(target):
        raise InvalidArgument(f"{quote(source)} and {quote(target)} must be orders of the same 4 or 5 letters")


@kernel("DataFormatDimMap", dtypes=INDEX)
def map_axes(x: Array, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Array:
    _require_permutation(src_format, dst_format)
    return np.array(list(map(dst_format.index, src_format)), x.dtype).take(x % len(src_format))


@kernel("DataFormatVecPermute", dtypes=INDEX)
def permute_sizes(x: Array, *, src_format: str = "NHWC", dst_format: str = "NCHW") -> Array:
    _require_permutation(src_format, dst_format)
    if x.ndim and len(x) == len(src_format) - 2:  # only the spatial axes are given
        src_format, dst_format = (each.replace("N", "").replace("C", "") for each in (src_format, dst_format))
    if x.shape not in ((len(src_format),), (len(src_format), 2)):
        raise InvalidArgument(f"x needs a number or a pair for each axis of {src_format}, but has shape {x.shape}")
    return x[list(map(src_format.index, dst_format))]
