"""Ops that cut strings into tokens, which come out as a sparse matrix."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np

from tensorsession_server.kernels.arrays import require_rank
from tensorsession_server.kernels.ragged.rows import coordinates
from tensorsession_server.kernels.registry import AnyArray, Array, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, STRINGS, scalar_text, strings_of, texts_of
from tensorsession_server.kernels.work import reserve_bytes

_OUTPUTS = ("indices", "values", "shape")
_WHITESPACE = b" \t\n\r\v\f"


def _tokens(texts: list[bytes], split: Callable[[bytes], list[bytes]], cuts: int) -> tuple[AnyArray, Array, AnyArray]:
    reserve_bytes((len(texts) + cuts) * STRING_OVERHEAD)
    rows = list(map(split, texts))
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    shape = np.array([len(rows), lengths.max(initial=0)], np.int64)
    return np.stack(coordinates(lengths), 1), strings_of(itertools.chain.from_iterable(rows)), shape


def _count_of_any(texts: list[bytes], delimiters: bytes) -> int:
    kept = map(bytes.translate, texts, itertools.repeat(None), itertools.repeat(delimiters))
    return sum(map(len, texts)) - sum(map(len, kept))


@kernel("StringSplit", dtypes=STRINGS, output_names=_OUTPUTS)
def split_at_any(input: Array, delimiter: Array, *, skip_empty: bool = True) -> tuple[AnyArray, Array, AnyArray]:
    require_rank(input, 1, "input")
    texts, delimiters = texts_of(input), bytes(set(scalar_text(delimiter, "delimiter")))
    if not delimiters:
        return _tokens(texts, lambda text: [text[at : at + 1] for at in range(len(text))], sum(map(len, texts)))
    first = delimiters[:1]
    all_to_first = bytes.maketrans(delimiters, first * len(delimiters))

    def split(text: bytes) -> list[bytes]:
        tokens = text.translate(all_to_first).split(first)
        return list(filter(None, tokens)) if (skip_empty or not text) and b"" in tokens else tokens

    return _tokens(texts, split, _count_of_any(texts, delimiters))


@kernel("StringSplitV2", dtypes=STRINGS, output_names=_OUTPUTS)
def split_at_separator(input: Array, sep: Array, *, maxsplit: int = -1) -> tuple[AnyArray, Array, AnyArray]:
    require_rank(input, 1, "input")
    texts, separator = texts_of(input), scalar_text(sep, "sep")
    if not maxsplit:
        return _tokens(texts, lambda text: [text], 0)
    if separator:
        cuts = sum(text.count(separator) for text in texts)
        return _tokens(texts, lambda text: text.split(separator, maxsplit), cuts)

    def split(text: bytes) -> list[bytes]:
        tokens = text.split(None, maxsplit)
        return [*tokens, b""] if len(tokens) == maxsplit else tokens  # TensorFlow keeps even an empty remainder

    return _tokens(texts, split, _count_of_any(texts, _WHITESPACE))
