"""Reads ONNX Runtime's errors, which differ only in their text."""

from __future__ import annotations

import re

from tensorsession._protocol.text import quote

_OUT_OF_MEMORY = re.compile(r"bad_alloc|MemoryError|Failed to allocate|Cannot allocate memory|Arena alloc failed")
# Its code for the error, and the place in its C++ source with the function's signature.
_NOISE = re.compile(r"(\w+: )?\[ONNXRuntimeError\] : \d+ : \w+ : |/\S+\.(cc|h):\d+ ([^(]*::[^(]*\([^)]*\)( const)? )?")


def is_out_of_memory(text: str) -> bool:
    return _OUT_OF_MEMORY.search(text) is not None


def readable(text: str) -> str:
    """Safe to echo, though it may quote the model."""
    return quote(_NOISE.sub("", " ".join(text[:2000].split())), 500)
