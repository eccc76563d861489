"""Reads the files of formats 1 and 2: SQLite tables of numbered records, with a checksum on every row.

A record is a text and some blobs. Record 0, the seal, counts the others, so that a missing row is found too.
"""

from __future__ import annotations

import sqlite3
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession_server.resources.fields import Damaged
from tensorsession_server.storage.segment import FORMAT, newer_format

SQLITE_MAGIC = b"SQLite format 3\0"
APPLICATION_ID = int.from_bytes(b"TSes", "big")
_TABLES = (
    "CREATE TABLE records (number INTEGER PRIMARY KEY, checksum INTEGER, data BLOB)",
    "CREATE TABLE parts (number INTEGER, position INTEGER, checksum INTEGER, data BLOB, UNIQUE (number, position))",
)
_PLACE = struct.Struct("<qq")
_SEAL = struct.Struct("<QQQ")
_LENGTHS = struct.Struct("<QQ")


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


class SqliteFile:
    """It changes nothing in the file, or in its write-ahead log."""

    def __init__(self, path: Path) -> None:
        self._database = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=0)
        execute = self._database.execute
        try:
            execute("PRAGMA cell_size_check = ON")
            if execute("PRAGMA application_id").fetchone()[0] != APPLICATION_ID:
                raise Damaged("it is not a file that tensorsession wrote")
            (version,) = execute("PRAGMA user_version").fetchone()
            if version > FORMAT:
                raise newer_format(path, version)
            if version not in (1, 2) or {sql for (sql,) in execute("SELECT sql FROM sqlite_master")} != {
                None,
                *_TABLES,
            }:
                raise Damaged("its tables are not those of any format")
            row = execute("SELECT checksum, data FROM records WHERE number = 0").fetchone()
            self.seal = Seal(*_SEAL.unpack(_verified(0, 0, *row)))
        except BaseException:
            self.close()
            raise

    def __iter__(self) -> Iterator[StoredRecord]:
        count = total = last = 0
        for row in self._database.execute("SELECT number, checksum, data FROM records WHERE number > 0 ORDER BY 1"):
            if row[0] <= last:
                raise Damaged(f"record {row[0]} is out of order")
            count, total, last = count + 1, total + row[0], row[0]
            yield StoredRecord(self._database, *row)
        if (count, total % 2**64) != self.seal[1:]:
            raise Damaged(f"its {count} records are not the {self.seal.records} that were written")

    def close(self) -> None:
        self._database.close()
