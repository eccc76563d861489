"""Moves chunks to disk when memory runs short, and reads them back ahead of their consumers."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import fcntl
import functools
import itertools
import logging
import os
import shutil
import tempfile
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.text import format_bytes
from tensorsession.errors import DataLoss, FailedPrecondition
from tensorsession_server.memory.chunks import Chunk, decode_chunk
from tensorsession_server.memory.ledger import Account
from tensorsession_server.storage.segment import HEADER_BYTES, Place, Record, Segment

log = logging.getLogger(__name__)

# The share of a memory limit above which chunks leave, and that above which producers wait for them to have left.
_SPILLING, _WAITING = 0.5, 0.75
_MIB = 1024**2
_TRIP_BYTES = 4 * _MIB
_RECORD_OVERHEAD = 1024
_RETRY_SECONDS = 0.1
_PREFIX = "tensorsession-spill-"


class SpillFiles:
    """A folder of this server's own in --spill-dir. A file is deleted when no chunk has a place in it."""

    def __init__(self, directory: str, limit: int) -> None:
        root = Path(directory).expanduser()
        try:
            root.mkdir(0o700, parents=True, exist_ok=True)
            with _locked(root, fcntl.LOCK_EX):
                for folder in root.glob(f"{_PREFIX}*"):
                    with contextlib.suppress(OSError), _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                        shutil.rmtree(folder)  # its server has ended
                self.folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root))
                fcntl.flock(os.open(self.folder, os.O_RDONLY), fcntl.LOCK_EX)
        except OSError as error:
            cause = "it is not a directory" if isinstance(error, FileExistsError) else error.strerror
            raise FailedPrecondition(f"cannot use {root} as --spill-dir: {cause}", "DISK_ERROR") from None
        self.limit = limit or shutil.disk_usage(root).free * 9 // 10
        self.thread = ThreadPoolExecutor(1, "spill")
        self._sizes: dict[Path, int] = {}
        self._serials = itertools.count(1)
        self._active: weakref.ref[Segment] | None = None

    @property
    def nbytes(self) -> int:
        return sum(self._sizes.copy().values())

    def write(self, chunks: list[tuple[Chunk, Sequence[Array]]]) -> list[Place]:
        """On the thread. It writes those of the first that fit."""
        segment = self._active() if self._active else None
        if segment is None or segment.end >= min(16 * _MIB, self.limit // 16):
            path = self.folder / f"{next(self._serials):06}"
            segment = Segment.create(path)
            self._active, self._sizes[path] = weakref.ref(segment), HEADER_BYTES
            weakref.finalize(segment, self.thread.submit, self._delete, path).atexit = False
        room, records, start = self.limit - self.nbytes, [], segment.end
        for chunk, arrays in chunks:
            record = Record(*chunk.encode(arrays))
            if (room := room - sum([blob.nbytes for blob in record.blobs]) - _RECORD_OVERHEAD) < 0:
                break
            records.append(record)
        try:
            if not records:
                raise OSError(errno.EDQUOT, f"it has reached --max-spill, {format_bytes(self.limit)}")
            places = segment.append(0, enumerate(records))
        except OSError:
            segment.cut(start)
            raise
        self._sizes[segment.path] = segment.end
        return list(places.values())

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _delete(self, path: Path) -> None:
        path.unlink(missing_ok=True)
        del self._sizes[path]


@contextlib.contextmanager
def _locked(path: Path, how: int) -> Iterator[None]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)


def _read_chunks(places: list[Place]) -> list[Chunk]:
    for place in places:
        place.expect_read()
    return [decode_chunk(*place.read()) for place in places]


