"""Comma-separated values (RFC 4180), from strings or from files."""

from __future__ import annotations

import contextlib
import io
import re
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import Error, InvalidArgument
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, INT32, INT64, int_list
from tensorsession_server.kernels.data import records
from tensorsession_server.kernels.data.batching import flag
from tensorsession_server.kernels.data.dataset import variant_of
from tensorsession_server.kernels.data.file_datasets import from_files, text_of
from tensorsession_server.kernels.data.mapping import before_settings
from tensorsession_server.kernels.io.files import Files, shown
from tensorsession_server.kernels.registry import AnyArray, Index, kernel
from tensorsession_server.kernels.strings.numbers import number_in
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import reserve_bytes
from tensorsession_server.memory.values import size_of
from tensorsession_server.resources.elements import Element

_TYPES = (FLOAT32, FLOAT64, INT32, INT64, STRING)
_FIELD_BYTES = 64
_NOT_BARE = re.compile(rb'["\r\n]')
_LINE_BREAK = re.compile(rb"[\r\n]")


class _Unclosed(InvalidArgument):
    """A record ends within quotes. In a file, it goes on in the next line."""


class _Format:
    def __init__(self, delimiter: bytes, quotes: bool, missing: bytes, defaults: Sequence[Array]) -> None:
        if len(delimiter) != 1:
            raise InvalidArgument(f"field_delim must be one byte, not {quote(delimiter)}")
        for position, default in enumerate(defaults):
            if default.dtype not in _TYPES or default.ndim > 1 or default.size > 1:
                raise InvalidArgument(
                    f"default {position} must be one or no float32, float64, int32, int64 or string, but is "
                    f"{dtype_name(default.dtype)} of shape {default.shape}"
                )
        self._delimiter, self._quotes, self._missing = delimiter, quotes, missing
        self.dtypes = [default.dtype for default in defaults]
        self._defaults = [default.item() if default.size else None for default in defaults]

    def split(self, record: bytes) -> list[bytes]:
        reserve_bytes(2 * len(record) + _FIELD_BYTES * record.count(self._delimiter))
        if not (_NOT_BARE if self._quotes else _LINE_BREAK).search(record):
            return record.split(self._delimiter)
        fields, start = [], 0
        while start <= len(record):
            if self._quotes and record.startswith(b'"', start):
                end = record.find(b'"', start + 1)
                while end >= 0 and record.startswith(b'""', end):
                    end = record.find(b'"', end + 2)
                if end < 0:
                    raise _Unclosed("a quoted field has no closing quote")
                if record[end + 1 : end + 2] not in (b"", self._delimiter):
                    raise InvalidArgument("a quote within a quoted field must be doubled")
                fields.append(record[start + 1 : end].replace(b'""', b'"'))
                start = end + 2
            else:
                end = record.find(self._delimiter, start)
                fields.append(record[start : end if end >= 0 else None])
                if (_NOT_BARE if self._quotes else _LINE_BREAK).search(fields[-1]):
                    raise InvalidArgument("a field that holds a quote or a line break must be quoted")
                start += len(fields[-1]) + 1
        return fields

    def values(self, fields: Sequence[bytes]) -> list[Any]:
        if len(fields) != len(self.dtypes):
            raise InvalidArgument(f"there are {len(fields)} fields, but {len(self.dtypes)} record_defaults")
        values = []
        for field, dtype, default in zip(fields, self.dtypes, self._defaults, strict=True):
            if field and field != self._missing:
                values.append(field if dtype.hasobject else number_in(field, dtype))
            elif default is None:
                raise InvalidArgument(f"field {len(values)} is missing, and has no default")
            else:
                values.append(default)
        return values

    def records_in(self, text: TextIO) -> Iterator[list[bytes] | Error]:
        while line := records.read_line(text).encode("latin-1"):
            pieces = [line]
            try:
                try:
                    yield self.split(line.rstrip(b"\r\n"))
                except _Unclosed:
                    self._read_to_closing_quote(text, pieces)
                    yield self.split(b"".join(pieces).rstrip(b"\r\n"))
            except InvalidArgument as error:
                yield InvalidArgument(error.message)

    def _read_to_closing_quote(self, text: TextIO, pieces: list[bytes]) -> None:
        meter = Meter()
        while line := records.read_line(text).encode("latin-1"):
            pieces.append(line)
            meter.add(2 * len(line) + _FIELD_BYTES)
            with contextlib.suppress(_Unclosed):
                self.split(b'"' + line.rstrip(b"\r\n"))
                return


