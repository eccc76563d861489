"""Ops that make ragged tensors, and that turn them into dense or sparse ones."""

from __future__ import annotations

import itertools
from typing import Literal

import numpy as np

from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import broadcast_shape
from tensorsession_server.kernels.array.gathering import check_indices, gather
from tensorsession_server.kernels.arrays import INT64, full, per_axis, require_min_rank, require_rank, sole_int
from tensorsession_server.kernels.ragged.rows import check_nested_splits, check_splits, coordinates, narrowed, splits_of
from tensorsession_server.kernels.registry import FLOAT, INDEX, PLAIN, AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.work import reserve


@kernel("RaggedRange", dtypes=FLOAT | INDEX, output_names=("rt_nested_splits", "rt_dense_values"))
def ragged_range(starts: Array, limits: Array, deltas: Array, *, Tsplits: DType = INT64) -> tuple[AnyArray, Array]:
    shapes = {operand.shape for operand in (starts, limits, deltas)} - {()}
    if len(shapes) > 1 or any(len(shape) > 1 for shape in shapes):
        raise InvalidArgument(f"starts, limits and deltas must be scalars or vectors of one length, not {shapes}")
    starts, limits, deltas = np.broadcast_arrays(*np.atleast_1d(starts, limits, deltas))
    if (deltas == 0).any():
        raise InvalidArgument("no delta may be 0")
    wide = np.float64 if starts.dtype in INDEX else starts.dtype
    estimates = np.maximum(np.ceil((limits.astype(wide) - starts.astype(wide)) / deltas.astype(wide)), 0)
    if not estimates.sum(dtype=np.float64) < 2**62:
        raise InvalidArgument("the ranges have more elements than an int64 can count, or a bound that is NaN")
    lengths = estimates.astype(np.int64)
    if starts.dtype in INDEX:  # float64 cannot tell large neighbours apart
        low, high = np.where(deltas > 0, (starts, limits), (limits, starts)).astype(np.int64)
        spans, steps = (high - low).view(np.uint64), np.abs(deltas.astype(np.int64)).view(np.uint64)
        lengths = np.where(high > low, (spans - 1) // steps + 1, 0).astype(np.int64)
    rows, columns = coordinates(lengths)
    values = starts[rows] + columns.astype(starts.dtype) * deltas[rows]
    return narrowed(splits_of(lengths), Tsplits), values


@kernel(
    "RaggedGather",
    outputs=("OUTPUT_RAGGED_RANK", None),
    output_names=("output_nested_splits", "output_dense_values"),
)
def ragged_gather(first_splits: Index, second: AnyArray, third: AnyArray, *rest: AnyArray) -> list[AnyArray]:
    inputs = [first_splits, second, third, *rest]
    *nested, values, indices = inputs
    check_nested_splits(nested, values)
    check_indices(indices, len(first_splits) - 1)
    outputs = uniform_splits(indices.shape)
    chosen = indices.reshape(-1)
    for splits in nested:
        lengths = np.diff(splits)[chosen]
        rows, columns = coordinates(lengths)
        chosen = splits[chosen][rows] + columns
        outputs.append(splits_of(lengths))
    return [*(narrowed(splits, first_splits.dtype) for splits in outputs), gather(values, chosen)]


def uniform_splits(shape: tuple[int, ...]) -> list[AnyArray]:
    """The splits that make each axis but the first of a dense shape ragged."""
    nested, count = [], 1
    for size, width in itertools.pairwise(shape):
        count *= size
        reserve((count + 1,), INT64)
        nested.append(np.arange(count + 1) * width)
    return nested


@kernel("RaggedTensorToSparse", output_names=("sparse_indices", "sparse_values", "sparse_dense_shape"))
def ragged_to_sparse(first_splits: Index, second: AnyArray, *rest: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
    inputs = [first_splits, second, *rest]
    *nested, values = inputs
    check_nested_splits(nested, values)
    reserve((max(values.size, *map(len, nested)), 2 * (len(nested) + values.ndim)), INT64)
    shape = [len(first_splits) - 1]
    indices = np.arange(shape[0])[:, None]
    for splits in (*nested, *uniform_splits(values.shape)):
        lengths = np.diff(splits)
        rows, columns = coordinates(lengths)
        indices = np.column_stack((indices[rows], columns))
        shape.append(int(lengths.max(initial=0)))
    shape[1 + len(nested) :] = values.shape[1:]
    return indices, values.reshape(-1), np.array(shape, np.int64)


def _placed(kind: str, partition: AnyArray, row_count: int) -> tuple[AnyArray, AnyArray]:
    """The row and the column of each element of the next level."""
    require_rank(partition, 1, "a row partition")
    if kind == "ROW_SPLITS":
        check_splits(partition, int(partition[-1]) if partition.size else 0)
        if len(partition) - 1 != row_count:
            raise InvalidArgument(f"{row_count} rows need {row_count + 1} splits, not {len(partition)}")
        return coordinates(np.diff(partition))
    if kind != "VALUE_ROWIDS":
        raise InvalidArgument("FIRST_DIM_SIZE can only be the first of row_partition_types")
    check_indices(partition, row_count, "value_rowids")
    if (partition[1:] < partition[:-1]).any():
        raise InvalidArgument("value_rowids must be sorted")
    return partition, np.arange(len(partition)) - np.searchsorted(partition, partition)


@kernel("RaggedTensorToTensor", dtypes=PLAIN)
def ragged_to_dense(
    shape: Index,
    values: Array,
    default_value: Array,
    *partitions: Index,
    row_partition_types: tuple[Literal["FIRST_DIM_SIZE", "VALUE_ROWIDS", "ROW_SPLITS"], ...],
) -> Array:
    levels = list(zip(row_partition_types, partitions, strict=False))
    if not partitions or len(partitions) != len(row_partition_types) or levels[0][0] == "VALUE_ROWIDS":
        raise InvalidArgument("each row partition needs a type, and the first is FIRST_DIM_SIZE or ROW_SPLITS")
    require_min_rank(values, 1, "values")
    count = sole_int(levels.pop(0)[1], "nrows") if levels[0][0] == "FIRST_DIM_SIZE" else partitions[0].size - 1
    reserve((count, len(levels) + 1), INT64)
    bounds, places = [count], [np.arange(count)]
    for kind, partition in levels:
        rows, columns = _placed(kind, partition, len(places[0]))
        reserve((len(rows), len(places)), INT64)
        places = [*(place[rows] for place in places), columns]
        bounds.append(int(columns.max(initial=-1)) + 1)
    if len(places[0]) != len(values):
        raise InvalidArgument(f"the row partitions describe {len(places[0])} values, but there are {len(values)}")
    inner = values.shape[1:]
    bounds += inner
    wanted = per_axis(shape, "shape") if shape.ndim else [-1] * len(bounds)
    sizes = tuple(bound if size < 0 else size for size, bound in zip(wanted, bounds, strict=False))
    if len(wanted) != len(bounds) or sizes[len(places) :] != inner:
        raise InvalidArgument(f"shape {wanted} does not suit a ragged tensor whose bounding shape is {bounds}")
    if broadcast_shape(default_value.shape, inner) != inner:
        raise InvalidArgument(f"default_value has shape {default_value.shape}, which does not broadcast to {inner}")
    dense = full(sizes, default_value)
    fits = np.logical_and.reduce([place < size for place, size in zip(places, sizes, strict=False)])
    dense[tuple(place[fits] for place in places)] = values[fits]
    return dense
