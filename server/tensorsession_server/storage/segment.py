"""An append-only file of numbered records. The log, the snapshot and spill are all made of these.

After a header come frames. A frame has an index and then its records, and a commit is one frame or several, of which
the last says so. `docs/durability.md` has the bytes.
"""

from __future__ import annotations

import mmap
import os
import secrets
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import xxhash

from tensorsession._protocol import memory
from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.payloads import slabs
from tensorsession.errors import FailedPrecondition
from tensorsession_server.resources.fields import Damaged

FORMAT = 3
MAGIC = b"tensorsession\0"
HEADER_BYTES = 4096
# The magic, the format, the salt and a checksum. A file's user may keep more in the rest of the header.
_HEADER = struct.Struct("<14sH8sQ")
# The salt, the commit, whether that ends here, the bytes of the index and of the records, and a checksum.
_FRAME = struct.Struct("<8sQ?IQQ")
_HEAD_LENGTH = struct.Struct("<I")
_FRAME_BYTES, _FRAME_RECORDS = 8 * 1024**2, 4096
_MOST_BUFFERS = 512  # of one system call
_FIRST_READ_BYTES = 2048
_sync_data = getattr(os, "fdatasync", os.fsync)
_encode = msgspec.msgpack.encode
_decode_index = msgspec.msgpack.Decoder(tuple[list[tuple[int, int, int]], list[int]]).decode
_decode_head = msgspec.msgpack.Decoder(tuple[dict[str, Any], list[int]]).decode
checksum = xxhash.xxh3_64_intdigest


class Record(NamedTuple):
    """Anything that MessagePack holds, and arrays beside it, which come back as their bytes."""

    about: dict[str, Any]
    blobs: Sequence[Array] = ()


class Place:
    """Where a record lies. The file stays open while this lives, and any thread may read it."""

    __slots__ = ("checksum", "size", "where")

    def __init__(self, segment: Segment, offset: int, size: int, digest: int) -> None:
        self.where = segment, offset  # replaced when the log moves the record
        self.size = size
        self.checksum = digest

    def about(self) -> dict[str, Any]:
        """Without its blobs, and so unchecked."""
        return self._head()[1]

    def read(self) -> Record:
        segment, offset = self.where
        head, about, sizes = self._head()
        end = len(head)
        blobs, digest = [memory.allocate(size) for size in sizes], xxhash.xxh3_64(head)
        for blob in blobs:
            segment.read_into(offset + end, blob.data)
            digest.update(blob.data)
            end += len(blob)
        self._require(digest.intdigest() == self.checksum)
        return Record(about, blobs)

    def expect_read(self) -> None:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(self.where[0].descriptor, self.where[1], self.size, os.POSIX_FADV_WILLNEED)

    def pieces(self) -> Iterator[bytes]:
        """Its bytes as they are, unchecked."""
        segment, offset = self.where
        for start in range(0, self.size, _FRAME_BYTES):
            yield segment.read(offset + start, min(_FRAME_BYTES, self.size - start))

    def check(self) -> None:
        digest = xxhash.xxh3_64()
        for piece in self.pieces():
            digest.update(piece)
        self._require(digest.intdigest() == self.checksum)

    def _head(self) -> tuple[bytes, dict[str, Any], list[int]]:
        segment, offset = self.where
        head = segment.read(offset, min(self.size, _FIRST_READ_BYTES))
        end = _HEAD_LENGTH.size + _HEAD_LENGTH.unpack_from(head)[0]
        self._require(end <= self.size)
        head = head[:end] if end <= len(head) else segment.read(offset, end)
        try:
            about, sizes = _decode_head(head[_HEAD_LENGTH.size :])
        except (msgspec.DecodeError, UnicodeError, RecursionError):
            about, sizes = {}, [-1]
        self._require(min(sizes, default=0) >= 0 and end + sum(sizes) == self.size)
        return head, about, sizes

    def _require(self, condition: bool) -> None:
        if not condition:
            raise Damaged(f"a record at byte {self.where[1]} of {self.where[0].path.name} fails its checksum")


class Commit(NamedTuple):
    number: int
    added: dict[int, Place]
    removed: list[int]
    end: int


def newer_format(path: Path, version: int) -> FailedPrecondition:
    return FailedPrecondition(
        f"{path} has format {version}, and this server reads up to format {FORMAT}; upgrade tensorsession, or use "
        "another --state-dir",
        "STATE_FORMAT",
    )


