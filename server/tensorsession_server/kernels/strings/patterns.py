"""Regular expressions, by RE2. It never backtracks, so one match costs at most the text times the pattern."""

from __future__ import annotations

import functools
import re
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import re2

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument, ResourceExhausted
from tensorsession_server.kernels.registry import AnyArray, Array, kernel
from tensorsession_server.kernels.strings.texts import (
    STRING_OVERHEAD,
    STRINGS,
    Meter,
    scalar_text,
    strings_of,
    texts_of,
)
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes

# RE2 compiles with the interpreter's lock held, and a class such as \pL takes a hundred times as long as a letter.
_MAX_PATTERN_BYTES = 64 * 1024
_MAX_UNICODE_CLASSES = 256
_PATTERN_MEMORY = 4 * 1024 * 1024
# A step is one instruction of a pattern on one byte of text, which takes up to about 10 ns.
_MAX_STEPS = 2**32
_STEPS_ON_LOOP = 2**20
# Replacing every match can take time that grows as the square of the text, so an op must keep up this pace.
_BASE_SECONDS = 5.0
_SECONDS_PER_MATCH = 100e-6
_SECONDS_PER_BYTE = 1e-6

_GROUP_OR_ESCAPE = re.compile(rb"\\(.?)", re.DOTALL)


@functools.lru_cache(maxsize=16)
def _compiled(pattern: bytes) -> Any:
    if len(pattern) > _MAX_PATTERN_BYTES or pattern.lower().count(rb"\p") > _MAX_UNICODE_CLASSES:
        raise InvalidArgument(
            f"pattern {quote(pattern)} has over {_MAX_PATTERN_BYTES} bytes or {_MAX_UNICODE_CLASSES} Unicode "
            "classes; split it into several"
        )
    reserve_bytes(LARGE_BYTES)
    options = re2.Options()
    options.max_mem, options.log_errors = _PATTERN_MEMORY, False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgument(f"pattern {quote(pattern)} is not valid: {quote(error.args[0])}") from None
    finally:
        re2.purge()  # its own cache would keep 128 patterns


class _Allowance:
    """The time that an op may spend on these texts. Work that could be long is sent to the pool."""

    def __init__(self, regex: Any, texts: list[bytes], *, every_match: bool) -> None:
        self._pattern = regex.pattern
        lengths = list(map(len, texts))
        weight = regex.programsize * (1 + regex.groups // 8)
        if weight * max(lengths, default=0) > _MAX_STEPS:
            raise self._refusal()
        passes = sum(length * length // 8 + 256 * length for length in lengths) if every_match else 0
        if weight * (sum(lengths) + passes // 8) + 512 * len(texts) > _STEPS_ON_LOOP:
            reserve_bytes(LARGE_BYTES)
        self._deadline = time.thread_time() + _BASE_SECONDS

    def advance(self, size: int) -> None:
        """Counts one more match, which has dealt with that many bytes."""
        self._deadline += _SECONDS_PER_MATCH + _SECONDS_PER_BYTE * size
        if time.thread_time() > self._deadline:
            raise self._refusal()

    def _refusal(self) -> ResourceExhausted:
        return ResourceExhausted(
            f"pattern {quote(self._pattern)} takes too long on this input; use a simpler one, or shorter strings"
        )


@kernel("StaticRegexFullMatch", dtypes=STRINGS)
def static_full_match(input: Array, *, pattern: bytes) -> AnyArray:
    regex, texts = _compiled(pattern), texts_of(input, 0)
    allowance = _Allowance(regex, texts, every_match=False)
    matches = np.empty(len(texts), bool)
    for position, text in enumerate(texts):
        matches[position] = regex.fullmatch(text) is not None
        allowance.advance(len(text))
    return matches.reshape(input.shape)


@kernel("RegexFullMatch", dtypes=STRINGS)
def full_match(input: Array, pattern: Array) -> AnyArray:
    return static_full_match(input, pattern=scalar_text(pattern, "pattern"))


def _template(rewrite: bytes) -> list[bytes | int]:
    """Literal text and group numbers. As in RE2, it ends at an escape that is neither a digit nor a backslash."""
    reserve_bytes(len(rewrite) * STRING_OVERHEAD)
    parts: list[bytes | int] = []
    for position, piece in enumerate(_GROUP_OR_ESCAPE.split(rewrite)):
        if position % 2 == 0 or piece == b"\\":
            parts.append(piece)
        elif piece.isdigit():
            parts.append(int(piece))
        else:
            break
    return parts


def _matches(regex: Any, text: bytes, allowance: _Allowance) -> Iterator[Any]:
    """As RE2 replaces them: an empty match that touches the one before does not count."""
    position, last_end = 0, -1
    while position <= len(text):
        match = regex.search(text, position)
        allowance.advance((match.end() if match else len(text)) - position)
        if match is None:
            return
        start, end = match.span()
        if start == end == last_end:
            character = text[position : position + 4].decode(errors="surrogateescape")[:1]
            position += len(character.encode(errors="surrogateescape")) or 1
        else:
            yield match
            position = last_end = end


@kernel("StaticRegexReplace", dtypes=STRINGS)
def static_replace(input: Array, *, pattern: bytes, rewrite: bytes, replace_global: bool = True) -> Array:
    regex, template, texts = _compiled(pattern), _template(rewrite), texts_of(input)
    if any(isinstance(part, int) and part > regex.groups for part in template):
        return input  # RE2 replaces nothing if the rewrite names a group that the pattern lacks
    allowance, meter = _Allowance(regex, texts, every_match=replace_global), Meter()

    def replaced(text: bytes) -> bytes:
        result, position = bytearray(), 0
        for match in _matches(regex, text, allowance):
            result += text[position : match.start()]
            for part in template:
                piece = part if isinstance(part, bytes) else match[part] or b""
                meter.add(2 * len(piece) + 8)
                result += piece
            position = match.end()
            if not replace_global:
                break
        return bytes(result) + text[position:]

    return strings_of(map(replaced, texts), input.shape)


@kernel("RegexReplace", dtypes=STRINGS)
def replace(input: Array, pattern: Array, rewrite: Array, *, replace_global: bool = True) -> Array:
    return static_replace(
        input,
        pattern=scalar_text(pattern, "pattern"),
        rewrite=scalar_text(rewrite, "rewrite"),
        replace_global=replace_global,
    )
