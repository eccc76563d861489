"""`tf.Print` and `tf.print`. They run and print nothing, since the server's log is no place for a client's text."""

from __future__ import annotations

import math

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession.errors import InvalidArgument, Unimplemented
from tensorsession_server.kernels.registry import PLAIN, AnyArray, kernel
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import size_of

# Generous, so that formatting many elements, which is slow, goes to the thread pool.
_BYTES_PER_ELEMENT = 200
_ESCAPES = {code: f"\\{code:03o}" for code in (*range(32), 127)} | {
    ord(character): "\\" + letter for character, letter in zip("\n\r\t\"'\\", "nrt\"'\\", strict=True)
}


@kernel("Print", constant_time=True)
def print_and_pass(value: AnyArray, *data: AnyArray) -> AnyArray:
    return value


@kernel("PrintV2")
def print_text(text: AnyArray, *, output_stream: str = "stderr") -> None:
    if output_stream.startswith("file://"):
        raise Unimplemented("printing to a file is refused: it would write the server's files", "UNSUPPORTED_OP")


@kernel("StringFormat")
def string_format(
    *inputs: AnyArray, template: bytes = b"%s", placeholder: bytes = b"%s", summarize: int = 3
) -> AnyArray:
    first, *texts = template.split(placeholder) if placeholder else [template]
    if len(texts) != len(inputs):
        raise InvalidArgument(f"the template has {len(texts)} placeholders, but the op has {len(inputs)} inputs")
    edge = summarize if summarize >= 0 else 2**62
    shown = sum(math.prod(max(1, min(size, 2 * edge)) for size in tensor.shape) for tensor in inputs)
    escaped = 4 * sum(size_of(tensor) for tensor in inputs if tensor.dtype == STRING)
    reserve_bytes(shown * _BYTES_PER_ELEMENT + escaped)
    parts = (_summarized(tensor, edge, 0) + text for tensor, text in zip(inputs, texts, strict=True))
    return np.array(first + b"".join(parts), STRING)


def _summarized(tensor: AnyArray, edge: int, depth: int) -> bytes:
    """The first and the last `edge` entries of each axis."""
    if not tensor.ndim:
        return _element(tensor)
    if not tensor.size:
        return b"[]"
    count = len(tensor)
    places = range(count) if count <= 2 * edge else [*range(edge), None, *range(count - edge, count)]
    gap = b" " if tensor.ndim == 1 else b"\n" * (tensor.ndim - 1) + b" " * (depth + 1)
    entries = (b"..." if place is None else _summarized(tensor[place, ...], edge, depth + 1) for place in places)
    return b"[" + gap.join(entries) + b"]"


def _element(scalar: AnyArray) -> bytes:
    if scalar.dtype not in PLAIN:
        return f"<{dtype_name(scalar.dtype)}>".encode()
    if scalar.dtype == STRING:
        text: bytes = scalar.item()
        return b'"%s"' % text.decode("latin-1").translate(_ESCAPES).encode("latin-1")
    if scalar.dtype.kind in "biu":
        return b"%d" % scalar.item()
    if scalar.dtype.kind == "c":
        return b"(%s%s%sj)" % (_real(scalar.real), b"" if scalar.imag < 0 else b"+", _real(scalar.imag))
    return _real(scalar)


def _real(scalar: AnyArray) -> bytes:
    """With few digits if they give the value back, and else with enough."""
    kind, few, enough = (np.float64, 15, 17) if scalar.itemsize == 8 else (np.float32, 6, 9)
    value = float(scalar)
    return b"%.*g" % (few if kind(f"{value:.{few}g}") == value else enough, value)