class Segment:
    """One thread at a time may append."""

    def __init__(self, path: Path, flags: int) -> None:
        self.path = path
        self.end = HEADER_BYTES
        self._file = open(os.open(path, flags | os.O_CLOEXEC, 0o600), "rb", 0)  # noqa: SIM115 (it closes when dropped)
        self.descriptor = self._file.fileno()
        self._salt = b""

    def __del__(self) -> None:
        if file := getattr(self, "_file", None):
            file.close()

    @classmethod
    def create(cls, path: Path) -> Segment:
        segment = cls(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)
        segment._salt = secrets.token_bytes(8)  # so that no tensor's bytes can pass for a frame
        start = _HEADER.pack(MAGIC, FORMAT, segment._salt, 0)[:-8]
        segment.write(0, [(start + checksum(start).to_bytes(8, "little")).ljust(HEADER_BYTES, b"\0")])
        return segment

    @classmethod
    def open(cls, path: Path) -> Segment:
        segment = cls(path, os.O_RDWR)
        header = segment.read(0, _HEADER.size)
        magic, version, segment._salt, digest = _HEADER.unpack(header)
        if magic != MAGIC or digest != checksum(header[:-8]):
            raise Damaged(f"{path.name} does not start as a file of tensorsession's does")
        if version > FORMAT:
            raise newer_format(path, version)
        return segment

    def is_at(self, path: Path) -> bool:
        return path.exists() and os.path.samestat(os.fstat(self.descriptor), path.stat())

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        if len(data) < size:
            raise Damaged(f"{self.path.name} is cut short")
        return data

    def read_into(self, offset: int, space: memoryview) -> None:
        while space:
            if not (count := os.preadv(self.descriptor, [space], offset)):
                raise Damaged(f"{self.path.name} is cut short")
            space, offset = space[count:], offset + count

    def write(self, offset: int, buffers: list[Any]) -> int:
        """Returns where they end."""
        start = 0
        while start < len(buffers):
            count = os.pwritev(self.descriptor, buffers[start : start + _MOST_BUFFERS], offset)
            offset += count
            while start < len(buffers) and count >= len(buffers[start]):
                count, start = count - len(buffers[start]), start + 1
            if count:
                buffers[start] = memoryview(buffers[start])[count:]
        return offset

    def sync(self) -> None:
        _sync_data(self.descriptor)

    def cut(self, end: int) -> None:
        self.end = end
        os.ftruncate(self.descriptor, end)

    def append(
        self, commit: int, records: Iterable[tuple[int, Record | Place]], removed: Sequence[int] = ()
    ) -> dict[int, Place]:
        """A record that has a place is copied from there. If it raises, the caller cuts the file back."""
        places: dict[int, Place] = {}
        index: list[tuple[int, int, int]] = []
        bodies: list[Any] = []
        total = 0
        for number, record in records:
            if total >= _FRAME_BYTES or len(index) >= _FRAME_RECORDS:
                self._append_frame(commit, False, index, (), bodies, places)
                index, bodies, total = [], [], 0
            size, digest, body = (record.size, record.checksum, record) if isinstance(record, Place) else _body(record)
            index.append((number, size, digest))
            bodies.append(body)
            total += size
        self._append_frame(commit, True, index, removed, bodies, places)
        return places

    def commits(self) -> Iterator[Commit]:
        """Up to the first frame that is not whole. It checks indexes, and not records."""
        size, offset, last = os.fstat(self.descriptor).st_size, HEADER_BYTES, 0
        added: dict[int, Place] = {}
        while (frame := self._frame_at(offset, size)) is not None:
            number, ends, (index, removed), offset = frame
            if not (number == last if added else number > last):
                return
            for record, length, digest in index:
                added[record], offset = Place(self, offset, length, digest), offset + length
            last = number
            if ends:
                yield Commit(number, added, removed, offset)
                added = {}

    def commits_begun_after(self, number: int, offset: int) -> int:
        """A crash leaves one at most, as each is synced before the next begins."""
        size, numbers = os.fstat(self.descriptor).st_size, set()
        with mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ) as data:
            while (offset := data.find(self._salt, offset)) >= 0:
                if (frame := self._frame_at(offset, size)) is not None and frame[0] > number:
                    numbers.add(frame[0])
                offset += 1
        return len(numbers)

    def _frame_at(self, offset: int, size: int) -> tuple[int, bool, Any, int] | None:
        if (start := offset + _FRAME.size) > size:
            return None
        header = self.read(offset, _FRAME.size)
        salt, number, ends, index_bytes, record_bytes, digest = _FRAME.unpack(header)
        if salt != self._salt or start + index_bytes + record_bytes > size:
            return None
        index = self.read(start, index_bytes)
        if digest != checksum(header[:-8] + index):
            return None
        return number, ends, _decode_index(index), start + index_bytes

    def _append_frame(
        self,
        commit: int,
        ends: bool,
        index: list[tuple[int, int, int]],
        removed: Sequence[int],
        bodies: list[Any],
        places: dict[int, Place],
    ) -> None:
        encoded = _encode((index, removed))
        header = _FRAME.pack(self._salt, commit, ends, len(encoded), sum([size for _, size, _ in index]), 0)[:-8]
        buffers: list[Any] = [header + checksum(header + encoded).to_bytes(8, "little") + encoded]
        written, offset = self.end, self.end + len(buffers[0])
        for (number, size, digest), body in zip(index, bodies, strict=True):
            places[number], offset = Place(self, offset, size, digest), offset + size
            if type(body) is list:
                buffers += body
                continue
            for piece in body.pieces():  # one at a time, as they are copies
                written, buffers = self.write(written, [*buffers, piece]), []
        self.end = self.write(written, buffers)


class _Strided(NamedTuple):
    head: bytes
    blobs: Sequence[Array]

    def pieces(self) -> Iterator[Any]:
        yield self.head
        for blob in self.blobs:
            yield from slabs(blob, _FRAME_BYTES) if blob.nbytes else ()


def _body(record: Record) -> tuple[int, int, Any]:
    """Its size, its checksum, and its buffers or what makes them."""
    about, blobs = record
    sizes = [blob.nbytes for blob in blobs]
    head = _encode((about, sizes))
    head = _HEAD_LENGTH.pack(len(head)) + head
    if not blobs:
        return len(head), checksum(head), [head]
    body, digest = _Strided(head, blobs), xxhash.xxh3_64()
    for piece in body.pieces():
        digest.update(piece)
    dense = all(blob.flags.c_contiguous for blob in blobs)
    return len(head) + sum(sizes), digest.intdigest(), list(body.pieces()) if dense else body
