"""A dataset is a recipe, held in a variant. A cursor is one pass through it, and owns all that the pass buffers."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from time import perf_counter
from typing import Any, Literal, TypeAlias

from tensorsession._protocol.dtypes import STRING, VARIANT, Array, dtype_name
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.context import SessionState
from tensorsession_server.kernels.data.columns import rows_at_once, rows_of
from tensorsession_server.kernels.stateful.variants import things_in
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import box, compact, size_of, unbox

# An `Element`, or the number of a row if the dataset has `columns`.
Item: TypeAlias = Any

# TensorFlow's cardinalities.
INFINITE, UNKNOWN = -1, -2
# The most items in one step, so that none holds the event loop for long.
MOST_ITEMS = 4096
_MAX_DEPTH = 200
_MAX_STAGES = 10_000
# What Python spends on a cursor, a row number, a tensor in an element, and a string or variant in a tensor.
_CURSOR_BYTES, _NUMBER_BYTES, _TENSOR_BYTES, _OBJECT_BYTES = 1024, 40, 200, 48


@dataclass(eq=False)
class Cache:
    """The items of a finished pass. They are kept while any cursor may yet open their dataset."""

    account: Account
    items: list[Item] | None = None
    size: int = 0
    users: int = 0

    def destroy(self) -> None:
        self.account.refund(self.size)
        self.items, self.size, self.users = None, 0, 0


@dataclass(frozen=True, eq=False)
class Dataset:
    # Starts a pass, as a child of the given cursor.
    open: Callable[[Cursor], Cursor]
    cardinality: int
    # If set, its items are numbers of rows of these. Ops that only choose or order items never touch the tensors,
    # and a batch is one gather.
    columns: tuple[Array, ...] | None = field(default=None, repr=False)
    # Its items are 0, 1, 2 and so on.
    in_order: bool = False
    # What made it, if TensorFlow would fuse that with a `repeat` or a `batch` that follows, which shows in the results.
    fuses: Literal["shuffle", "map"] | None = None
    # All that it and its inputs keep alive.
    tensors: tuple[Array, ...] = field(default=(), repr=False)
    caches: tuple[Cache, ...] = ()
    depth: int = 1
    stages: int = 1

    @cached_property
    def nbytes(self) -> int:
        return _CURSOR_BYTES + weight([self.tensors])

    def elements(self) -> Dataset:
        """The same dataset, with elements for items."""
        return self if self.columns is None else derived(partial(_Rows, self), self.cardinality, [self])


def derived(
    open: Callable[[Cursor], Cursor],
    cardinality: int,
    inputs: Iterable[Dataset] = (),
    tensors: Iterable[Array] = (),
    *,
    columns: tuple[Array, ...] | None = None,
    in_order: bool = False,
    cache: Cache | None = None,
) -> Dataset:
    """A dataset that reads `inputs` and keeps `tensors`."""
    inputs, kept = list(inputs), {id(tensor): tensor for tensor in tensors}
    captured = (things_in(tensor)[0] for tensor in kept.values() if tensor.dtype == VARIANT and tensor.size == 1)
    inputs += [thing for thing in captured if isinstance(thing, Dataset)]
    depth, stages = 1 + max((each.depth for each in inputs), default=0), 1 + sum(each.stages for each in inputs)
    if depth > _MAX_DEPTH or stages > _MAX_STAGES:
        raise ResourceExhausted(
            f"the dataset would have {stages} transformations, {depth} of them in a row, and the most are "
            f"{_MAX_STAGES} and {_MAX_DEPTH}; join many datasets with flat_map or interleave",
            "GRAPH_LIMIT",
        )
    kept.update({id(tensor): tensor for each in inputs for tensor in each.tensors})
    caches = tuple({*(each for source in inputs for each in source.caches), *([cache] if cache else [])})
    cardinality = UNKNOWN if cardinality >= 2**63 else cardinality
    return Dataset(open, cardinality, columns, in_order, None, tuple(kept.values()), caches, depth, stages)


def chosen_from(source: Dataset, open: Callable[[Cursor], Cursor], cardinality: int) -> Dataset:
    """A dataset whose items are some of those of `source`, in any order."""
    return derived(open, cardinality, [source], columns=source.columns)


def dataset_in(variant: Array) -> Dataset:
    return unbox(variant, Dataset)


def elements_in(variant: Array) -> Dataset:
    return dataset_in(variant).elements()


def variant_of(dataset: Dataset) -> Array:
    return box(dataset, VARIANT)


def at_least(least: int, operand: Array, name: str) -> int:
    number = scalar_int(operand, name)
    if number < least:
        raise InvalidArgument(f"{name} must be {least} or more, but is {number}")
    return number


def sole_result(results: Sequence[Array], dtype: Any, what: str) -> Array:
    """What a dataset's function gave, which must be one scalar."""
    if len(results) != 1 or results[0].ndim or results[0].dtype != dtype:
        given = ", ".join(f"{dtype_name(result.dtype)} of shape {result.shape}" for result in results[:5])
        raise InvalidArgument(f"{what} must be one {dtype_name(dtype)} scalar, but is ({given})")
    return results[0]


