"""What users pass, as arrays that can be sent."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import BFLOAT16, STRING, TO_WIRE, Array, DType, as_dtype, cast_within_kind, kind_of
from tensorsession.errors import InvalidArgument

_PYTHON_VALUES = (bool, int, float, complex, bytes, str, list, tuple, range)
_KINDS = "bifc"  # each holds the values of those before it


def is_python_value(value: object) -> bool:
    """Whether it has no dtype of its own, and so takes that of its place."""
    return isinstance(value, _PYTHON_VALUES) and not isinstance(value, np.generic)


def as_array(value: object, dtype: DType | None = None) -> Array:
    """Copies only if it must. With a `dtype`, an array is cast within its kind, and Python numbers may widen too."""
    if type(value) is np.ndarray and not value.dtype.hasobject and value.dtype in TO_WIRE:
        return value if dtype is None else cast_within_kind(value, dtype)
    array = _from_foreign(value)
    if array.dtype.kind in "SUTO":
        # NumPy's fixed-width strings have lost their trailing NULs, so start again from Python's.
        array = _strings(np.array(value, object) if is_python_value(value) else array)
    else:
        array = array.astype(as_dtype(array.dtype), copy=False)
    if dtype is None:
        return array
    if is_python_value(value):
        have, want = kind_of(array.dtype), kind_of(dtype)
        if not array.size or (have in _KINDS and want in _KINDS and _KINDS.index(have) < _KINDS.index(want)):
            return array.astype(dtype)
    return cast_within_kind(array, dtype)


def _from_foreign(value: Any) -> Array:
    torch, arrow = sys.modules.get("torch"), sys.modules.get("pyarrow")
    try:
        if torch is not None and isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:  # which NumPy's protocols cannot name
                return np.asarray(value.detach().view(torch.int16).numpy(force=True)).view(BFLOAT16)
            return np.asarray(value.numpy(force=True))
        if arrow is not None and isinstance(value, arrow.Array | arrow.ChunkedArray | arrow.Tensor):
            return _from_arrow(value, arrow)
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        raise InvalidArgument(f"this {type(value).__name__} cannot be read as a tensor: {error}") from None


def _from_arrow(value: Any, arrow: Any) -> Array:
    if isinstance(value, arrow.Tensor):
        return np.asarray(value.to_numpy())
    if isinstance(value, arrow.ChunkedArray):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if arrow.types.is_dictionary(value.type):
        value = value.dictionary_decode()
    if value.null_count:  # NumPy would turn them into NaN, and a column of integers into floats
        raise ValueError(f"{value.null_count} of its values are null; use fill_null or drop_null first")
    if isinstance(value, arrow.FixedShapeTensorArray):
        stored = _from_arrow(value.storage, arrow).reshape(len(value), *value.type.shape)
        return stored.transpose(0, *(axis + 1 for axis in value.type.permutation or range(stored.ndim - 1)))
    if isinstance(value, arrow.FixedSizeListArray):
        elements = _from_arrow(value.flatten(), arrow)
        return elements.reshape(len(value), value.type.list_size, *elements.shape[1:])
    if arrow.types.is_nested(value.type):
        raise ValueError(f"the rows of a {value.type} have no one shape; cast it to a fixed-size list")
    return np.asarray(value)


def _strings(array: Array) -> Array:
    strings = array.ravel().tolist()
    for position, item in enumerate(strings):
        if type(item) is bytes:
            continue
        if isinstance(item, str):
            strings[position] = item.encode(errors="surrogatepass")
        elif isinstance(item, bytes | bytearray):
            strings[position] = bytes(item)
        else:
            raise InvalidArgument(
                f"a tensor holds numbers of one dtype, or strings, so it cannot hold this {type(item).__name__}",
                "UNSUPPORTED_DTYPE",
            )
    flat = np.empty(len(strings), STRING)
    flat[:] = strings
    return flat.reshape(array.shape)
