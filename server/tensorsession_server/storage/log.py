"""The log: a set of numbered records that changes by commits, in segments that are deleted as their records go.

Each segment starts with the numbers of all records that were live then. So only the last segment's removals matter,
any other can go once it has no live record, and a record that is missing is noticed.
"""

from __future__ import annotations

import contextlib
import errno
import logging
import os
import struct
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from tensorsession_server.resources.fields import Damaged
from tensorsession_server.storage import disk
from tensorsession_server.storage.segment import HEADER_BYTES, Commit, Place, Record, Segment, checksum

log = logging.getLogger(__name__)

JOURNAL, MARK, RESERVE = "journal.db", "journal.mark", "journal.reserve"
_MANIFEST = 0  # the number of a segment's first record
_MARK = struct.Struct("<QQ")
_MIB = 1024**2
# Syncing a write over zeros that are on the disk is twice as quick as syncing one that makes the file longer.
_ZEROS = bytes(_MIB // 4)
_SMALL_COMMIT_BYTES = 32 * 1024
_MOVED_BYTES = 2 * _MIB  # in one commit
_QUIET_SECONDS = 1.0
_RESERVE_BYTES = _MIB
# Past the room that a change needs, so that the disk is seldom found full by a write.
_MARGIN_BYTES = _MIB // 2


def segment_paths(directory: Path) -> list[Path]:
    found = [path for path in directory.glob(f"{JOURNAL}.*") if path.suffix[1:].isdecimal()]
    return sorted(found, key=lambda path: int(path.suffix[1:]))


class _Usage:
    __slots__ = ("last_removal", "live_bytes", "numbers")

    def __init__(self) -> None:
        self.numbers: set[int] = set()
        self.live_bytes = 0
        self.last_removal = 0.0


class Log:
    """Making one changes nothing on disk. After `start`, one thread at a time may commit."""

    def __init__(self, directory: Path) -> None:
        self.places: dict[int, Place] = {}
        self._directory = directory
        self._segments: dict[Segment, _Usage] = {}
        self._active: Segment | None = None
        self._commit = self._serial = self._zeroed = 0
        self._has_reserve = False
        self._manifest_bytes = 0
        self._emptied: set[Segment] = set()  # those that may have no record left
        self._next_search = 0.0

    def load(self) -> None:
        """Finds the live records. Whoever reads them checks them."""
        paths = segment_paths(self._directory)
        self._serial = int(paths[-1].suffix[1:]) if paths else 0
        live = self._load_last(paths.pop()) if paths else None
        if live is None and paths:  # a crash came while that one was begun
            live = self._load_last(paths.pop())
        if live is None:
            raise Damaged(f"it has no whole segment, a file such as {JOURNAL}.000001")
        for path in reversed(paths):
            with contextlib.suppress(Damaged):  # which matters only if a record is missing for it
                segment = Segment.open(path)
                self._segments[segment] = _Usage()
                for commit in segment.commits():
                    segment.end = commit.end
                    for number, place in commit.added.items():
                        if number in live and number not in self.places:
                            self._note(number, place)
        if missing := live - self.places.keys():
            raise Damaged(f"{len(missing)} of its {len(live)} records are in segments that are missing or cut short")
        self._emptied = set(self._segments)
        self._check_mark()

    def start(self) -> None:
        """Removes what a crash left half done."""
        kept = {segment.path for segment in self._segments}
        for path in segment_paths(self._directory):
            if path not in kept:
                path.unlink()
        if self._active is not None:
            self._active.cut(self._active.end)
            self._active.sync()  # what was loaded may have been in the system's cache alone
            self._zeroed = self._active.end
        self._mark = os.open(self._directory / MARK, os.O_WRONLY | os.O_CREAT, 0o600)
        if self._active is None:
            self._begin_segment()
        self._write_mark()
        with contextlib.suppress(OSError):
            os.fsync(self._mark)
        disk.sync(self._directory)
        volume = os.fstatvfs(self._mark)
        self._segment_bytes = min(max(volume.f_blocks * volume.f_frsize // 64, _MIB // 4), 32 * _MIB)
        with contextlib.suppress(OSError):
            self._has_reserve = (self._directory / RESERVE).stat().st_size >= _RESERVE_BYTES
        self._renew_reserve()

    def leave_segment(self) -> None:
        """Whatever is written after the end of the last segment will not count."""
        self._begin_segment()

    def room(self) -> int:
        """The bytes by which the state may grow. What is beyond them is kept for the commits that make it shrink."""
        return self._free_bytes() - _MARGIN_BYTES - (0 if self._has_reserve else _RESERVE_BYTES)

    def commit(
        self, added: Callable[[], Iterable[tuple[int, Record]]], removed: Sequence[int], *, tidy: bool = False
    ) -> None:
        """All or nothing, and synced. With `tidy` it does what can wait for a quiet moment."""
        try:
            self._write(added(), removed, tidy)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not self._has_reserve:
                raise
            self._has_reserve = False
            (self._directory / RESERVE).unlink(missing_ok=True)
            disk.sync(self._directory)  # some file systems reuse no space before that
            self._write(added(), removed, False)
        while self._emptied:
            if (segment := self._emptied.pop()) is not self._active and not self._segments[segment].numbers:
                del self._segments[segment]
                with contextlib.suppress(OSError):  # the next start removes it
                    segment.path.unlink()
        if not self._has_reserve:
            self._renew_reserve()

    def is_untidy(self) -> bool:
        """Whether a commit with `tidy` would give some space back."""
        return self._is_worn(_MIB // 4) or any(self._is_sparse(each, 2) for each in self._segments)

    def _write(self, added: Iterable[tuple[int, Record]], removed: Sequence[int], tidy: bool) -> None:
        tight = not self._has_reserve
        segment = self._active
        if (
            segment is None
            or segment.end >= self._segment_bytes
            or self._is_worn(_MIB // 4 if tidy or tight else 4 * _MIB)
        ):
            segment, tidy, self._next_search = self._begin_segment(), tidy or tight, 0
        now = time.monotonic()
        moved = self._to_move(set(removed), tidy) if tidy or now > self._next_search else []
        start = segment.end
        self._commit += 1
        try:
            places = segment.append(self._commit, (each for part in (moved, added) for each in part), removed)
            if segment.end > self._zeroed:
                self._zeroed = segment.end
                if segment.end - start < _SMALL_COMMIT_BYTES and not tight:
                    with contextlib.suppress(OSError):
                        self._zeroed = segment.write(segment.end, [_ZEROS])
            segment.sync()
        except BaseException:
            self._zeroed = start
            with contextlib.suppress(OSError):
                segment.cut(start)
                segment.sync()
            raise
        self._write_mark()
        for number, place in moved:
            self._forget(number)
            place.where = places[number].where
            places[number] = place
        for number, place in places.items():
            self._note(number, place)
        for number in removed:
            self._forget(number).last_removal = now

    def _begin_segment(self) -> Segment:
        self._serial += 1
        path = self._directory / f"{JOURNAL}.{self._serial:06}"
        steps = np.diff(np.sort(np.fromiter(self.places, np.int64, len(self.places))), prepend=0)
        try:
            segment = Segment.create(path)
            segment.append(self._commit + 1, [(_MANIFEST, Record({"live": zlib.compress(steps.tobytes(), 1)}))])
            segment.sync()
            disk.sync(self._directory)
        except BaseException:
            with contextlib.suppress(OSError):
                path.unlink()
                disk.sync(self._directory)
            raise
        self._commit += 1
        self._emptied.update(filter(None, [self._active]))
        self._active, self._segments[segment] = segment, _Usage()
        self._zeroed = self._manifest_bytes = segment.end
        return segment

    def _is_worn(self, least_bytes: int) -> bool:
        """Whether the last segment is large enough, and dead enough, to be worth ending early."""
        if (segment := self._active) is None or segment.end < max(least_bytes, 4 * self._manifest_bytes):
            return False
        return 4 * self._segments[segment].live_bytes < segment.end

    def _is_sparse(self, segment: Segment, ratio: int) -> bool:
        live = self._segments[segment].live_bytes
        return segment is not self._active and ratio * live < segment.end and 3 * live < self._free_bytes()

    def _to_move(self, removed: set[int], tidy: bool) -> list[tuple[int, Place]]:
        """Records out of a segment that has few. One that a consumer is working through is left to it."""
        quiet_since, moved, size = time.monotonic() - _QUIET_SECONDS, [], 0
        for segment, usage in self._segments.items():
            if self._is_sparse(segment, 2 if tidy or usage.last_removal < quiet_since else 64):
                for number in usage.numbers - removed:
                    moved.append((number, self.places[number]))
                    if (size := size + self.places[number].size) >= _MOVED_BYTES:
                        return moved
        self._next_search = time.monotonic() + _QUIET_SECONDS / 10
        return moved

    def _note(self, number: int, place: Place) -> None:
        self.places[number], usage = place, self._segments[place.where[0]]
        usage.numbers.add(number)
        usage.live_bytes += place.size

    def _forget(self, number: int) -> _Usage:
        place = self.places.pop(number)
        usage = self._segments[place.where[0]]
        usage.numbers.remove(number)
        usage.live_bytes -= place.size
        if not usage.numbers:
            self._emptied.add(place.where[0])
        return usage

    def _free_bytes(self) -> int:
        volume = os.fstatvfs(self._mark)
        return volume.f_bavail * volume.f_frsize if volume.f_blocks else 2**62  # some file systems do not say

    def _renew_reserve(self) -> None:
        """Space that nothing else can take, for consumers to drain a full disk with."""
        if self._has_reserve or self.room() < 0:
            return
        try:
            with open(os.open(self._directory / RESERVE, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
            self._has_reserve = True
        except (OSError, AttributeError):  # macOS cannot allocate ahead
            with contextlib.suppress(OSError):
                (self._directory / RESERVE).unlink()

    def _write_mark(self) -> None:
        with contextlib.suppress(OSError):  # it is not synced, since a mark that lags is still true
            os.pwrite(self._mark, _MARK.pack(self._commit, checksum(self._commit.to_bytes(8, "little"))), 0)

    def _check_mark(self) -> None:
        """Only the mark tells a log that has lost its end from one whose last write a crash cut short."""
        marked = digest = 0
        with contextlib.suppress(FileNotFoundError, struct.error):
            marked, digest = _MARK.unpack((self._directory / MARK).read_bytes())
        if digest != checksum(marked.to_bytes(8, "little")):
            log.warning(
                "%s is missing or damaged, so the journal cannot be shown to have its latest commits; if other files "
                "were harmed too, acknowledged changes may be lost",
                self._directory / MARK,
            )
        elif self._commit < marked:
            raise Damaged(f"it has {self._commit} of the {marked} commits that were made")

    def _load_last(self, path: Path) -> set[int] | None:
        """The numbers of the live records, or None if the segment does not have even its first commit."""
        try:
            segment = Segment.open(path)
        except Damaged:
            if path.stat().st_size > _MIB // 4 + HEADER_BYTES:
                raise
            return None
        commits: list[Commit] = list(segment.commits())
        try:
            for place in commits[-1].added.values() if commits else ():
                place.check()
        except Damaged:  # a crash tore it, unless the mark says otherwise
            commits.pop()
        number, end = (commits[-1].number, commits[-1].end) if commits else (0, HEADER_BYTES)
        if segment.commits_begun_after(number, end) > 1:
            raise Damaged(f"{path.name} fails a checksum at byte {end}, before later commits")
        if not commits:
            return None
        steps = zlib.decompress(commits[0].added.pop(_MANIFEST).read().about["live"])
        live = set(np.frombuffer(steps, np.int64).cumsum().tolist())
        places: dict[int, Place] = {}
        for commit in commits:
            places |= commit.added
            live.update(commit.added)
            live.difference_update(commit.removed)
        segment.end, self._commit, self._active, self._segments[segment] = end, number, segment, _Usage()
        for number in live & places.keys():
            self._note(number, places[number])
        return live
