"""The datasets that join elements into batches, or cut them up."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import Array, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import full, per_axis, require_rank, reserve_result
from tensorsession_server.kernels.data.dataset import (
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    dataset_in,
    derived,
    elements_in,
    rows_at_once,
    sole_result,
    variant_of,
    weight,
)
from tensorsession_server.kernels.data.mapping import Closure, before_settings, mapped
from tensorsession_server.kernels.data.sources import row_count
from tensorsession_server.kernels.registry import AnyArray, GraphFunction, Index, kernel
from tensorsession_server.kernels.stateful.joining import stacked
from tensorsession_server.resources.elements import Element
from tensorsession_server.resources.shapes import PartialShape

_Join: TypeAlias = Callable[[list[Item]], Element]


def flag(operand: Array, name: str) -> bool:
    return bool(sole_result([operand], np.dtype(bool), name))


class _Batch(Cursor):
    """An error in an element drops the others that were gathered with it, as in TensorFlow."""

    def __init__(self, source: Dataset, size: int, drops: bool, join: _Join, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._size, self._drops, self._join = size, drops, join
        self._ended = False

    async def _take(self, most: int) -> list[Item]:
        items: list[Item] = []
        before = self._charged
        try:
            while not self._ended and len(items) < self._size:
                more = await self._source.take(self._size - len(items))
                self._ended = not more
                items += self.hold(more)
            if not items or (self._drops and len(items) < self._size):
                return []
            return [await work.compute(self.account, self._charged - before, partial(self._join, items))]
        finally:
            self.refund(self._charged - before)


def gather(columns: Sequence[Array], numbers: list[int]) -> Element:
    for column in columns:
        reserve_result((len(numbers), *column.shape[1:]), column.dtype)
    rows = np.array(numbers, np.intp)
    # `take` is quicker, but would first copy all of a column that is not contiguous.
    return tuple([column.take(rows, 0) if column.flags.c_contiguous else column[rows] for column in columns])


def _components(elements: list[Element]) -> list[tuple[Array, ...]]:
    if len(set(map(len, elements))) > 1:
        raise InvalidArgument("the elements of a batch have different numbers of components")
    components = list(zip(*elements, strict=True))
    for position, tensors in enumerate(components):
        if len(dtypes := {tensor.dtype for tensor in tensors}) > 1:
            raise InvalidArgument(f"component {position} has the types {', '.join(sorted(map(dtype_name, dtypes)))}")
    return components


def _stack(elements: list[Element]) -> Element:
    batch = []
    for position, tensors in enumerate(_components(elements)):
        shape = tensors[0].shape
        for tensor in tensors:
            if tensor.shape != shape:
                raise InvalidArgument(
                    f"component {position} has shape {shape} in one element of a batch and {tensor.shape} in another; "
                    "use padded_batch"
                )
        batch.append(stacked(tensors, shape, tensors[0].dtype))
    return tuple(batch)


def _pad(shapes: Sequence[PartialShape], fillers: Sequence[Array], elements: list[Element]) -> Element:
    components, batch = _components(elements), []
    if len(components) != len(shapes):
        raise InvalidArgument(f"the elements have {len(components)} components, but there are {len(shapes)} shapes")
    for position, (tensors, shape, filler) in enumerate(zip(components, shapes, fillers, strict=True)):
        assert shape is not None
        if tensors[0].dtype != filler.dtype:
            raise InvalidArgument(
                f"component {position} is {dtype_name(tensors[0].dtype)}, but its padding is {dtype_name(filler.dtype)}"
            )
        found = {tensor.shape for tensor in tensors}
        for each in found:
            if len(each) != len(shape) or any(
                most is not None and n > most for n, most in zip(each, shape, strict=True)
            ):
                raise InvalidArgument(f"component {position} has shape {each}, which cannot be padded to {shape}")
        sizes = [max(each[axis] for each in found) if size is None else size for axis, size in enumerate(shape)]
        batch.append(full((len(tensors), *sizes), filler))
        for row, tensor in enumerate(tensors):
            batch[-1][(row, *map(slice, tensor.shape), ...)] = tensor
    return tuple(batch)


def _batched(
    source: Dataset, batch_size: Array, drops: bool, join: _Join | None = None, tensors: Sequence[Array] = ()
) -> AnyArray:
    size, count = at_least(1, batch_size, "batch_size"), source.cardinality
    join = join or (_stack if source.columns is None else partial(gather, source.columns))
    total = count if count < 0 else count // size if drops else -(-count // size)
    return variant_of(derived(partial(_Batch, source, size, drops, join), total, [source], tensors))


@kernel("BatchDataset")
def batch(input_dataset: AnyArray, batch_size: Index) -> AnyArray:
    return _batched(dataset_in(input_dataset), batch_size, False)


@kernel("BatchDatasetV2")
def batch_v2(input_dataset: AnyArray, batch_size: Index, drop_remainder: AnyArray) -> AnyArray:
    return _batched(dataset_in(input_dataset), batch_size, flag(drop_remainder, "drop_remainder"))


@kernel("ParallelBatchDataset")
def parallel_batch(input_dataset: AnyArray, batch_size: Index, calls: Index, drop_remainder: AnyArray) -> AnyArray:
    return batch_v2(input_dataset, batch_size, drop_remainder)


@kernel("MapAndBatchDataset", "ExperimentalMapAndBatchDataset", constant_time=True)
def map_and_batch(
    input_dataset: AnyArray, *operands: AnyArray, f: GraphFunction, preserve_cardinality: bool = False
) -> AnyArray:
    captured, (batch_size, _, drop_remainder) = before_settings(operands, 3)
    source = mapped(elements_in(input_dataset), Closure(f, captured), preserve_cardinality)
    return _batched(source, batch_size, flag(drop_remainder, "drop_remainder"))


def _padded(input_dataset: AnyArray, batch_size: Array, padding: Sequence[Array], drops: bool) -> AnyArray:
    if len(padding) % 2:
        raise InvalidArgument("each component needs one of padded_shapes and one of padding_values")
    stated, fillers = padding[: len(padding) // 2], padding[len(padding) // 2 :]
    shapes = [tuple(None if size < 0 else size for size in per_axis(each, "a padded shape")) for each in stated]
    for filler in fillers:
        require_rank(filler, 0, "a padding value")
    return _batched(elements_in(input_dataset), batch_size, drops, partial(_pad, shapes, fillers), fillers)


@kernel("PaddedBatchDataset")
def padded_batch(input_dataset: AnyArray, batch_size: Index, *padding: AnyArray) -> AnyArray:
    return _padded(input_dataset, batch_size, padding, False)


@kernel("PaddedBatchDatasetV2")
def padded_batch_v2(input_dataset: AnyArray, batch_size: Index, *operands: AnyArray) -> AnyArray:
    padding, (drop_remainder,) = before_settings(operands, 1)
    return _padded(input_dataset, batch_size, padding, flag(drop_remainder, "drop_remainder"))


class _Unbatch(Cursor):
    def __init__(self, source: Dataset, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._columns: Element = ()
        self._rows = range(0)
        self._weight = 0

    async def _take(self, most: int) -> list[Item]:
        while not self._rows:
            self.refund(self._weight)
            self._columns, self._weight = (), 0
            if not (items := await self._source.take(1)):
                return []
            count, size = row_count(items[0]), weight(items)
            self.charge(size)
            self._columns, self._rows, self._weight = items[0], range(count), size
        most = min(most, rows_at_once(self._columns))
        rows, self._rows = self._rows[:most], self._rows[most:]
        return [tuple([column[row, ...] for column in self._columns]) for row in rows]


@kernel("UnbatchDataset", "ExperimentalUnbatchDataset")
def unbatch(input_dataset: AnyArray) -> AnyArray:
    source = elements_in(input_dataset)
    return variant_of(derived(partial(_Unbatch, source), UNKNOWN, [source]))
