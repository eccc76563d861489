"""The datasets that pass each element to a function, or drop some."""

from __future__ import annotations

from collections import deque
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array
from tensorsession.errors import Error, InvalidArgument, OutOfRange
from tensorsession_server.kernels import work
from tensorsession_server.kernels.data.columns import rows_of, stack
from tensorsession_server.kernels.data.dataset import (
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    derived,
    elements_in,
    sole_result,
    variant_of,
    weight,
)
from tensorsession_server.kernels.registry import INDEX, AnyArray, DType, GraphFunction, kernel

_BOOL = np.dtype(bool)
# These are the server's refusals, and no fault of an element's.
NEVER_IGNORED = ("MEMORY_LIMIT", "GRAPH_LIMIT", "NO_FILES_DIR", "OUTSIDE_FILES_DIR")


@dataclass(frozen=True, slots=True)
class Closure:
    """A function, with the tensors that it captured, which follow its own arguments."""

    function: GraphFunction
    captured: Sequence[Array]

    def __call__(self, cursor: Cursor, arguments: Sequence[Array]) -> Coroutine[Any, Any, list[Array]]:
        return self.function(cursor.scope.session, [*arguments, *self.captured])


def closures(operands: Sequence[Array], *functions: tuple[GraphFunction, tuple[DType, ...]]) -> list[Closure]:
    """Shares out the captured tensors, by each function's list of their types."""
    made, start = [], 0
    for function, dtypes in functions:
        made.append(Closure(function, operands[start : start + len(dtypes)]))
        start += len(dtypes)
    return made


def before_settings(operands: Sequence[Array], count: int) -> tuple[Sequence[Array], Sequence[Array]]:
    """Splits an op's inputs into the captured tensors and the `count` settings that follow them."""
    if len(operands) < count:
        raise InvalidArgument(f"the op needs at least {count + 1} inputs, but has {len(operands) + 1}")
    return operands[: len(operands) - count], operands[len(operands) - count :]


