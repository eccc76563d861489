"""What the image kernels share."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, require_rank
from tensorsession_server.kernels.registry import Array, DType

UINT8: DType = np.dtype("uint8")
UINT16: DType = np.dtype("uint16")


def floats(array: Array, name: str) -> Array:
    """An operand that is float32 whatever the images are."""
    if array.dtype != FLOAT32:
        raise InvalidArgument(f"{name} must be float32, not {dtype_name(array.dtype)}")
    return array


def scalar_float(array: Array, name: str) -> np.float32:
    require_rank(array, 0, name)
    return np.float32(floats(array, name))


def require_boxes(boxes: Array, rank: int) -> None:
    if boxes.ndim != rank or boxes.shape[-1] != 4:
        raise InvalidArgument(f"boxes needs rank {rank} and a last axis of size 4, but has shape {boxes.shape}")


def rounded(values: Array) -> Array:
    """To the nearest whole number, with halves away from zero, as C rounds."""
    whole = np.trunc(values)
    nearest: Array = whole + np.trunc(2 * (values - whole))
    return nearest
