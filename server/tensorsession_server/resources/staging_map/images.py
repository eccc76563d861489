"""A staging map as storage sees it: copies that later changes leave alone, and a journal that hears of those."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

import numpy as np

from tensorsession._protocol.dtypes import Array
from tensorsession._protocol.layouts import Layout, layout_of
from tensorsession._protocol.rows import ROW_TYPES, RowType
from tensorsession.v1 import staging_map_pb2 as pb
from tensorsession_server.memory.chunks import Chunk
from tensorsession_server.resources import fields
from tensorsession_server.resources.fields import count, flag, integer, maybe, text
from tensorsession_server.resources.staging_map.blocks import GONE, Block, repeated
from tensorsession_server.resources.staging_map.contents import MapContents
from tensorsession_server.resources.staging_map.items import NO_ROW, Item
from tensorsession_server.resources.staging_map.notes import LASTING
from tensorsession_server.resources.staging_map.store import Part
from tensorsession_server.resources.staging_map.versions import CLOCK

_FORMAT_1_VERSION = 1  # it had none
_version = fields.between(0, 2**62)
_SETTINGS = maybe(count), maybe(count), maybe(flag), maybe(flag)
_PIPELINE = fields.many(text), maybe(count), maybe(text), maybe(fields.seconds), count, count, count
_map_image = fields.row(
    fields.seconds, *_SETTINGS, flag, count, count, fields.length, _version, maybe(flag), *_PIPELINE
)
_notes = fields.many(fields.between(0, 2**16))
_layout = fields.row(fields.between(pb.ITEM_FORM_ARRAY, pb.ITEM_FORM_DICT + 1), fields.many(text), text)


class MapJournal(Protocol):
    """What a durable map tells."""

    # Whether an undo has ever put back items that a take still thinks are its own.
    has_revoked: bool

    def before_change(self) -> None: ...

    def on_change(self, entry: Item | Block) -> None:
        """It has come, or gone, or lost a part."""

    def require_room(self, size: int) -> None:
        """Refuses a put that the disk has no room for."""

    def before_commit(self, parts: Sequence[Part]) -> None:
        """These claimed items are about to go. It may refuse."""

    def before_serving(self) -> None:
        """Waiters may be served now."""

    def before_all_change(self) -> None:
        """Every item is about to go, or to get a new rank."""

    def before_destroy(self) -> None: ...

    async def committed(self) -> None:
        """Waits until every change so far is on disk. If it raises, they have been undone."""


class MapImage(NamedTuple):
    """All of a map but its items."""

    created: float
    capacity: int | None
    memory_limit: int | None
    ordered: bool | None
    durable: bool | None
    closed: bool
    total_put: int
    total_popped: int
    next_key: int
    last_version: int
    spill: bool | None
    consumer_groups: tuple[str, ...]
    max_attempts: int | None
    dead_letter: str | None
    expire_after: float | None
    total_expired: int
    total_dropped: int
    total_dead_lettered: int

    @classmethod
    def read(cls, row: Any) -> MapImage:
        """Earlier formats have shorter rows."""
        return cls(*_map_image([*row, *(_FORMAT_1_VERSION, None, [], None, None, None, 0, 0, 0)[len(row) - 9 :]]))

    def apply(self, contents: MapContents) -> None:
        for name, value in self._asdict().items():
            setattr(contents, name, value)
        contents.store.ordered = bool(self.ordered)
        contents.apply_settings()
        CLOCK.pass_by(self.last_version)


_map_values = attrgetter(*MapImage._fields)
_item_values = attrgetter("key", "rank", "complete", "layout", "fields", "version", "row_type", "row", "notes")


def image_of(contents: MapContents) -> MapImage:
    return MapImage._make(_map_values(contents))


class ItemImage(NamedTuple):
    """An item that is taken counts as one that is there."""

    key: int
    rank: int
    complete: bool
    layout: Layout
    fields: dict[int, Array] | None
    version: int
    row_type: RowType | None = None
    row: bytearray = NO_ROW
    notes: tuple[int, ...] = ()

    @classmethod
    def of(cls, item: Item) -> ItemImage:
        return cls._make(_item_values(item))

    @classmethod
    def read(cls, row: Any, tensor: Callable[[Any], Array]) -> ItemImage:
        whole: list[Any] = [*row, *(_FORMAT_1_VERSION, None, 0, [])[len(row) - 5 :]]
        key, rank, complete, described, numbers, version, packing, packed, notes = whole
        layout = layout_of(*_layout([*described, ""][:3]))  # before format 3 it had no structure
        if packing is not None:
            image = cls.packed(key, rank, layout, version, tensor(packing).tobytes(), tensor(packed).tobytes())
            return image._replace(notes=_notes(notes))
        tensors = {int(position): tensor(number) for position, number in dict(numbers).items()}
        fields.require(tensors and all(0 <= position < len(layout.names) for position in tensors), "a stray field")
        return cls(integer(key), integer(rank), flag(complete), layout, tensors, _version(version), notes=_notes(notes))

    @classmethod
    def packed(cls, key: Any, rank: Any, layout: Layout, version: Any, packing: bytes, row: bytes) -> ItemImage:
        row_type = ROW_TYPES[packing]
        fields.require((row_type.nbytes, row_type.count) == (len(row), len(layout.names)), "a row that does not fit")
        return cls(integer(key), integer(rank), True, layout, None, _version(version), row_type, bytearray(row))

    def entry(self) -> Item:
        if self.fields is None:
            item = Item(self.key, self.layout, len(self.row), self.row_type, self.row)
        else:
            item = Item.of(self.key, self.layout, self.fields)
        item.rank, item.version, item.complete = self.rank, self.version, self.complete
        item.notes = tuple([note & LASTING for note in self.notes])
        return item


@dataclass(slots=True)
class BlockImage:
    chunk: Chunk
    keys: Array
    ranks: Array
    versions: Array
    states: bytes  # empty if no row has gone
    notes: bytes = b""

    @classmethod
    def of(cls, block: Block) -> BlockImage:
        states = bytes(block.states) if block.live < block.count else b""
        return cls(block.chunk, block.keys, block.ranks, block.versions, states, packed_notes(block.notes))

    @classmethod
    def read(cls, chunk: Chunk, labels: Any, gaps: Any, content: Callable[[Any], Any], notes: Any = None) -> BlockImage:
        """`content` gives the bytes that the document has in a place."""
        keys, versions = _expanded(labels[0], chunk.count, content), _expanded(labels[2], chunk.count, content)
        ranks = keys if labels[0] == labels[1] else _expanded(labels[1], chunk.count, content)
        fields.require(ranks is keys or (ranks[1:] > ranks[:-1]).all(), "rows out of order")
        states = read_gaps(content(gaps), chunk.count)
        return cls(chunk, keys, ranks, versions, states, b"" if notes is None else bytes(content(notes)))

    def labels(self) -> list[Any]:
        return [_progression(each) for each in (self.keys, self.ranks, self.versions)]

    def gaps(self) -> bytes:
        """Where runs of rows that have gone begin and end."""
        edges = np.diff(np.frombuffer(self.states, np.uint8) == GONE, prepend=False, append=False)
        return np.flatnonzero(edges).astype(np.uint32).tobytes()

    def entry(self) -> Block:
        """Its chunk is not on the ledger, and has all its rows."""
        block = Block(self.chunk, self.keys)
        block.label(self.ranks, self.versions)
        if self.notes:
            block.annotate(np.frombuffer(self.notes, np.uint16).reshape(block.count, -1) & LASTING)
        if self.states:
            gone = np.flatnonzero(np.frombuffer(self.states, np.uint8) == GONE)
            block.marks[gone], block.live = GONE, block.count - len(gone)
            block.chunk.live_bytes -= block.chunk.size_of(gone, len(gone))
        return block


def packed_notes(notes: Array | Sequence[int] | None) -> bytes:
    """Empty if there is nothing to store."""
    if notes is None or not len(notes):
        return b""
    lasting = np.asarray(notes, np.uint16) & LASTING
    return lasting.tobytes() if lasting.any() else b""


def read_gaps(gaps: Any, count: int) -> bytes:
    edges = np.frombuffer(gaps, np.uint32)
    if not len(edges):
        return b""
    runs: Array = np.diff(edges.astype(np.int64), prepend=0, append=count)
    fields.require(runs.min() >= 0, "rows that its chunk lacks")
    return np.resize(np.array([0, GONE], np.uint8), len(runs)).repeat(runs).tobytes()


def _progression(numbers: Array) -> Any:
    """Its first and its step, if that is 0 or 1, and else its bytes."""
    first, last = int(numbers[0]), int(numbers[-1])
    step = int(first != last)
    regular = last - first == step * (len(numbers) - 1) and (numbers[1:] - numbers[:-1] == step).all()
    return [first, step] if regular else numbers.tobytes()


def _expanded(value: Any, count: int, content: Callable[[Any], Any]) -> Array:
    if type(value) is list:
        first, step = fields.row(integer, fields.between(0, 2))(value)
        return np.arange(count, dtype=np.int64) + first if step else repeated(first, count)
    numbers = np.frombuffer(content(value), np.int64)
    fields.require(len(numbers) == count, "too few or too many keys")
    return numbers


def images_of(contents: MapContents) -> list[Any]:
    singles = *contents.store.singles.values(), *contents.incomplete.values()
    return [*map(BlockImage.of, contents.store.blocks), *map(_item_values, singles)]


def put_in(contents: MapContents, entry: Item | Block, *, force: bool = False) -> None:
    """One that was stored. Waiters stay as they are until the map settles."""
    if contents.ordered:
        if isinstance(entry, Block):
            entry.ranks = entry.keys
        else:
            entry.rank = entry.key
    fields.require(contents.has_place_for(entry), "two items in one place")
    width = len(entry.notes) if isinstance(entry, Item) else 0 if entry.notes is None else entry.notes.shape[1]
    fields.require(width in (0, len(contents.consumer_groups) or 1), "notes of other consumer groups")
    entry.hold(contents.account, force=force)
    if isinstance(entry, Block):
        contents.store.add_block(entry)
    elif entry.complete:
        contents.store.add(entry)
    else:
        contents.incomplete[entry.key] = entry
        contents.incomplete_bytes += entry.nbytes
        if contents.store.on_rows is not None:
            contents.store.on_rows(entry)
