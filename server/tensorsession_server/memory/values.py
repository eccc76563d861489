"""What flows along a graph's edges.

Every value is a NumPy array that nobody writes to. Strings are `object` arrays of `bytes`. A resource (a variable,
a queue) or a variant (a TensorList) is a Python object boxed in an array of dtype RESOURCE or VARIANT; a variant's
object has `nbytes`. The one exception is a reference edge, which carries a `Ref`.
"""

from __future__ import annotations

from itertools import chain
from typing import TypeVar

import numpy as np

from tensorsession._protocol.dtypes import RESOURCE, STRING, VARIANT, Array, DType, dtype_name
from tensorsession._protocol.strings import in_slices, total_length
from tensorsession.errors import InvalidArgument

T = TypeVar("T")


class Ref:  # not an ABC, for which `isinstance` takes ten times as long
    """The output of a reference variable. An op that takes a plain tensor gets `read()` at the time it runs."""

    def read(self) -> Array:
        raise NotImplementedError


def box(thing: object, dtype: DType) -> Array:
    """A scalar of dtype RESOURCE or VARIANT."""
    boxed = np.empty((), dtype)
    boxed[()] = (thing,)
    return boxed


def unbox(boxed: Array, kind: type[T]) -> T:
    if boxed.dtype.names is None or boxed.size != 1:
        raise InvalidArgument(
            f"a {kind.__name__} is needed, but the input is {dtype_name(boxed.dtype)} of shape {boxed.shape}"
        )
    (thing,) = boxed.item()
    if not isinstance(thing, kind):
        raise InvalidArgument(f"a {kind.__name__} is needed, but the input holds a {type(thing).__name__}")
    return thing


def size_of(array: Array) -> int:
    """The bytes of the elements. For strings, that is their lengths."""
    dtype = array.dtype
    if not dtype.hasobject or dtype == RESOURCE:
        return array.nbytes
    if dtype == STRING:
        return total_length(array)
    assert dtype == VARIANT
    return sum(getattr(thing, "nbytes", 0) for thing in array["variant"].flat)


def string_lengths(strings: Array) -> Array:
    return np.fromiter(map(len, chain.from_iterable(in_slices(strings))), np.int64, strings.size)


def buffer_of(array: Array) -> Array:
    """The array whose memory `array` views, or else itself. It is what the ledger counts."""
    base = array.base
    return base if type(base) is np.ndarray else array


def compact(array: Array) -> Array:
    """`array`, fit to be stored: a copy if it views part of a buffer, all of which it would keep alive."""
    base = array.base
    return array.copy() if type(base) is np.ndarray and base.nbytes != array.nbytes else array
