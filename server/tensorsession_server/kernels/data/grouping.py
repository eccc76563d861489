"""The datasets that gather elements into windows, by position or by key."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import islice

import numpy as np

from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import INT64
from tensorsession_server.kernels.data.batching import flag
from tensorsession_server.kernels.data.columns import gather
from tensorsession_server.kernels.data.dataset import (
    INFINITE,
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
)
from tensorsession_server.kernels.data.interleaving import dataset_from
from tensorsession_server.kernels.data.mapping import Closure, closures
from tensorsession_server.kernels.data.sources import listing, slices_of
from tensorsession_server.kernels.registry import AnyArray, DType, GraphFunction, Index, kernel
from tensorsession_server.resources.elements import ENTRY_OVERHEAD, Element


class _Window(Cursor):
    def __init__(self, source: Dataset, span: int, shift: int, stride: int, drops: bool, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._columns = source.columns
        self._span, self._shift, self._stride, self._drops = span, shift, stride, drops
        self._buffer: deque[Item] = deque()
        self._skip = 0
        self._ended = False

    async def _take(self, most: int) -> list[Item]:
        buffer = self._buffer
        while not self._ended and len(buffer) < self._span:
            items = await self._source.take(self._skip + self._span - len(buffer))
            self._ended = not items
            items, self._skip = items[self._skip :], max(0, self._skip - len(items))
            buffer += self.hold(items)
        if not buffer or (self._drops and len(buffer) < self._span):
            return []
        chosen = list(islice(buffer, 0, None, self._stride))
        self._skip = max(0, self._shift - len(buffer))
        self.release([buffer.popleft() for _ in range(self._shift - self._skip)])
        return [await work.compute(self.account, len(chosen) * ENTRY_OVERHEAD, partial(self._datasets_of, chosen))]

    def _datasets_of(self, items: list[Item]) -> Element:
        """One for each component."""
        if self._columns is None:
            return tuple([variant_of(listing([(each,) for each in part])) for part in zip(*items, strict=True)])
        return tuple([variant_of(slices_of((part,), len(items))) for part in gather(self._columns, items)])


@kernel("WindowDataset")
def window(input_dataset: AnyArray, size: Index, shift: Index, stride: Index, drop_remainder: AnyArray) -> AnyArray:
    source, drops = dataset_in(input_dataset), flag(drop_remainder, "drop_remainder")
    step, gap = at_least(1, shift, "shift"), at_least(1, stride, "stride")
    span, count = (at_least(1, size, "size") - 1) * gap + 1, source.cardinality
    total = count if count < 0 else len(range(0, count - span + 1 if drops else count, step))
    return variant_of(derived(partial(_Window, source, span, step, gap, drops), total, [source]))


class _ByKey(Cursor):
    def __init__(self, source: Dataset, functions: Sequence[Closure], parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._key_of, *self._functions = functions
        self._groups: dict[int, list[Item]] = {}
        # Once the source has ended: the keys that are left, the least last.
        self._remaining: list[int] | None = None

    async def _read(self) -> tuple[int, list[Item]] | None:
        if self._remaining is None:
            if items := await self._source.take(1):
                return int(sole_result(await self._key_of(self, items[0]), INT64, "key_func's result")), items
            self._remaining = sorted(self._groups, reverse=True)
        return None


class _GroupByWindow(_ByKey):
    def __init__(self, source: Dataset, functions: Sequence[Closure], parent: Cursor) -> None:
        super().__init__(source, functions, parent)
        self._sizes: dict[int, int] = {}
        self._current: Cursor | None = None

    async def _take(self, most: int) -> list[Item]:
        while True:
            if self._current is not None:
                if items := await self._current.take(most):
                    return items
                self._current.close()
                self._current = None
            key = await self._full_group()
            if key is None:
                return []
            group = self._groups.pop(key)
            try:
                dataset = await work.compute(self.account, len(group) * ENTRY_OVERHEAD, partial(listing, group))
                results = await self._functions[0](self, [np.array(key, INT64), variant_of(dataset)])
            finally:
                self.release(group)
            self._current = self.adopt(dataset_from(results))

    async def _full_group(self) -> int | None:
        while read := await self._read():
            key, items = read
            if key not in self._sizes:
                results = await self._functions[1](self, [np.array(key, INT64)])
                size = at_least(1, sole_result(results, INT64, "a window's size"), "a window's size")
                self.charge(ENTRY_OVERHEAD)
                self._sizes[key] = size
            items = self.hold(items)
            group = self._groups.setdefault(key, [])
            group += items
            if len(group) == self._sizes[key]:
                return key
        return self._remaining.pop() if self._remaining else None


@kernel("GroupByWindowDataset", "ExperimentalGroupByWindowDataset", constant_time=True)
def group_by_window(
    input_dataset: AnyArray,
    *captured: AnyArray,
    key_func: GraphFunction,
    reduce_func: GraphFunction,
    window_size_func: GraphFunction,
    Tkey_func_other_arguments: tuple[DType, ...] = (),
    Treduce_func_other_arguments: tuple[DType, ...] = (),
    Twindow_size_func_other_arguments: tuple[DType, ...] = (),
) -> AnyArray:
    source = elements_in(input_dataset)
    functions = closures(
        captured,
        (key_func, Tkey_func_other_arguments),
        (reduce_func, Treduce_func_other_arguments),
        (window_size_func, Twindow_size_func_other_arguments),
    )
    total = INFINITE if source.cardinality == INFINITE else UNKNOWN
    return variant_of(derived(partial(_GroupByWindow, source, functions), total, [source], captured))


class _GroupByReducer(_ByKey):
    """A group is one item: the state of its key."""

    async def _take(self, most: int) -> list[Item]:
        begin, reduce, finish = self._functions
        while read := await self._read():
            key, items = read
            old = self._groups.get(key, [])
            state = old[0] if old else await begin(self, [np.array(key, INT64)])
            self._groups[key] = self.hold([tuple(await reduce(self, [*state, *items[0]]))])
            self.release(old)
        if not self._remaining:
            return []
        last = self._groups.pop(self._remaining.pop())
        self.release(last)
        return [tuple(await finish(self, last[0]))]


@kernel("GroupByReducerDataset", "ExperimentalGroupByReducerDataset", constant_time=True)
def group_by_reducer(
    input_dataset: AnyArray,
    *captured: AnyArray,
    key_func: GraphFunction,
    init_func: GraphFunction,
    reduce_func: GraphFunction,
    finalize_func: GraphFunction,
    Tkey_func_other_arguments: tuple[DType, ...] = (),
    Tinit_func_other_arguments: tuple[DType, ...] = (),
    Treduce_func_other_arguments: tuple[DType, ...] = (),
    Tfinalize_func_other_arguments: tuple[DType, ...] = (),
) -> AnyArray:
    source = elements_in(input_dataset)
    functions = closures(
        captured,
        (key_func, Tkey_func_other_arguments),
        (init_func, Tinit_func_other_arguments),
        (reduce_func, Treduce_func_other_arguments),
        (finalize_func, Tfinalize_func_other_arguments),
    )
    return variant_of(derived(partial(_GroupByReducer, source, functions), UNKNOWN, [source], captured))
