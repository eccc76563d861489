"""The formats of files of records. All of this blocks, so it runs in the pool, and reserves as it reads."""

from __future__ import annotations

import contextlib
import io
import zlib
from collections.abc import Iterator
from typing import IO, Any, AnyStr, BinaryIO

from tensorsession._protocol.text import quote
from tensorsession.errors import DataLoss, InvalidArgument
from tensorsession_server.kernels.io.checksums import checksum
from tensorsession_server.kernels.io.files import Files, file_errors, shown
from tensorsession_server.kernels.work import LARGE_BYTES, reserve_bytes

# zlib's `wbits` for each compression type.
_WINDOW_BITS = {b"": 0, b"ZLIB": zlib.MAX_WBITS, b"GZIP": zlib.MAX_WBITS + 16}
# A long record is read in pieces, each reserved, since only reading can tell what compressed data will come to.
_PIECE = LARGE_BYTES
BUFFER_BYTES = 64 * 1024
_LENGTH_BYTES, _CHECKSUM_BYTES = 8, 4
_HEADER_BYTES = _LENGTH_BYTES + _CHECKSUM_BYTES
RECORD_FRAMING = _HEADER_BYTES + _CHECKSUM_BYTES


def window_bits(compression: bytes) -> int:
    """0 for none."""
    if compression not in _WINDOW_BITS:
        raise InvalidArgument(f"compression_type must be '', 'ZLIB' or 'GZIP', not {quote(compression)}")
    return _WINDOW_BITS[compression]


class _Inflating(io.RawIOBase):
    def __init__(self, source: BinaryIO, bits: int) -> None:
        self._source = source
        self._bits = bits
        self._stream: Any = None  # None between streams: a gzip file may have several
        self._input = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            self._input = self._input or self._source.read(BUFFER_BYTES)
            ended = not self._input
            if ended and self._stream is None:
                return 0
            stream = self._stream or zlib.decompressobj(self._bits)
            try:
                data = stream.decompress(self._input, len(buffer))
            except zlib.error as error:
                raise DataLoss(f"it cannot be decompressed ({error}); is compression_type right?") from None
            self._stream, self._input = (None, stream.unused_data) if stream.eof else (stream, stream.unconsumed_tail)
            if data:
                buffer[: len(data)] = data
                return len(data)
            if ended and not stream.eof:
                raise DataLoss("its compressed data is cut short")


def inflated(source: BinaryIO, bits: int) -> BinaryIO:
    return io.BufferedReader(_Inflating(source, bits), BUFFER_BYTES) if bits else source


@contextlib.contextmanager
def opened(files: Files, path: bytes, bits: int) -> Iterator[BinaryIO]:
    with files.open(path) as file, file_errors("read", path):
        try:
            yield inflated(file, bits)
        except (DataLoss, InvalidArgument) as error:
            raise type(error)(f"file {shown(path)}: {error.message}", error.reason) from None


def read_up_to(stream: BinaryIO, size: int) -> bytes:
    if size < _PIECE:
        return stream.read(size)
    pieces = []
    while size and (piece := stream.read(min(size, _PIECE))):
        reserve_bytes(2 * len(piece))  # the piece, and its copy when they are joined
        pieces.append(piece)
        size -= len(piece)
    return b"".join(pieces)


def read_line(stream: IO[AnyStr]) -> AnyStr:
    """With its line break. It is empty at the end of the file."""
    pieces = [stream.readline(_PIECE)]
    while len(pieces[-1]) == _PIECE and pieces[-1][-1] not in (ord("\n"), "\n"):
        reserve_bytes(3 * _PIECE)
        pieces.append(stream.readline(_PIECE))
    return pieces[0][:0].join(pieces)


def skip(stream: BinaryIO, size: int) -> bool:
    """Whether there were that many bytes."""
    while size and (piece := stream.read(min(size, BUFFER_BYTES))):
        size -= len(piece)
    return not size


def tf_records(stream: BinaryIO, offset: int = 0) -> Iterator[bytes]:
    """Each is a length, its checksum, the data, and its checksum."""
    skip(stream, offset)
    while header := stream.read(_HEADER_BYTES):
        if len(header) < _HEADER_BYTES:
            raise DataLoss(f"the record at byte {offset} is cut short")
        length = int.from_bytes(header[:_LENGTH_BYTES], "little")
        if header[_LENGTH_BYTES:] != checksum(header[:_LENGTH_BYTES]):
            raise DataLoss(
                f"the record at byte {offset} is damaged, or this is no TFRecord file of this compression_type"
            )
        data, footer = read_up_to(stream, length), stream.read(_CHECKSUM_BYTES)
        if len(footer) < _CHECKSUM_BYTES:
            raise DataLoss(f"the record at byte {offset} is cut short")
        if footer != checksum(data):
            raise DataLoss(f"the record at byte {offset} is damaged")
        yield data
        offset += length + RECORD_FRAMING


def framed(data: bytes) -> bytes:
    """As a record of a TFRecord file."""
    length = len(data).to_bytes(_LENGTH_BYTES, "little")
    return b"".join([length, checksum(length), data, checksum(data)])


def lines(stream: BinaryIO) -> Iterator[bytes]:
    """TensorFlow drops every carriage return, wherever it is."""
    while line := read_line(stream).replace(b"\r", b""):
        yield line.removesuffix(b"\n")


def fixed_records(stream: BinaryIO, header: int, size: int, footer: int, hop: int) -> Iterator[bytes]:
    """Each starts `hop` bytes after the last. What is left before the footer, too little for a record, is dropped."""
    skip(stream, header)
    ahead = b""
    while len(ahead := ahead + read_up_to(stream, size + footer - len(ahead))) == size + footer:
        yield ahead[:size]
        skip(stream, max(0, hop - len(ahead)))
        ahead = ahead[hop:]
