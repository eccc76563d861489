"""What users pass, as arrays that can be sent. Every entrance converts here: a value stays exact, or is refused."""

from __future__ import annotations

import itertools
import sys
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import (
    BFLOAT16,
    STRING,
    TO_WIRE,
    Array,
    DType,
    as_dtype,
    cast_within_kind,
    dtype_name,
    kind_of,
)
from tensorsession.errors import InvalidArgument

# Those of which any bytes are valid elements.
PLAIN_DTYPES = frozenset(dtype for dtype in TO_WIRE if not dtype.hasobject and dtype.kind != "b")
_SEQUENCES = list, tuple, range, deque
_PYTHON_VALUES = (bool, int, float, complex, bytes, str, list, tuple, range)
_NUMBERS = bool, int, float, complex, np.number, np.bool_
_KINDS = "bifc"  # each holds the values of those before it
_MAX_RANK = 64


def is_python_value(value: object) -> bool:
    """Whether it has no dtype of its own, and so takes that of its place."""
    return isinstance(value, _PYTHON_VALUES) and not isinstance(value, np.generic)


def as_array(value: object, dtype: DType | None = None, *, rounds: bool = False) -> Array:
    """Copies only if it must. With a `dtype`, an array is cast within its kind, and Python numbers may widen too.

    A float becomes the nearest of its new dtype. With `rounds`, so does an integer, and a float may overflow.
    """
    array = value if type(value) is np.ndarray and value.dtype in PLAIN_DTYPES else _converted(value)
    if dtype is None or array.dtype == dtype:
        return array
    if not is_python_value(value):
        return cast_within_kind(array, dtype, overflows=rounds)
    have, want = kind_of(array.dtype), kind_of(dtype)
    widens = have in _KINDS and want in _KINDS and _KINDS.index(have) < _KINDS.index(want)
    if not array.size or (widens and (rounds or have == "b")):
        return array.astype(dtype)
    if widens and have == "i":
        return _widened(array, dtype)
    cast = cast_within_kind(array.astype(np.complex128) if widens else array, dtype, overflows=rounds)
    if want != "i" and not rounds and (changed := (abs(array) > 256) & (cast != array)).any():
        given = np.array(value, object)[changed]  # of which some may be integers
        whole = np.array([isinstance(each, int | np.integer) for each in given])
        _require_same(given[whole], cast[changed][whole])
    return cast


def _converted(value: Any) -> Array:
    if isinstance(value, str | bytes):  # NumPy's fixed-width strings would lose their trailing NULs
        return _strings(np.array(value, object))
    if isinstance(value, _SEQUENCES):
        return _from_sequence(value)
    array = np.asarray(value) if isinstance(value, _NUMBERS) else _from_foreign(value)
    if array.dtype in PLAIN_DTYPES:
        return array
    if array.dtype.kind == "b":
        # Pillow's 1-bit images have 255 for true, which a kernel would add up as 255.
        odd = array.view(np.uint8).max() > 1 if array.size > 4096 else array.tobytes().strip(b"\0\1")
        return np.asarray(array.view(np.uint8) != 0) if odd else array
    return _strings(array) if array.dtype.kind in "SUTO" else array.astype(as_dtype(array.dtype), copy=False)


def _from_sequence(sequence: Any) -> Array:
    shape: list[int] = []
    level: Sequence[Any] = [sequence]
    while (kinds := set(map(type, level))) and all(issubclass(kind, _SEQUENCES) for kind in kinds):
        lengths = set(map(len, level))
        if len(lengths) > 1 or len(shape) == _MAX_RANK or (shape and any(each is sequence for each in level)):
            raise InvalidArgument("the rows of this sequence differ in length, or nest too deep; pad them to one shape")
        shape += lengths
        level = list(itertools.chain.from_iterable(level)) if len(level) > 1 else list(level[0])
    if all(issubclass(kind, _NUMBERS) for kind in kinds):
        array = _from_numbers(level, kinds)
    elif all(issubclass(kind, str | bytes) for kind in kinds):
        array = _strings(np.array(level, object))
    else:
        array = _stack(list(map(as_array, level)))
    if len(shape) + array.ndim - 1 > _MAX_RANK:
        raise InvalidArgument(f"a tensor has at most {_MAX_RANK} axes")
    return array.reshape(*shape, *array.shape[1:])


def _from_numbers(numbers: Sequence[Any], kinds: set[type]) -> Array:
    array = np.array(numbers)
    whole = {kind for kind in kinds if issubclass(kind, int | np.integer | np.bool_)}
    if whole and array.dtype.kind in "fc" and np.any(abs(array) >= 2.0**53):
        integers = np.array([int(each) for each in numbers if type(each) in whole], object)
        if whole == kinds and integers.min() >= 0:
            return integers.astype(np.uint64)
        _require_same(integers, integers.astype(array.dtype))
    return _converted(array)


