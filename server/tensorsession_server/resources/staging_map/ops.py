"""What a graph's ops do to a staging map, on whichever shard has it."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from tensorsession._protocol.dtypes import RESOURCE, VARIANT, Array, DType, dtype_name
from tensorsession._protocol.layouts import unnamed
from tensorsession.errors import InvalidArgument
from tensorsession_server import jobs
from tensorsession_server.memory.values import compact
from tensorsession_server.resources.staging_map.items import Item
from tensorsession_server.resources.staging_map.map import StagingMap
from tensorsession_server.resources.staging_map.puts import Put
from tensorsession_server.resources.staging_map.store import Part

_WITH_KEY = "Stage", "Peek", "Unstage"
_WITH_INDICES = *_WITH_KEY, "UnstageNoKey"


class MapOp(NamedTuple):
    action: str  # the op, less its "Map" or "OrderedMap"
    ordered: bool
    capacity: int
    memory_limit: int
    key: int | None = None
    indices: Sequence[int] = ()
    dtypes: Sequence[DType] = ()
    values: Sequence[Array] = ()

    @property
    def unstages(self) -> bool:
        return self.action.startswith("Unstage")

    def check(self) -> None:
        if self.capacity < 0 or self.memory_limit < 0:
            raise InvalidArgument(
                f"capacity ({self.capacity}) and memory_limit ({self.memory_limit}) must be 0 or more"
            )
        known = self.action in (*_WITH_INDICES, "Size", "IncompleteSize", "Clear")
        if not known or (self.key is None) == (self.action in _WITH_KEY):
            raise InvalidArgument("this is no op on a map, or its key is missing or needless")
        if self.action in _WITH_INDICES:
            self._check_indices(len(self.values if self.action == "Stage" else self.dtypes))
        if self.action == "Stage":
            self._check_values()

    def _check_indices(self, expected: int) -> None:
        indices = list(self.indices)
        if not indices or indices[0] < 0 or any(left >= right for left, right in pairwise(indices)):
            raise InvalidArgument(
                f"indices must rise strictly from 0 or more, and not be empty, but are {indices[:20]}"
            )
        if len(indices) != expected:
            raise InvalidArgument(f"indices names {len(indices)} components, but the op has {expected} values")

    def _check_values(self) -> None:
        if self.indices[-1] >= len(self.dtypes):
            raise InvalidArgument(f"items have {len(self.dtypes)} components, so there is no index {self.indices[-1]}")
        for component, value in zip(self.indices, self.values, strict=True):
            if value.dtype != self.dtypes[component] or value.dtype in (RESOURCE, VARIANT):
                raise InvalidArgument(
                    f"component {component} is {dtype_name(value.dtype)}; it must be "
                    f"{dtype_name(self.dtypes[component])}, as dtypes says, and no resource or variant"
                )


class MapOpResult(NamedTuple):
    number: int = 0  # a key or a size
    values: Sequence[Array] = ()
    # On another shard: ends once that has removed what the op was given.
    removal: asyncio.Future[None] | None = None


class Unstaging:
    """An item that an unstage has claimed, and the fields that it is to remove."""

    def __init__(self, staging: StagingMap, claimed: Part, op: MapOp) -> None:
        item = staging.store.unpacked(claimed) if staging.store.still_claimed(claimed) else claimed.item()
        try:
            self._positions = _positions(item, op)
        except InvalidArgument:
            staging.give_back([item])
            raise
        self.item = item
        self.result = MapOpResult(item.key, [item.tensors()[position] for position in self._positions])
        self.journal = staging.journal
        self._staging = staging

    def give_back(self, items: Sequence[Item]) -> None:
        self._staging.give_back(items)

    def commit(self, items: Sequence[Item], count: int | None = None) -> None:
        if count == 0:
            self.give_back(items)
        else:
            self._staging.commit_fields(self.item, self._positions)


async def begin_unstage(staging: StagingMap, op: MapOp) -> Unstaging:
    item = (await staging.claim(1, 1, None))[0] if op.key is None else await staging.claim_key(op.key, None)
    return Unstaging(staging, item, op)


async def apply(staging: StagingMap, op: MapOp) -> MapOpResult:
    """`op` has passed its check."""
    if op.action == "Stage":
        fields = dict(zip(op.indices, map(compact, op.values), strict=True))
        item = Item.of(op.key, unnamed(len(op.dtypes)), fields)
        if waiting := staging.put(Put([item], 1, item.nbytes, [item.key], not item.whole, keep_first=True), None):
            await waiting
    elif op.unstages:
        unstaging = await begin_unstage(staging, op)
        unstaging.commit([unstaging.item])
        return unstaging.result
    elif op.key is not None:
        item = await staging.peek(op.key, None)
        fields = item.tensors()
        return MapOpResult(item.key, [fields[position] for position in _positions(item, op)])
    elif op.action == "Clear":
        jobs.start(staging.clear().free())
    else:
        return MapOpResult(staging.store.size if op.action == "Size" else len(staging.incomplete))
    return MapOpResult()


def _positions(item: Item, op: MapOp) -> list[int]:
    """Where the components are in the item, once each is known to be there and of its dtype."""
    order, fields = item.layout.positions(), item.tensors()
    if op.indices[-1] >= len(order):
        raise InvalidArgument(f"item {item.key} has {len(order)} components, so there is no index {op.indices[-1]}")
    for component, dtype in zip(op.indices, op.dtypes, strict=True):
        tensor = fields.get(order[component])
        if tensor is None:
            raise InvalidArgument(f"component {component} of item {item.key} has been removed already")
        if tensor.dtype != dtype:
            raise InvalidArgument(
                f"component {component} of item {item.key} is {dtype_name(tensor.dtype)}, not {dtype_name(dtype)}"
            )
    return [order[component] for component in op.indices]
