"""Ops that say in which of some intervals each number falls."""

from __future__ import annotations

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT32, require_index_dtype, require_shape, scalar_int, zeros
from tensorsession_server.kernels.registry import REAL, AnyArray, Array, DType, Index, kernel


@kernel("Bucketize", dtypes=REAL)
def bucketize(input: Array, *, boundaries: tuple[float, ...]) -> AnyArray:
    bounds = np.array(boundaries, np.float32)
    if (bounds[1:] < bounds[:-1]).any():
        raise InvalidArgument("boundaries must be sorted")
    numbers = input if input.dtype == np.float64 else input.astype(np.float32)  # as C compares them with a float
    return np.asarray(np.searchsorted(bounds, numbers, "right"), np.int32)


@kernel("HistogramFixedWidth", dtypes=REAL)
def histogram(values: Array, value_range: Array, nbins: Index, *, dtype: DType = INT32) -> AnyArray:
    require_shape(value_range, (2,), "value_range")
    require_index_dtype(dtype, "dtype")
    count, (low, high) = scalar_int(nbins, "nbins"), value_range
    if count < 1 or not -np.inf < low < high < np.inf:
        raise InvalidArgument(f"a histogram needs a bin or more and a rising range, not {count} in [{low}, {high}]")
    if np.isnan(values).any():
        raise InvalidArgument("the values to count include NaN")
    counts = zeros((count,), dtype)
    step = (float(high) - float(low)) / count
    bins = (np.maximum(values.reshape(-1), low).astype(np.float64) - float(low)) / step
    np.add.at(counts, np.fmin(bins, count - 1).astype(np.int64), dtype.type(1))
    return counts
