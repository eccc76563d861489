"""The datasets that read the records of files, and the op that writes them."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import partial
from typing import BinaryIO, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING, Array, dtype_name
from tensorsession.errors import Error, InvalidArgument, NotFound
from tensorsession_server.kernels import work
from tensorsession_server.kernels.arrays import int_list
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data import records
from tensorsession_server.kernels.data.dataset import (
    UNKNOWN,
    Cursor,
    Dataset,
    Item,
    at_least,
    dataset_in,
    derived,
    sole_result,
    variant_of,
    weight,
)
from tensorsession_server.kernels.data.passes import Pass
from tensorsession_server.kernels.io.files import Files, shown
from tensorsession_server.kernels.registry import AnyArray, Index, kernel
from tensorsession_server.resources.elements import Element

# Gives the elements of the file that is at this place in the list. It may give an error in place of an element, and
# go on. If it raises one, the next file follows.
ReadFile: TypeAlias = Callable[[Files, int, bytes], Iterator[Element | Error]]

# What one trip to the pool reads.
_READ_AHEAD = 256 * 1024
_OPEN_FILE_BYTES = 4 * records.BUFFER_BYTES


def _read_ahead(elements: Iterator[Element | Error]) -> tuple[list[Element | Error], list[int], bool]:
    """Some elements, their weights, and whether the file has ended."""
    read: list[Element | Error] = []
    weights, total = [], 0
    try:
        for element in elements:
            read.append(element)
            weights.append(1024 if isinstance(element, Error) else weight([element]))
            total += weights[-1]
            if total >= _READ_AHEAD:
                return read, weights, False
    except Error as error:
        # A copy, since the traceback would keep what had been read of a long record.
        read.append(type(error)(error.message, error.reason))
        weights.append(0)
    return read, weights, True


class _FileElements(Cursor):
    """Dropping `_file` closes it, once a thread that may be reading it has finished."""

    def __init__(self, paths: Array, read: ReadFile, parent: Cursor) -> None:
        parent.scope.session.files.require()
        super().__init__(parent)
        self.charge(_OPEN_FILE_BYTES)
        self._paths = enumerate(paths.flat)
        self._read = read
        self._file: Iterator[Element | Error] | None = None
        self._ready: deque[tuple[Element | Error, int]] = deque()

    async def _take(self, most: int) -> list[Item]:
        ready = self._ready
        while not ready:
            if self._file is None:
                if (following := next(self._paths, None)) is None:
                    return []
                self._file = self._read(self.scope.session.files, *following)
            read, weights, ended = await work.in_pool(self.account, partial(_read_ahead, self._file))
            self._file = None if ended else self._file
            self.charge(sum(weights))
            ready += zip(read, weights, strict=True)
        items: list[Item] = []
        while ready and len(items) < most and not (items and isinstance(ready[0][0], Error)):
            element, size = ready.popleft()
            self.refund(size)
            if isinstance(element, Error):
                raise element
            items.append(element)
        return items

    def close(self) -> None:
        self._file = None
        self._ready.clear()
        super().close()


def from_files(paths: Array, read: ReadFile, tensors: Sequence[Array] = ()) -> Dataset:
    if paths.dtype != STRING or paths.ndim > 1:
        raise InvalidArgument(
            f"filenames must be a string or a vector of them, not {dtype_name(paths.dtype)} of shape {paths.shape}"
        )
    return derived(partial(_FileElements, paths, read), UNKNOWN, tensors=[paths, *tensors])


def text_of(operand: Array, name: str) -> bytes:
    text: bytes = sole_result([operand], STRING, name).item()
    return text


def _strings_in(paths: Array, compression: bytes, parse: Callable[[BinaryIO, int], Iterator[bytes]]) -> AnyArray:
    bits = records.window_bits(compression)

    def read(files: Files, place: int, path: bytes) -> Iterator[Element]:
        with records.opened(files, path, bits) as stream:
            for record in parse(stream, place):
                yield (np.array(record, STRING),)

    return variant_of(from_files(paths, read))


@kernel("TFRecordDataset")
def tf_records(filenames: AnyArray, compression_type: AnyArray, buffer_size: Index) -> AnyArray:
    return tf_records_from(filenames, compression_type, buffer_size, np.zeros(filenames.size, np.int64))


@kernel("TFRecordDatasetV2")
def tf_records_from(
    filenames: AnyArray, compression_type: AnyArray, buffer_size: Index, byte_offsets: Index
) -> AnyArray:
    offsets = int_list(byte_offsets.reshape(-1), "byte_offsets") or [0] * filenames.size
    if len(offsets) != filenames.size or min(offsets, default=0) < 0:
        raise InvalidArgument(f"byte_offsets needs a number, 0 or more, for each of the {filenames.size} files")
    compression = text_of(compression_type, "compression_type")
    return _strings_in(filenames, compression, lambda stream, place: records.tf_records(stream, offsets[place]))


@kernel("TextLineDataset")
def text_lines(filenames: AnyArray, compression_type: AnyArray, buffer_size: Index) -> AnyArray:
    compression = text_of(compression_type, "compression_type")
    return _strings_in(filenames, compression, lambda stream, _: records.lines(stream))


@kernel("FixedLengthRecordDataset", "FixedLengthRecordDatasetV2")
def fixed_length_records(
    filenames: AnyArray,
    header_bytes: Index,
    record_bytes: Index,
    footer_bytes: Index,
    buffer_size: Index,
    *compression_type: AnyArray,
) -> AnyArray:
    header, footer = at_least(0, header_bytes, "header_bytes"), at_least(0, footer_bytes, "footer_bytes")
    size = at_least(1, record_bytes, "record_bytes")
    compression = text_of(compression_type[0], "compression_type") if compression_type else b""

    def parse(stream: BinaryIO, _: int) -> Iterator[bytes]:
        if not compression:
            body = stream.seek(0, io.SEEK_END) - header - footer
            stream.seek(0)
            if body < 0 or body % size:
                raise InvalidArgument(f"its {body} bytes between header and footer are not whole records of {size}")
        return records.fixed_records(stream, header, size, footer, size)

    return _strings_in(filenames, compression, parse)


@kernel("MatchingFilesDataset", "ExperimentalMatchingFilesDataset")
def matching_files(patterns: AnyArray) -> AnyArray:
    def read(files: Files, _: int, pattern: bytes) -> Iterator[Element]:
        paths = files.glob(pattern)
        if not paths and patterns.size == 1:
            raise NotFound(f"no file matches {shown(pattern)}")
        for path in paths:
            yield (np.array(path, STRING),)

    return variant_of(from_files(patterns, read))


@kernel("DatasetToTFRecord", "ExperimentalDatasetToTFRecord", blocks=False)
async def write_tf_records(
    context: Context, input_dataset: AnyArray, filename: AnyArray, compression_type: AnyArray
) -> None:
    session, path = context.session, text_of(filename, "filename")
    bits = records.window_bits(text_of(compression_type, "compression_type"))
    session.files.require()

    def writer() -> Generator[None, list[bytes] | None, None]:
        """If it is dropped before it is sent None, the file never takes its name."""
        deflater = zlib.compressobj(wbits=bits) if bits else None
        with session.files.create(path) as file:
            while (strings := (yield)) is not None:
                for data in map(records.framed, strings):
                    file.write(deflater.compress(data) if deflater else data)
            file.write(deflater.flush() if deflater else b"")
        yield

    async def send(strings: list[bytes] | None) -> None:
        await work.in_pool(session.account, partial(file.send, strings))

    file = writer()
    await send(None)
    pending, size = [], 0
    try:
        with Pass(session, dataset_in(input_dataset)) as elements:
            async for element in elements:
                pending.append(sole_result(element, STRING, "a record").item())
                size += weight([element])
                if size >= _READ_AHEAD:
                    await send(pending)
                    pending, size = [], 0
        await send(pending)
        await send(None)
    finally:
        with contextlib.suppress(ValueError):  # a thread is still in it, and drops it afterwards
            file.close()