def weight(items: Sequence[Item]) -> int:
    if not items or type(items[0]) is int:
        return _NUMBER_BYTES * len(items)
    size = 0
    for element in items:
        for tensor in element:
            size += _TENSOR_BYTES + tensor.nbytes
            if tensor.dtype.hasobject:
                is_record = not tensor.ndim and tensor.dtype is STRING  # the usual case, which `size_of` is slow at
                size += (len(tensor.item()) if is_record else size_of(tensor)) + _OBJECT_BYTES * tensor.size
    return size


@dataclass(slots=True)
class Scope:
    """What all the cursors of one iterator share."""

    session: SessionState
    # When they must next give the event loop a turn.
    turn_ends: float = 0.0


class Cursor:
    """After an error it goes on with the next element, as TensorFlow's iterators do."""

    def __init__(self, parent: Cursor | Scope) -> None:
        self._parent = parent if isinstance(parent, Cursor) else None
        self.scope: Scope = parent.scope if isinstance(parent, Cursor) else parent
        self.account = self.scope.session.account
        self._children: dict[Cursor, None] = {}
        self._kept: Dataset | None = None
        self._charged = 0
        self.charge(_CURSOR_BYTES)
        if self._parent is not None:
            self._parent._children[self] = None

    def take(self, most: int) -> Coroutine[Any, Any, list[Item]]:
        """From one to `most` items, or none at the end. It reads no more of its inputs than that many would need."""
        if most > MOST_ITEMS:
            most = MOST_ITEMS
        return self._take(most) if perf_counter() < self.scope.turn_ends else self._pause_and_take(most)

    async def _pause_and_take(self, most: int) -> list[Item]:
        await asyncio.sleep(0)
        return await self._take(most)

    async def _take(self, most: int) -> list[Item]:
        raise NotImplementedError

    def adopt(self, dataset: Dataset) -> Cursor:
        """Opens the elements of a dataset that is no input of this one's, and puts what it keeps on the ledger."""
        cursor = dataset.elements().open(self)
        try:
            self.account.hold_all(dataset.tensors)
        except ResourceExhausted:
            cursor.close()
            raise
        cursor._kept = dataset
        for cache in dataset.caches:
            cache.users += 1
        return cursor

    def charge(self, size: int) -> None:
        """Counts bytes until `refund` or `close`."""
        self.account.charge(size)
        self._charged += size

    def refund(self, size: int) -> None:
        self.account.refund(size)
        self._charged -= size

    def hold(self, items: list[Item]) -> list[Item]:
        """Counts items until `release` or `close`, and returns them fit to be buffered."""
        self.charge(weight(items))
        return items if not items or type(items[0]) is int else [tuple(map(compact, element)) for element in items]

    def release(self, items: Sequence[Item]) -> None:
        self.refund(weight(items))

    def close(self) -> None:
        for child in list(self._children):
            child.close()
        if self._parent is not None:
            del self._parent._children[self]
        self.refund(self._charged)
        if self._kept is not None:
            self.account.release_all(self._kept.tensors)
            for cache in self._kept.caches:
                cache.users -= 1
                if cache.users <= 0:
                    cache.destroy()
        self._parent = self._kept = None


class Listed(Cursor):
    """The items of a sequence, which is on the ledger already."""

    def __init__(self, items: Sequence[Item], parent: Cursor) -> None:
        super().__init__(parent)
        self._items = items
        self._position = 0

    async def _take(self, most: int) -> list[Item]:
        items = list(self._items[self._position : self._position + most])
        self._position += len(items)
        return items


class _Rows(Cursor):
    def __init__(self, dataset: Dataset, parent: Cursor) -> None:
        super().__init__(parent)
        self._columns = dataset.columns or ()
        self._most = rows_at_once(self._columns)
        self._numbers = dataset.open(self)

    async def _take(self, most: int) -> list[Item]:
        return rows_of(self._columns, await self._numbers.take(min(most, self._most)))