class _Map(Cursor):
    def __init__(self, source: Dataset, function: Closure, keeps_cardinality: bool, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._function = function
        self._keeps_cardinality = keeps_cardinality

    async def _take(self, most: int) -> list[Item]:
        items = await self._source.take(1)
        return items and await self._map(items[0])

    async def _map(self, element: Item) -> list[Item]:
        try:
            return [await self._apply(element)]
        except OutOfRange as error:
            if self._keeps_cardinality:
                raise InvalidArgument(f"{error.message}, in a function that may not end its dataset") from None
            return []

    async def _apply(self, element: Item) -> Item:
        return tuple(await self._function(self, element))


class _MapInBulk(_Map):
    """Calls the function once for many elements. If that ever fails, it takes them one at a time from then on."""

    def __init__(self, source: Dataset, function: Closure, keeps_cardinality: bool, parent: Cursor) -> None:
        super().__init__(source, function, keeps_cardinality, parent)
        self._waiting: deque[Item] = deque()
        self._failed = False
        # How many elements are little work, going by the last.
        self._room = 1

    async def _take(self, most: int) -> list[Item]:
        if not self._waiting:
            items = await self._source.take(1 if self._failed else min(most, self._room))
            if len(items) < 2:
                return items and self._measured(items, await self._map(items[0]))
            self.charge(size := weight(items))
            try:
                columns = await work.compute(self.account, size, partial(self._apply_to_all, items))
            finally:
                self.refund(size)
            if columns is not None:
                return self._measured(items, rows_of(columns, range(len(items))))
            self._failed = True
            self._waiting += self.hold(items)
        element = self._waiting.popleft()
        self.release([element])
        return await self._map(element)

    def _apply_to_all(self, elements: list[Item]) -> list[Array] | None:
        try:
            columns = stack(elements)
        except Error:
            return None
        return self._function.function.batched(columns, self._function.captured) if columns else None

    def _measured(self, elements: list[Item], results: list[Item]) -> list[Item]:
        self._room = max(1, work.LARGE_BYTES // (1 + max(weight(elements[-1:]), weight(results[-1:]))))
        return results


def mapped(source: Dataset, function: Closure, keeps_cardinality: bool) -> Dataset:
    total = source.cardinality if keeps_cardinality else UNKNOWN
    opener = partial(_MapInBulk if function.function.can_batch else _Map, source, function, keeps_cardinality)
    return replace(derived(opener, total, [source], function.captured), fuses="map")


def _register_map(*ops: str, settings: int) -> None:
    @kernel(*ops, constant_time=True)
    def map_dataset(
        input_dataset: AnyArray, *operands: AnyArray, f: GraphFunction, preserve_cardinality: bool = False
    ) -> AnyArray:
        function = Closure(f, before_settings(operands, settings)[0])
        return variant_of(mapped(elements_in(input_dataset), function, preserve_cardinality))


_register_map("MapDataset", "ExperimentalMapDataset", settings=0)
_register_map("ParallelMapDataset", "ParallelMapDatasetV2", settings=1)


class _Scan(_Map):
    def __init__(
        self, state: Item, source: Dataset, function: Closure, keeps_cardinality: bool, parent: Cursor
    ) -> None:
        super().__init__(source, function, keeps_cardinality, parent)
        self._state = self.hold([state])

    async def _apply(self, element: Item) -> Item:
        count = len(self._state[0])
        results = tuple(await self._function(self, self._state[0] + element))
        old, self._state = self._state, self.hold([results[:count]])
        self.release(old)
        return results[count:]


@kernel("ScanDataset", "ExperimentalScanDataset", constant_time=True)
def scan(
    input_dataset: AnyArray,
    *operands: AnyArray,
    f: GraphFunction,
    Tstate: tuple[DType, ...],
    preserve_cardinality: bool = False,
) -> AnyArray:
    source, state, function = elements_in(input_dataset), operands[: len(Tstate)], Closure(f, operands[len(Tstate) :])
    total = source.cardinality if preserve_cardinality else UNKNOWN
    return variant_of(derived(partial(_Scan, state, source, function, preserve_cardinality), total, [source], operands))


class _Filter(Cursor):
    def __init__(self, source: Dataset, predicate: Closure, stops: bool, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._predicate = predicate
        self._stops = stops
        self._stopped = False

    async def _take(self, most: int) -> list[Item]:
        while not self._stopped and (items := await self._source.take(1)):
            if sole_result(await self._predicate(self, items[0]), _BOOL, "the predicate's result"):
                return items
            self._stopped = self._stops
        return []


def _register_filter(*ops: str, settings: int = 0, stops: bool = False) -> None:
    @kernel(*ops, constant_time=True)
    def filter_dataset(input_dataset: AnyArray, *operands: AnyArray, predicate: GraphFunction) -> AnyArray:
        source, function = elements_in(input_dataset), Closure(predicate, before_settings(operands, settings)[0])
        opener = partial(_Filter, source, function, stops)
        return variant_of(derived(opener, UNKNOWN, [source], function.captured))


_register_filter("FilterDataset")
_register_filter("ParallelFilterDataset", settings=1)
_register_filter("TakeWhileDataset", "ExperimentalTakeWhileDataset", stops=True)


class _IgnoreErrors(Cursor):
    def __init__(self, source: Dataset, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)

    async def _take(self, most: int) -> list[Item]:
        while True:
            try:
                return await self._source.take(most)
            except Error as error:
                if error.reason in NEVER_IGNORED:
                    raise


@kernel("IgnoreErrorsDataset", "ExperimentalIgnoreErrorsDataset")
def ignore_errors(input_dataset: AnyArray) -> AnyArray:
    source = elements_in(input_dataset)
    return variant_of(derived(partial(_IgnoreErrors, source), UNKNOWN, [source]))


class _Unique(Cursor):
    def __init__(self, source: Dataset, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._seen: set[Any] = set()

    async def _take(self, most: int) -> list[Item]:
        while items := await self._source.take(1):
            if len(items[0]) != 1 or (items[0][0].dtype not in INDEX and items[0][0].dtype != STRING):
                raise InvalidArgument("unique needs elements that are one int32, int64 or string tensor")
            (tensor,) = items[0]
            key = tensor.shape, tuple(tensor.flat) if tensor.dtype == STRING else tensor.tobytes()
            if key not in self._seen:
                self.charge(weight(items))
                self._seen.add(key)
                return items
        return []


@kernel("UniqueDataset", "ExperimentalUniqueDataset")
def unique(input_dataset: AnyArray) -> AnyArray:
    source = elements_in(input_dataset)
    return variant_of(derived(partial(_Unique, source), UNKNOWN, [source]))
