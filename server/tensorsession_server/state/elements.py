"""What the collections of tensors share: filling a gap, and cutting a tensor into elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from tensorsession._dtypes import STRING, Array, DType
from tensorsession.errors import InvalidArgument
from tensorsession_server.state.values import compact

# What Python spends on a collection's entry, apart from its tensor.
ENTRY_OVERHEAD = 256
# The parts of a tensor this large share its buffer until the last has gone, since copying would stall the event loop.
_SHARED_BYTES = 4 * 1024 * 1024


def zeros(shape: Sequence[int], dtype: DType) -> Array:
    """Zeros, empty strings, or variants that hold nothing."""
    try:
        if not dtype.hasobject:
            return np.zeros(shape, dtype)
        return np.full(shape, b"", object) if dtype == STRING else np.empty(shape, dtype)
    except ValueError:
        raise InvalidArgument(f"shape {tuple(shape)} is too large to index") from None


def bytes_for(shape: Sequence[int], dtype: DType) -> int:
    return math.prod(shape) * dtype.itemsize


def rows(value: Array) -> list[Array]:
    """The slices along axis 0, fit to be stored."""
    if value.nbytes < _SHARED_BYTES:
        return [value[row, ...].copy() for row in range(len(value))]
    value = compact(value)
    return [value[row, ...] for row in range(len(value))]


def pieces(value: Array, lengths: Sequence[int]) -> list[Array]:
    """Runs of rows with these lengths, fit to be stored."""
    if value.ndim < 1:
        raise InvalidArgument("the value to split needs rank 1 or more, but is a scalar")
    if min(lengths, default=0) < 0:
        raise InvalidArgument(f"lengths may not be negative, but one is {min(lengths)}")
    if sum(lengths) != len(value):
        raise InvalidArgument(f"lengths add up to {sum(lengths)}, but the value has shape {value.shape}")
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
    if value.nbytes < _SHARED_BYTES:
        return [value[start:stop].copy() for start, stop in bounds]
    value = compact(value)
    return [value[start:stop] for start, stop in bounds]
