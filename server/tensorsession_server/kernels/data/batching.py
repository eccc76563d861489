"""The datasets that join elements into batches, or cut them up."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, Array, dtype_name
from tensorsession.errors import DataLoss, Error, InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import INT64, full, int_list, per_axis, require_rank, reserve_result
from tensorsession_server.kernels.data.columns import components_of, gather, rows_at_once, rows_of, stack
from tensorsession_server.kernels.data.dataset import (
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    dataset_in,
    derived,
    elements_in,
    sole_result,
    variant_of,
    weight,
)
from tensorsession_server.kernels.data.mapping import NEVER_IGNORED, Closure, before_settings, mapped
from tensorsession_server.kernels.data.sources import row_count
from tensorsession_server.kernels.registry import AnyArray, GraphFunction, Index, kernel
from tensorsession_server.kernels.sparse.batching import serialize
from tensorsession_server.resources.elements import Element

_Join: TypeAlias = Callable[[list[Item]], Element]


def flag(operand: Array, name: str) -> bool:
    return bool(sole_result([operand], np.dtype(bool), name))


class _Batch(Cursor):
    """As in TensorFlow, an error drops the elements gathered before it, and after a map the whole batch."""

    def __init__(self, source: Dataset, size: int, drops: bool, join: _Join, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._size, self._drops, self._join = size, drops, join
        self._fused = source.fuses == "map" and join is stack
        self._ended = False

    async def _drop(self, count: int) -> None:
        for _ in range(count):
            with contextlib.suppress(Error):
                if not await self._source.take(1):
                    return

    async def _take(self, most: int) -> list[Item]:
        items: list[Item] = []
        before = self._charged
        try:
            while not self._ended and len(items) < self._size:
                try:
                    more = await self._source.take(self._size - len(items))
                except Error as error:
                    if self._fused and error.reason not in NEVER_IGNORED:
                        await self._drop(self._size - len(items) - 1)
                    raise
                self._ended = not more
                items += self.hold(more)
            if not items or (self._drops and len(items) < self._size):
                return []
            return [await work.compute(self.account, self._charged - before, partial(self._join, items))]
        finally:
            self.refund(self._charged - before)


def _padded_shape(limit: tuple[int | None, ...], tensors: Sequence[Array], position: int) -> list[int]:
    """`limit`, with the greatest size among the tensors wherever it has none."""
    found = {tensor.shape for tensor in tensors}
    for shape in found:
        if len(shape) != len(limit) or any(most is not None and n > most for n, most in zip(shape, limit, strict=True)):
            status = DataLoss if len(shape) == len(limit) else InvalidArgument  # as in TensorFlow
            raise status(f"component {position} has shape {shape}, which does not fit in the padded shape {limit}")
    return [max(shape[axis] for shape in found) if size is None else size for axis, size in enumerate(limit)]


def _pad(shapes: Sequence[tuple[int | None, ...]], fillers: Sequence[Array], elements: list[Element]) -> Element:
    components, batch = components_of(elements), []
    if len(components) != len(shapes):
        raise InvalidArgument(f"the elements have {len(components)} components, but there are {len(shapes)} shapes")
    for position, (tensors, shape, filler) in enumerate(zip(components, shapes, fillers, strict=True)):
        if tensors[0].dtype != filler.dtype:
            raise InvalidArgument(
                f"component {position} is {dtype_name(tensors[0].dtype)}, but its padding is {dtype_name(filler.dtype)}"
            )
        batch.append(full((len(tensors), *_padded_shape(shape, tensors, position)), filler))
        for row, tensor in enumerate(tensors):
            batch[-1][row : row + 1][(slice(None), *map(slice, tensor.shape))] = tensor
    return tuple(batch)


def in_one_batch(source: Dataset) -> Dataset:
    return derived(partial(_Batch, source.elements(), 2**63, False, stack), UNKNOWN, [source])


def _batched(
    source: Dataset, batch_size: Array, drops: bool, join: _Join | None = None, tensors: Sequence[Array] = ()
) -> AnyArray:
    size, count = at_least(1, batch_size, "batch_size"), source.cardinality
    join = join or (stack if source.columns is None else partial(gather, source.columns))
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


def _limit_in(shape: Array) -> tuple[int | None, ...]:
    return tuple(None if size < 0 else size for size in per_axis(shape, "a padded shape"))


def _padded(input_dataset: AnyArray, batch_size: Array, padding: Sequence[Array], drops: bool) -> AnyArray:
    if len(padding) % 2:
        raise InvalidArgument("each component needs one of padded_shapes and one of padding_values")
    stated, fillers = padding[: len(padding) // 2], padding[len(padding) // 2 :]
    shapes = [_limit_in(each) for each in stated]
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


def _as_sparse(limit: tuple[int | None, ...], elements: list[Element]) -> Element:
    tensors, *others = components_of(elements)
    if others:
        raise InvalidArgument("a sparse batch needs elements of one component")
    shape = np.array([len(tensors), *_padded_shape(limit, tensors, 0)], INT64)
    reserve_result((sum(tensor.size for tensor in tensors), 3 * len(shape)), INT64)
    indices = np.concatenate([np.argwhere(np.ones((1, *tensor.shape), bool)) for tensor in tensors])
    indices[:, 0] = np.arange(len(tensors)).repeat([tensor.size for tensor in tensors])
    return (serialize(indices, np.concatenate([tensor.reshape(-1) for tensor in tensors]), shape, out_type=VARIANT),)


@kernel("DenseToSparseBatchDataset", "ExperimentalDenseToSparseBatchDataset")
def sparse_batch(input_dataset: AnyArray, batch_size: Index, row_shape: Index) -> AnyArray:
    return _batched(elements_in(input_dataset), batch_size, False, partial(_as_sparse, _limit_in(row_shape)))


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
        return rows_of(self._columns, rows)


def _unbatched(source: Dataset) -> Dataset:
    return derived(partial(_Unbatch, source), UNKNOWN, [source])


@kernel("UnbatchDataset", "ExperimentalUnbatchDataset")
def unbatch(input_dataset: AnyArray) -> AnyArray:
    return variant_of(_unbatched(elements_in(input_dataset)))


class _Rebatch(_Batch):
    def __init__(self, rows: Dataset, sizes: list[int], drops: bool, parent: Cursor) -> None:
        super().__init__(rows, sizes[0], drops, stack, parent)
        self._sizes = itertools.cycle(sizes)

    async def _take(self, most: int) -> list[Item]:
        self._size = next(self._sizes)
        return await super()._take(most)


@kernel("RebatchDatasetV2")
def rebatch(input_dataset: AnyArray, batch_sizes: Index, drop_remainder: AnyArray) -> AnyArray:
    rows, sizes = _unbatched(elements_in(input_dataset)), int_list(batch_sizes.reshape(-1), "batch_sizes")
    if min(sizes, default=0) < 1:
        raise InvalidArgument("batch_sizes needs one size or more, and each must be 1 or more")
    opener = partial(_Rebatch, rows, sizes, flag(drop_remainder, "drop_remainder"))
    return variant_of(derived(opener, UNKNOWN, [rows], [batch_sizes]))
