"""Ragged tensors held in variants, which is how datasets, TensorLists and `map_fn` carry them."""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT64, require_min_rank, shape_operand, zeros
from tensorsession_server.kernels.ragged.building import uniform_splits
from tensorsession_server.kernels.ragged.rows import check_nested_splits, narrowed, splits_of
from tensorsession_server.kernels.registry import NUMERIC, AnyArray, DType, Index, kernel
from tensorsession_server.kernels.stateful.variants import OptionalValue, kept, things_in, variants_of
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.elements import ENTRY_OVERHEAD


class _Ragged(NamedTuple):
    """With no splits, it is a dense tensor."""

    nested_splits: tuple[AnyArray, ...]
    values: AnyArray

    def boxed(self) -> RaggedValue:
        components = (*self.nested_splits, self.values)
        return RaggedValue(components, sum(map(size_of, components)))


class RaggedValue(OptionalValue):
    """The splits and then the values. A snapshot stores it as the Optional that it is, which opens just as well."""

    __slots__ = ()

    def zeros_like(self) -> RaggedValue:
        nested, values = _unboxed(self)
        return _Ragged(nested, zeros(values.shape, values.dtype)).boxed()

    def add(self, other: object) -> RaggedValue:
        (nested, values), (other_nested, other_values) = _unboxed(self), _unboxed(other)
        if (
            values.dtype not in NUMERIC
            or (values.dtype, values.shape, len(nested)) != (other_values.dtype, other_values.shape, len(other_nested))
            or not all(map(np.array_equal, nested, other_nested))
        ):
            raise InvalidArgument("a ragged tensor can be added only to another of the same numeric dtype and shape")
        reserve_bytes(values.nbytes)
        return _Ragged(nested, np.asarray(values + other_values)).boxed()


def _unboxed(thing: object) -> _Ragged:
    if not isinstance(thing, OptionalValue) or not thing.components:
        raise InvalidArgument("a variant does not hold the ragged tensor that is needed")
    ragged = _Ragged(thing.components[:-1], thing.components[-1])
    if not isinstance(thing, RaggedValue):
        check_nested_splits(*ragged)
    return ragged


def _row(nested: list[AnyArray], values: AnyArray, start: int, stop: int) -> RaggedValue:
    parts = []
    for splits in nested:
        parts.append(splits[start : stop + 1] - splits[start])
        start, stop = splits[start], splits[stop]
    return _Ragged(tuple(parts), values[start:stop].copy()).boxed()


@kernel("RaggedTensorToVariant")
def to_variant(first: AnyArray, *rest: AnyArray, batched_input: bool) -> AnyArray:
    inputs = [first, *rest]
    *nested, values = inputs
    check_nested_splits(nested, values)
    if not batched_input:
        return variants_of([_Ragged(tuple(map(kept, nested)), kept(values)).boxed()], ())
    require_min_rank(values, 1, "a batch")
    count = len(nested[0]) - 1 if nested else len(values)
    reserve_bytes(count * (len(nested) + 1) * ENTRY_OVERHEAD + values.nbytes)
    if not nested:
        return variants_of((_Ragged((), values[row, ...].copy()).boxed() for row in range(count)), (count,))
    bounds = itertools.pairwise(nested[0].tolist())
    return variants_of((_row(nested[1:], values, start, stop) for start, stop in bounds), (count,))


def _things(encoded: AnyArray) -> list[object]:
    if encoded.dtype != VARIANT:
        raise InvalidArgument(f"an encoded ragged tensor is a variant, not {dtype_name(encoded.dtype)}")
    reserve_bytes(encoded.size * ENTRY_OVERHEAD)
    reserve_bytes(size_of(encoded))
    return things_in(encoded)


def _opened(thing: object, dtype: DType) -> _Ragged:
    ragged = _unboxed(thing)
    if ragged.values.dtype != dtype:
        raise InvalidArgument(f"a ragged tensor holds {dtype_name(ragged.values.dtype)}, not {dtype_name(dtype)}")
    return ragged


@kernel(
    "RaggedTensorFromVariant",
    outputs=("output_ragged_rank", None),
    output_names=("output_nested_splits", "output_dense_values"),
)
def from_variant(
    encoded_ragged: AnyArray, *, input_ragged_rank: int, output_ragged_rank: int, Tvalues: DType, Tsplits: DType = INT64
) -> list[AnyArray]:
    rank = max(output_ragged_rank - encoded_ragged.ndim, 0) if input_ragged_rank == -1 else input_ragged_rank
    stays_dense = rank == output_ragged_rank == 0 and encoded_ragged.ndim == 1
    if output_ragged_rank != encoded_ragged.ndim + rank and not stays_dense:
        raise InvalidArgument(
            f"output_ragged_rank is {output_ragged_rank}, but the input has rank {encoded_ragged.ndim} and elements "
            f"of ragged rank {rank}"
        )
    parts = [_opened(thing, Tvalues) for thing in _things(encoded_ragged)]
    if any(len(part.nested_splits) != rank for part in parts):
        raise InvalidArgument(f"an element of the input does not have ragged rank {rank}")
    if not encoded_ragged.ndim:
        return [*(narrowed(splits, Tsplits) for splits in parts[0].nested_splits), parts[0].values]
    values = [part.values[None] if stays_dense else part.values for part in parts]
    if any(not each.ndim or each.shape[1:] != values[0].shape[1:] for each in values):
        raise InvalidArgument("the elements' values must have rank 1 or more, and differ only in their first size")
    joined = np.concatenate(values) if values else zeros((0,), Tvalues)
    if stays_dense:
        return [joined]
    row_counts = [len(part.nested_splits[0]) - 1 if rank else len(part.values) for part in parts]
    nested = [*uniform_splits(encoded_ragged.shape), splits_of(np.array(row_counts, np.int64))]
    for level in range(rank):
        lengths = [np.diff(part.nested_splits[level]) for part in parts]
        nested.append(splits_of(np.concatenate([np.zeros(0, np.int64), *lengths])))
    return [*(narrowed(splits, Tsplits) for splits in nested), joined]


@kernel("RaggedTensorToVariantGradient")
def to_variant_gradient(
    encoded_ragged_grad: AnyArray, row_splits: Index, dense_values_shape: Index, *, Tvalues: DType
) -> AnyArray:
    shape = shape_operand(dense_values_shape, "dense_values_shape")
    parts = [None if thing is None else _opened(thing, Tvalues) for thing in _things(encoded_ragged_grad)]
    gradient, position = zeros(shape, Tvalues).reshape(-1), 0
    for row, part in enumerate(parts):
        if part is not None:
            size = part.values.size
            if position + size <= gradient.size:
                gradient[position : position + size] = part.values.reshape(-1)
        elif not encoded_ragged_grad.ndim:
            size = gradient.size
        else:
            if row_splits.shape != (len(parts) + 1,):
                raise InvalidArgument(f"{len(parts)} rows need {len(parts) + 1} splits, not shape {row_splits.shape}")
            size = max(int(row_splits[row + 1]) - int(row_splits[row]), 0) * math.prod(shape[1:])
        position += size
    if position != gradient.size:
        raise InvalidArgument(f"the gradients have {position} values, which do not make the shape {shape}")
    return gradient.reshape(shape)
