"""Joins the elements of a TensorArray, a TensorList or a queue into one tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tensorsession._protocol.dtypes import Array, DType
from tensorsession_server.kernels.arrays import zeros


def stacked(elements: Sequence[Array | None], shape: tuple[int, ...], dtype: DType) -> Array:
    """Stacks elements of one shape. None stands for zeros."""
    result = zeros((len(elements), *shape), dtype)
    for row, element in enumerate(elements):
        if element is not None:
            result[row, ...] = element
    return result


def concatenated(
    elements: Sequence[Array | None], lengths: Sequence[int], row_shape: tuple[int, ...], dtype: DType
) -> tuple[Array, Array]:
    """Joins elements along axis 0, and gives their lengths as a tensor. None stands for zeros."""
    result = zeros((sum(lengths), *row_shape), dtype)
    start = 0
    for element, length in zip(elements, lengths, strict=True):
        if element is not None:
            result[start : start + length] = element
        start += length
    return result, np.array(lengths, np.int64)
