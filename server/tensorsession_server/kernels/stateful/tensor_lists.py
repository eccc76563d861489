"""The TensorList ops."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.array.gathering import check_indices
from tensorsession_server.kernels.arrays import (
    INT32,
    int_list,
    per_axis,
    require_index_dtype,
    require_min_rank,
    require_rank,
    require_shape,
    scalar_int,
    sole_int,
    zeros,
)
from tensorsession_server.kernels.registry import AnyArray, DType, Index, Shape, kernel
from tensorsession_server.kernels.stateful.joining import concatenated, stacked
from tensorsession_server.kernels.stateful.variants import TensorList, kept, things_in, variants_of
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import box, compact, unbox
from tensorsession_server.resources.elements import ENTRY_OVERHEAD, pieces, rows
from tensorsession_server.resources.persistent import WIDTH, Tensors
from tensorsession_server.resources.shapes import compatible, describe, is_known, merge

_MAX_LENGTH = 2**31 - 1
# A run is charged for its large tensors, but not for small ones. A list of those checks its size at each such step.
_CHECKED_GROWTH = 4 * 1024 * 1024
_SMALL_BYTES = 64 * 1024


def _shape(element_shape: Index) -> Shape:
    """A shape as these ops take it: -1 for an unknown size, or alone for an unknown rank."""
    if not element_shape.ndim and int(element_shape) == -1:
        return None
    sizes = per_axis(element_shape, "element_shape, unless it is -1,")
    if sizes and min(sizes) < -1:
        raise InvalidArgument(f"element_shape is {sizes}, but each size must be -1 (unknown) or more")
    return tuple([None if size == -1 else size for size in sizes])


def _length(length: int, name: str) -> int:
    if not 0 <= length <= _MAX_LENGTH:
        raise InvalidArgument(f"{name} must be from 0 to {_MAX_LENGTH}, not {length}")
    return length


def _reserve_entries(count: int) -> None:
    """An entry costs the same however small its tensor is."""
    reserve_bytes(count * ENTRY_OVERHEAD)


def _typed(thing: object, dtype: DType | None) -> TensorList:
    if not isinstance(thing, TensorList):
        raise InvalidArgument(f"a TensorList is needed, but the input holds a {type(thing).__name__}")
    if dtype is not None and dtype != thing.dtype:
        raise InvalidArgument(f"the list holds {dtype_name(thing.dtype)}, not {dtype_name(dtype)}")
    return thing


def _list(handle: AnyArray, dtype: DType | None = None) -> TensorList:
    items = unbox(handle, TensorList)
    return items if dtype is items.dtype else _typed(items, dtype)


_fits = functools.lru_cache(256)(compatible)


def _require_fit(items: TensorList, shape: tuple[int, ...]) -> None:
    if not _fits(items.element_shape, shape):
        raise InvalidArgument(f"the list's elements have shape {items.element_shape}, which {shape} does not fit")


def _outside(items: TensorList, index: int) -> InvalidArgument:
    return InvalidArgument(f"index {index} is outside the list, which has {items.length} elements")


def _full_shape(shape: Shape, others: Iterable[tuple[int, ...]] = ()) -> tuple[int, ...]:
    """The one shape that `shape` and the `others` describe."""
    for other in others:
        shape = merge(shape, other)
    if not is_known(shape):
        raise InvalidArgument(
            f"no element is set to show the shape, and element_shape is {describe(shape)}; state it in full"
        )
    return shape


def _all_elements(items: TensorList) -> list[AnyArray | None]:
    _reserve_entries(items.length)
    elements: list[AnyArray | None] = [None] * items.length
    for index, tensor in items.tensors.items():
        elements[index] = tensor
    return elements


@kernel("EmptyTensorList")
def empty_list(element_shape: Index, max_num_elements: Index, *, element_dtype: DType) -> AnyArray:
    max_length = scalar_int(max_num_elements, "max_num_elements")
    return box(TensorList(element_dtype, _shape(element_shape), max_length=max_length), VARIANT)


@kernel("TensorListReserve")
def reserve_list(element_shape: Index, num_elements: Index, *, element_dtype: DType) -> AnyArray:
    length = _length(scalar_int(num_elements, "num_elements"), "num_elements")
    return box(TensorList(element_dtype, _shape(element_shape), Tensors(length)), VARIANT)


@kernel("TensorListLength")
def list_length(input_handle: AnyArray) -> AnyArray:
    return np.array(_list(input_handle).length, np.int32)


@kernel("TensorListElementShape")
def list_element_shape(input_handle: AnyArray, *, shape_type: DType = INT32) -> AnyArray:
    require_index_dtype(shape_type, "shape_type")
    shape = _list(input_handle).element_shape
    sizes = -1 if shape is None else [-1 if size is None else size for size in shape]
    return np.array(sizes, np.int64).astype(shape_type, copy=False)


@kernel("TensorListResize")
def resize(input_handle: AnyArray, size: Index) -> AnyArray:
    items, length = _list(input_handle), _length(scalar_int(size, "size"), "size")
    cut = ((index, None) for index, _ in items.tensors.items() if index >= length) if length < items.length else ()
    return box(items.updated(length, cut), VARIANT)


def _with_element(items: TensorList, index: int, tensor: AnyArray) -> TensorList:
    _require_fit(items, tensor.shape)
    old = items.tensors
    length = old.length if index < old.length else _length(index + 1, "a list's length")
    new = old.with_item(length, index, tensor if tensor.base is None else kept(tensor))
    before, after = ENTRY_OVERHEAD * old.set_count, ENTRY_OVERHEAD * new.set_count
    if items.dtype.names is None:  # inner lists share most of their tensors, so their sizes do not add up
        before, after = before + old.nbytes, after + new.nbytes
    if after // _CHECKED_GROWTH > before // _CHECKED_GROWTH and tensor.nbytes < _SMALL_BYTES:
        reserve_bytes(after)
    return items.of(new)


def _pushed(items: TensorList, tensor: AnyArray) -> TensorList:
    if 0 <= items.max_length <= items.length:
        raise InvalidArgument(f"the list is full: its max_num_elements is {items.max_length}")
    return _with_element(items, items.length, tensor)


@kernel("TensorListPushBack", constant_time=True)
def push_back(input_handle: AnyArray, tensor: AnyArray) -> AnyArray:
    return box(_pushed(_list(input_handle, tensor.dtype), tensor), VARIANT)


def _plain_list(handle: AnyArray, dtype: DType | None) -> TensorList | None:
    """The list that a handle holds, if it does, and that is of numbers of this dtype."""
    items = handle.item()[0] if handle.dtype == VARIANT and not handle.ndim else None
    return items if isinstance(items, TensorList) and items.dtype == dtype and not items.dtype.hasobject else None


def push_run(handle: AnyArray, tensors: Sequence[AnyArray]) -> AnyArray | None:
    """`push_back` for several, or None if it would have to refuse one, check its room or copy much."""
    dtypes, shapes = {tensor.dtype for tensor in tensors}, {tensor.shape for tensor in tensors}
    items = _plain_list(handle, dtypes.pop())
    if items is None or dtypes or not all(_fits(items.element_shape, shape) for shape in shapes):
        return None
    tree, length = items.tensors, items.length + len(tensors)
    size = sum([tensor.nbytes for tensor in tensors])
    if length > (items.max_length if items.max_length >= 0 else _MAX_LENGTH):
        return None
    if (tree.footprint + size + ENTRY_OVERHEAD * len(tensors)) // _CHECKED_GROWTH > tree.footprint // _CHECKED_GROWTH:
        return None
    tensors = [*map(compact, tensors)]
    while tensors:
        room = WIDTH - tree.length % WIDTH
        run, tensors = tensors[:room], tensors[room:]
        tree, size = tree.with_run(tree.length + len(run), tree.length, run, size, len(run)), 0
    return box(items.of(tree), VARIANT)


def pop_run(handle: AnyArray, dtype: DType | None) -> tuple[AnyArray, list[AnyArray]] | None:
    """`pop_back` for the last few, or None if it would have to refuse, or to make one up."""
    items = _plain_list(handle, dtype)
    if items is None or not items.length:
        return None
    run = items.tensors.run_before(items.length)
    sizes = [tensor.nbytes for tensor in run if tensor is not None]
    if len(sizes) < len(run):
        return None
    length = items.length - len(run)
    return box(
        items.of(items.tensors.with_run(length, length, [None] * len(run), -sum(sizes), -len(run))), VARIANT
    ), run


def _lists(handles: AnyArray, dtype: DType | None) -> list[TensorList]:
    if handles.dtype != VARIANT:
        raise InvalidArgument(f"TensorLists are needed, but the input is {dtype_name(handles.dtype)}")
    return [_typed(thing, dtype) for thing in things_in(handles)]


@kernel("TensorListPushBackBatch")
def push_back_batch(input_handles: AnyArray, tensor: AnyArray) -> AnyArray:
    require_rank(input_handles, 1, "input_handles")
    require_shape(tensor, input_handles.shape + tensor.shape[1:], "tensor")
    return variants_of(map(_pushed, _lists(input_handles, tensor.dtype), rows(tensor)), input_handles.shape)


@kernel("TensorListConcatLists")
def concat_lists(input_a: AnyArray, input_b: AnyArray, *, element_dtype: DType | None = None) -> AnyArray:
    def joined(first: TensorList, second: TensorList) -> TensorList:
        if _typed(second, first.dtype).element_shape != first.element_shape:
            raise InvalidArgument(
                f"the lists' elements have shapes {describe(first.element_shape)} and {describe(second.element_shape)}"
            )
        length = _length(first.length + second.length, "a list's length")
        _reserve_entries(length)
        return first.updated(length, ((first.length + index, tensor) for index, tensor in second.tensors.items()))

    require_shape(input_b, input_a.shape, "input_b")
    return variants_of(map(joined, _lists(input_a, element_dtype), _lists(input_b, element_dtype)), input_a.shape)


@kernel("TensorListPopBack", output_names=("output_handle", "tensor"))
def pop_back(
    input_handle: AnyArray, element_shape: Index, *, element_dtype: DType | None = None
) -> tuple[AnyArray, AnyArray]:
    items = _list(input_handle, element_dtype)
    if not items.length:
        raise InvalidArgument("cannot pop from an empty list")
    last = items.length - 1
    tensor = items.tensors.get(last)
    if tensor is None:
        tensor = zeros(_full_shape(merge(items.element_shape, _shape(element_shape))), items.dtype)
    return box(items.updated(last, [(last, None)]), VARIANT), tensor


@kernel("TensorListSetItem", constant_time=True)
def set_item(
    input_handle: AnyArray, index: Index, item: AnyArray, *, resize_if_index_out_of_bounds: bool = False
) -> AnyArray:
    items, position = _list(input_handle, item.dtype), sole_int(index, "index")
    if not 0 <= position < (_MAX_LENGTH if resize_if_index_out_of_bounds else items.length):
        raise _outside(items, position)
    return box(_with_element(items, position, item), VARIANT)


@kernel("TensorListGetItem")
def get_item(
    input_handle: AnyArray, index: Index, element_shape: Index, *, element_dtype: DType | None = None
) -> AnyArray:
    items, position = _list(input_handle, element_dtype), sole_int(index, "index")
    if not 0 <= position < items.length:
        raise _outside(items, position)
    tensor = items.tensors.get(position)
    if tensor is not None:
        return tensor
    shape = merge(items.element_shape, _shape(element_shape))
    others = () if is_known(shape) else (tensor.shape for _, tensor in items.tensors.items())
    return zeros(_full_shape(shape, others), items.dtype)


def _stack(items: TensorList, elements: Sequence[AnyArray | None], element_shape: Index) -> AnyArray:
    shape = merge(items.element_shape, _shape(element_shape))
    shape = _full_shape(shape, (element.shape for element in elements if element is not None))
    return stacked(elements, shape, items.dtype)


@kernel("TensorListStack")
def stack(
    input_handle: AnyArray, element_shape: Index, *, element_dtype: DType | None = None, num_elements: int = -1
) -> AnyArray:
    items = _list(input_handle, element_dtype)
    if num_elements not in (-1, items.length):
        raise InvalidArgument(f"num_elements is {num_elements}, but the list has {items.length} elements")
    return _stack(items, _all_elements(items), element_shape)


@kernel("TensorListGather")
def gather(
    input_handle: AnyArray, indices: Index, element_shape: Index, *, element_dtype: DType | None = None
) -> AnyArray:
    items = _list(input_handle, element_dtype)
    check_indices(indices, items.length)
    _reserve_entries(indices.size)
    return _stack(items, [items.tensors.get(index) for index in indices.reshape(-1).tolist()], element_shape)


def _concat(items: TensorList, shape: Shape, leading_dims: Sequence[int]) -> tuple[AnyArray, AnyArray]:
    elements = _all_elements(items)
    seen = {element.shape for element in elements if element is not None}
    if shape == () or () in seen:
        raise InvalidArgument("scalars cannot be concatenated; stack them instead")
    row_shape = _full_shape(shape and shape[1:], (other[1:] for other in seen))
    usual_length, seen_lengths = shape[0] if shape else None, {other[0] for other in seen}
    if usual_length is not None and seen_lengths - {usual_length}:
        raise InvalidArgument(
            f"element_shape is {shape}, but an element has length {max(seen_lengths - {usual_length})}"
        )
    if len(seen_lengths) == 1:
        (usual_length,) = seen_lengths

    def length_of(index: int, element: AnyArray | None) -> int:
        if element is not None:
            return len(element)
        if index >= len(leading_dims) and usual_length is not None:
            return usual_length
        if index >= len(leading_dims) or leading_dims[index] < 0:
            raise InvalidArgument(
                f"element {index} is unset, and neither element_shape nor leading_dims has its length"
            )
        return leading_dims[index]

    lengths = [length_of(index, element) for index, element in enumerate(elements)]
    return concatenated(elements, lengths, row_shape, items.dtype)


@kernel("TensorListConcatV2", output_names=("tensor", "lengths"))
def concat_v2(
    input_handle: AnyArray, element_shape: Index, leading_dims: Index, *, element_dtype: DType | None = None
) -> tuple[AnyArray, AnyArray]:
    items = _list(input_handle, element_dtype)
    return _concat(items, merge(items.element_shape, _shape(element_shape)), leading_dims.reshape(-1).tolist())


@kernel("TensorListConcat", output_names=("tensor", "lengths"))
def concat(
    input_handle: AnyArray, *, element_dtype: DType | None = None, element_shape: Shape = None
) -> tuple[AnyArray, AnyArray]:
    items = _list(input_handle, element_dtype)
    return _concat(items, merge(items.element_shape, element_shape and (None, *element_shape[1:])), ())


def _list_for_rows(tensor: AnyArray, element_shape: Index, length: int = 0) -> TensorList:
    items = TensorList(tensor.dtype, _shape(element_shape), Tensors(length))
    _require_fit(items, tensor.shape[1:])
    return items


def _rows(tensor: AnyArray) -> list[AnyArray]:
    require_min_rank(tensor, 1, "tensor")
    _reserve_entries(len(tensor))
    return rows(tensor)


@kernel("TensorListFromTensor")
def from_tensor(tensor: AnyArray, element_shape: Index) -> AnyArray:
    items, elements = _list_for_rows(tensor, element_shape), _rows(tensor)
    return box(items.updated(len(elements), enumerate(elements)), VARIANT)


@kernel("TensorListSplit")
def split(tensor: AnyArray, element_shape: Index, lengths: Index) -> AnyArray:
    shape = _shape(element_shape)
    require_min_rank(tensor, 1, "tensor")
    if shape == () or not compatible(shape and shape[1:], tensor.shape[1:]):
        raise InvalidArgument(f"a tensor of shape {tensor.shape} cannot be split into elements of shape {shape}")
    _reserve_entries(lengths.size)
    elements = pieces(tensor, int_list(lengths, "lengths"))
    return box(TensorList(tensor.dtype, shape).updated(len(elements), enumerate(elements)), VARIANT)


def _scattered(items: TensorList, tensor: AnyArray, indices: Index, limit: int) -> AnyArray:
    elements = _rows(tensor)
    require_shape(indices, (len(elements),), "indices")
    check_indices(indices, limit)
    positions = indices.tolist()
    length = max(items.length, max(positions, default=-1) + 1)
    return box(items.updated(length, zip(positions, elements, strict=True)), VARIANT)


@kernel("TensorListScatterIntoExistingList")
def scatter_into(input_handle: AnyArray, tensor: AnyArray, indices: Index) -> AnyArray:
    return _scattered(_list(input_handle, tensor.dtype), tensor, indices, _MAX_LENGTH)


@kernel("TensorListScatter")
def scatter(tensor: AnyArray, indices: Index, element_shape: Index) -> AnyArray:
    return _scattered(_list_for_rows(tensor, element_shape), tensor, indices, _MAX_LENGTH)


@kernel("TensorListScatterV2")
def scatter_v2(tensor: AnyArray, indices: Index, element_shape: Index, num_elements: Index) -> AnyArray:
    length = scalar_int(num_elements, "num_elements")
    if length == -1:
        return scatter(tensor, indices, element_shape)
    items = _list_for_rows(tensor, element_shape, _length(length, "num_elements, unless it is -1,"))
    return _scattered(items, tensor, indices, length)
