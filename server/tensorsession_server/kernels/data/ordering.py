"""The datasets that choose, repeat or join the items of others, and those that only tune TensorFlow's runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from tensorsession.errors import Error, FailedPrecondition, InvalidArgument
from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.data.dataset import (
    INFINITE,
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    chosen_from,
    dataset_in,
    derived,
    variant_of,
)
from tensorsession_server.kernels.data.sources import slices_of
from tensorsession_server.kernels.registry import AnyArray, Index, kernel


@kernel(
    "AssertNextDataset",
    "AssertPrevDataset",
    "ExperimentalMaxIntraOpParallelismDataset",
    "ExperimentalPrivateThreadPoolDataset",
    "FinalizeDataset",
    "MaxIntraOpParallelismDataset",
    "ModelDataset",
    "NonSerializableDataset",
    "OptimizeDataset",
    "OptimizeDatasetV2",
    "OptionsDataset",
    "PrivateThreadPoolDataset",
    "RewriteDataset",
    "UnwrapDatasetVariant",
    "WrapDatasetVariant",
)
def tuned(input_dataset: AnyArray, *settings: AnyArray) -> AnyArray:
    """These change how TensorFlow makes the elements, and not what they are."""
    dataset_in(input_dataset)
    return input_dataset


@kernel("PrefetchDataset")
def prefetch(input_dataset: AnyArray, buffer_size: Index) -> AnyArray:
    """Elements are made when they are asked for."""
    source = dataset_in(input_dataset)
    return variant_of(replace(source, fuses=None) if at_least(-1, buffer_size, "buffer_size") else source)


class _Repeat(Cursor):
    def __init__(self, source: Dataset, count: int, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source
        self._left = count  # negative for ever
        self._epoch = source.open(self) if count else None
        self._is_new = True

    async def _take(self, most: int) -> list[Item]:
        while self._left:
            if self._epoch is None:
                self._epoch, self._is_new = self._source.open(self), True
            if items := await self._epoch.take(most):
                self._is_new = False
                return items
            self._epoch.close()
            self._epoch = None
            self._left = 0 if self._left < 0 and self._is_new else self._left - 1
            if not self._left and self._source.fuses != "shuffle":
                self._source.open(self).close()  # TensorFlow begins one epoch too many, which spends a shuffle's seeds
        return []


def repeated(source: Dataset, count: int) -> Dataset:
    each = source.cardinality
    total = 0 if not count or not each else INFINITE if count < 0 else each if each < 0 else each * count
    return chosen_from(source, partial(_Repeat, source, count), total)


@kernel("RepeatDataset")
def repeat(input_dataset: AnyArray, count: Index) -> AnyArray:
    source, epochs = dataset_in(input_dataset), scalar_int(count, "count")
    return input_dataset if epochs == 1 else variant_of(repeated(source, epochs))


class _Slice(Cursor):
    """Drops `skip` items, then gives every `step`th until it has given `count`."""

    def __init__(self, source: Dataset, skip: int, step: int, count: int, parent: Cursor) -> None:
        super().__init__(parent)
        self._skip, self._step, self._left = skip, step, count
        self._source = source.open(self) if count else None

    async def _take(self, most: int) -> list[Item]:
        while self._source is not None:
            items = await self._source.take(self._skip + (min(most, self._left) - 1) * self._step + 1)
            chosen = items[self._skip :: self._step]
            self._skip += len(chosen) * self._step - len(items)
            self._left -= len(chosen)
            if not items or not self._left:
                self._source.close()
                self._source = None
            if chosen:
                return chosen
        return []


_ALL = 2**64


@kernel("TakeDataset")
def take(input_dataset: AnyArray, count: Index) -> AnyArray:
    source, most = dataset_in(input_dataset), scalar_int(count, "count")
    if most < 0:
        return input_dataset
    total = {UNKNOWN: UNKNOWN, INFINITE: most}.get(source.cardinality, min(source.cardinality, most))
    return variant_of(chosen_from(source, partial(_Slice, source, 0, 1, most), total))


@kernel("SkipDataset")
def skip(input_dataset: AnyArray, count: Index) -> AnyArray:
    source, skipped = dataset_in(input_dataset), scalar_int(count, "count")
    if not skipped:
        return input_dataset
    total = source.cardinality if source.cardinality < 0 else 0 if skipped < 0 else max(0, source.cardinality - skipped)
    return variant_of(chosen_from(source, partial(_Slice, source, skipped, 1, 0 if skipped < 0 else _ALL), total))


@kernel("ShardDataset")
def shard(input_dataset: AnyArray, num_shards: Index, index: Index) -> AnyArray:
    source, step, first = dataset_in(input_dataset), at_least(1, num_shards, "num_shards"), at_least(0, index, "index")
    if first >= step:
        raise InvalidArgument(f"index is {first}, but must be below num_shards ({step})")
    total = source.cardinality if source.cardinality < 0 else len(range(first, source.cardinality, step))
    return variant_of(chosen_from(source, partial(_Slice, source, first, step, _ALL), total))


class _Concatenate(Cursor):
    def __init__(self, first: Dataset, second: Dataset, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = first.open(self)
        self._next: Dataset | None = second

    async def _take(self, most: int) -> list[Item]:
        while not (items := await self._source.take(most)) and self._next is not None:
            ended, self._source, self._next = self._source, self._next.open(self), None
            ended.close()
        return items


@kernel("ConcatenateDataset")
def concatenate(input_dataset: AnyArray, another_dataset: AnyArray) -> AnyArray:
    first, second = dataset_in(input_dataset).elements(), dataset_in(another_dataset).elements()
    sizes = first.cardinality, second.cardinality
    total = INFINITE if INFINITE in sizes else UNKNOWN if UNKNOWN in sizes else sum(sizes)
    return variant_of(derived(partial(_Concatenate, first, second), total, [first, second]))


class _Zip(Cursor):
    def __init__(self, sources: Sequence[Dataset], parent: Cursor) -> None:
        super().__init__(parent)
        self._sources = [source.open(self) for source in sources]

    async def _take(self, most: int) -> list[Item]:
        element: Item = ()
        failure = None
        for source in self._sources:
            try:
                items = await source.take(1)
            except Error as error:  # the others must move on too, or they would be out of step
                failure = failure or error
                continue
            if not items:
                self._sources = []
                break
            element += items[0]
        if failure is not None:
            raise failure
        return [element] if self._sources else []


@kernel("ZipDataset")
def zip_datasets(first: AnyArray, *others: AnyArray) -> AnyArray:
    sources = [dataset_in(each) for each in (first, *others)]
    sizes = {source.cardinality for source in sources}
    total = UNKNOWN if UNKNOWN in sizes else min(sizes - {INFINITE}, default=INFINITE)
    if all(source.in_order for source in sources):
        return variant_of(slices_of(tuple(column for source in sources for column in source.columns or ()), total))
    sources = [source.elements() for source in sources]
    return variant_of(derived(partial(_Zip, sources), total, sources))


class _Counted(Cursor):
    def __init__(self, source: Dataset, promised: int, parent: Cursor) -> None:
        super().__init__(parent)
        self._source = source.open(self)
        self._promised, self._seen = promised, 0

    async def _take(self, most: int) -> list[Item]:
        left = self._promised - self._seen
        items = await self._source.take(most if self._promised == INFINITE else max(1, min(most, left)))
        self._seen += len(items)
        if (self._promised != INFINITE and self._seen > self._promised) if items else left:
            promised = "endless" if self._promised == INFINITE else self._promised
            raise FailedPrecondition(
                f"the dataset's cardinality was asserted to be {promised}, but it has "
                f"{'at least' if items else 'only'} {self._seen} elements"
            )
        return items


@kernel("AssertCardinalityDataset")
def assert_cardinality(input_dataset: AnyArray, cardinality: Index) -> AnyArray:
    source, promised = dataset_in(input_dataset), at_least(INFINITE, cardinality, "cardinality")
    return variant_of(chosen_from(source, partial(_Counted, source, promised), promised))
