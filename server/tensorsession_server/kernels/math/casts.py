"""Changes of dtype."""

from __future__ import annotations

import numpy as np

from tensorsession._protocol.dtypes import DType, dtype_name
from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arithmetic import float_format
from tensorsession_server.kernels.arrays import INT64, widened
from tensorsession_server.kernels.registry import BOOL, COMPLEX, INEXACT, INTEGER, NUMERIC, AnyArray, Array, kernel
from tensorsession_server.kernels.work import reserve

_CASTABLE = NUMERIC | BOOL


@kernel("Cast")
def cast(x: AnyArray, *, DstT: DType, SrcT: DType | None = None, Truncate: bool = False) -> Array:
    source = x.dtype
    if SrcT is not None and source != SrcT:
        raise InvalidArgument(f"the input is {dtype_name(source)}, but SrcT is {dtype_name(SrcT)}")
    if source == DstT:
        return x
    if source not in _CASTABLE or DstT not in _CASTABLE:
        raise Unimplemented(f"there is no cast from {dtype_name(source)} to {dtype_name(DstT)}")
    if DstT.itemsize > source.itemsize:
        reserve((x.size,), DstT)
    if Truncate and source in INEXACT and DstT in INEXACT:
        x = _drop_low_bits(x, float_format(DstT).nmant)
    if source in COMPLEX and DstT not in COMPLEX:
        x = x.real
    if source in INEXACT and DstT in INTEGER:
        # Values out of range wrap, as C's casts do on x86. Left to NumPy, bfloat16 and uint32 would differ.
        x = widened(x).astype(INT64) if DstT == np.uint32 else widened(x)
    return x.astype(DstT)


def _drop_low_bits(x: Array, mantissa_bits: int) -> Array:
    """Rounds toward zero, to that many bits."""
    excess = float_format(x.dtype).nmant - mantissa_bits
    if excess <= 0:
        return x
    parts = x.ravel().view(x.real.dtype)
    bits = parts.view(f"u{parts.itemsize}") >> excess << excess
    # A NaN whose payload is all in the low bits would become infinite.
    return np.where(np.isnan(parts), parts, bits.view(parts.dtype)).view(x.dtype).reshape(x.shape)


@kernel("Bitcast", dtypes=_CASTABLE)
def bitcast(x: Array, *, type: DType) -> Array:
    """A narrower type adds a last dimension, and a wider one consumes it."""
    if type not in NUMERIC:
        raise InvalidArgument(f"there is no bitcast to {dtype_name(type)}")
    shape = x.shape
    if type.itemsize < x.itemsize:
        shape = (*shape, x.itemsize // type.itemsize)
        reserve(shape, type)
    elif type.itemsize > x.itemsize:
        ratio = type.itemsize // x.itemsize
        if shape[-1:] != (ratio,):
            raise InvalidArgument(
                f"a bitcast from {dtype_name(x.dtype)} to {dtype_name(type)} needs a last dimension of {ratio}, "
                f"but the input has shape {shape}"
            )
        shape = shape[:-1]
    return np.require(x.ravel().view(type), requirements="A").reshape(shape)
