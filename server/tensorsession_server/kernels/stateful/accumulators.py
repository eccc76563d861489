"""The conditional accumulator ops, by which `SyncReplicasOptimizer` averages the gradients of its workers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import numpy as np

from tensorsession._protocol.dtypes import dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import per_axis, require_min_rank, require_rank, require_shape, scalar_int
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.registry import INEXACT, AnyArray, Array, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful.references import MakeHandle, reference_to, resolve_either
from tensorsession_server.kernels.stateful.resources import handle_to, lookup_or_create, name_from_attributes
from tensorsession_server.resources.accumulator import Accumulator, AccumulatorSpec
from tensorsession_server.resources.elements import Element
from tensorsession_server.resources.shapes import compatible, describe


def _register_accumulator(op: str, make_handle: MakeHandle, sparse: bool) -> None:
    @kernel(op)
    def create(
        context: Context,
        *,
        node_name: str,
        dtype: DType,
        shape: Shape,
        container: str = "",
        shared_name: str = "",
        reduction_type: Literal["MEAN", "SUM"] = "MEAN",
    ) -> AnyArray:
        if dtype not in INEXACT:
            raise InvalidArgument(f"an accumulator sums floats, not {dtype_name(dtype)}")
        spec = AccumulatorSpec(dtype, shape, reduction_type == "MEAN", sparse)
        name = name_from_attributes(Accumulator, container, shared_name, node_name)
        room = context.session.containers.waiting_room
        found = lookup_or_create(
            context, Accumulator, name, lambda account: Accumulator(account, room, name.name, spec)
        )
        if found.spec != spec:
            raise InvalidArgument(f"{name} has {found.spec}, but this node asks for {spec}")
        return make_handle(name)


_register_accumulator("ConditionalAccumulator", reference_to, sparse=False)
_register_accumulator("ResourceConditionalAccumulator", handle_to, sparse=False)
_register_accumulator("SparseConditionalAccumulator", reference_to, sparse=True)


def _accumulator(context: Context, handle: AnyArray, dtype: DType, *, sparse: bool) -> Accumulator:
    accumulator = resolve_either(context, handle, Accumulator)
    spec = accumulator.spec
    if (spec.dtype, spec.sparse) != (dtype, sparse):
        form = "sparse" if spec.sparse else "dense"
        raise InvalidArgument(f"accumulator {quote(accumulator.name)} takes {form} {dtype_name(spec.dtype)} gradients")
    return accumulator


def _require_fit(shape: tuple[int, ...], wanted: Shape, *, sparse: bool) -> None:
    """A sparse gradient may have any number of rows, and more axes than its accumulator states."""
    if wanted is not None and not (
        compatible(wanted[1:], shape[1 : len(wanted)]) if sparse else compatible(wanted, shape)
    ):
        raise InvalidArgument(f"the gradient has shape {shape}, but needs {describe(wanted)}")


async def _apply(
    context: Context, accumulator: Accumulator, step: AnyArray, gradient: Array, add: Callable[[Element], Element]
) -> None:
    async with accumulator.lock:
        if scalar_int(step, "local_step") < accumulator.step:
            return
        total = accumulator.total
        _require_fit(gradient.shape, accumulator.spec.shape, sparse=accumulator.spec.sparse)
        if total:
            _require_fit(gradient.shape, total[0].shape, sparse=accumulator.spec.sparse)
            require_rank(gradient, total[0].ndim, "the gradient")
        size = gradient.nbytes + accumulator.usage().held_bytes
        accumulator.store(await work.compute(context.session.account, size, lambda: add(total)), accumulator.count + 1)


async def _take(context: Context, accumulator: Accumulator, required: AnyArray) -> Element:
    count = scalar_int(required, "num_required")
    if count < 1:
        raise InvalidArgument(f"num_required must be 1 or more, but is {count}")

    def reduced() -> Array:
        sums = total[0]
        if not accumulator.spec.averages:
            return sums
        counts = total[2].reshape((-1,) + (1,) * (sums.ndim - 1)) if accumulator.spec.sparse else accumulator.count
        return np.asarray(sums / np.asarray(counts, sums.dtype))

    while True:
        await accumulator.wait_for(count)
        async with accumulator.lock:
            if accumulator.count >= count:  # another run may have taken them first
                total = accumulator.total
                values = await work.compute(context.session.account, total[0].nbytes, reduced)
                accumulator.store((), 0)
                accumulator.step = min(accumulator.step + 1, 2**63 - 1)
                return values, *total[1:]


@kernel("AccumulatorApplyGradient", "ResourceAccumulatorApplyGradient", blocks=False)
async def apply_gradient(context: Context, handle: AnyArray, local_step: Index, gradient: Array) -> None:
    accumulator = _accumulator(context, handle, gradient.dtype, sparse=False)
    await _apply(context, accumulator, local_step, gradient, lambda total: (np.asarray(sum(total, gradient.copy())),))


@kernel("AccumulatorTakeGradient", "ResourceAccumulatorTakeGradient")
async def take_gradient(context: Context, handle: AnyArray, num_required: Index, *, dtype: DType) -> Array:
    return (await _take(context, _accumulator(context, handle, dtype, sparse=False), num_required))[0]


@kernel("SparseAccumulatorApplyGradient", blocks=False)
async def apply_sparse_gradient(
    context: Context,
    handle: AnyArray,
    local_step: Index,
    gradient_indices: Index,
    gradient_values: Array,
    gradient_shape: Index,
    *,
    has_known_shape: bool,
) -> None:
    accumulator = _accumulator(context, handle, gradient_values.dtype, sparse=True)
    shape = accumulator.spec.shape
    require_min_rank(gradient_values, 1, "gradient_values")
    require_shape(gradient_indices, gradient_values.shape[:1], "gradient_indices")
    if (
        has_known_shape
        and shape
        and not compatible(shape, tuple(per_axis(gradient_shape, "gradient_shape"))[: len(shape)])
    ):
        raise InvalidArgument(f"gradient_shape is {gradient_shape.tolist()}, but must start with {describe(shape)}")
    if shape and shape[0] and gradient_indices.max(initial=0) >= shape[0]:
        raise InvalidArgument(f"gradient_indices has {gradient_indices.max()}, but there are only {shape[0]} rows")

    def add(total: Element) -> Element:
        new = gradient_values, gradient_indices.astype(np.int64), np.ones(len(gradient_values), np.int64)
        values, rows, counts = map(np.concatenate, zip(total, new, strict=True)) if total else new
        order = np.argsort(rows, kind="stable")
        distinct, starts = np.unique(rows[order], return_index=True)
        return np.add.reduceat(values[order], starts), distinct, np.add.reduceat(counts[order], starts)

    await _apply(context, accumulator, local_step, gradient_values, add)


@kernel("SparseAccumulatorTakeGradient", output_names=("indices", "values", "shape"))
async def take_sparse_gradient(
    context: Context, handle: AnyArray, num_required: Index, *, dtype: DType
) -> tuple[Index, Array, Index]:
    accumulator = _accumulator(context, handle, dtype, sparse=True)
    values, rows, _ = await _take(context, accumulator, num_required)
    row_count = accumulator.spec.shape[0] if accumulator.spec.shape else None
    return rows, values, np.array([-1 if row_count is None else row_count, *values.shape[1:]], np.int64)


@kernel("AccumulatorSetGlobalStep", "ResourceAccumulatorSetGlobalStep")
def set_global_step(context: Context, handle: AnyArray, new_global_step: Index) -> None:
    resolve_either(context, handle, Accumulator).step = scalar_int(new_global_step, "new_global_step")


@kernel("AccumulatorNumAccumulated", "ResourceAccumulatorNumAccumulated")
def number_accumulated(context: Context, handle: AnyArray) -> AnyArray:
    return np.array(resolve_either(context, handle, Accumulator).count, np.int32)
