"""String tensors in the layout of `tensor_content`: each length as a varint, and then each string.

Millions are handled in slices, between which other threads get the interpreter.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import Any

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession.errors import InvalidArgument

# What Python spends on a string in an array, besides its bytes.
STRING_OVERHEAD = 48
_SLICE = 16_384

_lengths: dict[int, tuple[int, weakref.ref[Array]]] = {}


def varint(number: int) -> bytes:
    if number < 0x80:
        return bytes((number,))
    encoded = bytearray()
    while number > 0x7F:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def read_varint(data: bytes | memoryview, position: int) -> tuple[int, int]:
    """The number at `position`, and the position after it. IndexError if it is cut off or over 64 bits."""
    number = 0
    for shift in range(0, 64, 7):
        byte = data[position]
        position += 1
        number |= (byte & 0x7F) << shift
        if byte < 0x80:
            return number, position
    raise IndexError("varint too long")


def in_slices(strings: Any) -> Iterator[Sequence[bytes]]:
    """Of an array of any shape, a list, or a repeated field."""
    if isinstance(strings, np.ndarray):
        return (strings.flat[start : start + _SLICE].tolist() for start in range(0, strings.size, _SLICE))
    return (strings[start : start + _SLICE] for start in range(0, len(strings), _SLICE))


def string_array(strings: Sequence[bytes]) -> Array:
    return np.fromiter(chain.from_iterable(in_slices(strings)), object, len(strings))


def total_length(strings: Array) -> int:
    """For an array that nobody writes to. That of a large one is counted once."""
    if strings.size < _SLICE:
        return sum(map(len, strings.flat))
    base = strings.base
    whole = base if type(base) is np.ndarray and base.size == strings.size and strings.flags.forc else strings
    if (known := _lengths.get(key := id(whole))) is None:
        length = sum([sum(map(len, some)) for some in in_slices(whole)])
        known = _lengths[key] = length, weakref.ref(whole, lambda _: _lengths.pop(key, None))
    return known[0]


def join_strings(strings: Sequence[bytes] | Array) -> bytes:
    heads, bodies = [], []
    for some in in_slices(strings):
        lengths = list(map(len, some))
        heads.append(bytes(lengths) if max(lengths) < 0x80 else b"".join(map(varint, lengths)))
        bodies.append(b"".join(some))
    return b"".join(heads + bodies)


def content_of(array: Array) -> Array:
    """An array whose bytes are in the layout of `tensor_content`."""
    return np.frombuffer(join_strings(array), np.uint8) if array.dtype.hasobject else array


def split_strings(content: memoryview, count: int) -> Array:
    runs, position = _read_lengths(content, count)
    if position + (total := sum([sum(run) for run in runs])) != len(content):
        message = f"the {count} strings' lengths add up to {total}, not {len(content) - position} bytes"
        raise InvalidArgument(message, "MALFORMED_TENSOR")
    strings, done = np.empty(count, object), 0
    for run in runs:
        ends = list(accumulate(run, initial=0))
        # Long strings are copied once, and short ones are cut from a copy, which is quicker.
        data = content[position : position + ends[-1]]
        if ends[-1] > 256 * len(run):
            some = [data[start:end].tobytes() for start, end in pairwise(ends)]
        else:
            copied = data.tobytes()
            some = [copied[start:end] for start, end in pairwise(ends)]
        strings[done : done + len(run)] = np.fromiter(some, object, len(run))
        position, done = position + ends[-1], done + len(run)
    return strings


def _read_lengths(content: memoryview, count: int) -> tuple[list[Sequence[int]], int]:
    runs: list[Sequence[int]] = []
    position = 0
    for start in range(0, count, _SLICE):
        wanted = min(_SLICE, count - start)
        if len(short := content[position : position + wanted].tobytes()) == wanted and short.isascii():
            runs.append(short)
            position += wanted
            continue
        runs.append(lengths := list[int]())
        try:
            for _ in range(wanted):
                length, position = read_varint(content, position)
                lengths.append(length)
        except IndexError:
            message = f"tensor_content ends before the lengths of its {count} strings do"
            raise InvalidArgument(message, "MALFORMED_TENSOR") from None
    return runs, position
