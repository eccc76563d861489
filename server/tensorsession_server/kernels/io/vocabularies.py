"""Vocabulary files: filling a table from one, and the ops by which a warm start follows a change of vocabulary."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

import numpy as np

from tensorsession._protocol.dtypes import STRING, dtype_name
from tensorsession._protocol.text import quote
from tensorsession.errors import FailedPrecondition, InvalidArgument, OutOfRange, Unimplemented
from tensorsession_server.kernels.arrays import FLOAT32, FLOAT64, INT32, INT64, empty, require_rank, require_shape
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.io import bundle
from tensorsession_server.kernels.io.access import one_string, read_tensors, with_files
from tensorsession_server.kernels.io.files import Files, file_errors, shown
from tensorsession_server.kernels.registry import AnyArray, Array, DType, Index, kernel
from tensorsession_server.kernels.stateful.references import both_forms, resolve_either
from tensorsession_server.kernels.stateful.tables import initialize_table
from tensorsession_server.kernels.strings.numbers import number_in
from tensorsession_server.kernels.strings.texts import Meter
from tensorsession_server.kernels.work import reserve
from tensorsession_server.resources.table import Table

_WHOLE_LINE, _LINE_NUMBER = -2, -1
_PIECE_BYTES = 64 * 1024
# What Python spends on a line, its fields, and their places in lists.
_BYTES_PER_LINE = 200


def _lines(files: Files, path: bytes) -> Iterator[bytes]:
    """As in TensorFlow, a carriage return is dropped wherever it is."""
    meter, unfinished = Meter(), list[bytes]()
    with files.open(path) as file, file_errors("read", path):
        while piece := file.read(_PIECE_BYTES):
            meter.add(2 * len(piece) + _BYTES_PER_LINE * piece.count(b"\n"))
            *lines, rest = piece.replace(b"\r", b"").split(b"\n")
            if lines:
                lines[0], unfinished = b"".join([*unfinished, lines[0]]), []
            unfinished.append(rest)
            yield from lines
    if any(unfinished):
        yield b"".join(unfinished)


def _vocabulary(files: Files, path: bytes, size: int) -> list[bytes]:
    """The first `size` lines, or with -1 all of them."""
    if size < -1:
        raise InvalidArgument(f"a vocabulary's size must be -1 or more, but is {size}", "BAD_ATTRIBUTE")
    lines = list(itertools.islice(_lines(files, path), None if size == -1 else size))
    if len(lines) < size:
        raise InvalidArgument(f"vocabulary {shown(path)} has {len(lines)} lines, but its size is given as {size}")
    if not lines:
        raise OutOfRange(f"vocabulary {shown(path)} is empty")  # TensorFlow's status
    if b"" in lines:
        raise InvalidArgument(f"line {lines.index(b'') + 1} of vocabulary {shown(path)} is empty; remove it")
    return lines


def _require_column_type(index: int, dtype: DType, name: str) -> None:
    allowed = {_LINE_NUMBER: (INT64,), _WHOLE_LINE: (INT32, INT64, STRING)}
    if index < _WHOLE_LINE or dtype not in allowed.get(index, (INT32, INT64, FLOAT32, FLOAT64, STRING)):
        raise InvalidArgument(
            f"{name} {index} cannot give {dtype_name(dtype)}: -1 is the line's number as int64, -2 is the whole line, "
            "and from 0 on it is a column"
        )


def _column(lines: list[bytes], index: int, dtype: DType, delimiter: bytes, offset: int) -> AnyArray:
    if index == _LINE_NUMBER:
        return np.arange(offset, offset + len(lines), dtype=INT64)
    column = np.empty(len(lines), dtype)
    for number, line in enumerate(lines):
        fields = [line] if index == _WHOLE_LINE else line.split(delimiter, index + 1)
        if index >= len(fields):
            raise InvalidArgument(f"line {number + 1} has {len(fields)} columns, and so no column {index}")
        field = fields[max(index, 0)]
        try:
            column[number] = field if dtype == STRING else number_in(field, dtype)
        except InvalidArgument:
            raise InvalidArgument(f"{quote(field)} in line {number + 1} is no {dtype_name(dtype)}") from None
    return column + offset if dtype == INT32 else column  # TensorFlow moves these too, and no others


@kernel(*both_forms("InitializeTableFromTextFile"), blocks=False)
async def initialize_table_from_file(
    context: Context,
    table_handle: AnyArray,
    filename: AnyArray,
    *,
    key_index: int,
    value_index: int,
    vocab_size: int = -1,
    delimiter: bytes = b"\t",
    offset: int = 0,
) -> None:
    path, table = one_string(filename, "filename"), resolve_either(context, table_handle, Table)
    if len(delimiter) != 1:
        raise InvalidArgument(f"delimiter must be one character, but is {quote(delimiter)}", "BAD_ATTRIBUTE")
    columns = (key_index, table.spec.key_dtype), (value_index, table.spec.value_dtype)
    _require_column_type(*columns[0], "key_index")
    _require_column_type(*columns[1], "value_index")

    def read(files: Files) -> list[AnyArray]:
        lines = _vocabulary(files, path, vocab_size)
        return [_column(lines, index, dtype, delimiter, offset) for index, dtype in columns]

    keys, values = await read_tensors(context, read)
    if table.spec.mutable or not table.entries.size:  # as in TensorFlow, a second file is ignored
        await initialize_table(context, table_handle, keys, values)


@kernel("GenerateVocabRemapping", output_names=("remapping", "num_present"), blocks=False, changes_state=False)
async def generate_vocabulary_remapping(
    context: Context,
    new_vocab_file: AnyArray,
    old_vocab_file: AnyArray,
    *,
    new_vocab_offset: int,
    num_new_vocab: int,
    old_vocab_size: int = -1,
) -> tuple[AnyArray, AnyArray]:
    """For each word in a range of the new vocabulary, its place in the old one, or -1."""
    new_path, old_path = one_string(new_vocab_file, "new_vocab_file"), one_string(old_vocab_file, "old_vocab_file")

    def remap(files: Files) -> tuple[AnyArray, AnyArray]:
        words, end = _vocabulary(files, new_path, -1), new_vocab_offset + num_new_vocab
        if not 0 <= new_vocab_offset <= end <= len(words):
            raise InvalidArgument(f"{shown(new_path)} has {len(words)} words, and no range {new_vocab_offset} to {end}")
        places: dict[bytes, int] = {}
        for place, word in enumerate(_vocabulary(files, old_path, old_vocab_size)):
            if places.setdefault(word, place) != place:
                raise FailedPrecondition(f"vocabulary {shown(old_path)} has {quote(word)} twice")
        remapping = np.array([places.get(word, -1) for word in words[new_vocab_offset:end]], INT64)
        return remapping, np.array(np.count_nonzero(remapping >= 0), INT32)

    return await with_files(context, remap)


def _kept(remapping: AnyArray, old_size: int, name: str) -> AnyArray:
    """The places in `remapping` that take an old row or column."""
    places = np.flatnonzero(remapping >= 0)
    if remapping.max(initial=-1) >= old_size:
        raise InvalidArgument(f"{name} asks for {remapping.max()}, but the checkpoint's matrix has only {old_size}")
    if len(np.unique(remapping[places])) < len(places):
        raise Unimplemented(f"{name} may name each old row or column only once")  # TensorFlow's status
    return places


@kernel("LoadAndRemapMatrix", dtypes={FLOAT32}, blocks=False, changes_state=False)
async def load_and_remap_matrix(
    context: Context,
    ckpt_path: AnyArray,
    old_tensor_name: AnyArray,
    row_remapping: Index,
    col_remapping: Index,
    initializing_values: Array,
    *,
    num_rows: int,
    num_cols: int,
) -> AnyArray:
    prefix, name = one_string(ckpt_path, "ckpt_path"), one_string(old_tensor_name, "old_tensor_name")
    require_shape(row_remapping, (num_rows,), "row_remapping")
    if col_remapping.size:
        require_shape(col_remapping, (num_cols,), "col_remapping")

    def load(files: Files) -> AnyArray:
        with bundle.reading(files, prefix) as reader:
            old = reader.read(name, FLOAT32)
        require_rank(old, 2, f"{quote(name)} in the checkpoint")
        if not col_remapping.size and old.shape[1] != num_cols:
            raise InvalidArgument(f"{quote(name)} has {old.shape[1]} columns, not {num_cols}; give a col_remapping")
        matrix, missing = empty((num_rows, num_cols), FLOAT32), empty((num_rows, num_cols), np.dtype(bool))
        old_columns = col_remapping if col_remapping.size else np.arange(num_cols)
        rows = _kept(row_remapping, old.shape[0], "row_remapping")
        columns = _kept(old_columns, old.shape[1], "col_remapping")
        reserve((len(rows), len(columns)), FLOAT32)
        matrix[np.ix_(rows, columns)] = old[np.ix_(row_remapping[rows], old_columns[columns])]
        np.logical_or(row_remapping[:, None] < 0, old_columns < 0, out=missing)
        if initializing_values.size != (count := np.count_nonzero(missing)):
            raise InvalidArgument(f"initializing_values has {initializing_values.size} values, but {count} are missing")
        matrix[missing] = initializing_values.reshape(-1)
        return matrix

    return await with_files(context, load, [initializing_values])
