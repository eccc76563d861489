"""`cache`, which keeps the items of the first whole pass for the later ones."""

from __future__ import annotations

from functools import partial

from tensorsession._protocol.dtypes import STRING
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data.dataset import (
    Cache,
    Cursor,
    Dataset,
    Item,
    Listed,
    dataset_in,
    derived,
    sole_result,
    variant_of,
)
from tensorsession_server.kernels.registry import AnyArray, kernel
from tensorsession_server.kernels.stateful.resources import lookup_or_create
from tensorsession_server.resources.resource_name import ResourceName


class _Filling(Cursor):
    """A pass that stops part of the way leaves nothing in the cache."""

    def __init__(self, dataset: Dataset, cache: Cache, parent: Cursor) -> None:
        super().__init__(parent)
        self._cache = cache
        self._cardinality = dataset.cardinality
        self._items: list[Item] | None = []
        self._empty = self._charged
        self._source = dataset.open(self)

    async def _take(self, most: int) -> list[Item]:
        items = await self._source.take(most)
        if self._items is not None:
            items = self.hold(items)
            self._items += items
            if not items or len(self._items) == self._cardinality:
                size = self._charged - self._empty
                self.refund(size)
                if self._cache.items is None and self._cache.users:
                    self._cache.account.charge(size, force=True)
                    self._cache.items, self._cache.size = self._items, size
                self._items = None
        return items


def _open(source: Dataset, cache: Cache, parent: Cursor) -> Cursor:
    return _Filling(source, cache, parent) if cache.items is None else Listed(cache.items, parent)


@kernel("CacheDataset", "CacheDatasetV2", changes_state=False)
def cache_dataset(context: Context, input_dataset: AnyArray, filename: AnyArray, *resource: AnyArray) -> AnyArray:
    source = dataset_in(input_dataset)
    if path := sole_result([filename], STRING, "filename").item():
        # Like a file, it outlasts its iterators, so it cannot refer to the rows of their tensors.
        source, name = source.elements(), ResourceName(Cache, None, f"cache {path!r}")
        cache = lookup_or_create(context, Cache, name, lambda account: Cache(account, users=1))
    else:
        cache = Cache(context.session.account)
    opener = partial(_open, source, cache)
    return variant_of(derived(opener, source.cardinality, [source], columns=source.columns, cache=cache))
