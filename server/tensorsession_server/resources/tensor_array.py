"""An array of tensors, each written once, and the arrays that gather its gradients."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array, DType, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.memory.ledger import Account
from tensorsession_server.memory.values import compact, size_of
from tensorsession_server.resources import shapes
from tensorsession_server.resources.elements import ENTRY_OVERHEAD, bytes_for, pieces, rows, zeros
from tensorsession_server.resources.shapes import PartialShape

MAX_SIZE = 2**31 - 1  # sizes and indices are int32 in a graph


class Slot(NamedTuple):
    """An index that has been written or read. With no value it stands for zeros, unless a read cleared it."""

    shape: tuple[int, ...]
    value: Array | None = None
    was_read: bool = False


class TensorArray:
    """Only the slots in use take memory. A call that is refused changes nothing."""

    def __init__(
        self,
        account: Account,
        dtype: DType,
        size: int,
        *,
        name: str,
        element_shape: PartialShape = None,
        dynamic_size: bool = False,
        clear_after_read: bool = True,
        identical_element_shapes: bool = False,
    ) -> None:
        if not 0 <= size <= MAX_SIZE:
            raise InvalidArgument(f"the size of a TensorArray is from 0 to {MAX_SIZE}, not {size}")
        self.name = name
        self.dtype = dtype
        self.element_shape = element_shape
        self.dynamic_size = dynamic_size
        self.clear_after_read = clear_after_read
        self.identical_element_shapes = identical_element_shapes
        self.created = time.time()
        self.closed = False
        self.slots: dict[int, Slot] = {}
        self.gradients: dict[str, TensorArray] = {}
        # Writes to a gradient array add up, and it reads as zeros past its end.
        self.is_gradient = False
        self._account = account
        self._size = size
        self._split_size: int | None = None
        self._has_sums = False
        self._overhead = 0

    @property
    def nbytes(self) -> int:
        return sum(size_of(slot.value) for slot in self.slots.values() if slot.value is not None)

    def size(self) -> int:
        self._require_open()
        return self._size

    def write(self, index: int, value: Array) -> None:
        self._require_writable(value, 0)
        self._write_all((index,), (compact(value),))

    def scatter(self, indices: Sequence[int], value: Array) -> None:
        """Writes each row of `value` to its index."""
        self._require_writable(value, len(indices))
        if value.shape[:1] != (len(indices),):
            raise self._refusal(f"{len(indices)} indices need as many rows, but the value has shape {value.shape}")
        self._write_all(indices, rows(value))

    def split(self, value: Array, lengths: Sequence[int]) -> None:
        """Writes the whole array: `lengths[i]` rows of `value` to index i."""
        self._require_writable(value, len(lengths))
        if len(lengths) < self._size or (len(lengths) > self._size and not self.dynamic_size):
            raise self._refusal(f"its size is {self._size}, but the split has {len(lengths)} lengths")
        self._write_all(range(len(lengths)), pieces(value, lengths))
        if not self.is_gradient:
            self._split_size = len(lengths)

    def read(self, index: int) -> Array:
        self._require_open()
        return self._take({index: self._readable(index, self.element_shape)}, (index,))[0]

    def gather(self, indices: Sequence[int], element_shape: PartialShape = None) -> list[Array]:
        """Reads elements that have one shape. `element_shape` adds to what the array knows of it."""
        self._require_open()
        element_shape = shapes.merge(self.element_shape, element_shape)
        elements = self._read_all(indices, element_shape, lambda shape: shape)
        self.element_shape = element_shape
        return elements

    def concat(self, row_shape: PartialShape = None) -> list[Array]:
        """Reads every element. They may differ in length, but their rows have one shape, which fits `row_shape`."""

        def shape_of_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
            if not shape:
                raise self._refusal("scalars cannot be concatenated; stack them instead")
            if not shapes.compatible(row_shape, shape[1:]):
                raise self._refusal(f"an element has shape {shape}, but its rows should have shape {row_shape}")
            return shape[1:]

        self._require_open()
        count = self._split_size if self.is_gradient and self._split_size is not None else self._size
        return self._read_all(range(count), self.element_shape, shape_of_rows)

    def gradient(self, source: str, leading_shape: tuple[int, ...] = ()) -> TensorArray:
        """The gradient array for `source`, made on first use. From then on this array cannot grow."""
        self._require_open()
        if self._has_sums:
            raise self._refusal("it has added up several writes to one index, so it has no gradient")
        gradient = self.gradients.get(source)
        if gradient is None:
            gradient = TensorArray(
                self._account,
                self.dtype,
                self._size,
                name=f"{self.name}@{source}",
                element_shape=None if self.element_shape is None else leading_shape + self.element_shape,
                identical_element_shapes=self.identical_element_shapes,
            )
            gradient.is_gradient, gradient._split_size = True, self._split_size
            overhead = 4 * ENTRY_OVERHEAD + 2 * len(gradient.name)
            self._account.require(overhead + ENTRY_OVERHEAD * len(self.slots))
            gradient._store({index: Slot(leading_shape + slot.shape) for index, slot in self.slots.items()})
            self._charge(overhead)
            self.gradients[source] = gradient
        self.dynamic_size = False
        return gradient

    def close(self) -> None:
        """Frees the elements. Its gradient arrays stay open."""
        self._account.release_all(slot.value for slot in self.slots.values() if slot.value is not None)
        self._charge(-self._overhead)
        self.slots = {}
        self.closed = True

    def destroy(self) -> None:
        family = [self]
        while family:
            array = family.pop()
            array.close()
            family.extend(array.gradients.values())

    def progress(self) -> tuple[int, int | None, bool]:
        """Its size, and then the last two arguments of `restore`."""
        return self._size, self._split_size, self._has_sums

    def restore(self, slots: dict[int, Slot], split_size: int | None, has_sums: bool) -> None:
        """Fills a new array from a snapshot."""
        self._store(slots)
        self._split_size, self._has_sums = split_size, has_sums

    def require_dtype(self, dtype: DType) -> None:
        if dtype != self.dtype:
            raise self._refusal(f"it holds {dtype_name(self.dtype)}, not {dtype_name(dtype)}")

    def _refusal(self, cause: str, reason: str = "") -> InvalidArgument:
        return InvalidArgument(f"TensorArray {quote(self.name)}: {cause}", reason)

    def _require_open(self) -> None:
        if self.closed:
            raise self._refusal("it has already been closed", "TENSOR_ARRAY_CLOSED")

    def _require_writable(self, value: Array, count: int) -> None:
        self._require_open()
        self.require_dtype(value.dtype)
        if count:
            self._account.require(count * ENTRY_OVERHEAD)

    def _write_all(self, indices: Sequence[int], values: Sequence[Array]) -> None:
        limit = MAX_SIZE if self.dynamic_size else self._size
        element_shape, has_sums = self.element_shape, self._has_sums
        written: dict[int, Slot] = {}
        for index, value in zip(indices, values, strict=True):
            if not 0 <= index < limit:
                bound = f"it grows to size {limit} at most" if self.dynamic_size else f"its size is fixed at {limit}"
                raise self._refusal(f"cannot write index {index}: indices start at 0, and {bound}")
            if not shapes.compatible(element_shape, value.shape):
                raise self._refusal(
                    f"cannot write shape {value.shape} to index {index}: its elements have shape {element_shape}"
                )
            if self.identical_element_shapes:
                element_shape = value.shape
            slot = written.get(index) or self.slots.get(index)
            if slot is not None:
                has_sums |= slot.value is not None and slot.value.size > 0
                value = self._rewritten(index, slot, value)
            written[index] = Slot(value.shape, value)
        self._store(written)
        self.element_shape, self._has_sums = element_shape, has_sums

    def _rewritten(self, index: int, slot: Slot, value: Array) -> Array:
        if slot.was_read:
            raise self._refusal(f"cannot write index {index}: it has already been read")
        if not self.is_gradient:
            raise self._refusal(f"cannot write index {index}: it has already been written")
        if value.shape != slot.shape:
            raise self._refusal(f"cannot add shape {value.shape} to index {index}, which has shape {slot.shape}")
        if slot.value is None:
            return value
        if self.dtype.kind == "b" or self.dtype.hasobject:
            raise self._refusal(f"cannot add to index {index}: {dtype_name(self.dtype)} has no sum")
        with np.errstate(all="ignore"):
            return np.asarray(slot.value + value)

    def _readable(self, index: int, element_shape: PartialShape) -> Slot:
        if not 0 <= index < (MAX_SIZE if self.is_gradient else self._size):
            raise self._refusal(f"cannot read index {index}: its size is {self._size}")
        slot = self.slots.get(index)
        if slot is None:
            if not shapes.is_known(element_shape):
                raise self._refusal(
                    f"cannot read index {index}: it has not been written, and zeros need a full element_shape, "
                    f"but that is {shapes.describe(element_shape)}"
                )
            return Slot(element_shape)
        if slot.was_read and self.clear_after_read:
            raise self._cleared(index)
        return slot

    def _cleared(self, index: int) -> InvalidArgument:
        return self._refusal(f"cannot read index {index} twice: the first read cleared it; set clear_after_read=False")

    def _read_all(
        self, indices: Sequence[int], element_shape: PartialShape, common: Callable[[tuple[int, ...]], tuple[int, ...]]
    ) -> list[Array]:
        """Reads elements that are about to be joined, so `common` must give the same for the shape of each."""
        self._account.require(len(indices) * ENTRY_OVERHEAD)
        found: dict[int, Slot] = {}
        for index in indices:
            if self.clear_after_read and index in found:
                raise self._cleared(index)
            slot = found[index] = self._readable(index, element_shape)
            first = found[indices[0]].shape
            if common(slot.shape) != common(first):
                raise self._refusal(f"index {indices[0]} has shape {first}, but index {index} has shape {slot.shape}")
        self._account.require(sum(bytes_for(found[index].shape, self.dtype) for index in indices))
        return self._take(found, indices)

    def _take(self, found: dict[int, Slot], indices: Sequence[int]) -> list[Array]:
        blanks: dict[tuple[int, ...], Array] = {}
        elements = []
        for index in indices:
            shape, value, _ = found[index]
            if value is None:
                if shape not in blanks:
                    self._account.require(bytes_for(shape, self.dtype))
                    blanks[shape] = zeros(shape, self.dtype)
                value = blanks[shape]
            elements.append(value)
        keep = not self.clear_after_read
        self._store({index: Slot(slot.shape, slot.value if keep else None, True) for index, slot in found.items()})
        return elements

    def _store(self, changed: dict[int, Slot]) -> None:
        """Replaces slots: all of them, or none if the ledger refuses."""
        old = [self.slots[index] for index in changed if index in self.slots]
        overhead = ENTRY_OVERHEAD * (len(changed) - len(old))
        if overhead:
            self._account.require(overhead)
        self._account.hold_all([slot.value for slot in changed.values() if slot.value is not None])
        self._account.release_all([slot.value for slot in old if slot.value is not None])
        self._charge(overhead)
        self.slots.update(changed)
        self._size = max(self._size, max(changed, default=-1) + 1)

    def _charge(self, overhead: int) -> None:
        self._account.charge(overhead, force=True)
        self._overhead += overhead
