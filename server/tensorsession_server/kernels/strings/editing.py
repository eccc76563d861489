"""Ops that measure or change each string by itself."""

from __future__ import annotations

import base64
import binascii
from typing import Literal, TypeAlias

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.arithmetic import require_same_shape, reserve_broadcast
from tensorsession_server.kernels.registry import AnyArray, Array, Index, kernel
from tensorsession_server.kernels.strings.texts import STRINGS, Meter, mapped, require_strings, strings_of, texts_of
from tensorsession_server.kernels.work import reserve_bytes

Unit: TypeAlias = Literal["BYTE", "UTF8_CHAR"]

_CONTINUATION_BYTES = bytes(range(0x80, 0xC0))
# A str takes up to four bytes for a character, and a change of case makes another.
_BYTES_FOR_UNICODE = 12


@kernel("StringLower", dtypes=STRINGS)
def lower(input: Array, *, encoding: Literal["", "utf-8"] = "") -> Array:
    if encoding:
        return mapped(lambda text: text.decode(errors="replace").lower().encode(), input, _BYTES_FOR_UNICODE)
    return mapped(bytes.lower, input)


@kernel("StringUpper", dtypes=STRINGS)
def upper(input: Array, *, encoding: Literal["", "utf-8"] = "") -> Array:
    if encoding:
        return mapped(lambda text: text.decode(errors="replace").upper().encode(), input, _BYTES_FOR_UNICODE)
    return mapped(bytes.upper, input)


@kernel("StringStrip", dtypes=STRINGS)
def strip(input: Array) -> Array:
    return mapped(bytes.strip, input)


@kernel("StringLength", dtypes=STRINGS)
def length(input: Array, *, unit: Unit = "BYTE") -> AnyArray:
    texts = texts_of(input, unit != "BYTE")
    if unit != "BYTE":
        texts = [text.translate(None, _CONTINUATION_BYTES) for text in texts]
    return np.fromiter(map(len, texts), np.int32, len(texts)).reshape(input.shape)


def _character_bounds(text: bytes) -> AnyArray:
    """Where each character of UTF-8 starts, and then where the last ends."""
    starts = np.frombuffer(text + b"\0", np.uint8) & 0xC0 != 0x80
    starts[0] = True
    return np.flatnonzero(starts)


@kernel("Substr")
def substring(input: AnyArray, pos: Index, count: Index, *, unit: Unit = "BYTE") -> AnyArray:
    require_strings(input, "input")
    require_same_shape(pos=pos, len=count)
    shape = reserve_broadcast(input.shape, pos.shape, input.dtype)
    if pos.ndim and pos.shape != input.shape and len(shape) > 2:
        raise Unimplemented(f"as in TensorFlow, pos and len broadcast only up to rank 2, but the shape is {shape}")
    texts = texts_of(np.broadcast_to(input, shape), 0)
    if unit != "BYTE":
        reserve_bytes(16 * max(map(len, texts), default=0))
    meter = Meter()
    # One string is often cut at many places.
    measured, bounds = b"", _character_bounds(b"")

    def cut(text: bytes, start: int, size: int) -> bytes:
        nonlocal measured, bounds
        by_character = unit != "BYTE"
        if by_character and text is not measured:
            meter.add(len(text) + 256)
            measured, bounds = text, _character_bounds(text)
        total = len(bounds) - 1 if by_character else len(text)
        if not -total <= start <= total:
            raise InvalidArgument(f"pos is {start}, which is outside {quote(text)} of length {total}")
        start += total if start < 0 else 0
        stop = total if size < 0 and not by_character else min(total, start + max(size, 0))
        meter.add(stop - start)
        return text[bounds[start] : bounds[stop]] if by_character else text[start:stop]

    starts, sizes = (np.broadcast_to(numbers, shape).reshape(-1).tolist() for numbers in (pos, count))
    return strings_of(map(cut, texts, starts, sizes), shape)


@kernel("EncodeBase64", dtypes=STRINGS)
def encode_base64(input: Array, *, pad: bool = False) -> Array:
    return mapped(lambda text: base64.urlsafe_b64encode(text).rstrip(b"" if pad else b"="), input, 2)


def _from_base64(text: bytes) -> bytes:
    if b"+" not in text and b"/" not in text:
        padded = text if b"=" in text else text + b"=" * (-len(text) % 4)
        try:
            return base64.b64decode(padded, b"-_", validate=True)
        except binascii.Error:
            pass
    raise InvalidArgument(f"{quote(text)} is not web-safe base64, which has '-' and '_' in place of '+' and '/'")


@kernel("DecodeBase64", dtypes=STRINGS)
def decode_base64(input: Array) -> Array:
    return mapped(_from_base64, input, 2)