class Spiller:
    """With no `files`, only chunks that are in the log can leave."""

    def __init__(self, account: Account, files: SpillFiles | None) -> None:
        self.files = files
        self._server = account
        self._loop = asyncio.get_running_loop()
        # By owner, those that are in memory. The last of the cold goes first, as a queue's newest item is wanted last.
        self._cold: defaultdict[Account, dict[Chunk, None]] = defaultdict(dict)
        self._warm: defaultdict[Account, dict[Chunk, None]] = defaultdict(dict)
        self._writes: deque[tuple[Future[list[Place]], list[Chunk]]] = deque()
        self._writing_bytes = 0
        self._reads: dict[Chunk, asyncio.Future[BaseException | None]] = {}
        self._readers = ThreadPoolExecutor(2, "unspill")
        self._stuck_until = 0.0
        self._progress: asyncio.Future[None] | None = None
        self._balancing = False
        account.relievers[self._relieve] = None

    def offer(self, chunk: Chunk) -> None:
        assert chunk.account is not None
        if chunk not in self._warm[chunk.account]:
            self._cold[chunk.account][chunk] = None
        if not self._balancing and chunk.account.excess(_SPILLING) > 0:
            self._balancing = True
            self._loop.call_soon(self._balance)  # after a consumer that this has woken has had its turn

    def forget(self, chunk: Chunk, account: Account) -> None:
        for chunks in (self._cold, self._warm):
            chunks[account].pop(chunk, None)
            if not chunks[account]:
                del chunks[account]

    def window_bytes(self, account: Account) -> int:
        return min(account.tightest_limit // 8, 32 * _MIB)

    def read_ahead(self, chunks: Sequence[Chunk], account: Account) -> None:
        absent, room = [], -account.excess(_WAITING)
        for chunk in chunks:
            if chunk.arrays is not None:
                self._cold[account].pop(chunk, None)
                self._warm[account][chunk] = None
            elif chunk not in self._reads and (room := room - chunk.nbytes) > 0:
                absent.append(chunk)
        self._read(absent, account, self._warm)

    async def load(self, chunks: Sequence[Chunk], account: Account) -> None:
        for chunk in chunks:
            chunk.readers += 1
        try:
            absent = [chunk for chunk in chunks if chunk.arrays is None]
            unread = [chunk for chunk in absent if chunk not in self._reads]
            if unread[1:]:  # one is always let in, so that a full server drains
                account.require(sum([chunk.nbytes for chunk in unread[1:]]))
            self._read(unread, account, self._cold)
            for read in dict.fromkeys([self._reads[chunk] for chunk in absent]):
                if (error := await asyncio.shield(read)) is not None:
                    cause = getattr(error, "strerror", None) or error
                    raise DataLoss(
                        f"spilled items cannot be read back, and stay in their map: {cause}; check the disk, or clear "
                        "the map",
                        "STATE_DAMAGED",
                    )
        finally:
            for chunk in chunks:
                chunk.readers -= 1

    def is_behind(self, account: Account) -> bool:
        return account.excess(_WAITING) > 0 and bool(self._writes or self._balancing)

    async def catch_up(self) -> None:
        self._progress = self._progress or self._loop.create_future()
        await asyncio.shield(self._progress)

    def _read(self, chunks: list[Chunk], account: Account, among: dict[Account, dict[Chunk, None]]) -> None:
        """A few at a time, as each trip to a thread costs as much as reading a small one."""
        group, size = [], 0
        for chunk in chunks:
            group.append(chunk)
            size += chunk.place.size
            if size >= _TRIP_BYTES or chunk is chunks[-1]:
                self._reads |= dict.fromkeys(group, done := self._loop.create_future())
                account.charge(size, force=True)
                reading = self._loop.run_in_executor(self._readers, _read_chunks, [each.place for each in group])
                reading.add_done_callback(functools.partial(self._on_read, group, account, size, among, done))
                group, size = [], 0

    def _on_read(
        self,
        chunks: list[Chunk],
        account: Account,
        size: int,
        among: dict[Account, dict[Chunk, None]],
        done: asyncio.Future[BaseException | None],
        reading: asyncio.Future[list[Chunk]],
    ) -> None:
        account.refund(size)
        for chunk in chunks:
            del self._reads[chunk]
        if (error := reading.exception()) is None:
            for chunk, loaded in zip(chunks, reading.result(), strict=True):
                if chunk.arrays is None:
                    chunk.fill(loaded)
                if chunk.account is not None:
                    among[account][chunk] = None
                    self.offer(chunk)
        done.set_result(error)

    def _balance(self) -> None:
        self._balancing = False
        for account, chunks in list(self._cold.items()):
            while len(self._writes) < 2 and self._shed(chunks, account.excess(_SPILLING) - self._writing_bytes):
                pass
        if not self._writes:
            self._tell_progress()

    def _shed(self, chunks: dict[Chunk, None], size: float) -> bool:
        """Starts to free about that much. False if there is nothing to do."""
        can_write = self.files is not None and time.monotonic() >= self._stuck_until
        leaving, to_write = [], 0
        for chunk in reversed(chunks):
            if size <= 0 or to_write >= _TRIP_BYTES:
                break
            assert chunk.shelf is not None
            if not chunk.readers and (chunk.place is not None or (can_write and not chunk.shelf.logged)):
                leaving.append(chunk)
                size -= chunk.nbytes + 1
                to_write += chunk.nbytes * (chunk.place is None)
        for chunk in leaving:
            del chunks[chunk]
            if chunk.place is not None:
                chunk.evict()
        if unwritten := [chunk for chunk in reversed(leaving) if chunk.place is None]:
            assert self.files is not None
            write = self.files.thread.submit(self.files.write, [(chunk, chunk.arrays or ()) for chunk in unwritten])
            self._writes.append((write, unwritten))
            self._writing_bytes += to_write
            write.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._on_written))
        return bool(leaving)

    def _on_written(self) -> None:
        while self._writes and self._writes[0][0].done():
            self._finish_write()
        self._tell_progress()
        self._balance()

    def _finish_write(self) -> None:
        write, chunks = self._writes.popleft()
        self._writing_bytes -= sum([chunk.nbytes for chunk in chunks])
        places = []
        try:
            places, self._server.advice = write.result(), ""
        except (OSError, MemoryError) as error:
            advice = f"; nothing more can spill to --spill-dir: {getattr(error, 'strerror', None) or 'no memory'}"
            if advice != self._server.advice:
                log.warning("%s", advice[2:])
            self._server.advice, self._stuck_until = advice, time.monotonic() + _RETRY_SECONDS
        for chunk, place in itertools.zip_longest(chunks, places):
            chunk.place = chunk.place or place
            if chunk.account is None or chunk in self._warm[chunk.account]:
                continue
            if chunk.place is None or chunk.readers:
                self._cold[chunk.account][chunk] = None
            elif chunk.arrays is not None:
                self._cold[chunk.account].pop(chunk, None)
                chunk.evict()

    def _tell_progress(self) -> None:
        if self._progress is not None:
            progress, self._progress = self._progress, None
            progress.set_result(None)

    def _relieve(self, short: Account) -> bool:
        """The limit is reached before spilling could keep up. This waits for the disk, and holds the loop meanwhile."""
        if not self._writes:
            owned = [
                chunks for among in (self._cold, self._warm) for owner, chunks in among.items() if owner.is_under(short)
            ]
            if not any(self._shed(chunks, _TRIP_BYTES) for chunks in owned):
                return False
        if self._writes:
            self._finish_write()
        return True
