"""Functions of one tensor, element by element."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tensorsession._protocol.dtypes import DType
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arithmetic import narrow
from tensorsession_server.kernels.arrays import widened
from tensorsession_server.kernels.registry import (
    BOOL,
    COMPLEX,
    FLOAT,
    INEXACT,
    INTEGER,
    NUMERIC,
    REAL,
    SIGNED,
    Array,
    kernel,
)

_UFUNCS: dict[str, tuple[np.ufunc, Collection[DType]]] = {
    "Abs": (np.absolute, REAL),
    "Acos": (np.arccos, INEXACT),
    "Acosh": (np.arccosh, INEXACT),
    "Asin": (np.arcsin, INEXACT),
    "Asinh": (np.arcsinh, INEXACT),
    "Atan": (np.arctan, INEXACT),
    "Atanh": (np.arctanh, INEXACT),
    "Ceil": (np.ceil, FLOAT),
    "Conj": (np.conjugate, COMPLEX),
    "Cos": (np.cos, INEXACT),
    "Cosh": (np.cosh, INEXACT),
    "Exp": (np.exp, INEXACT),
    "Expm1": (np.expm1, INEXACT),
    "Floor": (np.floor, FLOAT),
    "Inv": (np.reciprocal, INEXACT),
    "Invert": (np.invert, INTEGER),
    "IsFinite": (np.isfinite, FLOAT),
    "IsInf": (np.isinf, FLOAT),
    "IsNan": (np.isnan, FLOAT),
    "Log": (np.log, INEXACT),
    "Log1p": (np.log1p, INEXACT),
    "LogicalNot": (np.logical_not, BOOL),
    "Neg": (np.negative, SIGNED | INEXACT),
    "Reciprocal": (np.reciprocal, INEXACT),
    "Rint": (np.rint, FLOAT),
    "Sign": (np.sign, SIGNED | INEXACT),
    "Sin": (np.sin, INEXACT),
    "Sinh": (np.sinh, INEXACT),
    "Sqrt": (np.sqrt, INEXACT),
    "Square": (np.square, NUMERIC),
    "Tan": (np.tan, INEXACT),
    "Tanh": (np.tanh, INEXACT),
}


def _register_ufunc(op: str, ufunc: np.ufunc, dtypes: Collection[DType]) -> None:
    @kernel(op, dtypes=dtypes, ufuncs=dict.fromkeys(dtypes, ufunc))
    def apply(x: Array) -> Array:
        result: Array = ufunc(x)
        return result


for _op, (_ufunc, _dtypes) in _UFUNCS.items():
    _register_ufunc(_op, _ufunc, _dtypes)


@kernel("Rsqrt", dtypes=INEXACT)
def reciprocal_square_root(x: Array) -> Array:
    return narrow(np.reciprocal(np.sqrt(widened(x))), x.dtype)


@kernel("Sigmoid", dtypes=INEXACT)
def sigmoid(x: Array) -> Array:
    total = 1 + np.exp(-widened(x))
    return narrow(np.reciprocal(total) if x.dtype in COMPLEX else 1 / total, x.dtype)  # dividing is quicker


@kernel("Round", dtypes=REAL, ufuncs=dict.fromkeys(FLOAT, np.rint))
def round_half_to_even(x: Array) -> Array:
    return x if x.dtype in INTEGER else np.rint(x)


@kernel("PopulationCount", dtypes=INTEGER)
def population_count(x: Array) -> Array:
    # NumPy counts the bits of a signed number's magnitude, not those of its two's complement.
    counts: Array = np.bitwise_count(x.view(f"u{x.itemsize}"))
    return counts


@kernel("Real", dtypes=COMPLEX)
def real_part(x: Array) -> Array:
    return x.real.copy()


@kernel("Imag", dtypes=COMPLEX)
def imaginary_part(x: Array) -> Array:
    return x.imag.copy()


@kernel("Angle", dtypes=COMPLEX)
def angle(x: Array) -> Array:
    return np.angle(x)


@kernel("ComplexAbs", dtypes=COMPLEX, ufuncs=dict.fromkeys(COMPLEX, np.absolute))
def complex_abs(x: Array) -> Array:
    magnitude: Array = np.absolute(x)
    return magnitude


@kernel("CheckNumerics", "CheckNumericsV2", dtypes=FLOAT)
def check_numerics(tensor: Array, *, message: bytes = b"") -> Array:
    if np.isfinite(tensor).all():
        return tensor
    found = " and ".join(name for name, test in (("Inf", np.isinf), ("NaN", np.isnan)) if test(tensor).any())
    raise InvalidArgument(f"{quote(message)}: the tensor has {found} values")
