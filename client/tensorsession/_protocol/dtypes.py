"""The element types, as NumPy and the wire name them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from tensorsession.errors import InvalidArgument
from tensorsession.v1 import tensor_pb2 as pb

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
STRING: DType = np.dtype(object)
# Records of one object: distinct from STRING and from each other, yet NumPy can reshape, stack and gather them.
RESOURCE: DType = np.dtype([("resource", object)])
VARIANT: DType = np.dtype([("variant", object)])

FROM_WIRE: dict[int, DType] = {
    pb.DT_FLOAT: np.dtype("float32"),
    pb.DT_DOUBLE: np.dtype("float64"),
    pb.DT_HALF: np.dtype("float16"),
    pb.DT_BFLOAT16: BFLOAT16,
    pb.DT_INT8: np.dtype("int8"),
    pb.DT_INT16: np.dtype("int16"),
    pb.DT_INT32: np.dtype("int32"),
    pb.DT_INT64: np.dtype("int64"),
    pb.DT_UINT8: np.dtype("uint8"),
    pb.DT_UINT16: np.dtype("uint16"),
    pb.DT_UINT32: np.dtype("uint32"),
    pb.DT_UINT64: np.dtype("uint64"),
    pb.DT_COMPLEX64: np.dtype("complex64"),
    pb.DT_COMPLEX128: np.dtype("complex128"),
    pb.DT_BOOL: np.dtype("bool"),
    pb.DT_STRING: STRING,
    pb.DT_RESOURCE: RESOURCE,
    pb.DT_VARIANT: VARIANT,
}
TO_WIRE: dict[DType, Any] = {dtype: number for number, dtype in FROM_WIRE.items()}

_SPECIAL_NAMES = {STRING: "string", RESOURCE: "resource", VARIANT: "variant"}
_BY_NAME = {name: dtype for dtype, name in _SPECIAL_NAMES.items()} | {"bfloat16": BFLOAT16}
_SUPPORTED = "bool, int8 to int64, uint8 to uint64, float16 to float64, bfloat16, complex64, complex128 or string"


def dtype_name(dtype: DType) -> str:
    return _SPECIAL_NAMES.get(dtype) or dtype.name


def dtype_from_wire(number: int) -> DType:
    dtype = FROM_WIRE.get(number)
    if dtype is None:
        name = pb.DataType.Name(number) if number in pb.DataType.values() else number
        raise InvalidArgument(f"dtype {name} is not supported; use {_SUPPORTED}", "UNSUPPORTED_DTYPE")
    return dtype


def as_dtype(given: object) -> DType:
    """The dtype that a user means by a name, a NumPy dtype or a Python type."""
    if isinstance(given, str):
        given = given.strip()
        given = given.lower() if len(given) > 3 else given  # NumPy's short codes, such as "U", have a case
        given = _BY_NAME.get(given, given)
    try:
        dtype: DType | None = None if given is None else np.dtype(given)  # type: ignore[call-overload]
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is not None:
        dtype = STRING if dtype.kind in "SUT" else dtype if dtype.isnative else dtype.newbyteorder("=")
        if dtype in TO_WIRE:
            return FROM_WIRE[TO_WIRE[dtype]]
    raise InvalidArgument(f"dtype {given!r} is not supported; use {_SUPPORTED}", "UNSUPPORTED_DTYPE")


def kind_of(dtype: DType) -> str:
    """NumPy's letter for the kind, with bfloat16 a float and the unsigned types integers."""
    return "f" if dtype == BFLOAT16 else "i" if dtype.kind == "u" else dtype.kind


def cast_within_kind(array: Array, dtype: DType, *, overflows: bool = False) -> Array:
    """Casts a feed: float64 to float32, or int64 to int32 if every value fits, but never a float to an integer."""
    if array.dtype == dtype:
        return array
    kind = kind_of(dtype)
    if kind_of(array.dtype) != kind or kind not in "ifc":
        raise InvalidArgument(
            f"a tensor of {dtype_name(array.dtype)} was given where {dtype_name(dtype)} is needed; cast it first"
        )
    if kind == "i" and array.size:
        bounds = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not bounds.min <= extreme <= bounds.max:
                raise InvalidArgument(f"the value {extreme} does not fit in {dtype.name}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(dtype)
    if kind != "i" and not overflows and np.isinf(cast).any() and (lost := np.isinf(cast) & ~np.isinf(array)).any():
        raise InvalidArgument(f"the value {array[lost][0]} does not fit in {dtype.name}; use a wider dtype, or clip it")
    return cast
