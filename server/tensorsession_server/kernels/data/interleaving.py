"""The datasets that draw on several others in turn. The parallel forms give the order that they would if told to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import partial

from tensorsession._protocol.dtypes import VARIANT, Array
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT64, scalar_int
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
from tensorsession_server.kernels.data.mapping import Closure, before_settings
from tensorsession_server.kernels.registry import AnyArray, GraphFunction, kernel

_AUTOTUNE = -1


def dataset_from(results: Sequence[Array]) -> Dataset:
    return dataset_in(sole_result(results, VARIANT, "the function's result, a dataset,"))


class _Interleave(Cursor):
    def __init__(self, source: Dataset, function: Closure, cycle: int, block: int, parent: Cursor) -> None:
        super().__init__(parent)
        self._source: Cursor | None = source.open(self)
        self._function = function
        self._cycle, self._block = cycle, block
        # It grows to `cycle`. None is a place whose dataset has ended.
        self._open: list[Cursor | None] = [None]
        self._place = self._given = 0

    async def _take(self, most: int) -> list[Item]:
        while self._open:
            current = self._open[self._place]
            if current is not None:
                items = await current.take(min(most, self._block - self._given))
                self._given += len(items)
                if not items:
                    current.close()
                    self._open[self._place] = None
                if not items or self._given == self._block:
                    self._move_to(self._place + 1)
                if items:
                    return items
            elif self._source is not None and (items := await self._source.take(1)):
                self._open[self._place] = self.adopt(dataset_from(await self._function(self, items[0])))
            else:
                self._source = None
                del self._open[self._place]
                self._move_to(self._place)
        return []

    def _move_to(self, place: int) -> None:
        if place == len(self._open) < self._cycle and self._source is not None:
            self._open.append(None)
        self._place, self._given = place if place < len(self._open) else 0, 0


def _interleaved(input_dataset: AnyArray, function: Closure, cycle: int, block: int) -> AnyArray:
    source = elements_in(input_dataset)
    opener = partial(_Interleave, source, function, cycle, block)
    return variant_of(derived(opener, UNKNOWN, [source], function.captured))


@kernel("FlatMapDataset", constant_time=True)
def flat_map(input_dataset: AnyArray, *captured: AnyArray, f: GraphFunction) -> AnyArray:
    return _interleaved(input_dataset, Closure(f, captured), 1, 2**63)


def _automatic_cycle(calls: int | None) -> int:
    """TensorFlow's choice, on a machine like this one."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if calls == _AUTOTUNE:
        return -(-cores // 3)
    return max(1, min(cores, calls or cores))


def _register_interleave(*ops: str, settings: int, ends_with_calls: bool = False) -> None:
    @kernel(*ops, constant_time=True)
    def interleave(input_dataset: AnyArray, *operands: AnyArray, f: GraphFunction) -> AnyArray:
        captured, (cycle_length, block_length, *others) = before_settings(operands, settings)
        if scalar_int(cycle_length, "cycle_length") == _AUTOTUNE:
            cycle = _automatic_cycle(scalar_int(others[-1], "num_parallel_calls") if ends_with_calls else None)
        else:
            cycle = at_least(1, cycle_length, "cycle_length")
        return _interleaved(input_dataset, Closure(f, captured), cycle, at_least(1, block_length, "block_length"))


_register_interleave("InterleaveDataset", settings=2)
_register_interleave("ParallelInterleaveDatasetV2", "ParallelInterleaveDatasetV3", settings=3, ends_with_calls=True)
_register_interleave("ParallelInterleaveDatasetV4", settings=5, ends_with_calls=True)
_register_interleave("LegacyParallelInterleaveDatasetV2", settings=4)
_register_interleave("ParallelInterleaveDataset", "ExperimentalParallelInterleaveDataset", settings=5)


class _Directed(Cursor):
    def __init__(self, selector: Dataset, sources: Sequence[Dataset], stops: bool, parent: Cursor) -> None:
        super().__init__(parent)
        self._selector = selector.open(self)
        self._sources = {place: source.open(self) for place, source in enumerate(sources)}
        self._count = len(sources)
        self._stops = stops

    async def _take(self, most: int) -> list[Item]:
        while self._sources and (choices := await self._selector.take(1)):
            choice = int(sole_result(choices[0], INT64, "a choice of dataset"))
            if not 0 <= choice < self._count:
                raise InvalidArgument(f"dataset {choice} was chosen, but there are {self._count}")
            if choice in self._sources:
                if items := await self._sources[choice].take(1):
                    return items
                self._sources.pop(choice).close()
                if self._stops:
                    self._sources.clear()
        return []


@kernel("DirectedInterleaveDataset", "ExperimentalDirectedInterleaveDataset")
def directed_interleave(selector: AnyArray, *datasets: AnyArray, stop_on_empty_dataset: bool = False) -> AnyArray:
    choices, sources = elements_in(selector), [elements_in(each) for each in datasets]
    total = INFINITE if any(source.cardinality == INFINITE for source in sources) else UNKNOWN
    opener = partial(_Directed, choices, sources, stop_on_empty_dataset)
    return variant_of(derived(opener, total, [choices, *sources]))
