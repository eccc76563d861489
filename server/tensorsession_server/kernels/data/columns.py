"""Between elements and columns, which have a row for each element."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import reserve_result
from tensorsession_server.kernels.stateful.joining import stacked
from tensorsession_server.kernels.work import LARGE_BYTES
from tensorsession_server.resources.elements import Element


def rows_of(columns: Sequence[Array], numbers: Iterable[int]) -> list[Element]:
    return [tuple([column[row, ...] for column in columns]) for row in numbers]


def rows_at_once(columns: Sequence[Array]) -> int:
    """So many that whoever buffers them has little to copy."""
    return 1 + LARGE_BYTES // (1 + sum(column[:1].nbytes for column in columns))


def gather(columns: Sequence[Array], numbers: list[int]) -> Element:
    for column in columns:
        reserve_result((len(numbers), *column.shape[1:]), column.dtype)
    rows = np.array(numbers, np.intp)
    # `take` is quicker, but would first copy all of a column that is not contiguous.
    return tuple([column.take(rows, 0) if column.flags.c_contiguous else column[rows] for column in columns])


def components_of(elements: list[Element]) -> list[tuple[Array, ...]]:
    if len(set(map(len, elements))) > 1:
        raise InvalidArgument("the elements of a batch have different numbers of components")
    components = list(zip(*elements, strict=True))
    for position, tensors in enumerate(components):
        if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            raise InvalidArgument(f"component {position} has the types {', '.join(sorted(map(dtype_name, dtypes)))}")
    return components


def stack(elements: list[Element]) -> Element:
    batch = []
    for position, tensors in enumerate(components_of(elements)):
        shape = tensors[0].shape
        for tensor in tensors:
            if tensor.shape != shape:
                raise InvalidArgument(
                    f"component {position} has shape {shape} in one element of a batch and {tensor.shape} in another; "
                    "use padded_batch"
                )
        batch.append(stacked(tensors, shape, tensors[0].dtype))
    return tuple(batch)