def _stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    dtypes = {array.dtype for array in arrays}
    if len({array.shape for array in arrays}) > 1:
        raise InvalidArgument("the rows of this sequence differ in shape; pad them to one shape")
    if len(dtypes) > 1:
        if STRING in dtypes or BFLOAT16 in dtypes:
            names = " and ".join(sorted(map(dtype_name, dtypes)))
            raise InvalidArgument(f"a tensor has one dtype, but this has {names}; cast them", "UNSUPPORTED_DTYPE")
        arrays = [_widened(array, np.result_type(*dtypes)) for array in arrays]
    return np.stack(arrays, axis)


def _widened(array: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        wide = array.astype(dtype)
    if kind_of(array.dtype) == "i" and kind_of(dtype) != "i":
        doubtful = abs(wide) >= (256 if dtype.itemsize == 2 else 2**24)  # each integer below is exact
        _require_same(array[doubtful], wide[doubtful])
    return wide


def _require_same(integers: Array, floats: Array) -> None:
    for integer, nearest in zip(integers.tolist(), floats.tolist(), strict=True):
        if integer != nearest:
            raise InvalidArgument(
                f"the integer {integer} would be rounded in {floats.dtype.name}; keep the integers in a tensor of "
                "their own, or cast them first"
            )


def _from_foreign(value: Any) -> Array:
    torch, arrow, pandas, polars, ma = map(sys.modules.get, ("torch", "pyarrow", "pandas", "polars", "numpy.ma"))
    try:
        if torch and isinstance(value, torch.Tensor):
            if value.dtype == torch.bfloat16:  # which NumPy's protocols cannot name
                return np.asarray(value.detach().view(torch.int16).numpy(force=True)).view(BFLOAT16)
            return np.asarray(value.numpy(force=True))
        if ma and ma.is_masked(value):
            raise ValueError("a tensor has no mask; pass .filled(value), or .data and .mask as two tensors")
        if arrow and isinstance(value, arrow.Array | arrow.ChunkedArray | arrow.Tensor):
            return _from_arrow(value, arrow)
        if arrow and isinstance(value, arrow.Table | arrow.RecordBatch):
            return _from_table(value.column_names, value.columns)
        if (pandas and isinstance(value, pandas.DataFrame)) or (polars and isinstance(value, polars.DataFrame)):
            return _from_table(value.columns, [value[name] for name in value.columns])
        if polars and isinstance(value, polars.Series):
            _require_no_nulls(value.null_count())
        elif pandas and isinstance(value, pandas.Series | pandas.Index | pandas.api.extensions.ExtensionArray):
            _require_no_nulls(0 if isinstance(value.dtype, np.dtype) else int(value.isna().sum()))
        if hasattr(value, "__dlpack__") and not hasattr(value, "__array__"):
            return np.from_dlpack(value)
        return np.asarray(value)
    except (TypeError, ValueError, BufferError, RuntimeError, OverflowError) as error:
        raise InvalidArgument(f"this {type(value).__name__} cannot be read as a tensor: {error}") from None


def as_torch(array: Array) -> Any:
    """For a caller that has imported PyTorch. It has no strings, so those become bytes, or lists of them."""
    if array.dtype.kind in "OSUT":
        return array.tolist()
    torch, flags = sys.modules["torch"], array.flags
    if not (flags.writeable and flags.aligned and array.dtype.isnative) or any(step < 0 for step in array.strides):
        array = array.astype(array.dtype if array.dtype.isnative else array.dtype.newbyteorder())
    if array.dtype == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _require_no_nulls(count: int) -> None:
    if count:  # NumPy would turn them into NaN, and a column of integers into floats
        raise ValueError(f"{count} of its values are null; use fill_null or drop_null first")


def _from_table(names: Sequence[object], columns: Sequence[object]) -> Array:
    arrays: list[Array] = []
    try:
        for column in columns:
            arrays.append(as_array(column))
        return _stack(arrays, 1)
    except InvalidArgument as error:
        if len(arrays) < len(columns):
            raise ValueError(f"column {names[len(arrays)]!r}: {error.message}") from None
        raise ValueError(f"{error.message}; an item can be a dict of the columns") from None


def _from_arrow(value: Any, arrow: Any) -> Array:
    if isinstance(value, arrow.Tensor):
        return np.asarray(value.to_numpy())
    if isinstance(value, arrow.ChunkedArray):
        value = value.chunk(0) if value.num_chunks == 1 else value.combine_chunks()
    if arrow.types.is_dictionary(value.type):
        value = value.dictionary_decode()
    _require_no_nulls(value.null_count)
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
            what = f"this {type(item).__name__}"
            if huge := any(type(each) is int and not -(2**63) <= each < 2**64 for each in strings):
                what = "an integer of over 64 bits"
            raise InvalidArgument(
                f"a tensor holds numbers of one dtype, or strings, so it cannot hold {what}; send it as "
                + ("text" if huge else "numbers, text or bytes"),
                "UNSUPPORTED_DTYPE",
            )
    flat = np.empty(len(strings), STRING)
    flat[:] = strings
    return flat.reshape(array.shape)
