"""The `Map*` and `OrderedMap*` ops."""

from __future__ import annotations

from itertools import pairwise
from typing import TypeVar

import numpy as np

from tensorsession._dtypes import RESOURCE, VARIANT, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, kernel
from tensorsession_server.state.map_items import Item, Layout
from tensorsession_server.state.shared_maps import open_map_for_op
from tensorsession_server.state.staging_map import StagingMap
from tensorsession_server.state.values import compact

T = TypeVar("T")


async def _once_committed(staging: StagingMap, result: T) -> T:
    """A graph sees no change to a durable map that a crash could undo."""
    if staging.journal is not None:
        await staging.journal.committed()
    return result


def _key(key: Index, *, any_rank: bool = False) -> int:
    if key.size != 1 or (key.ndim and not any_rank):
        raise InvalidArgument(f"key must be a scalar, but has shape {key.shape}")
    return int(key.item())


def _components(indices: Index, expected: int) -> list[int]:
    components: list[int] = indices.ravel().tolist()
    if not components or components[0] < 0 or any(left >= right for left, right in pairwise(components)):
        raise InvalidArgument(f"indices must rise strictly from 0 or more, and not be empty, but are {components[:20]}")
    if len(components) != expected:
        raise InvalidArgument(f"indices names {len(components)} components, but the op has {expected} values")
    return components


def _positions(item: Item, components: list[int], dtypes: tuple[DType, ...]) -> list[int]:
    """Where the components are in the item, once each is known to be there and of its dtype."""
    order = item.layout.positions()
    if components[-1] >= len(order):
        raise InvalidArgument(f"item {item.key} has {len(order)} components, so there is no index {components[-1]}")
    for component, dtype in zip(components, dtypes, strict=True):
        tensor = item.fields.get(order[component])
        if tensor is None:
            raise InvalidArgument(f"component {component} of item {item.key} has been removed already")
        if tensor.dtype != dtype:
            raise InvalidArgument(
                f"component {component} of item {item.key} is {dtype_name(tensor.dtype)}, not {dtype_name(dtype)}"
            )
    return [order[component] for component in components]


def _unstage(staging: StagingMap, item: Item, components: list[int], dtypes: tuple[DType, ...]) -> list[AnyArray]:
    try:
        positions = _positions(item, components, dtypes)
    except InvalidArgument:
        staging.give_back([item])
        raise
    values = [item.fields[position] for position in positions]
    staging.commit_fields(item, positions)
    return values


def _register(prefix: str, ordered: bool) -> None:
    def find(context: Context, container: str, name: str, capacity: int, memory_limit: int) -> StagingMap:
        if capacity < 0 or memory_limit < 0:
            raise InvalidArgument(f"capacity ({capacity}) and memory_limit ({memory_limit}) must be 0 or more")
        return open_map_for_op(context.session.containers, container, name, ordered, capacity, memory_limit)

    # fmt: off
    @kernel(f"{prefix}Stage")
    async def stage(
        context: Context, key: Index, indices: Index, *values: AnyArray, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> None:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        components = _components(indices, len(values))
        if components[-1] >= len(dtypes):
            raise InvalidArgument(f"items have {len(dtypes)} components, so there is no index {components[-1]}")
        for component, value in zip(components, values, strict=True):
            if value.dtype != dtypes[component] or value.dtype in (RESOURCE, VARIANT):
                raise InvalidArgument(
                    f"component {component} is {dtype_name(value.dtype)}; it must be {dtype_name(dtypes[component])}, "
                    "as dtypes says, and no resource or variant"
                )
        fields = dict(zip(components, map(compact, values), strict=True))
        await staging.put([Item(_key(key, any_rank=True), Layout.unnamed(len(dtypes)), fields)], None, keep_first=True)
        await _once_committed(staging, None)

    @kernel(f"{prefix}Peek", outputs="dtypes")
    async def peek(
        context: Context, key: Index, indices: Index, *, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> list[AnyArray]:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        components = _components(indices, len(dtypes))
        item = await staging.peek(_key(key), None)
        values = [item.fields[position] for position in _positions(item, components, dtypes)]
        return await _once_committed(staging, values)

    @kernel(f"{prefix}Unstage", outputs="dtypes")
    async def unstage(
        context: Context, key: Index, indices: Index, *, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> list[AnyArray]:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        components = _components(indices, len(dtypes))
        item = await staging.claim_key(_key(key), None)
        return await _once_committed(staging, _unstage(staging, item, components, dtypes))

    @kernel(f"{prefix}UnstageNoKey", outputs="dtypes", output_names=("key", "values"))
    async def unstage_no_key(
        context: Context, indices: Index, *, dtypes: tuple[DType, ...], node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> tuple[AnyArray, list[AnyArray]]:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        components = _components(indices, len(dtypes))
        (item,) = await staging.claim(1, 1, None)
        values = _unstage(staging, item, components, dtypes)
        return np.array(item.key, np.int64), await _once_committed(staging, values)

    @kernel(f"{prefix}Size", blocks=False)
    async def size(
        context: Context, *, node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> AnyArray:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        return await _once_committed(staging, np.array(len(staging.ready), np.int32))

    @kernel(f"{prefix}IncompleteSize", blocks=False)
    async def incomplete_size(
        context: Context, *, node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> AnyArray:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        return await _once_committed(staging, np.array(len(staging.incomplete), np.int32))

    @kernel(f"{prefix}Clear", blocks=False)
    async def clear(
        context: Context, *, node_name: str,
        capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
    ) -> None:
        staging = find(context, container, shared_name or node_name, capacity, memory_limit)
        staging.clear().free()
        await _once_committed(staging, None)
    # fmt: on


_register("Map", ordered=False)
_register("OrderedMap", ordered=True)
