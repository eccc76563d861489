"""`Stage`, `Unstage` and their kin. With no `shared_name`, an op means the area that has its node's name."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import AnyArray, DType, Index, kernel
from tensorsession_server.memory.values import compact
from tensorsession_server.resources.containers import check_names
from tensorsession_server.resources.elements import Element
from tensorsession_server.resources.staging_area import StagingArea


def _area(context: Context, container: str, name: str, capacity: int, memory_limit: int) -> StagingArea:
    """The first op to run makes the area, and fixes its limits."""
    containers = context.session.containers

    def create() -> StagingArea:
        check_names(container, name)
        if capacity < 0 or memory_limit < 0:
            raise InvalidArgument(f"capacity ({capacity}) and memory_limit ({memory_limit}) must be 0 or more")
        return StagingArea(containers.account, containers.waiting_room, name, capacity, memory_limit)

    return containers.find_or_create(StagingArea, container, name, create)


def _outputs(area: StagingArea, element: Element, dtypes: tuple[DType, ...]) -> list[AnyArray]:
    staged = tuple(tensor.dtype for tensor in element)
    if staged != dtypes:
        has, wants = (", ".join(map(dtype_name, types[:20])) for types in (staged, dtypes))
        raise InvalidArgument(f"the element of staging area {quote(area.name)} is ({has}), but the op has ({wants})")
    return list(element)


# fmt: off
@kernel("Stage")
async def stage(
    context: Context, *values: AnyArray,
    node_name: str, capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
) -> None:
    await _area(context, container, shared_name or node_name, capacity, memory_limit).put(tuple(map(compact, values)))


@kernel("Unstage", outputs="dtypes")
async def unstage(
    context: Context, *, dtypes: tuple[DType, ...],
    node_name: str, capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
) -> list[AnyArray]:
    area = _area(context, container, shared_name or node_name, capacity, memory_limit)
    element = await area.take()
    try:
        outputs = _outputs(area, element, dtypes)
    except InvalidArgument:
        area.give_back(element)
        raise
    area.commit(element)
    return outputs


@kernel("StagePeek", outputs="dtypes")
async def peek(
    context: Context, index: Index, *, dtypes: tuple[DType, ...],
    node_name: str, capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
) -> list[AnyArray]:
    area = _area(context, container, shared_name or node_name, capacity, memory_limit)
    position = scalar_int(index, "index")
    if position < 0:
        raise InvalidArgument(f"index must be 0 or more, not {position}")
    return _outputs(area, await area.peek(position), dtypes)


@kernel("StageSize")
def size(
    context: Context, *,
    node_name: str, capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
) -> AnyArray:
    return np.array(len(_area(context, container, shared_name or node_name, capacity, memory_limit).elements), np.int32)


@kernel("StageClear")
def clear(
    context: Context, *,
    node_name: str, capacity: int = 0, memory_limit: int = 0, container: str = "", shared_name: str = "",
) -> None:
    _area(context, container, shared_name or node_name, capacity, memory_limit).clear()
# fmt: on
