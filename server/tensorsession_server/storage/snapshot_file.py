"""`snapshot.db`: buffers and chunks, each written once, and after them the documents of each snapshot.

It only ever grows, and its header says where the last whole snapshot ends, so it can be copied at any time. When
less than half of it is of use, a snapshot goes to a new file, which then takes its name.
"""

from __future__ import annotations

import contextlib
import errno
import shutil
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

from tensorsession_server.memory.identity import LEAST_TOKEN
from tensorsession_server.resources.fields import Damaged
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import Outside
from tensorsession_server.storage.segment import Place, Record, Segment, checksum

_END, _END_OFFSET = struct.Struct("<QQ"), 512
_MARGIN_BYTES = 256 * 1024  # left for the journal


class SnapshotFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.places: dict[int, Place] = {}  # by token
        self._segment: Segment | None = None
        self._commit = 0

    def load(self) -> list[Place]:
        """The documents of the last snapshot."""
        segment = Segment.open(self.path)
        end, digest = _END.unpack(segment.read(_END_OFFSET, _END.size))
        if digest == checksum(end.to_bytes(8, "little")):
            for commit in segment.commits():
                self.places |= {number: place for number, place in commit.added.items() if number >= LEAST_TOKEN}
                if commit.end == end:
                    segment.end, self._segment, self._commit = end, segment, commit.number
                    return [place for number, place in commit.added.items() if number < LEAST_TOKEN]
        raise Damaged("it is cut short, or fails a checksum")

    def write(self, documents: Sequence[Record], outside: Outside) -> None:
        reused = {token: self.places[token] for token in outside if token in self.places}
        reused_bytes = sum([place.size for place in reused.values()])
        old = self._segment if self._segment and 2 * reused_bytes >= self._segment.end and self._is_in_place() else None
        needed = sum([size for token, (size, _) in outside.items() if token not in reused]) + reused_bytes * (
            old is None
        )
        volume = shutil.disk_usage(self.path.parent)
        if volume.total and needed > volume.free - _MARGIN_BYTES:
            raise OSError(errno.ENOSPC, "the disk is full")

        def records() -> Iterator[tuple[int, Record | Place]]:
            for token in list(outside):
                _, entry = outside.pop(token)  # so that memory that has been freed is not kept
                if token not in reused:
                    yield token, entry() if callable(entry) else entry
                elif old is None:
                    yield token, reused[token]
            yield from enumerate(documents, 1)

        self._commit += 1
        places = self._append(old, records()) if old else self._replace(records())
        self.places = reused | {number: place for number, place in places.items() if number >= LEAST_TOKEN}

    def leave_file(self) -> None:
        """The next snapshot goes to a new one."""
        self._segment = None

    def _is_in_place(self) -> bool:
        """Somebody may have moved it away, or put another there."""
        assert self._segment is not None
        return self._segment.is_at(self.path)

    def _append(self, segment: Segment, records: Iterator[tuple[int, Record | Place]]) -> dict[int, Place]:
        start = segment.end
        try:
            segment.cut(start)
            places = segment.append(self._commit, records)
            segment.sync()
            _write_end(segment, segment.end)
        except BaseException:
            segment.end = start
            with contextlib.suppress(OSError):
                _write_end(segment, start)
                segment.cut(start)
            raise
        return places

    def _replace(self, records: Iterator[tuple[int, Record | Place]]) -> dict[int, Place]:
        draft = disk.draft_of(self.path)
        try:
            segment = Segment.create(draft)
            places = segment.append(self._commit, records)
            _write_end(segment, segment.end)
            disk.publish_draft(self.path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()
        segment.path, self._segment = self.path, segment
        return places


def _write_end(segment: Segment, end: int) -> None:
    segment.write(_END_OFFSET, [_END.pack(end, checksum(end.to_bytes(8, "little")))])
    segment.sync()