def _require_columns(columns: Sequence[int], name: str) -> None:
    if any(first >= second for first, second in zip([-1, *columns], columns, strict=False)):
        raise InvalidArgument(f"{name} must be 0 or more, and strictly increasing")


def _selected(fields: list[bytes], columns: Sequence[int]) -> list[bytes]:
    return [fields[column] for column in columns if column < len(fields)] if columns else fields


@kernel("DecodeCSV", outputs="OUT_TYPE")
def decode_csv(
    records: AnyArray,
    *record_defaults: AnyArray,
    field_delim: bytes = b",",
    use_quote_delim: bool = True,
    na_value: bytes = b"",
    select_cols: tuple[int, ...] = (),
) -> list[AnyArray]:
    if records.dtype != STRING:
        raise InvalidArgument(f"records must be strings, not {dtype_name(records.dtype)}", "WRONG_DTYPE")
    form = _Format(field_delim, use_quote_delim, na_value, record_defaults)
    _require_columns(select_cols, "select_cols")
    reserve_bytes(8 * size_of(records) + _FIELD_BYTES * records.size * (4 + len(record_defaults)))
    rows = []
    for record in records.flat:
        try:
            rows.append(form.values(_selected(form.split(record), select_cols) if record else []))
        except InvalidArgument as error:
            raise InvalidArgument(f"record {len(rows)}: {error.message}") from None
    return [
        np.array([row[place] for row in rows], dtype).reshape(records.shape) for place, dtype in enumerate(form.dtypes)
    ]


@kernel("CSVDatasetV2")
def csv_dataset_v2(
    filenames: AnyArray,
    compression_type: AnyArray,
    buffer_size: Index,
    header: AnyArray,
    field_delim: AnyArray,
    use_quote_delim: AnyArray,
    na_value: AnyArray,
    select_cols: Index,
    *operands: AnyArray,
) -> AnyArray:
    defaults, (exclude_cols,) = before_settings(operands, 1)
    bits, has_header = records.window_bits(text_of(compression_type, "compression_type")), flag(header, "header")
    delimiter, quotes = text_of(field_delim, "field_delim"), flag(use_quote_delim, "use_quote_delim")
    form = _Format(delimiter, quotes, text_of(na_value, "na_value"), defaults)
    selected, excluded = int_list(select_cols, "select_cols"), int_list(exclude_cols, "exclude_cols")
    _require_columns(selected, "select_cols")
    _require_columns(excluded, "exclude_cols")
    if selected and (excluded or len(selected) != len(defaults)):
        raise InvalidArgument("select_cols needs a default for each column, and cannot go with exclude_cols")
    unwanted = set(excluded)

    def element_of(fields: list[bytes] | Error) -> Element:
        if isinstance(fields, Error):
            raise fields
        if unwanted:
            fields = [field for column, field in enumerate(fields) if column not in unwanted]
        return tuple(map(np.array, form.values(_selected(fields, selected)), form.dtypes))

    def read(files: Files, _: int, path: bytes) -> Iterator[Element | Error]:
        with records.opened(files, path, bits) as stream:
            # As text, so that a lone carriage return ends a line too. Latin-1 keeps every byte as it is.
            rows = form.records_in(io.TextIOWrapper(stream, "latin-1", newline=""))
            if has_header and not isinstance(next(rows, None), list):
                raise InvalidArgument("its header is missing or malformed")
            for number, fields in enumerate(rows):
                try:
                    yield element_of(fields)
                except InvalidArgument as error:
                    yield InvalidArgument(f"file {shown(path)}, record {number}: {error.message}")

    return variant_of(from_files(filenames, read, defaults))


@kernel("CSVDataset", "ExperimentalCSVDataset")
def csv_dataset(filenames: AnyArray, *operands: AnyArray) -> AnyArray:
    return csv_dataset_v2(filenames, *operands, np.empty(0, INT64))
