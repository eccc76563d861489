"""Numbers to text, and text to numbers."""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32
from tensorsession_server.kernels.registry import INEXACT, INTEGER, PLAIN, AnyArray, Array, DType, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, STRINGS, strings_of, texts_of
from tensorsession_server.kernels.work import reserve_bytes

_INTEGER = re.compile(rb"([-+]?)0*+(\d{0,20})(?<=\d)")
_DECIMAL = re.compile(rb"[-+]?((\d++\.?\d*+|\.\d++)(e[-+]?\d++)?|inf|infinity|nan)", re.IGNORECASE)
_HEXADECIMAL = re.compile(rb"[-+]?0x([\da-f]++\.?[\da-f]*+|\.[\da-f]++)(p[-+]?\d++)?", re.IGNORECASE)
_MAX_WIDTH = 2**20


def _float_writer(flag: str, width: str, precision: int, letter: str) -> Callable[[float], bytes]:
    form = f"%{flag}{width}{f'.{precision}' if precision >= 0 else ''}{letter}".encode()
    unpadded = f"%{flag.strip('0')}{width}{letter}".encode()  # C does not put zeros before "inf"
    return lambda number: (form if math.isfinite(number) else unpadded) % number


@kernel("AsString", dtypes=PLAIN)
def as_string(
    input: Array,
    *,
    precision: int = -1,
    scientific: bool = False,
    shortest: bool = False,
    width: int = -1,
    fill: Literal["", " ", "+", "-", "0", "#"] = "",
) -> AnyArray:
    if input.dtype not in INEXACT and (scientific or shortest or precision >= 0):
        raise InvalidArgument(f"precision, scientific and shortest are for floats, not {dtype_name(input.dtype)}")
    if scientific and shortest:
        raise InvalidArgument("choose one of scientific and shortest")
    if max(width, precision) > _MAX_WIDTH:
        raise InvalidArgument(f"width and precision may be at most {_MAX_WIDTH}")
    reserve_bytes(input.size * 2 * (STRING_OVERHEAD + max(width, 0) + max(precision, 0)))
    digits = str(width) if width > 0 else ""
    write_float = _float_writer(fill, digits, precision, "g" if shortest else "e" if scientific else "f")
    items: list[Any] = input.reshape(-1).tolist()
    if input.dtype == STRING:
        texts = map(f"%{fill}{digits}s".encode().__mod__, texts_of(input))
    elif input.dtype.kind == "b":
        texts = map((b"false", b"true").__getitem__, items)
    elif input.dtype in INTEGER:
        flag = fill.strip("+ ") if input.dtype.kind == "u" else fill
        texts = map(f"%{flag}{digits}d".encode().__mod__, items)
    elif input.dtype.kind == "c":
        return strings_of((b"(%s,%s)" % (write_float(z.real), write_float(z.imag)) for z in items), input.shape)
    else:
        texts = map(write_float, items)
    return strings_of(texts, input.shape)


def number_in(field: bytes, dtype: DType) -> Any:
    """Of a field in a CSV or vocabulary file."""
    try:
        if b"_" in field:  # which only Python allows
            raise ValueError
        if dtype.kind == "f":
            return float.fromhex(field.decode()) if b"x" in field.lower() else float(field)
        number, limit = int(field), 1 << 8 * dtype.itemsize - 1
        if -limit <= number < limit:
            return number
    except (ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{quote(field)} is not a valid {dtype.name}")


def _parse_float(text: bytes) -> float | None:
    if _DECIMAL.fullmatch(text):
        return float(text)
    if not _HEXADECIMAL.fullmatch(text):
        return None
    try:
        return float.fromhex(text.decode())
    except OverflowError:
        return -math.inf if text.startswith(b"-") else math.inf


@kernel("StringToNumber", dtypes=STRINGS)
def string_to_number(string_tensor: Array, *, out_type: DType = FLOAT32) -> AnyArray:
    if out_type.kind not in "iuf":
        raise InvalidArgument(f"out_type must be an integer or a float, not {dtype_name(out_type)}")
    allowed = range(np.iinfo(out_type).min, np.iinfo(out_type).max + 1) if out_type in INTEGER else None

    def parse(text: bytes) -> float:
        if allowed is None:
            if (number := _parse_float(text.strip())) is not None:
                return number
        elif (match := _INTEGER.fullmatch(text.strip())) and (whole := int(match[1] + b"0" + match[2])) in allowed:
            return whole
        raise InvalidArgument(f"{quote(text)} is not a number of type {dtype_name(out_type)}")

    return np.array(list(map(parse, texts_of(string_tensor))), out_type).reshape(string_tensor.shape)
