"""Ops that change parts of a variable."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

import numpy as np

from tensorsession._protocol.dtypes import kind_of
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arithmetic import combine_rows, divide_toward_zero
from tensorsession_server.kernels.array.gathering import BadIndicesPolicy, scatter_nd_into
from tensorsession_server.kernels.array.slicing import assign_slice, strided_index
from tensorsession_server.kernels.arrays import require_shape
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import NUMERIC, PLAIN, REAL, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.stateful import updating
from tensorsession_server.kernels.stateful.resources import resolve
from tensorsession_server.resources.variable import ResourceVariable, Variable


def rounds(rows: AnyArray) -> Iterator[AnyArray]:
    """Splits the positions in `rows` so that no round names a row twice, and a row's turns keep their order."""
    ordered = np.sort(rows)
    if len(rows) and np.count_nonzero(ordered[1:] == ordered[:-1]) == 0:
        yield np.arange(len(rows))
        return
    order = np.argsort(rows, kind="stable")
    turns = np.arange(len(rows)) - np.searchsorted(ordered, ordered)
    by_turn = order[np.argsort(turns, kind="stable")]
    start = 0
    for count in np.bincount(turns).tolist():
        yield by_turn[start : start + count]
        start += count


def _prepared(combine: np.ufunc | None, updates: AnyArray) -> AnyArray:
    """A NaN that is offered as a minimum or a maximum changes nothing in TensorFlow, though a stored one stays."""
    if combine not in (np.minimum, np.maximum) or kind_of(updates.dtype) != "f":
        return updates
    neutral = np.array(np.inf if combine is np.minimum else -np.inf, updates.dtype)
    return np.where(np.isnan(updates), neutral, updates)


def _scatter_rows(target: AnyArray, rows: Index, updates: AnyArray, combine: np.ufunc | None) -> None:
    if combine is np.divide and rows.size and not updates.all():
        raise InvalidArgument("updates holds 0, which cannot divide")
    shape, updates = rows.shape + target.shape[1:], _prepared(combine, updates)
    updates = updates.reshape(shape) if updates.ndim else np.broadcast_to(updates, shape)
    if combine is None:
        target[rows] = updates
    elif combine is np.divide and kind_of(target.dtype) == "i":
        for positions in rounds(rows):
            target[rows[positions]] = divide_toward_zero(target[rows[positions]], updates[positions])
    else:
        combine_rows(combine, target, rows, updates)


async def _edit(
    context: Context, variable: Variable, operand: AnyArray, change: Callable[[AnyArray], None], effort: int
) -> Variable:
    variable.require_dtype(operand.dtype)
    await updating.edit(context, (variable,), change, effort)
    return variable


def _register_scatter(name: str, combine: np.ufunc | None, dtypes: Collection[DType] | None) -> None:
    @kernel(f"Scatter{name}", dtypes=dtypes, blocks=False)
    async def scatter(context: Context, ref: Variable, indices: Index, updates: Array) -> Variable:
        def check(target: AnyArray) -> None:
            ref.require_dtype(updates.dtype)
            if updates.ndim:
                require_shape(updates, indices.shape + target.shape[1:], "updates")

        await updating.edit_rows(
            context, (ref,), indices, check, lambda rows, target: _scatter_rows(target, rows, updates, combine)
        )
        return ref

    @kernel(f"ResourceScatter{name}", dtypes=dtypes, blocks=False)
    async def scatter_resource(context: Context, resource: AnyArray, indices: Index, updates: Array) -> None:
        await scatter(context, resolve(context, resource, ResourceVariable), indices, updates)


def _register_scatter_nd(name: str, combine: np.ufunc | None, dtypes: Collection[DType]) -> None:
    @kernel(f"ScatterNd{name}", dtypes=dtypes, blocks=False)
    async def scatter_nd(
        context: Context, ref: Variable, indices: Index, updates: Array, *, bad_indices_policy: BadIndicesPolicy = ""
    ) -> Variable:
        def change(target: AnyArray) -> None:
            scatter_nd_into(target, indices, _prepared(combine, updates), combine, bad_indices_policy == "IGNORE")

        return await _edit(context, ref, updates, change, indices.nbytes + updates.nbytes)

    @kernel(f"ResourceScatterNd{name}", dtypes=dtypes, blocks=False)
    async def scatter_nd_resource(
        context: Context, ref: AnyArray, indices: Index, updates: Array, *, bad_indices_policy: BadIndicesPolicy = ""
    ) -> None:
        variable = resolve(context, ref, ResourceVariable)
        await scatter_nd(context, variable, indices, updates, bad_indices_policy=bad_indices_policy)


_register_scatter("Update", None, None)
_register_scatter("Add", np.add, NUMERIC)
_register_scatter("Sub", np.subtract, NUMERIC)
_register_scatter("Mul", np.multiply, NUMERIC)
_register_scatter("Div", np.divide, NUMERIC)
_register_scatter("Min", np.minimum, REAL)
_register_scatter("Max", np.maximum, REAL)
_register_scatter_nd("Update", None, PLAIN)
_register_scatter_nd("Add", np.add, NUMERIC)
_register_scatter_nd("Sub", np.subtract, NUMERIC)
_register_scatter_nd("Min", np.minimum, REAL)
_register_scatter_nd("Max", np.maximum, REAL)


@kernel("StridedSliceAssign", dtypes=PLAIN, blocks=False)
async def strided_slice_assign(
    context: Context,
    ref: Variable,
    begin: Index,
    end: Index,
    strides: Index,
    value: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Variable:
    masks = begin_mask, end_mask, ellipsis_mask, new_axis_mask, shrink_axis_mask

    def change(target: AnyArray) -> None:
        index = strided_index(target.shape, begin, end, strides, *masks)
        work.reserve(target[index].shape, target.dtype)  # a scalar can fill a large slice
        assign_slice(target, index, value)

    return await _edit(context, ref, value, change, value.nbytes)


@kernel("ResourceStridedSliceAssign", dtypes=PLAIN, blocks=False)
async def resource_strided_slice_assign(
    context: Context,
    ref: AnyArray,
    begin: Index,
    end: Index,
    strides: Index,
    value: Array,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> None:
    await strided_slice_assign(
        context,
        resolve(context, ref, ResourceVariable),
        begin,
        end,
        strides,
        value,
        begin_mask=begin_mask,
        end_mask=end_mask,
        ellipsis_mask=ellipsis_mask,
        new_axis_mask=new_axis_mask,
        shrink_axis_mask=shrink_axis_mask,
    )
