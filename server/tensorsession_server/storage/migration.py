"""Which format a state directory has, and the journal of formats 1 and 2, which was a SQLite file.

`journal.db` now only states the format, in the place where an older release looks for it. It is replaced last, once
the log has all that the old journal had, so a migration that is killed starts again.
"""

from __future__ import annotations

import contextlib
import hashlib
import sqlite3
import struct
import zlib
from collections import defaultdict
from pathlib import Path

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.rows import pack
from tensorsession_server.resources import fields
from tensorsession_server.resources.fields import Damaged
from tensorsession_server.resources.registry import Document
from tensorsession_server.resources.staging_map.images import ItemImage, put_in
from tensorsession_server.sessions.host import Host
from tensorsession_server.storage import disk
from tensorsession_server.storage.documents import TensorTable, parse
from tensorsession_server.storage.log import JOURNAL, MARK, segment_paths
from tensorsession_server.storage.recovery import Recovered
from tensorsession_server.storage.segment import FORMAT, HEADER_BYTES, Record, newer_format
from tensorsession_server.storage.sqlite_file import APPLICATION_ID, SQLITE_MAGIC, SqliteFile

_OLD_MARK = struct.Struct("<QI")
_SHARED_BYTES = 64 * 1024


def format_of(directory: Path) -> int:
    """0 if it has no journal. Formats 1 and 2 are told apart when they are read."""
    path = directory / JOURNAL
    if not path.exists():
        if (directory / f"{JOURNAL}-wal").exists():
            raise Damaged("it is missing, though its log is there")
        sizes = [each.stat().st_size for each in segment_paths(directory)]
        marked = (directory / MARK).exists() and (directory / MARK).stat().st_size
        return FORMAT if marked or max(sizes, default=0) > 2 * HEADER_BYTES else 0  # or else its first start was killed
    with path.open("rb") as file:
        header = file.read(72)
    if not header.startswith(SQLITE_MAGIC) or int.from_bytes(header[68:], "big") != APPLICATION_ID:
        raise Damaged("it is not a file that tensorsession wrote")
    version = int.from_bytes(header[60:64], "big")
    if version > FORMAT:
        raise newer_format(path, version)
    return max(version, 1)


def state_format(directory: Path) -> None:
    """From here on, the log is the journal."""
    path = directory / JOURNAL
    if not path.exists() or format_of(directory) < FORMAT:
        with contextlib.closing(sqlite3.connect(disk.start_draft(path))) as database:
            for setting in (
                "page_size = 512",
                "journal_mode = OFF",
                f"application_id = {APPLICATION_ID}",
                f"user_version = {FORMAT}",
            ):
                database.execute(f"PRAGMA {setting}")
        disk.publish_draft(path)
    for ending in ("wal", "shm"):
        (directory / f"{JOURNAL}-{ending}").unlink(missing_ok=True)


class OldJournal(Recovered):
    """`records` has those that the log takes over as they are. Its maps are written anew."""

    def __init__(self) -> None:
        super().__init__()
        self.records: dict[int, Record] = {}
        self._by_content: dict[bytes, Array] = {}

    def load_from(self, directory: Path, host: Host) -> None:
        with contextlib.closing(SqliteFile(directory / JOURNAL)) as file:
            self._load(file, host)
            commits = file.seal.commits
        if commits < (marked := _read_mark(directory / MARK)):
            raise Damaged(f"it has {commits} of the {marked} commits that were made")

    def _load(self, file: SqliteFile, host: Host) -> None:
        maps: list[Document] = []
        items: defaultdict[int, list[ItemImage]] = defaultdict(list)
        room = host.account.limit
        for record in file:
            definitions, document = parse(record.text)
            number = fields.between(1, 2**62)(record.number)
            if sum(record.blob_sizes) > room and not self._by_content:
                raise host.account.refusal(sum(record.blob_sizes))
            known = len(self._by_content)
            blobs = [*map(self._shared, record.read_blobs())]
            tensor = TensorTable({}).read(definitions, blobs)
            if document["kind"] == "key":
                room -= sum(
                    [each.nbytes for each in blobs if each.nbytes < _SHARED_BYTES or len(self._by_content) > known]
                )
                if room < 0:
                    raise host.account.refusal(host.account.available() - room)
                items[document["map"]] += [_packed(ItemImage.read(entry, tensor)) for entry in document["entries"]]
            elif document["kind"] == "map":
                maps.append(document)
            else:
                self.note(number, document, {})
                payloads = fields.many(tensor)(document.pop("payloads", []))
                reply = {"reply": tensor(document["reply"]).tobytes()} if "reply" in document else {}
                self.records[number] = Record(document | reply, payloads)
        for document in maps:
            found = self._create(None, document, host)
            own = sorted(items.pop(found.identity, ()), key=lambda image: -image.rank)
            while own:
                put_in(found.staging, own.pop().entry())
        fields.require(not items, "an item of no map")
        self._by_content = {}

    def _shared(self, blob: Array) -> Array:
        """Items that shared a tensor were stored with a copy each, and might not fit so."""
        if blob.nbytes < _SHARED_BYTES:
            return blob
        return self._by_content.setdefault(hashlib.blake2b(blob.data).digest(), blob)


def _packed(image: ItemImage) -> ItemImage:
    assert image.fields is not None
    whole = image.complete and list(image.fields) == list(range(len(image.layout.names)))
    packed = pack(list(image.fields.values())) if whole else None
    return image if packed is None else image._replace(fields=None, row_type=packed[0], row=packed[1])


def _read_mark(path: Path) -> int:
    """How many commits the journal had at least. SQLite drops a damaged end of its log without a word."""
    with contextlib.suppress(FileNotFoundError, struct.error):
        data = path.read_bytes()
        commits, checksum = _OLD_MARK.unpack(data)
        if checksum == zlib.crc32(data[:8]):
            return int(commits)
    return 0
