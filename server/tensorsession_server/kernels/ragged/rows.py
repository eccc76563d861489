"""Rows of varying length, given by their lengths or by splits: where each starts, and then where the last ends."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT64, require_index_dtype, require_min_rank
from tensorsession_server.kernels.work import reserve


def splits_of(lengths: Array) -> Array:
    splits = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=splits[1:])
    return splits


def coordinates(lengths: Array) -> tuple[Array, Array]:
    """The row and the column of each element."""
    reserve((int(lengths.sum(dtype=np.float64)), 3), INT64)
    rows = np.repeat(np.arange(len(lengths)), lengths)
    return rows, np.arange(len(rows)) - splits_of(lengths)[rows]


def check_splits(splits: Array, count: int) -> None:
    require_index_dtype(splits.dtype, "row splits")
    if splits.ndim != 1 or not splits.size:
        raise InvalidArgument(f"row splits must be a vector of one number or more, but have shape {splits.shape}")
    if splits[0] != 0 or splits[-1] != count or (splits[1:] < splits[:-1]).any():
        raise InvalidArgument(f"row splits must rise from 0 to the number of values, which is {count}")


def check_nested_splits(nested: Sequence[Array], values: Array) -> None:
    if nested:
        require_min_rank(values, 1, "the flat values")
        count = len(values)
        for splits in reversed(nested):
            check_splits(splits, count)
            count = len(splits) - 1


def narrowed(splits: Array, dtype: np.dtype[np.generic]) -> Array:
    """Splits that were worked out in int64, in the dtype that the graph has for them."""
    require_index_dtype(dtype, "Tsplits")
    if dtype != INT64 and splits[-1] >= 2**31:
        raise InvalidArgument(f"{splits[-1]} values are too many for int32 row splits; use int64")
    return splits.astype(dtype, copy=False)
