"""Ops on the diagonals of matrices. Diagonal 0 is the main one, and those above it are positive."""

from __future__ import annotations

import math
from collections.abc import Iterator
from types import EllipsisType
from typing import Literal, TypeAlias

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import (
    expect_loop,
    full,
    require_min_rank,
    require_rank,
    require_shape,
    scalar_int,
    zeros,
)
from tensorsession_server.kernels.registry import PLAIN, Array, Index, kernel

# The side at which a short diagonal lies in its row: first for those above the main one, then for those below.
Alignment: TypeAlias = Literal["LEFT_RIGHT", "RIGHT_LEFT", "LEFT_LEFT", "RIGHT_RIGHT"]

_MAIN = np.array(0, np.int32)
_UNSTATED = np.array(-1, np.int32)


@kernel("MatrixBandPart", dtypes=PLAIN)
def matrix_band_part(matrices: Array, num_lower: Index, num_upper: Index) -> Array:
    require_min_rank(matrices, 2, "input")
    rows, columns = matrices.shape[-2:]
    lower, upper = scalar_int(num_lower, "num_lower"), scalar_int(num_upper, "num_upper")
    if lower > rows or upper > columns:
        raise InvalidArgument(
            f"num_lower and num_upper are {lower} and {upper}, but the matrices have {rows} rows and {columns} columns"
        )
    if not matrices.size:
        return matrices
    row, column = np.arange(rows)[:, None], np.arange(columns)
    in_band = (column >= row - (rows if lower < 0 else lower)) & (column <= row + (columns if upper < 0 else upper))
    return np.where(in_band, matrices, zeros((), matrices.dtype))


@kernel("Diag", dtypes=PLAIN)
def diag(diagonal: Array) -> Array:
    require_min_rank(diagonal, 1, "diagonal")
    result = zeros(diagonal.shape * 2, diagonal.dtype)
    result.reshape(-1)[:: diagonal.size + 1] = diagonal.reshape(-1)
    return result


