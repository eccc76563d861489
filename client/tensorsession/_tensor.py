"""`ts.Tensor`: memory in the client, with a deallocator."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from tensorsession._protocol import memory
from tensorsession._protocol.arguments import integer
from tensorsession._protocol.arrays import as_array, is_python_value
from tensorsession._protocol.dtypes import BFLOAT16, STRING, Array, DType, as_dtype, dtype_name
from tensorsession.errors import FailedPrecondition, InvalidArgument


class _Root:
    """The base of all views of a tensor, whose end tells when the last has gone."""

    def __init__(self, array: Array) -> None:
        self.__array_interface__ = array.__array_interface__
        self._array = array

    def __del__(self) -> None:
        del self._array  # before the deallocators run, as a buffer that is still viewed cannot be closed


class Tensor:
    """A tensor in this process. It can stand wherever an array can, and shares its memory with NumPy and DLPack.

    `Tensor(array)` views an array and has no deallocator; `allocate` and `new` register one. No view is ever left
    dangling: the memory goes, and callbacks run, only when the last view has gone.
    """

    def __init__(self, array: object) -> None:
        view = as_array(array)
        self._dtype, self._shape, self._nbytes = view.dtype, view.shape, view.nbytes
        self._has_deallocator = False
        self._array: Array | None = np.asarray(_Root(view)).view(view.dtype)  # the interface cannot name bfloat16

    @classmethod
    def allocate(cls, dtype: object, dims: Sequence[int], length: int | None = None, *, shared: bool = False) -> Tensor:
        """A tensor of zeros. `length`, if given, is its size in bytes.

        With `shared`, a large tensor lies in shared memory, so that the first time it is sent to a server on this
        host it is not copied. It stays usable afterwards, and later writes do not reach the server.
        """
        element, shape = _layout(dtype, dims)
        size = math.prod(shape) * element.itemsize
        if element == STRING:
            if length:
                raise InvalidArgument("a string tensor has no fixed length; leave length out")
            return cls(np.full(shape, b"", STRING)).with_deallocator()
        if length is not None and length != size:
            raise InvalidArgument(f"shape {shape} of {element.name} takes {size} bytes, but length is {length}")
        buffer = memory.allocate_shared(size) if shared else np.zeros(size, np.uint8)
        tensor = cls(array := buffer.view(element).reshape(shape))
        if isinstance(buffer.base, memory.Mapping):  # a root already, and the one by which a put finds the file
            tensor._array = array
        return tensor.with_deallocator()

    @classmethod
    def new(cls, dtype: object, dims: Sequence[int], data: object) -> Tensor:
        """A tensor over `data`: a buffer of its bytes, which it shares, or an array or list of its elements."""
        element, shape = _layout(dtype, dims)
        raw = isinstance(data, bytes | bytearray | memoryview) or not (
            is_python_value(data) or hasattr(data, "__array__") or hasattr(data, "__dlpack__")
        )
        if raw and element != STRING:
            try:
                array = np.frombuffer(data, np.uint8)  # type: ignore[call-overload]
            except (TypeError, ValueError, BufferError) as error:
                raise InvalidArgument(f"data must be a contiguous buffer, an array or a list: {error}") from None
            if len(array) != (size := math.prod(shape) * element.itemsize):
                raise InvalidArgument(f"shape {shape} of {element.name} takes {size} bytes, but data has {len(array)}")
            array = array.view(element)
        else:
            array = as_array(data, element)
            if array.size != math.prod(shape):
                raise InvalidArgument(f"shape {shape} has {math.prod(shape)} elements, but data has {array.size}")
        return cls(array.reshape(shape)).with_deallocator()

    def with_deallocator(self, callback: Callable[[], object] | None = None) -> Tensor:
        """Makes `delete` release this tensor, and returns it. `callback` runs once, when the last view has gone."""
        root = memory.owner_of(self._live())
        if callback is not None:
            weakref.finalize(root, callback)
        self._has_deallocator = True
        return self

    def delete(self) -> None:
        """Releases the tensor. Does nothing the second time, or if it has no deallocator."""
        if self._has_deallocator:
            self._array = None

    def numpy(self) -> Array:
        """A view of its memory."""
        return self._live().view()

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def deleted(self) -> bool:
        return self._array is None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        if self._dtype in (BFLOAT16, STRING):
            raise BufferError(f"NumPy cannot export {dtype_name(self._dtype)} by DLPack; use numpy()")
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._live().__dlpack_device__()

    def __enter__(self) -> Tensor:
        return self

    def __exit__(self, *_: object) -> None:
        self.delete()

    def __repr__(self) -> str:
        return f"<ts.Tensor {dtype_name(self._dtype)} {self._shape}{', deleted' if self.deleted else ''}>"

    def _live(self) -> Array:
        array = self._array
        if array is None:
            raise FailedPrecondition("this tensor has been deleted", "TENSOR_DELETED")
        return array


def _layout(dtype: object, dims: Sequence[int]) -> tuple[DType, tuple[int, ...]]:
    element = as_dtype(dtype)
    if element.names:
        raise InvalidArgument(f"a ts.Tensor cannot hold {dtype_name(element)}s", "UNSUPPORTED_DTYPE")
    if not isinstance(dims, Iterable):
        raise InvalidArgument(f"dims must be a list of sizes, such as [2, 3], not {dims!r}")
    shape = tuple(integer(size, "each of dims", 0) for size in dims)
    if math.prod(filter(None, shape)) * element.itemsize > sys.maxsize:
        raise InvalidArgument(f"shape {shape} is too large to index")
    return element, shape
