"""The reader ops, which came before tf.data. A reader takes the names of its files from a queue."""

from __future__ import annotations

import asyncio
import itertools
from collections.abc import Callable, Iterator
from typing import BinaryIO, TypeAlias

import numpy as np

from tensorsession._protocol.dtypes import STRING
from tensorsession.errors import InvalidArgument
from tensorsession_server.kernels.context import Context
from tensorsession_server.kernels.data import records
from tensorsession_server.kernels.data.dataset import Dataset, at_least, sole_result, weight
from tensorsession_server.kernels.data.file_datasets import from_files
from tensorsession_server.kernels.data.passes import Pass
from tensorsession_server.kernels.data.sources import listing
from tensorsession_server.kernels.io.files import Files
from tensorsession_server.kernels.registry import AnyArray, Index, kernel
from tensorsession_server.kernels.stateful.resources import handle_to, lookup_or_create, name_in_session, resolve
from tensorsession_server.memory.ledger import Account
from tensorsession_server.resources.elements import Element
from tensorsession_server.resources.queue import Queue

# From a file's name, the dataset of its keys and values.
_Contents: TypeAlias = Callable[[AnyArray], Dataset]


class Reader:
    def __init__(self, account: Account, contents: _Contents) -> None:
        self._account = account
        self._contents = contents
        self._file: Pass | None = None
        self._lock = asyncio.Lock()
        # Those that a cancelled read had gathered wait here for the next.
        self._records: list[Element] = []
        self.records_read = self.files_read = 0

    async def read(self, context: Context, queue: AnyArray, most: int) -> list[Element]:
        """From one to `most` records, all of one file."""
        async with self._lock:
            while len(self._records) < most and (self._file is not None or not self._records):
                file = self._file or await self._open_next(context, resolve(context, queue, Queue))
                record = await anext(file, None)
                if file is not self._file:  # the reader was reset meanwhile
                    continue
                if record is None:
                    self._file = None
                    self.files_read += 1
                else:
                    self._account.charge(weight([record]))
                    self._records.append(record)
            return self._remove(most)

    async def _open_next(self, context: Context, queue: Queue) -> Pass:
        taken = await queue.take(1)
        queue.commit(taken)
        self._file = Pass(context.session, self._contents(sole_result(taken[0], STRING, "the queue's element")))
        return self._file

    def _remove(self, most: int) -> list[Element]:
        removed, self._records = self._records[:most], self._records[most:]
        self._account.refund(weight(removed))
        self.records_read += len(removed)
        return removed

    def destroy(self) -> None:
        if self._file is not None:
            self._file.close()
        self._remove(len(self._records))
        self._file = None
        self.records_read = self.files_read = 0


def _reader(context: Context, container: str, shared_name: str, node_name: str, contents: _Contents) -> AnyArray:
    name = name_in_session(Reader, container, shared_name, node_name)
    lookup_or_create(context, Reader, name, lambda account: Reader(account, contents))
    return handle_to(name)


def _numbered(compression: bytes, parse: Callable[[BinaryIO], Iterator[tuple[int, bytes]]]) -> _Contents:
    """A record's key is its file's name and a number."""
    bits = records.window_bits(compression)

    def read(files: Files, _: int, path: bytes) -> Iterator[Element]:
        with records.opened(files, path, bits) as stream:
            for number, record in parse(stream):
                yield np.array(b"%s:%d" % (path, number), STRING), np.array(record, STRING)

    return lambda path: from_files(path, read)


@kernel("TFRecordReaderV2", changes_state=False)
def tf_record_reader(
    context: Context, *, node_name: str, container: str = "", shared_name: str = "", compression_type: bytes = b""
) -> AnyArray:
    def parse(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
        offset = 0
        for record in records.tf_records(stream):
            yield offset, record
            offset += len(record) + records.RECORD_FRAMING

    return _reader(context, container, shared_name, node_name, _numbered(compression_type, parse))


@kernel("TextLineReaderV2", changes_state=False)
def text_line_reader(
    context: Context, *, node_name: str, container: str = "", shared_name: str = "", skip_header_lines: int = 0
) -> AnyArray:
    if skip_header_lines < 0:
        raise InvalidArgument(f"skip_header_lines must be 0 or more, but is {skip_header_lines}")

    def parse(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
        return itertools.islice(enumerate(records.lines(stream), 1), skip_header_lines, None)

    return _reader(context, container, shared_name, node_name, _numbered(b"", parse))


@kernel("FixedLengthRecordReaderV2", changes_state=False)
def fixed_length_record_reader(
    context: Context,
    *,
    node_name: str,
    record_bytes: int,
    header_bytes: int = 0,
    footer_bytes: int = 0,
    hop_bytes: int = 0,
    container: str = "",
    shared_name: str = "",
    encoding: bytes = b"",
) -> AnyArray:
    if record_bytes < 1 or min(header_bytes, footer_bytes, hop_bytes) < 0:
        raise InvalidArgument("record_bytes must be 1 or more, and header_bytes, footer_bytes and hop_bytes 0 or more")

    def parse(stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
        hop = hop_bytes or record_bytes
        return enumerate(records.fixed_records(stream, header_bytes, record_bytes, footer_bytes, hop))

    return _reader(context, container, shared_name, node_name, _numbered(encoding, parse))


@kernel("WholeFileReaderV2", changes_state=False)
def whole_file_reader(context: Context, *, node_name: str, container: str = "", shared_name: str = "") -> AnyArray:
    def read(files: Files, _: int, path: bytes) -> Iterator[Element]:
        yield np.array(path, STRING), np.array(files.read(path), STRING)

    return _reader(context, container, shared_name, node_name, lambda path: from_files(path, read))


@kernel("IdentityReaderV2", changes_state=False)
def identity_reader(context: Context, *, node_name: str, container: str = "", shared_name: str = "") -> AnyArray:
    return _reader(context, container, shared_name, node_name, lambda name: listing([(name, name)]))


@kernel("ReaderReadV2", output_names=("key", "value"))
async def read_one(context: Context, reader_handle: AnyArray, queue_handle: AnyArray) -> tuple[AnyArray, AnyArray]:
    ((key, value),) = await resolve(context, reader_handle, Reader).read(context, queue_handle, 1)
    return key, value


@kernel("ReaderReadUpToV2", output_names=("keys", "values"))
async def read_up_to(
    context: Context, reader_handle: AnyArray, queue_handle: AnyArray, num_records: Index
) -> tuple[AnyArray, AnyArray]:
    most = at_least(0, num_records, "num_records")
    read = await resolve(context, reader_handle, Reader).read(context, queue_handle, most)
    return np.array([key.item() for key, _ in read], STRING), np.array([value.item() for _, value in read], STRING)


@kernel("ReaderNumRecordsProducedV2", changes_state=False)
def records_produced(context: Context, reader_handle: AnyArray) -> AnyArray:
    return np.array(resolve(context, reader_handle, Reader).records_read, np.int64)


@kernel("ReaderNumWorkUnitsCompletedV2", changes_state=False)
def work_units_completed(context: Context, reader_handle: AnyArray) -> AnyArray:
    return np.array(resolve(context, reader_handle, Reader).files_read, np.int64)


@kernel("ReaderResetV2")
def reset(context: Context, reader_handle: AnyArray) -> None:
    resolve(context, reader_handle, Reader).destroy()