@kernel("DiagPart", dtypes=PLAIN)
def diag_part(value: Array) -> Array:
    half = value.shape[: value.ndim // 2]
    if value.shape != half * 2:
        raise InvalidArgument(f"the input's shape must be some sizes and then the same again, but is {value.shape}")
    return value.reshape(-1)[:: math.prod(half) + 1].reshape(half).copy()


def _band_limits(k: Array) -> tuple[int, int]:
    if k.shape not in ((), (1,), (2,)):
        raise InvalidArgument(f"k must be one number or two, but has shape {k.shape}")
    lowest, highest = int(k.flat[0]), int(k.flat[-1])
    if lowest > highest:
        raise InvalidArgument(f"k must give the lowest diagonal first, but is {k.tolist()}")
    return lowest, highest


class _Band:
    """Some adjacent diagonals of a stack of matrices, and their packed form: a row for each, the highest first."""

    def __init__(self, shape: tuple[int, ...], k: Array, align: Alignment) -> None:
        self.rows, self.columns = shape[-2:]
        self.lowest, self.highest = _band_limits(k)
        self.align = align
        self.longest = min(self.rows + min(self.highest, 0), self.columns - max(self.lowest, 0))
        count = self.highest - self.lowest + 1
        self.packed_shape = (*shape[:-2], *([count] if count > 1 else []), self.longest)

    def read(self, matrices: Array, packed: Array) -> None:
        for in_matrices, in_packed in self._places() if packed.size else ():
            packed[in_packed] = matrices[in_matrices]

    def write(self, matrices: Array, packed: Array) -> None:
        require_shape(packed, self.packed_shape, "diagonal")
        for in_matrices, in_packed in self._places() if packed.size and matrices.size else ():
            matrices[in_matrices] = packed[in_packed]

    def _places(self) -> Iterator[tuple[tuple[EllipsisType, Array, Array], tuple[EllipsisType | int | slice, ...]]]:
        expect_loop(self.highest - self.lowest, self.longest)
        above, below = self.align.split("_")
        for diagonal in range(self.lowest, self.highest + 1):
            row, column = max(-diagonal, 0), max(diagonal, 0)
            steps = np.arange(min(self.rows - row, self.columns - column))
            start = 0 if (above if diagonal >= 0 else below) == "LEFT" else self.longest - len(steps)
            packed_row = [self.highest - diagonal] if self.lowest < self.highest else []
            yield (..., row + steps, column + steps), (..., *packed_row, slice(start, start + len(steps)))


def _existing_band(matrices: Array, k: Array, align: Alignment) -> _Band:
    require_min_rank(matrices, 2, "input")
    band = _Band(matrices.shape, k, align)
    for diagonal in (band.lowest, band.highest):
        if diagonal and not -band.rows < diagonal < band.columns:
            raise InvalidArgument(f"matrices of shape {matrices.shape[-2:]} have no diagonal {diagonal}")
    return band


@kernel("MatrixDiagV3", dtypes=PLAIN)
def matrix_diag_v3(
    diagonal: Array,
    k: Index,
    num_rows: Index,
    num_cols: Index,
    padding_value: Array,
    *,
    align: Alignment = "RIGHT_LEFT",
) -> Array:
    lowest, highest = _band_limits(k)
    packed_rank = 1 if lowest == highest else 2
    require_min_rank(diagonal, packed_rank, "diagonal")
    require_rank(padding_value, 0, "padding_value")
    least_rows, least_columns = diagonal.shape[-1] - min(highest, 0), diagonal.shape[-1] + max(lowest, 0)
    rows, columns = scalar_int(num_rows, "num_rows"), scalar_int(num_cols, "num_cols")
    if rows == columns == -1:
        rows = columns = max(least_rows, least_columns)
    rows, columns = least_rows if rows == -1 else rows, least_columns if columns == -1 else columns
    if min(rows - least_rows, columns - least_columns) != 0:
        raise InvalidArgument(
            f"these diagonals need {least_rows} rows and {least_columns} columns, of which only one may be exceeded, "
            f"but the matrices are to have {rows} and {columns}"
        )
    result = full((*diagonal.shape[:-packed_rank], rows, columns), padding_value)
    _Band(result.shape, k, align).write(result, diagonal)
    return result


@kernel("MatrixDiagV2", dtypes=PLAIN)
def matrix_diag_v2(diagonal: Array, k: Index, num_rows: Index, num_cols: Index, padding_value: Array) -> Array:
    return matrix_diag_v3(diagonal, k, num_rows, num_cols, padding_value, align="LEFT_LEFT")


@kernel("MatrixDiag", dtypes=PLAIN)
def matrix_diag(diagonal: Array) -> Array:
    return matrix_diag_v3(diagonal, _MAIN, _UNSTATED, _UNSTATED, zeros((), diagonal.dtype))


@kernel("MatrixDiagPartV3", dtypes=PLAIN)
def matrix_diag_part_v3(matrices: Array, k: Index, padding_value: Array, *, align: Alignment = "RIGHT_LEFT") -> Array:
    require_rank(padding_value, 0, "padding_value")
    band = _existing_band(matrices, k, align)
    packed = full(band.packed_shape, padding_value)
    band.read(matrices, packed)
    return packed


@kernel("MatrixDiagPartV2", dtypes=PLAIN)
def matrix_diag_part_v2(matrices: Array, k: Index, padding_value: Array) -> Array:
    return matrix_diag_part_v3(matrices, k, padding_value, align="LEFT_LEFT")


@kernel("MatrixDiagPart", dtypes=PLAIN)
def matrix_diag_part(matrices: Array) -> Array:
    return matrix_diag_part_v3(matrices, _MAIN, zeros((), matrices.dtype))


@kernel("MatrixSetDiagV3", dtypes=PLAIN)
def matrix_set_diag_v3(matrices: Array, diagonal: Array, k: Index, *, align: Alignment = "RIGHT_LEFT") -> Array:
    result = matrices.copy()
    _existing_band(matrices, k, align).write(result, diagonal)
    return result


@kernel("MatrixSetDiagV2", dtypes=PLAIN)
def matrix_set_diag_v2(matrices: Array, diagonal: Array, k: Index) -> Array:
    return matrix_set_diag_v3(matrices, diagonal, k, align="LEFT_LEFT")


@kernel("MatrixSetDiag", dtypes=PLAIN)
def matrix_set_diag(matrices: Array, diagonal: Array) -> Array:
    return matrix_set_diag_v3(matrices, diagonal, _MAIN)
