"""The immutable values that variant tensors hold: TensorLists and Optionals."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import VARIANT, Array, DType, dtype_name
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.registry import NUMERIC
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import compact, size_of
from tensorsession_server.resources import shapes
from tensorsession_server.resources.elements import zeros
from tensorsession_server.resources.persistent import Tensors
from tensorsession_server.resources.shapes import PartialShape


def kept(tensor: Array) -> Array:
    """`tensor`, fit to be kept in a variant. Only a view is copied, so only a large one goes to the pool."""
    if tensor.base is not None:
        reserve_bytes(tensor.nbytes)
    return compact(tensor)


@dataclass(slots=True, eq=False)  # not frozen, which would double the cost of making one
class TensorList:
    """It never changes. An element that is unset stands for zeros."""

    dtype: DType
    element_shape: PartialShape
    tensors: Tensors = field(default=Tensors(), repr=False)
    # How far it may be pushed. -1 is no limit.
    max_length: int = -1

    @property
    def length(self) -> int:
        return self.tensors.length

    @property
    def nbytes(self) -> int:
        return self.tensors.nbytes

    def updated(self, length: int, changes: Iterable[tuple[int, Array | None]] = ()) -> TensorList:
        return self.of(self.tensors.updated(length, changes))

    def of(self, tensors: Tensors) -> TensorList:
        return TensorList(self.dtype, self.element_shape, tensors, self.max_length)

    def zeros_like(self) -> TensorList:
        reserve_bytes(self.tensors.footprint)
        blanks = ((index, _zeros_like(tensor)) for index, tensor in self.tensors.items())
        return TensorList(self.dtype, self.element_shape).updated(self.length, blanks)

    def add(self, other: object) -> TensorList:
        if not isinstance(other, TensorList):
            raise InvalidArgument(f"a TensorList cannot be added to a {type(other).__name__}")
        if self.dtype != other.dtype or self.length != other.length:
            raise InvalidArgument(
                f"a list of {self.length} {dtype_name(self.dtype)} tensors cannot be added to one of "
                f"{other.length} {dtype_name(other.dtype)} tensors"
            )
        element_shape = shapes.merge(self.element_shape, other.element_shape)
        # Only the sparser list is walked: a loop's gradient adds a list with one element set at every step.
        sparser, denser = (self, other) if self.tensors.set_count < other.tensors.set_count else (other, self)
        reserve_bytes(sparser.tensors.footprint)
        sums = ((index, _add(denser.tensors.get(index), tensor)) for index, tensor in sparser.tensors.items())
        return TensorList(self.dtype, element_shape, denser.tensors.updated(self.length, sums))


@dataclass(frozen=True, slots=True, eq=False)
class OptionalValue:
    components: tuple[Array, ...] | None = field(repr=False)
    nbytes: int = 0

    @staticmethod
    def of(components: Iterable[Array]) -> OptionalValue:
        components = tuple(components)
        return OptionalValue(components, sum(map(size_of, components)))

    def zeros_like(self) -> OptionalValue:
        reserve_bytes(self.nbytes)
        return self if self.components is None else OptionalValue.of(map(_zeros_like, self.components))

    def add(self, other: object) -> OptionalValue:
        if not isinstance(other, OptionalValue):
            raise InvalidArgument(f"an Optional cannot be added to a {type(other).__name__}")
        if self.components is None and other.components is None:
            return self
        if self.components is None or other.components is None or len(self.components) != len(other.components):
            raise InvalidArgument("Optionals can be added only if both are empty, or have equally many components")
        reserve_bytes(self.nbytes)
        return OptionalValue.of(map(_add, self.components, other.components))


def variants_of(things: Iterable[object], shape: tuple[int, ...]) -> Array:
    result = np.empty(shape, VARIANT)
    flat = result.reshape(-1)
    for position, thing in enumerate(things):
        flat[position] = (thing,)
    return result


def things_in(variants: Array) -> list[Any]:
    """What each element holds. That is None in the zeros of a list of lists."""
    things: list[Any] = variants["variant"].reshape(-1).tolist()
    return things


def _zeros_like(tensor: Array) -> Array:
    if tensor.dtype != VARIANT:
        return zeros(tensor.shape, tensor.dtype)
    return variants_of((thing and thing.zeros_like() for thing in things_in(tensor)), tensor.shape)


def _add(first: Array | None, second: Array) -> Array:
    if first is None:
        return second
    if first.dtype != second.dtype or first.shape != second.shape:
        raise InvalidArgument(
            f"an element of {dtype_name(first.dtype)} with shape {first.shape} cannot be added to one of "
            f"{dtype_name(second.dtype)} with shape {second.shape}"
        )
    if first.dtype == VARIANT:
        pairs = zip(things_in(first), things_in(second), strict=True)
        return variants_of((one.add(other) if one and other else one or other for one, other in pairs), first.shape)
    if first.dtype not in NUMERIC:
        raise InvalidArgument(f"elements of {dtype_name(first.dtype)} cannot be added")
    return np.asarray(first + second)
