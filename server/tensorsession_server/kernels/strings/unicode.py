"""Ops between encoded text and code points."""

from __future__ import annotations

import codecs
import itertools
import re
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from tensorsession._protocol.text import quote
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.arrays import INT64, require_index_dtype, require_rank
from tensorsession_server.kernels.ragged.rows import check_splits, splits_of
from tensorsession_server.kernels.registry import AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.strings.texts import STRING_OVERHEAD, STRINGS, strings_of, texts_of
from tensorsession_server.kernels.work import reserve_bytes

Errors: TypeAlias = Literal["strict", "replace", "ignore"]
OutputEncoding: TypeAlias = Literal["UTF-8", "UTF-16-BE", "UTF-32-BE"]

_BYTES_PER_CHARACTER = 48
_LAST_CHARACTER = 0x10FFFF
_SURROGATES = 0xD800
# By a name's letters and digits. Python has other codecs too, but some are no encodings, or take quadratic time.
_CODECS = {
    re.sub("[-_]", "", name): name
    for name in (
        *("utf-8", "utf-16", "utf-16-be", "utf-16-le", "utf-32", "utf-32-be", "utf-32-le", "ascii", "us-ascii"),
        *("latin-1", "shift_jis", "sjis", "euc-jp", "euc-kr", "gbk", "gb2312", "gb18030", "big5", "koi8-r"),
        *(f"iso-8859-{number}" for number in (*range(1, 12), 13, 14, 15)),
        *(f"{prefix}{number}" for prefix in ("windows-", "cp") for number in range(1250, 1259)),
    )
}


def _mark_malformed(error: UnicodeError) -> tuple[str, int]:
    """Valid text has no surrogates, so one can stand for malformed bytes, and say how many there were."""
    assert isinstance(error, UnicodeDecodeError)
    return chr(_SURROGATES + error.end - error.start), error.end


codecs.register_error("tensorsession.mark", _mark_malformed)


class _Decoded(NamedTuple):
    splits: AnyArray
    characters: AnyArray
    starts: AnyArray


def _is_surrogate(characters: AnyArray) -> AnyArray:
    surrogate: AnyArray = characters >> 11 == _SURROGATES >> 11
    return surrogate


def _require_character(replacement: int) -> None:
    if not 0 <= replacement <= _LAST_CHARACTER or 0xD800 <= replacement <= 0xDFFF:
        raise InvalidArgument(f"replacement_char must be a Unicode character, but is {replacement}")


def _decode(strings: Array, encoding: str, errors: Errors, replacement: int, replace_controls: bool) -> _Decoded:
    codec = _CODECS.get(re.sub("[^a-z0-9]", "", encoding.lower()))
    if codec is None:
        raise InvalidArgument(f"input_encoding {quote(encoding)} is not known; use UTF-8, UTF-16, UTF-32 or Latin-1")
    _require_character(replacement)
    texts = texts_of(strings, _BYTES_PER_CHARACTER)
    unmarked = f"{codec}-be" if codec in ("utf-16", "utf-32") else codec  # big-endian unless a byte order mark says
    mark = "\ufeff".encode(unmarked) if unmarked != codec else b""
    marked = [bool(mark) and text.startswith((mark, mark[::-1])) for text in texts]
    rows = [
        text.decode(codec if has else unmarked, "tensorsession.mark") for text, has in zip(texts, marked, strict=True)
    ]
    splits = splits_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    characters = np.frombuffer("".join(rows).encode("utf-32-le", "surrogatepass"), "<i4")

    malformed = _is_surrogate(characters)
    distinct, which = np.unique(characters, return_inverse=True)
    sizes = np.array([len(chr(code).encode(unmarked, "replace")) for code in distinct.tolist()], np.int64)[which]
    sizes[malformed] = characters[malformed] - _SURROGATES
    sizes[splits[:-1][np.array(marked, bool) & (np.diff(splits) > 0)]] += len(mark)
    offsets = splits_of(sizes)
    starts = offsets[:-1] - np.repeat(offsets[splits[:-1]], np.diff(splits))

    bad = malformed | (characters < 0x20) if replace_controls else malformed
    if errors == "strict" and bad.any():
        text = texts[np.searchsorted(splits, bad.argmax(), "right") - 1]
        raise InvalidArgument(f"{quote(text)} is not valid {codec}; set errors to 'replace' or 'ignore' to let it pass")
    if errors == "ignore":
        return _Decoded(splits_of(~bad)[splits], characters[~bad], starts[~bad])
    return _Decoded(splits, np.where(bad, np.int32(replacement), characters), starts)


def _encode(characters: AnyArray, splits: AnyArray, encoding: str) -> Array:
    reserve_bytes(characters.size * 16 + splits.size * STRING_OVERHEAD)
    text = characters.astype("<i4").tobytes().decode("utf-32-le")
    return strings_of(text[start:stop].encode(encoding) for start, stop in itertools.pairwise(splits.tolist()))


@kernel("UnicodeDecodeWithOffsets", dtypes=STRINGS, output_names=("row_splits", "char_values", "char_to_byte_starts"))
def decode_with_offsets(
    input: Array,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: DType = INT64,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    require_index_dtype(Tsplits, "Tsplits")
    splits, characters, starts = _decode(input, input_encoding, errors, replacement_char, replace_control_characters)
    return splits.astype(Tsplits), characters, starts


@kernel("UnicodeDecode", dtypes=STRINGS, output_names=("row_splits", "char_values"))
def decode(
    input: Array,
    *,
    input_encoding: str,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
    Tsplits: DType = INT64,
) -> tuple[AnyArray, AnyArray]:
    require_index_dtype(Tsplits, "Tsplits")
    splits, characters, _ = _decode(input, input_encoding, errors, replacement_char, replace_control_characters)
    return splits.astype(Tsplits), characters


@kernel("UnicodeTranscode", dtypes=STRINGS)
def transcode(
    input: Array,
    *,
    input_encoding: str,
    output_encoding: OutputEncoding,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
    replace_control_characters: bool = False,
) -> Array:
    splits, characters, _ = _decode(input, input_encoding, errors, replacement_char, replace_control_characters)
    return _encode(characters, splits, output_encoding).reshape(input.shape)


@kernel("UnicodeEncode")
def encode(
    input_values: Index,
    input_splits: Index,
    *,
    output_encoding: OutputEncoding,
    errors: Errors = "replace",
    replacement_char: int = 0xFFFD,
) -> AnyArray:
    require_rank(input_values, 1, "input_values")
    check_splits(input_splits, len(input_values))
    _require_character(replacement_char)
    bad = (input_values < 0) | (input_values > _LAST_CHARACTER) | _is_surrogate(input_values)
    if errors == "strict" and bad.any():
        raise InvalidArgument(f"{input_values[bad.argmax()]} is not a Unicode character")
    if errors == "ignore":
        return _encode(input_values[~bad], splits_of(~bad)[input_splits], output_encoding)
    return _encode(np.where(bad, replacement_char, input_values), input_splits, output_encoding)
