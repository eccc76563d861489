"""Changes variables so that no update is lost, and none of any size stalls the event loop."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Sequence

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.kernels import work
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import require_min_rank
from tensorsession_server.kernels.context import Context
from tensorsession_server.resources.elements import bytes_for
from tensorsession_server.resources.variable import Variable, commit

# Writing by index costs this many bytes' worth of plain arithmetic for each row, however short.
_ROW_EFFORT = 512
# An update of this much takes a millisecond or two, and a trip to the pool for each variable would add a third.
_MOST_ON_LOOP = 6 * 1024 * 1024
# Copying this much takes a few milliseconds.
_MOST_WRITTEN_ON_LOOP = 16 * 1024 * 1024


async def replace(
    context: Context, variables: Sequence[Variable], formula: Callable[..., Sequence[Array]], effort: int = 0
) -> None:
    """Gives the variables `formula(*their values)`. `effort` is the work that it does beyond their size, in bytes."""
    before = [variable.read() for variable in variables]
    if _is_quick(variables, effort + sum([value.nbytes for value in before])):
        with contextlib.suppress(work.TooLargeForLoop):
            return commit(variables, before, [np.asarray(value) for value in formula(*before)])

    def compute() -> list[Array]:
        for value in before:
            work.reserve(value.shape, value.dtype)
        return [np.asarray(value) for value in formula(*before)]

    before.clear()
    async with await _lock(variables):
        before.extend(variable.read() for variable in variables)
        commit(variables, before, await work.in_pool(context.session.account, compute))


async def edit(context: Context, variables: Sequence[Variable], change: Callable[..., None], effort: int) -> None:
    """Has `change(*arrays)` write to parts of the variables. It must make all of its checks before it writes.

    It gets the stored tensors themselves if nothing else can see them, so that a few rows of a large table cost
    only those rows. Otherwise it gets copies.
    """
    if _is_quick(variables, effort) and _are_unshared(variables):
        with contextlib.suppress(work.TooLargeForLoop):
            return change(*[variable.read() for variable in variables])

    def changed_copies(*values: Array) -> list[Array]:
        copies = [value.copy() for value in values]
        change(*copies)
        return copies

    await replace(context, variables, changed_copies, effort)


async def edit_rows(
    context: Context,
    variables: Sequence[Variable],
    indices: Array,
    check: Callable[..., None],
    change: Callable[..., None],
) -> None:
    """`edit` for the rows that `indices` name: calls `check(*arrays)`, then `change(rows, *arrays)`.

    For a large batch of rows in a far larger table, `change` runs on the pool, on copies of just those rows.
    """
    table_shape, dtype = variables[0].read().shape, variables[0].dtype
    effort = indices.size * (_ROW_EFFORT + bytes_for(table_shape[1:], dtype))

    def validate(values: Sequence[Array]) -> None:
        require_min_rank(values[0], 1, "the variable")
        check(*values)
        check_indices(indices, len(values[0]))
        work.reserve(indices.shape + values[0].shape[1:], dtype)

    def change_whole(*values: Array) -> None:
        validate(values)
        change(indices.reshape(-1), *values)

    def changed_rows() -> tuple[Array, list[Array]]:
        validate(before)
        rows, places = np.unique(indices.reshape(-1), return_inverse=True)
        parts = [value[rows] for value in before]
        change(places, *parts)
        return rows, parts

    is_large = effort >= _MOST_ON_LOOP or indices.size * bytes_for(table_shape[1:], dtype) >= work.LARGE_BYTES
    if is_large and effort <= min(_MOST_WRITTEN_ON_LOOP, bytes_for(table_shape, dtype) // 4):
        async with await _lock(variables):
            if _are_unshared(variables):
                before = [variable.read() for variable in variables]
                rows, parts = await work.in_pool(context.session.account, changed_rows)
                unassigned = all(map(operator.is_, before, [variable.value for variable in variables]))
                before.clear()
                if unassigned and _are_unshared(variables):
                    for variable, part in zip(variables, parts, strict=True):
                        variable.read()[rows] = part
                    return
    await edit(context, variables, change_whole, effort)


async def _lock(variables: Sequence[Variable]) -> contextlib.AsyncExitStack:
    """Takes the locks in one order, so that no two updates wait for each other."""
    async with contextlib.AsyncExitStack() as locks:
        for variable in sorted(set(variables), key=id):
            await locks.enter_async_context(variable.lock)
        return locks.pop_all()


def _are_unshared(variables: Sequence[Variable]) -> bool:
    return all(variable.is_sole_owner() for variable in variables)


def _is_quick(variables: Sequence[Variable], effort: int) -> bool:
    return effort < _MOST_ON_LOOP and not any(variable.lock.locked() for variable in variables)
