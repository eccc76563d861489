"""A SQLite file of numbered records, each a text and some blobs, with a checksum on every row.

SQLite makes a write atomic, but does not notice damage. Record 0, the seal, counts the others, so that a missing
row is found too.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import sqlite3
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.payloads import slabs
from tensorsession.errors import FailedPrecondition
from tensorsession_server.resources.fields import Damaged

FORMAT = 3
_APPLICATION_ID = int.from_bytes(b"TSes", "big")
_TABLES = (
    "CREATE TABLE records (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE parts (number INTEGER, position INTEGER, checksum INTEGER, data BLOB, UNIQUE (number, position))",
)
# A record that is longer goes on in `parts`: SQLite has no blob of over 2 GiB, and copies each that it is given.
_PART_BYTES = 1024**2
# Each statement lets go of the GIL, and may wait long to have it back.
_ROWS_PER_STATEMENT = 256
_PLACE = struct.Struct("<qq")
_SEAL = struct.Struct("<QQQ")
_LENGTHS = struct.Struct("<QQ")


class Record(NamedTuple):
    text: bytes
    blobs: Sequence[Array]


class Seal(NamedTuple):
    commits: int = 0
    records: int = 0
    sum_of_numbers: int = 0


def _checksum(number: int, position: int, data: bytes | memoryview) -> int:
    return zlib.crc32(data, zlib.crc32(_PLACE.pack(number, position)))


def _verified(number: int, position: int, checksum: object, data: object) -> bytes:
    if not isinstance(data, bytes) or checksum != _checksum(number, position, data):
        raise Damaged(f"record {number} fails its checksum")
    return data


def _parts(record: Record) -> Iterator[bytes]:
    sizes = [blob.nbytes for blob in record.blobs]
    head = struct.pack(f"<{2 + len(sizes)}Q", len(record.text), len(sizes), *sizes) + record.text
    if len(head) + sum(sizes) <= _PART_BYTES:
        yield b"".join([head, *[blob.tobytes() for blob in record.blobs]])
        return
    pieces: list[memoryview] = []
    size = 0
    for blob in (np.frombuffer(head, np.uint8), *record.blobs):
        for piece in slabs(blob, _PART_BYTES) if blob.nbytes else ():
            if size + len(piece) > _PART_BYTES:
                yield b"".join(pieces)
                pieces, size = [], 0
            pieces.append(piece)
            size += len(piece)
    yield b"".join(pieces)


class StoredRecord:
    """A record that is being read. Its blobs stay on disk until they are asked for."""

    def __init__(self, database: sqlite3.Connection, number: int, checksum: object, data: object) -> None:
        self.number = number
        self._database = database
        self._position = 0
        self._unread = memoryview(_verified(number, 0, checksum, data))
        text_length, blob_count = _LENGTHS.unpack(self._read(_LENGTHS.size))
        self.blob_sizes: tuple[int, ...] = struct.unpack(f"<{blob_count}Q", self._read(8 * blob_count))
        self.text = self._read(text_length)

    def read_blobs(self) -> list[Array]:
        blobs = [np.empty(size, np.uint8) for size in self.blob_sizes]
        for blob in blobs:
            start = 0
            for piece in self._pieces(len(blob)):
                blob.data[start : start + len(piece)] = piece
                start += len(piece)
        return blobs

    def check_blobs(self) -> None:
        for _ in self._pieces(sum(self.blob_sizes)):
            pass

    def _read(self, size: int) -> bytes:
        return b"".join(self._pieces(size))

    def _pieces(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._unread:
                self._position += 1
                place = self.number, self._position
                query = "SELECT checksum, data FROM parts WHERE number = ? AND position = ?"
                row = self._database.execute(query, place).fetchone()
                if row is None:
                    raise Damaged(f"record {self.number} is cut short")
                self._unread = memoryview(_verified(*place, *row))
            piece, self._unread = self._unread[:size], self._unread[size:]
            size -= len(piece)
            yield piece


class RecordFile:
    """One thread at a time may use it."""

    def __init__(self, path: Path, options: str, *pragmas: str) -> None:
        self.path = path
        self.seal = Seal()
        self._format = FORMAT
        self._database = sqlite3.connect(
            f"{path.absolute().as_uri()}?{options}", uri=True, isolation_level=None, check_same_thread=False, timeout=0
        )
        try:
            for pragma in ("temp_store = MEMORY", "secure_delete = OFF", "cell_size_check = ON", *pragmas):
                self._database.execute(f"PRAGMA {pragma}")
        except BaseException:
            self.close()
            raise

    @classmethod
    def create(cls, path: Path, records: Iterable[tuple[int, Record]], *, page_size: int) -> None:
        """Writes a whole file, with no care for a crash: the caller syncs it, and then gives it its name."""
        pragmas = f"page_size = {page_size}", "journal_mode = OFF", "synchronous = OFF"
        marks = f"application_id = {_APPLICATION_ID}", f"user_version = {FORMAT}"
        with contextlib.closing(cls(path, "mode=rwc", *pragmas, *marks)) as file:
            for table in _TABLES:
                file._database.execute(table)
            file.commit(records, ())

    @classmethod
    def for_reading(cls, path: Path) -> RecordFile:
        """Changes nothing in the file, or in its write-ahead log."""
        return cls(path, "mode=ro")._checked()

    @classmethod
    def for_commits(cls, path: Path) -> RecordFile:
        logged = "locking_mode = EXCLUSIVE", "journal_mode = WAL", f"journal_size_limit = {16 * 1024**2}"
        return cls(path, "mode=rw", *logged, "synchronous = FULL", "fullfsync = ON")._checked()

    def __iter__(self) -> Iterator[StoredRecord]:
        count = total = last = 0
        for row in self._database.execute("SELECT number, checksum, data FROM records WHERE number > 0 ORDER BY 1"):
            if row[0] <= last:
                raise Damaged(f"record {row[0]} is out of order")
            count, total, last = count + 1, total + row[0], row[0]
            yield StoredRecord(self._database, *row)
        if (count, total % 2**64) != self.seal[1:]:
            raise Damaged(f"its {count} records are not the {self.seal.records} that were written")

    def read(self, number: int) -> StoredRecord:
        return StoredRecord(self._database, number, *self._row(number))

    def commit(self, added: Iterable[tuple[int, Record]], removed: Sequence[int]) -> None:
        """All or nothing."""
        execute = self._database.execute
        count, total = self.seal.records - len(removed), self.seal.sum_of_numbers - sum(removed)
        rows: list[tuple[int, int, bytes]] = []
        size = 0
        try:
            execute("BEGIN")
            if self._format < FORMAT:  # with the first record that an older release could not read
                execute(f"PRAGMA user_version = {FORMAT}")
            for start in range(0, len(removed), _ROWS_PER_STATEMENT):
                numbers = removed[start : start + _ROWS_PER_STATEMENT]
                for table in ("records", "parts"):
                    execute(f"DELETE FROM {table} WHERE number IN ({','.join('?' * len(numbers))})", numbers)
            for number, record in added:
                count, total = count + 1, total + number
                for position, part in enumerate(_parts(record)):
                    checksum = _checksum(number, position, part)
                    if position:
                        execute("INSERT INTO parts VALUES (?,?,?,?)", (number, position, checksum, part))
                    else:
                        rows.append((number, checksum, part))
                        size += len(part)
                if len(rows) == _ROWS_PER_STATEMENT or size > _PART_BYTES:
                    self._insert(rows)
                    rows, size = [], 0
            seal = Seal(self.seal.commits + 1, count, total % 2**64)
            self._insert([*rows, (0, _checksum(0, 0, _SEAL.pack(*seal)), _SEAL.pack(*seal))])
            execute("COMMIT")
        except BaseException:
            with contextlib.suppress(sqlite3.Error):  # SQLite may have done so itself
                execute("ROLLBACK")
            raise
        self.seal, self._format = seal, FORMAT

    def commit_to_log(self, added: Callable[[], Iterable[tuple[int, Record]]], removed: Sequence[int]) -> None:
        """`commit`, for a file with a write-ahead log, making the most of a disk that is nearly full."""
        log = f"{self.path}-wal"
        for last_try in (False, True):
            size = os.stat(log).st_size
            try:
                return self.commit(added(), removed)
            except sqlite3.OperationalError:
                os.truncate(log, size)  # SQLite would leave the disk filled with what it could not commit
                if last_try:
                    raise
                self._database.execute("PRAGMA wal_checkpoint(RESTART)").fetchall()  # frees the log for new commits

    def close(self) -> None:
        self._database.close()

    def _insert(self, rows: list[tuple[int, int, bytes]]) -> None:
        values = ",".join(["(?,?,?)"] * len(rows))
        self._database.execute(f"REPLACE INTO records VALUES {values}", list(itertools.chain.from_iterable(rows)))

    def _row(self, number: int) -> tuple[Any, Any]:
        row = self._database.execute("SELECT checksum, data FROM records WHERE number = ?", (number,)).fetchone()
        if row is None:
            raise Damaged(f"record {number} is missing")
        return row[0], row[1]

    def _checked(self) -> RecordFile:
        execute = self._database.execute
        try:
            if execute("PRAGMA application_id").fetchone()[0] != _APPLICATION_ID:
                raise Damaged("it is not a file that tensorsession wrote")
            (version,) = execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise FailedPrecondition(
                    f"{self.path} has format {version}, and this server reads up to format {FORMAT}; upgrade "
                    "tensorsession, or use another --state-dir",
                    "STATE_FORMAT",
                )
            if version < 1 or {sql for (sql,) in execute("SELECT sql FROM sqlite_master")} != {None, *_TABLES}:
                raise Damaged("its tables are not those of any format")
            self.seal, self._format = Seal(*_SEAL.unpack(_verified(0, 0, *self._row(0)))), version
        except BaseException:
            self.close()
            raise
        return self
