"""The datasets that begin with tensors or numbers."""

from __future__ import annotations

from functools import partial

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT64, require_min_rank, scalar_int
from tensorsession_server.kernels.data.dataset import INFINITE, Cursor, Dataset, Item, Listed, derived, variant_of
from tensorsession_server.kernels.registry import REAL, AnyArray, DType, Index, kernel


def listing(elements: list[Item]) -> Dataset:
    tensors = (tensor for element in elements for tensor in element)
    return derived(partial(Listed, elements), len(elements), tensors=tensors)


def slices_of(columns: tuple[AnyArray, ...], count: int) -> Dataset:
    return derived(partial(Listed, range(count)), count, tensors=columns, columns=columns, in_order=True)


def row_count(columns: tuple[AnyArray, ...]) -> int:
    if not columns:
        raise InvalidArgument("an element needs at least one component")
    for position, column in enumerate(columns):
        require_min_rank(column, 1, f"component {position}")
        if len(column) != len(columns[0]):
            raise InvalidArgument(f"component {position} has {len(column)} rows, but component 0 has {len(columns[0])}")
    return len(columns[0])


@kernel("TensorDataset", constant_time=True)
def from_tensors(*components: AnyArray) -> AnyArray:
    return variant_of(listing([components]))


@kernel("TensorSliceDataset", constant_time=True)
def from_tensor_slices(*components: AnyArray) -> AnyArray:
    return variant_of(slices_of(components, row_count(components)))


@kernel("ListDataset", constant_time=True)
def from_list(*tensors: AnyArray, output_types: tuple[DType, ...]) -> AnyArray:
    width = len(output_types)
    if not width or len(tensors) % width:
        raise InvalidArgument(f"{len(tensors)} tensors do not make whole elements of {width} components")
    return variant_of(listing([tensors[start : start + width] for start in range(0, len(tensors), width)]))


class _Range(Listed):
    def __init__(self, numbers: range, dtype: DType, parent: Cursor) -> None:
        super().__init__(numbers, parent)
        self._dtype = dtype

    async def _take(self, most: int) -> list[Item]:
        return [(np.array(number, INT64).astype(self._dtype, copy=False),) for number in await super()._take(most)]


@kernel("RangeDataset")
def range_dataset(start: Index, stop: Index, step: Index, *, output_types: tuple[DType, ...] = (INT64,)) -> AnyArray:
    first, end, stride = scalar_int(start, "start"), scalar_int(stop, "stop"), scalar_int(step, "step")
    if not stride:
        raise InvalidArgument("step must not be 0")
    if len(output_types) != 1 or output_types[0] not in REAL:
        raise InvalidArgument(f"a range has one real type, not ({', '.join(map(dtype_name, output_types[:5]))})")
    count = max(0, -((first - end) // stride))
    endless = end == (2**63 - 1 if stride > 0 else -(2**63))  # how `enumerate` and `counter` say so
    open_range = partial(_Range, range(first, end, stride), output_types[0])
    return variant_of(derived(open_range, INFINITE if endless else count))
